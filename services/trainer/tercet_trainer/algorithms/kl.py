"""Estimates of KL(policy || reference), one for each token that the policy sampled."""

from torch import Tensor

_MAX_LOG_RATIO = 20  # or one very unlikely token would overflow


def k1(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Unbiased, but noisy, and negative for some tokens."""
    return logprobs - reference


def k2(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Biased, but never negative."""
    return 0.5 * (logprobs - reference) ** 2


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Unbiased, and never negative."""
    log_ratio = (reference - logprobs).clamp(max=_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


BY_NAME = {"k1": k1, "k2": k2, "k3": k3}

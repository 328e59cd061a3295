"""Estimates of KL(policy || reference), one for each token that the policy sampled."""

from torch import Tensor


def k1(logprobs: Tensor, reference: Tensor) -> Tensor:
    return logprobs - reference


def k2(logprobs: Tensor, reference: Tensor) -> Tensor:
    return 0.5 * (logprobs - reference) ** 2


def k3(logprobs: Tensor, reference: Tensor) -> Tensor:
    log_ratio = (reference - logprobs).clamp(max=20)  # or one very unlikely token would overflow
    return log_ratio.expm1() - log_ratio

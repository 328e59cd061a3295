"""Policy losses. Each takes one sequence's tensors, all [tokens], and returns each token's loss.

`old` is the policy before this batch's first update.
"""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tercet.config.algorithm import AlgorithmConfig

_MAX_LOG_RATIO = 20.0  # a long sequence's ratio would otherwise overflow


def clip(logprobs: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    return _clipped(logprobs - old, advantages, settings)


def sequence_mean_clip(logprobs: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """GSPO: one ratio for the sequence, the geometric mean of its tokens'. Each token keeps its own gradient."""
    return _clipped((logprobs - old).mean().detach() + (logprobs - logprobs.detach()), advantages, settings)


def sequence_clip(logprobs: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """RLOO: the whole sequence is one action."""
    return _clipped((logprobs - old).sum().detach() + (logprobs - logprobs.detach()), advantages, settings)


def cispo(logprobs: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """The weight is clipped, not the update, so no token loses its gradient."""
    return -(logprobs - old).exp().clamp(max=1 + settings.clip_high).detach() * advantages * logprobs


def sapo(logprobs: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    """A smooth gate in place of the clip."""
    temperature = torch.where(advantages > 0, settings.sapo_positive, settings.sapo_negative)
    return -advantages * 4 / temperature * torch.sigmoid(temperature * ((logprobs - old).exp() - 1))


def opmd(logprobs: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    return -advantages * logprobs / (1 + settings.tau)


def likelihood(logprobs: Tensor, old: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    return -advantages * logprobs


def _clipped(log_ratio: Tensor, advantages: Tensor, settings: AlgorithmConfig) -> Tensor:
    ratio = log_ratio.clamp(max=_MAX_LOG_RATIO).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages)


def importance(old: Tensor, sampler: Tensor, cap: float) -> Tensor:
    """Corrects for a sampler that is older than the trainer, or rounds in another way."""
    return (old - sampler).exp().clamp(max=cap)


def value(values: Tensor, old: Tensor, returns: Tensor, reach: float) -> Tensor:
    near_old = old + (values - old).clamp(-reach, reach)
    return 0.5 * torch.maximum((values - returns) ** 2, (near_old - returns) ** 2)


def preference(margin: Tensor, beta: float) -> Tensor:
    """DPO. `margin` is how much more the chosen reply has gained over the reference than the rejected one."""
    return -logsigmoid(beta * margin)

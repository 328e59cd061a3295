"""Policy losses. Each takes a micro-batch's tokens, and returns each token's loss."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from tercet.config.algorithm import AlgorithmConfig
from tercet_trainer.algorithms.sequences import Sequences

_MAX_LOG_RATIO = 20.0  # a long sequence's ratio would otherwise overflow


@dataclass(frozen=True)
class Tokens:
    """The tokens with a loss of several sequences, end to end. Each tensor is [tokens]."""

    logprobs: Tensor
    old: Tensor  # under the policy before this batch's first update
    advantages: Tensor
    sequences: Sequences

    @property
    def log_ratios(self) -> Tensor:
        return self.logprobs - self.old


def clip(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    return _clipped(tokens.log_ratios, tokens.advantages, settings)


def sequence_mean_clip(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    """GSPO: one ratio for a sequence, the geometric mean of its tokens'."""
    return _clipped_by_sequence(tokens.sequences.means(tokens.log_ratios.detach()), tokens, settings)


def sequence_clip(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    """RLOO: a whole sequence is one action."""
    return _clipped_by_sequence(tokens.sequences.sums(tokens.log_ratios.detach()), tokens, settings)


def cispo(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    """The weight is clipped, not the update, so no token loses its gradient."""
    weights = tokens.log_ratios.exp().clamp(max=1 + settings.clip_high).detach()
    return -weights * tokens.advantages * tokens.logprobs


def sapo(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    """A smooth gate in place of the clip."""
    temperatures = torch.full_like(tokens.advantages, settings.sapo_negative)
    temperatures.masked_fill_(tokens.advantages > 0, settings.sapo_positive)
    return -tokens.advantages * 4 / temperatures * torch.sigmoid(temperatures * (tokens.log_ratios.exp() - 1))


def opmd(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    return likelihood(tokens, settings) / (1 + settings.tau)


def likelihood(tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    return -tokens.advantages * tokens.logprobs


def _clipped_by_sequence(log_ratios: Tensor, tokens: Tokens, settings: AlgorithmConfig) -> Tensor:
    """Each token takes its sequence's ratio, and keeps its own gradient."""
    own_gradient = tokens.logprobs - tokens.logprobs.detach()
    return _clipped(tokens.sequences.spread(log_ratios) + own_gradient, tokens.advantages, settings)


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

"""From rewards to advantages: first those that compare a group's episodes, then those that credit single tokens."""

import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.config.algorithm import AlgorithmConfig

_STD_FLOOR = 1e-4


def centered(rewards: Sequence[float], settings: AlgorithmConfig) -> list[float]:
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)  # exactly, whatever rounding would make of the mean
    mean = statistics.fmean(rewards)
    return [reward - mean for reward in rewards]


def standardized(rewards: Sequence[float], settings: AlgorithmConfig) -> list[float]:
    spread = statistics.stdev(rewards) if len(rewards) > 1 else 0
    return [each / (spread + _STD_FLOOR) for each in centered(rewards, settings)]


def leave_one_out(rewards: Sequence[float], settings: AlgorithmConfig) -> list[float]:
    """Against the mean of the others."""
    return [each * len(rewards) / max(1, len(rewards) - 1) for each in centered(rewards, settings)]


def soft_value(rewards: Sequence[float], settings: AlgorithmConfig) -> list[float]:
    """Against tau * log mean exp(reward / tau)."""
    top, tau = max(rewards), settings.tau
    baseline = top + tau * math.log(statistics.fmean(math.exp((reward - top) / tau) for reward in rewards))
    return [reward - baseline for reward in rewards]


def best(rewards: Sequence[float], settings: AlgorithmConfig) -> list[float]:
    """1 for the best episodes, unless all are equally good."""
    return [float(min(rewards) < reward == max(rewards)) for reward in rewards]


def discounted(rewards: Tensor, discount: float) -> Tensor:
    """Each token's sum of the rewards from it on."""
    total, totals = 0.0, []
    for reward in reversed(rewards.tolist()):
        totals.append(total := reward + discount * total)
    return rewards.new_tensor(totals[::-1])


def gae(rewards: Tensor, values: Tensor, gamma: float, smoothing: float) -> Tensor:
    """The value after the last token is 0."""
    surprises = rewards + gamma * torch.cat([values[1:], values.new_zeros(1)]) - values
    return discounted(surprises, gamma * smoothing)


def whitened(advantages: Sequence[Tensor]) -> list[Tensor]:
    """To mean 0 and spread 1 over all their tokens."""
    everything = torch.cat(list(advantages)).double()
    if everything.min() == everything.max():
        return [torch.zeros_like(each) for each in advantages]
    mean, spread = everything.mean().item(), everything.std().item()
    return [(each - mean) / (spread + _STD_FLOOR) for each in advantages]

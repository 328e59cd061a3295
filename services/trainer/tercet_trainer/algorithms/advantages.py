"""From rewards to advantages: first those that compare a group's episodes, then those that credit single tokens."""

import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tercet.config.algorithm import AlgorithmConfig

Floats = NDArray[np.float32]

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


def discounted(rewards: Floats, discount: float) -> Floats:
    """Each token's sum of the rewards from it on."""
    total, totals = 0.0, []
    for reward in reversed(rewards.tolist()):
        total = reward + discount * total
        totals.append(total)
    return np.array(totals[::-1], np.float32)


def gae(rewards: Floats, values: Floats, gamma: float, smoothing: float) -> Floats:
    """Generalised advantage estimates. The value after the last token is 0."""
    surprises = rewards + gamma * np.append(values[1:], 0) - values
    return discounted(surprises, gamma * smoothing)


def whitened(advantages: Sequence[Floats]) -> list[Floats]:
    """To mean 0 and spread 1 over all their tokens."""
    everything = np.concatenate(advantages, dtype=np.float64)
    if everything.min() == everything.max():
        return [np.zeros_like(own) for own in advantages]
    mean, spread = float(everything.mean()), float(everything.std(ddof=1))
    return [(own - mean) / (spread + _STD_FLOOR) for own in advantages]

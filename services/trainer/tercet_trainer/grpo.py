"""GRPO as pure functions."""

import statistics

import torch
from torch import Tensor

from tercet.experience import Group

_STD_FLOOR = 1e-4


def advantages(group: Group) -> dict[int, float]:
    """Each scored episode's reward, in standard deviations from the group's mean. Episodes count, not turns."""
    rewards = group.episode_rewards()
    if group.baseline is not None:
        return {episode: (reward - group.baseline) / group.baseline_scale for episode, reward in rewards.items()}
    if len(set(rewards.values())) < 2:
        return dict.fromkeys(rewards, 0.0)  # exactly, whatever rounding would make of the mean
    mean, spread = statistics.fmean(rewards.values()), statistics.stdev(rewards.values())
    return {episode: (reward - mean) / (spread + _STD_FLOOR) for episode, reward in rewards.items()}


def token_losses(logprobs: Tensor, sampler_logprobs: Tensor, advantage: Tensor, importance_cap: float) -> Tensor:
    """All tensors are [tokens].

    A batch gets one update, so the ratio to the policy before the update is 1 and has nothing to clip; only its
    gradient matters. The sampler may be older than that policy, which a truncated importance weight corrects.
    """
    ratio = torch.exp(logprobs - logprobs.detach())
    importance = torch.exp(logprobs.detach() - sampler_logprobs).clamp(max=importance_cap)
    return -advantage * importance * ratio

"""A batch as the algorithms see it: groups of episodes of experiences, with what is known about each token."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet.models.transfers import upload
from tercet.records.experience import DEMONSTRATION, Experience, Group

Floats = NDArray[np.float32]

CHOSEN, REJECTED = "chosen", "rejected"
IMITABLE_ROLES = (None, CHOSEN, DEMONSTRATION)  # a rejected reply is of use only to DPO


@dataclass(eq=False)
class TrainingExperience:
    """An experience that is being trained on. Each array is [length], and is set only if the algorithm uses it."""

    record: Experience
    group: Group
    length: int  # its tokens with a loss
    weight: float = 0.0  # of each of those tokens in the update's loss
    old: Floats = field(init=False)  # log-probabilities under the policy before the batch's first update
    reference: Floats = field(init=False)  # log-probabilities under the model that the run began with
    teacher: Floats = field(init=False)  # log-probabilities under the teacher
    values: Floats = field(init=False)  # the value head's estimates before the batch's first update
    returns: Floats = field(init=False)  # the value head's targets
    advantages: Floats = field(init=False)


@dataclass(eq=False)
class TrainingEpisode:
    """The experiences of one attempt at a task, which share one reward."""

    experiences: list[TrainingExperience]
    reward: float  # 0 if it is unscored

    @property
    def length(self) -> int:
        """Its tokens with a loss."""
        return sum(experience.length for experience in self.experiences)

    def split(self, values: Floats) -> Iterable[tuple[TrainingExperience, Floats]]:
        """Given a value for each of its tokens with a loss, pair each experience with its own values."""
        parts = split_by(values, [experience.length for experience in self.experiences])
        return zip(self.experiences, parts, strict=True)


@dataclass(eq=False)
class TrainingGroup:
    """The episodes of a group that an algorithm learns from. There is at least one."""

    record: Group
    episodes: list[TrainingEpisode]

    @property
    def experiences(self) -> list[TrainingExperience]:
        return [experience for episode in self.episodes for experience in episode.experiences]


def select_episodes(group: Group, roles: Collection[str | None], *, scored_only: bool) -> TrainingGroup | None:
    """The group's experiences that have one of these roles and a token with a loss. None if there are none."""
    rewards = group.episode_rewards()
    by_episode: defaultdict[int, list[TrainingExperience]] = defaultdict(list)
    for number, experience in zip(group.episodes(), group.experiences, strict=True):
        if scored_only and number not in rewards:
            continue
        length = int(experience.mask.sum())
        if length and experience.role in roles:
            by_episode[number].append(TrainingExperience(experience, group, length))
    episodes = [TrainingEpisode(experiences, rewards.get(number, 0.0)) for number, experiences in by_episode.items()]
    return TrainingGroup(group, episodes) if episodes else None


def is_demonstration(group: Group) -> bool:
    """Whether it holds a given reply to imitate, rather than sampled ones."""
    return group.experiences[0].role == DEMONSTRATION


def episodes_of(groups: Iterable[TrainingGroup]) -> list[TrainingEpisode]:
    return [episode for group in groups for episode in group.episodes]


def experiences_of(groups: Iterable[TrainingGroup]) -> list[TrainingExperience]:
    return [experience for group in groups for experience in group.experiences]


def records_of(groups: Iterable[TrainingGroup]) -> list[list[Experience]]:
    """Each group's experiences, in the form that is packed into micro-batches."""
    return [[experience.record for experience in group.experiences] for group in groups]


def split_by(values: Floats, lengths: Sequence[int]) -> list[Floats]:
    """Cut an array into consecutive parts of these lengths."""
    return np.split(values, np.cumsum(lengths)[:-1])


def end_to_end(arrays: Sequence[Floats], device: torch.device) -> Tensor:
    """Join arrays into one tensor on the device."""
    return upload(np.concatenate(arrays), device, np.float32)


def repeat_for_tokens(
    values: Sequence[float], experiences: Sequence[TrainingExperience], device: torch.device
) -> Tensor:
    """From [experiences] to [tokens]: each token with a loss gets its experience's value."""
    return upload(np.repeat(values, [experience.length for experience in experiences]), device, np.float32)


def weighted_sum(token_losses: Tensor, experiences: Sequence[TrainingExperience]) -> Tensor:
    """From [tokens] to a scalar: each token's loss counts with its experience's weight."""
    weights = repeat_for_tokens([experience.weight for experience in experiences], experiences, token_losses.device)
    return (weights * token_losses).sum()

"""A batch as the algorithms see it: episodes, with what is known about each of their tokens before the update."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from tercet.config.algorithm import AlgorithmConfig
from tercet.models.transfers import upload
from tercet.records.experience import DEMONSTRATION, Experience, Group
from tercet_trainer.algorithms import advantages
from tercet_trainer.algorithms.advantages import Floats
from tercet_trainer.algorithms.parts import Parts
from tercet_trainer.algorithms.sequences import Sequences


@dataclass(eq=False)
class Turn:
    """One experience. Each array has a value for each token with a loss, and is set only if the algorithm uses it."""

    experience: Experience
    length: int
    weight: float = 0.0  # of each of its tokens in the loss
    old: Floats | None = None
    reference: Floats = field(init=False)
    teacher: Floats = field(init=False)
    values: Floats = field(init=False)
    advantages: Floats = field(init=False)
    returns: Floats = field(init=False)


@dataclass(eq=False)
class Episode:
    turns: list[Turn]
    reward: float

    @property
    def length(self) -> int:
        return sum(turn.length for turn in self.turns)

    def joined(self, name: str) -> Floats:
        return np.concatenate([getattr(turn, name) for turn in self.turns])

    def spread(self, name: str, values: Floats) -> None:
        for turn, part in zip(self.turns, _split(values, [turn.length for turn in self.turns]), strict=True):
            setattr(turn, name, part)


@dataclass(eq=False)
class Task:
    """What a group has to learn from."""

    group: Group
    episodes: list[Episode]
    imitated: bool  # demonstrations among sampled groups

    @property
    def turns(self) -> list[Turn]:
        return [turn for episode in self.episodes for turn in episode.turns]


def tasks_of(groups: Sequence[Group], settings: AlgorithmConfig) -> Iterator[Task]:
    """Unscored episodes are left out, where rewards matter; so are groups with nothing left."""
    for group in groups:
        imitated = not settings.is_supervised and group.experiences[0].role == DEMONSTRATION
        rewards, turns = group.episode_rewards(), defaultdict(list)
        for number, each in zip(group.episodes(), group.experiences, strict=True):
            if _counts(each, settings) and (number in rewards or imitated or not settings.uses_rewards):
                turns[number].append(Turn(each, int(each.mask.sum())))
        task = Task(group, [Episode(turns[number], rewards.get(number, 0.0)) for number in turns], imitated)
        roles = {turn.experience.role for turn in task.turns}
        if len(roles) == 2 if settings.advantage == "preference" else roles and (settings.sft_weight or not imitated):
            yield task


def _counts(experience: Experience, settings: AlgorithmConfig) -> bool:
    if settings.advantage == "preference":
        return experience.role in ("chosen", "rejected") and bool(experience.mask.any())
    return experience.role != "rejected" and bool(experience.mask.any())


def set_advantages(
    tasks: Sequence[Task], settings: AlgorithmConfig, parts: Parts, device: torch.device
) -> dict[str, float]:
    """Give each turn its `advantages` and, for a value head, its `returns`. Returns metrics."""
    episodes = [episode for task in tasks for episode in task.episodes]
    rewards = {episode: np.zeros(episode.length, np.float32) for episode in episodes}  # for each token
    metrics = {}
    if settings.kl_penalty:
        kl = _kl_to_reference(episodes, parts, device)
        metrics["advantage/kl"] = float(kl.mean())
        penalties = _split(-settings.kl_penalty * kl, [episode.length for episode in episodes])
        rewards = dict(zip(episodes, penalties, strict=True))

    if parts.compare:
        per_episode = [value for task in tasks for value in _compare(task, rewards, settings, parts)]
        found = [np.full_like(rewards[each], value) for each, value in zip(episodes, per_episode, strict=True)]
    elif settings.advantage == "teacher":
        gaps = [episode.joined("teacher") - episode.joined("old") for episode in episodes]
        metrics["advantage/teacher_kl"] = -float(np.concatenate(gaps).mean())
        found = [gap + rewards[episode] for episode, gap in zip(episodes, gaps, strict=True)]
    elif settings.uses_rewards:
        found = advantages.whitened([_credit_tokens(episode, rewards[episode], settings) for episode in episodes])
    else:
        found = [np.ones_like(rewards[episode]) for episode in episodes]
    for episode, values in zip(episodes, found, strict=True):
        episode.spread("advantages", values)
    return metrics


def _kl_to_reference(episodes: Sequence[Episode], parts: Parts, device: torch.device) -> Floats:
    """An estimate for each token of the episodes, end to end."""
    old = upload(np.concatenate([episode.joined("old") for episode in episodes]), device, np.float32)
    reference = upload(np.concatenate([episode.joined("reference") for episode in episodes]), device, np.float32)
    kl = parts.kl_penalty(old, reference, Sequences([episode.length for episode in episodes], device))
    return kl.detach().float().cpu().numpy()


def _split(values: Floats, lengths: Sequence[int]) -> list[Floats]:
    return np.split(values, np.cumsum(lengths)[:-1])


def _compare(task: Task, penalties: dict[Episode, Floats], settings: AlgorithmConfig, parts: Parts) -> list[float]:
    """Episodes count, not turns."""
    assert parts.compare
    rewards = [each.reward + (penalties[each].sum().item() if settings.kl_penalty else 0) for each in task.episodes]
    if (baseline := task.group.baseline) is not None:
        return [(reward - baseline) / task.group.baseline_scale for reward in rewards]
    return [float(value) for value in parts.compare(rewards, settings)]


def _credit_tokens(episode: Episode, rewards: Floats, settings: AlgorithmConfig) -> Floats:
    rewards[-1] += episode.reward
    if settings.advantage == "returns":
        return advantages.discounted(rewards, settings.gamma)
    found = advantages.gae(rewards, values := episode.joined("values"), settings.gamma, settings.gae_lambda)
    episode.spread("returns", found + values)
    return found

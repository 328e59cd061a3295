"""Supervised fine-tuning: make given replies more likely.

    loss = the mean of -logprob over the replies' tokens

`SFT` is a whole run of that. It is the policy gradient in which every advantage is 1, so it takes the same parts:
another aggregation, a KL to the reference, an entropy bonus.

`MixedInDemonstrations` adds the plain loss to a run that samples, as `mix` does:

    loss = (1 - sft_weight) * the sampled groups' loss + sft_weight * the demonstrations' loss
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from tercet.records.experience import Group
from tercet_trainer.algorithms.base import Algorithm
from tercet_trainer.algorithms.episodes import (
    IMITABLE_ROLES,
    Floats,
    TrainingExperience,
    TrainingGroup,
    episodes_of,
    experiences_of,
    is_demonstration,
    select_episodes,
    weighted_sum,
)
from tercet_trainer.algorithms.policy_gradient import Penalties, PolicyGradient
from tercet_trainer.step.logprobs import Scored
from tercet_trainer.step.tally import Tally


class SFT(PolicyGradient):
    """Imitates every group of a batch, whatever its rewards."""

    def select(self, group: Group) -> TrainingGroup | None:
        return select_episodes(group, IMITABLE_ROLES, scored_only=False)

    def advantages(self, groups: Sequence[TrainingGroup], penalties: Penalties) -> list[Floats]:
        return [np.ones(episode.length, np.float32) for episode in episodes_of(groups)]


class MixedInDemonstrations(Algorithm):
    """Imitates the demonstrations among a batch's sampled groups. With an `sft_weight` of 0 it takes none."""

    def select(self, group: Group) -> TrainingGroup | None:
        if not self.settings.sft_weight or not is_demonstration(group):
            return None
        return select_episodes(group, IMITABLE_ROLES, scored_only=False)

    def weigh(self, groups: Sequence[TrainingGroup]) -> None:
        experiences = experiences_of(groups)
        tokens = sum(experience.length for experience in experiences)
        for experience in experiences:
            experience.weight = self.settings.sft_weight / tokens

    def loss(self, experiences: Sequence[TrainingExperience], scored: Scored, tally: Tally) -> Tensor:
        token_losses = -scored.logprobs
        tally.note("actor/sft_loss", token_losses)
        return weighted_sum(token_losses, experiences)

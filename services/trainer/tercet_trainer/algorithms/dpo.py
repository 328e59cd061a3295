"""Direct preference optimisation: prefer each pair's chosen reply to its rejected one, by more than the reference does.

A group is one pair. With a reply's gain being the sum of logprob - reference over its tokens,

    margin = the chosen reply's gain - the rejected reply's gain
    loss = the mean of -log sigmoid(dpo_beta * margin) over the pairs
"""

import itertools
from collections.abc import Sequence

from torch import Tensor
from torch.nn.functional import logsigmoid

from tercet.config.algorithm import AlgorithmConfig
from tercet.records.experience import Group
from tercet_trainer.algorithms import parts
from tercet_trainer.algorithms.base import Algorithm
from tercet_trainer.algorithms.episodes import (
    CHOSEN,
    REJECTED,
    TrainingExperience,
    TrainingGroup,
    end_to_end,
    experiences_of,
    repeat_for_tokens,
    select_episodes,
)
from tercet_trainer.algorithms.scoring import Scoring
from tercet_trainer.algorithms.sequences import Sequences
from tercet_trainer.step.logprobs import Scored
from tercet_trainer.step.tally import Tally


class DPO(Algorithm):
    needs_whole_groups = True  # a pair's loss is not a sum over its replies

    def __init__(self, settings: AlgorithmConfig) -> None:
        super().__init__(settings)
        self._kl_estimator = parts.find_kl_estimator(settings.kl_penalty_estimator, "kl_penalty_estimator")

    def select(self, group: Group) -> TrainingGroup | None:
        pair = select_episodes(group, (CHOSEN, REJECTED), scored_only=False)
        if not pair:
            return None
        roles = {experience.record.role for experience in pair.experiences}
        return pair if roles == {CHOSEN, REJECTED} else None

    def prepare(self, groups: Sequence[TrainingGroup], scoring: Scoring) -> dict[str, float]:
        scoring.set_reference(groups)
        if not self.settings.kl_penalty:
            return {}
        # There is no reward to take a penalty from, so the KL is only reported.
        scoring.set_old(groups)
        return {"advantage/kl": float(scoring.kl_to_reference(groups, self._kl_estimator).mean())}

    def weigh(self, groups: Sequence[TrainingGroup]) -> None:
        for experience in experiences_of(groups):
            experience.weight = 1 / len(groups)

    def loss(self, experiences: Sequence[TrainingExperience], scored: Scored, tally: Tally) -> Tensor:
        device = scored.logprobs.device
        signs = [1 if experience.record.role == CHOSEN else -1 for experience in experiences]
        reference = end_to_end([experience.reference for experience in experiences], device)
        gains = repeat_for_tokens(signs, experiences, device) * (scored.logprobs - reference)  # [tokens]
        margins = Sequences(_pair_lengths(experiences), device).sums(gains)  # [pairs]
        scaled_margins = self.settings.dpo_beta * margins
        tally.note("actor/margin", scaled_margins)
        tally.note("actor/accuracy", margins > 0)
        pair_losses = -logsigmoid(scaled_margins)
        return experiences[0].weight * pair_losses.sum()  # all pairs weigh the same


def _pair_lengths(experiences: Sequence[TrainingExperience]) -> list[int]:
    """The tokens with a loss of each pair in a micro-batch, where a pair's experiences lie side by side."""
    pairs = itertools.groupby(experiences, key=lambda experience: experience.group)
    return [sum(experience.length for experience in pair) for _, pair in pairs]

"""The passes without a gradient that an algorithm makes over a batch, before its first update."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tercet.models.transfers import upload
from tercet_trainer.algorithms.episodes import (
    Floats,
    TrainingExperience,
    TrainingGroup,
    end_to_end,
    experiences_of,
    records_of,
)
from tercet_trainer.algorithms.parts import KLEstimator
from tercet_trainer.algorithms.sequences import Sequences
from tercet_trainer.parallel import ranks
from tercet_trainer.policy import Policy
from tercet_trainer.step.logprobs import LogProbScorer
from tercet_trainer.step.sizing import MicroBatches

_LOGPROBS, _VALUES = 0, 1  # the rows of the table that the ranks fill in


class ExperienceScores(NamedTuple):
    """What a model makes of one experience. The arrays are [its tokens with a loss]."""

    experience: TrainingExperience
    logprobs: Floats
    values: Floats  # zeros without a value head


class Scoring:
    """Scores groups under the policy, the reference or another model. Every rank makes the same calls."""

    def __init__(self, policy: Policy, micro_batches: MicroBatches) -> None:
        self._policy = policy
        self._micro_batches = micro_batches

    def set_old(self, groups: Sequence[TrainingGroup]) -> None:
        """Set each experience's `old` and `values`, from the policy as it is now."""
        for scores in self.under(self._policy.scorer, groups):
            scores.experience.old = scores.logprobs
            scores.experience.values = scores.values

    @torch.no_grad()
    def set_reference(self, groups: Sequence[TrainingGroup]) -> None:
        """Set each experience's `reference`, from the model that the run began with."""
        with self._policy.reference() as reference:
            for scores in self.under(reference, groups):
                scores.experience.reference = scores.logprobs

    def kl_to_reference(self, groups: Sequence[TrainingGroup], estimator: KLEstimator) -> Floats:
        """Estimate the KL from `old` to `reference`, which must be set. Returns [the groups' tokens with a loss]."""
        device = self._policy.device
        experiences = experiences_of(groups)
        old = end_to_end([experience.old for experience in experiences], device)
        reference = end_to_end([experience.reference for experience in experiences], device)
        episodes = Sequences([episode.length for group in groups for episode in group.episodes], device)
        return estimator(old, reference, episodes).detach().float().cpu().numpy()

    @torch.no_grad()
    def under(self, scorer: LogProbScorer, groups: Sequence[TrainingGroup]) -> list[ExperienceScores]:
        """Score every experience under one model. Each rank computes its share, and all get the whole result."""
        experiences = experiences_of(groups)
        spans = {}  # where each experience's tokens are among all
        tokens = 0
        for experience in experiences:
            spans[experience.record] = slice(tokens, tokens + experience.length)
            tokens += experience.length

        all_columns = np.arange(tokens)

        def score_own_share() -> Tensor:
            table = torch.zeros(2, tokens, device=self._policy.device)
            for micro in self._micro_batches.of(records_of(groups)):
                scored = scorer(micro)
                if micro.is_filler:
                    continue
                own_columns = [all_columns[spans[record]] for record in micro.experiences]
                columns = upload(np.concatenate(own_columns), table.device)
                table[_LOGPROBS, columns] = scored.logprobs
                if scored.values is not None:
                    table[_VALUES, columns] = scored.values
            return table

        own_share = self._micro_batches.halve_until_it_fits(score_own_share)
        table = ranks.add_up(own_share).cpu().numpy()
        results = []
        for experience in experiences:
            span = spans[experience.record]
            results.append(ExperienceScores(experience, table[_LOGPROBS, span], table[_VALUES, span]))
        return results

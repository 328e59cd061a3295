"""The loss of SFT or DPO on the held-out rows, as if they were all one batch.

    SFT: loss = the mean of -logprob over the replies' tokens
    DPO: loss = the mean of -log sigmoid(dpo_beta * margin) over the pairs, with the margin of algorithms/dpo.py

Neither has the terms that training may add, such as a KL or an entropy bonus.
"""

import time
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tercet.config import Config
from tercet.records.experience import Experience, Group
from tercet_trainer.algorithms.episodes import CHOSEN
from tercet_trainer.held_out.rows import HeldOutSet

# Gives the log-likelihood of each of some groups' experiences, under one model.
LogLikelihoods = Callable[[Sequence[Group]], list[float]]
_Scores = dict[Experience, float]

_GROUPS_AT_A_TIME = 256  # bounds the message that takes them to the other ranks


class HeldOutLoss:
    """Measures models on the same rows, again and again. The reference never changes, so it scores them only once."""

    def __init__(self, config: Config, sets: Sequence[HeldOutSet]) -> None:
        self._config = config
        self._sets = sets
        self._reference: _Scores = {}

    @property
    def needs_reference(self) -> bool:
        """Whether `score_reference` has yet to be called before `measure`."""
        has_groups = any(held_out.groups for held_out in self._sets)
        return self._config.algorithm.learns_from_pairs and has_groups and not self._reference

    def score_reference(self, reference: LogLikelihoods) -> None:
        self._reference = self._score(reference)

    def measure(self, policy: LogLikelihoods) -> dict[str, float]:
        """The metrics over all rows and, if the config has `sets`, for each set. Empty if no row has a reply."""
        if not self._sets:
            return {}
        assert self._config.eval
        started = time.perf_counter()
        scores = self._score(policy)
        by_prefix = {"eval": self._sets}
        if self._config.eval.sets:
            by_prefix |= {f"eval/{held_out.source.label}": [held_out] for held_out in self._sets}
        metrics = {"time/eval_loss": time.perf_counter() - started}
        for prefix, sets in by_prefix.items():
            for name, value in self._summarize(sets, scores).items():
                metrics.setdefault(f"{prefix}/{name}", value)
        return metrics

    def _score(self, model: LogLikelihoods) -> _Scores:
        groups = [group for held_out in self._sets for group in held_out.groups]
        scores: _Scores = {}
        for start in range(0, len(groups), _GROUPS_AT_A_TIME):
            part = groups[start : start + _GROUPS_AT_A_TIME]
            experiences = [experience for group in part for experience in group.experiences]
            scores.update(zip(experiences, model(part), strict=True))
        return scores

    def _summarize(self, sets: Sequence[HeldOutSet], scores: _Scores) -> dict[str, float]:
        groups = [group for held_out in sets for group in held_out.groups]
        experiences = [experience for group in groups for experience in group.experiences]
        tokens = sum(int(experience.mask.sum()) for experience in experiences)
        drops = sum((held_out.drops for held_out in sets), Counter[str]())
        summary: dict[str, float] = {"rows": len(groups), "loss_tokens": tokens, "dropped_rows": drops.total()}
        summary |= {f"dropped_rows/{reason}": count for reason, count in drops.items()}
        if not groups:
            return summary
        if self._config.algorithm.learns_from_pairs:
            return summary | self._preference_metrics(groups, scores)
        return summary | {"loss": -sum(scores[experience] for experience in experiences) / tokens}

    def _preference_metrics(self, pairs: Sequence[Group], scores: _Scores) -> dict[str, float]:
        margins = self._config.algorithm.dpo_beta * np.array([self._margin(pair, scores) for pair in pairs])
        losses = np.logaddexp(0, -margins)  # -log sigmoid
        return {"loss": float(losses.mean()), "accuracy": float((margins > 0).mean()), "margin": float(margins.mean())}

    def _margin(self, pair: Group, scores: _Scores) -> float:
        """How much more the chosen reply has gained on the reference than the rejected one."""
        margin = 0.0
        for experience in pair.experiences:
            gain = scores[experience] - self._reference[experience]
            margin += gain if experience.role == CHOSEN else -gain
        return margin

"""The loss of one update: the algorithm's parts put together."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from tercet.config.algorithm import AlgorithmConfig
from tercet_trainer import ranks
from tercet_trainer.algorithms import losses
from tercet_trainer.algorithms.parts import Parts
from tercet_trainer.episodes import Task, Turn
from tercet_trainer.logprobs import Scored


class Objective:
    """Lasts for one batch, and keeps the means of what it sees."""

    def __init__(self, settings: AlgorithmConfig, parts: Parts, max_new_tokens: int) -> None:
        self.settings, self._parts, self._max_new_tokens = settings, parts, max_new_tokens
        self._seen: defaultdict[str, list[Tensor]] = defaultdict(list)

    def weigh(self, tasks: Sequence[Task]) -> None:
        """Over all of an update's tasks, so that neither skipping some nor the micro-batches change the gradient."""
        settings = self.settings
        if sampled := [episode for task in tasks if not task.imitated for episode in task.episodes]:
            weights = self._parts.aggregation([episode.length for episode in sampled], self._max_new_tokens)
            for episode, weight in zip(sampled, weights, strict=True):
                for turn in episode.turns:
                    turn.weight = (
                        1 / len(tasks)
                        if settings.advantage == "preference"
                        else (1 - settings.sft_weight) * float(weight)
                    )
        imitated = [turn for task in tasks if task.imitated for turn in task.turns]
        tokens = sum(turn.length for turn in imitated)
        for turn in imitated:
            turn.weight = settings.sft_weight / tokens

    def has_gradient(self, task: Task) -> bool:
        settings = self.settings
        always = settings.kl_loss or settings.entropy_bonus or settings.advantage == "gae" or ":" in settings.loss
        return bool(task.imitated or always or any(turn.advantages.any() for turn in task.turns))

    def loss(self, task: Task, scored: dict[Turn, Scored]) -> Tensor:
        """Of those of the task's turns that were scored."""
        for each in scored.values():
            self._note("actor/entropy", each.entropies)
        if self.settings.advantage == "preference":
            return self._preference(scored)
        token_losses = self._imitated if task.imitated else self._sampled
        return torch.stack([turn.weight * token_losses(turn, each).sum() for turn, each in scored.items()]).sum()

    def means(self) -> dict[str, float]:
        """Over all ranks."""
        own = {name: (torch.cat(values).sum().item(), sum(map(len, values))) for name, values in self._seen.items()}
        totals: defaultdict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        for name, (total, count) in (pair for each in ranks.gather(own) for pair in each.items()):
            totals[name] = [totals[name][0] + total, totals[name][1] + count]
        return {name: total / count for name, (total, count) in totals.items()}

    def _sampled(self, turn: Turn, scored: Scored) -> Tensor:
        settings, logprobs = self.settings, scored.logprobs
        old = logprobs.detach() if turn.old is None else turn.old
        loss: Tensor = self._parts.loss(logprobs, old, turn.advantages, settings)
        if (given := turn.experience.logprobs) is not None:  # without them, it counts as on-policy
            sampler = old.new_tensor(given[turn.experience.mask == 1])
            self._note("actor/logprob_gap", (old - sampler).abs())
            if settings.sampler_correction:
                loss = loss * losses.importance(old, sampler, settings.importance_cap)
        ratio = (logprobs - old).exp()
        if settings.passes * settings.minibatches > 1:
            self._note("actor/outside_clip", (ratio < 1 - settings.clip_low) | (ratio > 1 + settings.clip_high))
        if settings.kl_loss:
            self._note("actor/kl", kl := self._parts.kl_loss(logprobs, turn.reference))
            loss = loss + settings.kl_loss * (kl * ratio if settings.kl_loss_weighted else kl)
        if settings.entropy_bonus:
            loss = loss - settings.entropy_bonus * scored.entropies
        if scored.values is not None:
            self._note(
                "critic/loss", error := losses.value(scored.values, turn.values, turn.returns, settings.value_clip)
            )
            self._note("critic/value", scored.values)
            loss = loss + settings.value_weight * error
        return loss

    def _imitated(self, turn: Turn, scored: Scored) -> Tensor:
        self._note("actor/sft_loss", -scored.logprobs)
        return -scored.logprobs

    def _preference(self, scored: dict[Turn, Scored]) -> Tensor:
        signs = {"chosen": 1, "rejected": -1}
        gains = [
            signs[turn.experience.role or ""] * (each.logprobs - turn.reference).sum() for turn, each in scored.items()
        ]
        margin = torch.stack(gains).sum()
        self._note("actor/margin", self.settings.dpo_beta * margin)
        self._note("actor/accuracy", margin > 0)
        return next(iter(scored)).weight * losses.preference(margin, self.settings.dpo_beta)

    def _note(self, name: str, values: Tensor) -> None:
        self._seen[name].append(values.detach().float().flatten())

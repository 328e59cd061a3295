"""The loss of one update: the algorithm's parts put together, for a whole micro-batch at a time."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tercet.config.algorithm import AlgorithmConfig
from tercet.models.transfers import upload
from tercet_trainer.algorithms import losses
from tercet_trainer.algorithms.parts import Parts
from tercet_trainer.algorithms.sequences import Sequences
from tercet_trainer.episodes import Task, Turn
from tercet_trainer.step.logprobs import Scored
from tercet_trainer.step.tally import Tally


class Objective:
    """Lasts for one batch."""

    def __init__(self, settings: AlgorithmConfig, parts: Parts, max_new_tokens: int, device: torch.device) -> None:
        self.settings, self._parts, self._max_new_tokens, self._device = settings, parts, max_new_tokens, device

    def weigh(self, tasks: Sequence[Task]) -> None:
        """Set each turn's weight, over all of an update's tasks. So skipping or splitting them changes nothing."""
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

    def loss(self, owners: Sequence[tuple[Task, Turn]], scored: Scored, tally: Tally) -> Tensor:
        """The loss of a micro-batch, given each experience's task and turn. Its tasks are all imitated, or none is."""
        tasks, turns = [task for task, _ in owners], [turn for _, turn in owners]
        tally.note("actor/entropy", scored.entropies)
        if self.settings.advantage == "preference":
            return self._preference(tasks, turns, scored, tally)
        if tasks[0].imitated:
            token_losses = -scored.logprobs
            tally.note("actor/sft_loss", token_losses)
        else:
            token_losses = self._sampled(turns, scored, tally)
        return (self._for_tokens(turns, [turn.weight for turn in turns]) * token_losses).sum()

    def _sampled(self, turns: Sequence[Turn], scored: Scored, tally: Tally) -> Tensor:
        """Each token's loss."""
        settings, logprobs = self.settings, scored.logprobs
        sequences = Sequences([turn.length for turn in turns], self._device)
        known = [turn.old for turn in turns if turn.old is not None]
        old = self._joined(known) if known else logprobs.detach()
        advantages = self._joined(turn.advantages for turn in turns)
        loss = self._parts.loss(losses.Tokens(logprobs, old, advantages, sequences), settings)

        sampler = self._sampler_logprobs(turns, old, tally)
        if settings.sampler_correction:
            loss = loss * losses.importance(old, sampler, settings.importance_cap)
        ratio = (logprobs - old).exp()
        if settings.passes * settings.minibatches > 1:
            tally.note("actor/outside_clip", (ratio < 1 - settings.clip_low) | (ratio > 1 + settings.clip_high))
        if settings.kl_loss:
            kl = self._parts.kl_loss(logprobs, self._joined(turn.reference for turn in turns), sequences)
            tally.note("actor/kl", kl)
            loss = loss + settings.kl_loss * (kl * ratio if settings.kl_loss_weighted else kl)
        if settings.entropy_bonus:
            loss = loss - settings.entropy_bonus * scored.entropies
        if scored.values is not None:
            old_values = self._joined(turn.values for turn in turns)
            returns = self._joined(turn.returns for turn in turns)
            value_loss = losses.value(scored.values, old_values, returns, settings.value_clip)
            tally.note("critic/loss", value_loss)
            tally.note("critic/value", scored.values)
            loss = loss + settings.value_weight * value_loss
        return loss

    def _sampler_logprobs(self, turns: Sequence[Turn], old: Tensor, tally: Tally) -> Tensor:
        """The sampler's log-probabilities. An experience that has none counts as on-policy, and gets `old`."""
        given, count = [], 0
        for turn in turns:
            experience = turn.experience
            if experience.logprobs is None:
                given.append(np.full(turn.length, np.nan, np.float32))
            else:
                given.append(experience.logprobs[experience.mask == 1])
                count += turn.length
        joined = self._joined(given)
        sampler = torch.where(joined.isnan(), old, joined)
        if count:
            tally.note("actor/logprob_gap", (old - sampler).abs(), count)
        return sampler

    def _preference(self, tasks: Sequence[Task], turns: Sequence[Turn], scored: Scored, tally: Tally) -> Tensor:
        """The loss of whole pairs, whose turns lie side by side."""
        signs = self._for_tokens(turns, [1 if turn.experience.role == "chosen" else -1 for turn in turns])
        gains = signs * (scored.logprobs - self._joined(turn.reference for turn in turns))
        lengths = [sum(turn.length for turn in task.turns) for task, _ in itertools.groupby(tasks)]
        margins = Sequences(lengths, self._device).sums(gains)  # [pairs]
        tally.note("actor/margin", self.settings.dpo_beta * margins)
        tally.note("actor/accuracy", margins > 0)
        return turns[0].weight * losses.preference(margins, self.settings.dpo_beta).sum()

    def _joined(self, arrays: Iterable[NDArray[np.float32]]) -> Tensor:
        return upload(np.concatenate(list(arrays)), self._device, np.float32)

    def _for_tokens(self, turns: Sequence[Turn], values: Sequence[float]) -> Tensor:
        """Each turn's value, for each of its tokens."""
        return upload(np.repeat(values, [turn.length for turn in turns]), self._device, np.float32)

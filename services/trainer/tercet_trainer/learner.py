"""One training step: from a batch to new weights."""

import logging
import math
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from tercet.config import Config
from tercet.models import CausalLM
from tercet.models.transfers import upload
from tercet.records.experience import Batch, Experience
from tercet_trainer.algorithms.parts import Parts
from tercet_trainer.episodes import Task, Turn, set_advantages, tasks_of
from tercet_trainer.parallel import ranks
from tercet_trainer.policy import Policy
from tercet_trainer.step.logprobs import LogProbScorer
from tercet_trainer.step.objective import Objective
from tercet_trainer.step.sizing import MicroBatches
from tercet_trainer.step.tally import Tally

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Update:
    loss: float
    computed_tokens: int
    micro_batches: int
    tally: Tally


class Learner:
    def __init__(self, config: Config, model: CausalLM) -> None:
        """`model` is as `policy.load_base` gives it."""
        self._config, self._parts = config, Parts(config.algorithm)
        self.policy = Policy(config, model)
        self._device = self.policy.device
        self.micro_batches = MicroBatches(config, self.policy.limit, self._device)

    def step(self, batch: Batch) -> dict[str, float]:
        """Train on a batch, and return the metrics. A batch with nothing scored changes nothing."""
        metrics: dict[str, float] = {}
        norms = []
        for _ in self.gradients(batch, metrics):
            norms.append(self.policy.optimizer.step(batch.hyperparameters))
        if norms:
            metrics["actor/lr"] = batch.hyperparameters["lr"]
        if finite := [norm for norm in norms if math.isfinite(norm)]:
            metrics["actor/grad_norm"] = statistics.fmean(finite)
        if discarded := len(norms) - len(finite):
            log.warning("An update of step %d changed nothing: its gradient is not finite.", batch.number)
            metrics["actor/discarded"] = discarded
        return metrics

    def gradients(self, batch: Batch, metrics: dict[str, float]) -> Iterator[None]:
        """Yields once for each update, when its gradient has been accumulated. Fills in `metrics`."""
        recorded = batch.hyperparameters
        settings = self._config.algorithm
        settings = settings.model_copy(
            update={key: type(value)(recorded[key]) for key, value in settings if key in recorded}
        )
        objective = Objective(settings, self._parts, int(recorded["max_new_tokens"]), self._device)
        tasks = list(tasks_of(batch.groups, settings))
        metrics["actor/tokens"] = sum(turn.length for task in tasks for turn in task.turns)
        metrics |= {"actor/loss": 0.0, "actor/computed_tokens": 0, "actor/micro_batches": 0}
        if not tasks:
            return
        if sampled := [task for task in tasks if not task.imitated]:
            self._look_before(sampled, objective)
            metrics |= set_advantages(sampled, settings, self._parts, self._device)
        learning = {task for task in tasks if objective.has_gradient(task)}
        metrics["actor/skipped_groups"] = len(batch.groups) - len(learning)

        losses, tally = [], Tally()
        for members in _updates(tasks, settings.passes, settings.minibatches, seed=batch.number):
            objective.weigh(members)
            # With nothing to learn, one group is still scored, to measure the gap to the sampler.
            computed = [task for task in members if task in learning] or members[:1]
            with torch.set_grad_enabled(computed[0] in learning):
                work = partial(self._backward, computed, objective)
                update = self.micro_batches.halve_until_it_fits(work, undo=self.policy.optimizer.discard_gradients)
            losses.append(update.loss)
            tally.include(update.tally)
            metrics["actor/computed_tokens"] += update.computed_tokens
            metrics["actor/micro_batches"] += update.micro_batches
            yield
        metrics |= tally.means() | {"actor/loss": statistics.fmean(losses)}

    @torch.no_grad()
    def gap_to(self, experiences: Sequence[Experience]) -> float:
        """The mean distance of their log-probabilities from the policy's. Every rank calls this."""
        total = torch.zeros((), device=self._device)
        for micro in self.micro_batches.of([experiences]):
            scored = self.policy.scorer(micro)
            given = [member.logprobs[member.mask == 1] for member in micro.experiences if member.logprobs is not None]
            if given:  # it is not a filler
                total += (scored.logprobs - upload(np.concatenate(given), self._device, np.float32)).abs().sum()
        return ranks.add_up(total).item() / sum(int(experience.mask.sum()) for experience in experiences)

    @torch.no_grad()
    def _look_before(self, tasks: Sequence[Task], objective: Objective) -> None:
        """Score the tokens under each model that the algorithm needs, before any update."""
        settings, policy = objective.settings, self.policy
        updates = settings.passes * settings.minibatches
        if updates > 1 or settings.kl_penalty or settings.advantage in ("gae", "teacher"):
            for turn, (logprobs, values) in self._scores(tasks, policy.scorer):
                turn.old, turn.values = logprobs, values
        if settings.needs_reference:
            with policy.reference() as reference:
                for turn, (logprobs, _) in self._scores(tasks, reference):
                    turn.reference = logprobs
        if policy.teacher:
            for turn, (logprobs, _) in self._scores(tasks, policy.teacher):
                turn.teacher = logprobs

    def _scores(self, tasks: Sequence[Task], scorer: LogProbScorer) -> Iterator[tuple[Turn, NDArray[np.float32]]]:
        """Each turn's log-probabilities and values: [2, loss tokens]. Each rank scores its share, and all get all."""
        turns = [turn for task in tasks for turn in task.turns]
        ends = np.cumsum([turn.length for turn in turns])
        places = {turn.experience: np.arange(end - turn.length, end) for turn, end in zip(turns, ends, strict=True)}

        def score() -> torch.Tensor:
            table = torch.zeros(2, int(ends[-1]), device=self._device)
            for micro in self.micro_batches.of(_groups_of(tasks)):
                scored = scorer(micro)
                if micro.experiences[0] in places:  # it is not a filler
                    own = upload(np.concatenate([places[member] for member in micro.experiences]), self._device)
                    table[0, own] = scored.logprobs
                    if scored.values is not None:
                        table[1, own] = scored.values
            return table

        table = ranks.add_up(self.micro_batches.halve_until_it_fits(score)).cpu().numpy()
        return zip(turns, np.split(table, ends[:-1], axis=1), strict=True)

    def _backward(self, tasks: Sequence[Task], objective: Objective) -> _Update:
        """Accumulate one update's gradient. It waits for the device only at the end."""
        owners = {turn.experience: (task, turn) for task in tasks for turn in task.turns}
        scorer, tally = self.policy.scorer, Tally()
        total, tokens, count = torch.zeros((), device=self._device), 0, 0
        for is_imitated in (False, True):
            for micro in self.micro_batches.of(_groups_of([task for task in tasks if task.imitated == is_imitated])):
                scored = scorer(micro, entropy_gradient=objective.settings.entropy_bonus > 0)
                loss = scored.zero_loss()
                if micro.experiences[0] in owners:  # it is not a filler
                    loss = loss + objective.loss([owners[member] for member in micro.experiences], scored, tally)
                    tokens += scorer.computed_tokens(micro)
                    count += 1
                if loss.requires_grad:
                    (loss * ranks.count()).backward()  # FSDP takes the mean over ranks
                total += loss.detach()
        return _Update(ranks.add_up(total).item(), sum(ranks.gather(tokens)), sum(ranks.gather(count)), tally)


def _updates(tasks: list[Task], passes: int, minibatches: int, seed: int) -> Iterator[list[Task]]:
    """The tasks of each update."""
    order, count = random.Random(seed), min(minibatches, len(tasks))
    for _ in range(passes):
        if count > 1:
            tasks = order.sample(tasks, len(tasks))
        for first in range(count):
            yield tasks[first::count]


def _groups_of(tasks: Sequence[Task]) -> list[list[Experience]]:
    return [[turn.experience for turn in task.turns] for task in tasks]

"""One training step: from a batch to new weights."""

import logging
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from tercet.config import Config
from tercet.experience import Batch
from tercet.models.loading import Model
from tercet_trainer.algorithms.parts import Parts
from tercet_trainer.episodes import Task, Turn, set_advantages, tasks_of
from tercet_trainer.logprobs import Scored, Scorer
from tercet_trainer.objective import Objective
from tercet_trainer.packing import pack
from tercet_trainer.policy import Policy

log = logging.getLogger(__name__)


class Learner:
    def __init__(self, config: Config, model: Model) -> None:
        """`model` is as `policy.load_base` gives it."""
        self._config, self._parts = config, Parts(config.algorithm)
        self.policy = Policy(config, model)

    def step(self, batch: Batch) -> dict[str, float]:
        """A batch with nothing scored changes nothing."""
        metrics: dict[str, float] = {}
        norms = [self.policy.optimizer.step(batch.hyperparameters) for _ in self.gradients(batch, metrics)]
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
        objective = Objective(settings, self._parts, int(recorded["max_new_tokens"]))
        tasks = list(tasks_of(batch.groups, settings))
        metrics |= {"actor/tokens": sum(turn.length for task in tasks for turn in task.turns), "actor/loss": 0.0}
        if not tasks:
            return
        if sampled := [task for task in tasks if not task.imitated]:
            self._look_before(sampled, objective)
            metrics |= set_advantages(sampled, settings, self._parts, self.policy.model.device)
        learning = [task for task in tasks if objective.has_gradient(task)]
        metrics["actor/skipped_groups"] = len(batch.groups) - len(learning)

        losses, order, count = [], random.Random(batch.number), min(settings.minibatches, len(tasks))
        for _ in range(settings.passes):
            tasks = order.sample(tasks, len(tasks)) if count > 1 else tasks
            for update in (tasks[first::count] for first in range(count)):
                objective.weigh(update)
                # With nothing to learn, one group is still scored, to measure the gap to the sampler.
                computed = [task for task in update if task in learning] or update[:1]
                with torch.set_grad_enabled(computed[0] in learning):
                    losses.append(self._backward(computed, objective))
                yield
        metrics |= objective.means() | {"actor/loss": statistics.fmean(losses)}

    @torch.no_grad()
    def _look_before(self, tasks: Sequence[Task], objective: Objective) -> None:
        """Score the tokens under each model that the algorithm needs, before any update."""
        settings, policy = objective.settings, self.policy
        updates = settings.passes * settings.minibatches
        if updates > 1 or settings.kl_penalty or settings.advantage in ("gae", "teacher"):
            self._keep(tasks, "old", nullcontext(policy.scorer))
        if settings.kl_loss or settings.kl_penalty or settings.advantage == "preference":
            self._keep(tasks, "reference", policy.reference())
        if policy.teacher:
            self._keep(tasks, "teacher", nullcontext(policy.teacher))

    def _keep(self, tasks: Sequence[Task], name: str, model: AbstractContextManager[Scorer]) -> None:
        with model as scorer:
            for micro_batch in self._scored(tasks, scorer):
                for turn, scored in (pair for turns in micro_batch.values() for pair in turns.items()):
                    setattr(turn, name, scored.logprobs)
                    if name == "old" and scored.values is not None:
                        turn.values = scored.values

    def _backward(self, tasks: Sequence[Task], objective: Objective) -> float:
        total = torch.zeros((), device=self.policy.model.device)
        for micro_batch in self._scored(
            tasks, self.policy.scorer, entropy_gradient=objective.settings.entropy_bonus > 0
        ):
            loss = torch.stack([objective.loss(task, scored) for task, scored in micro_batch.items()]).sum()
            if loss.requires_grad:
                loss.backward()
            total += loss.detach()
        return total.item()

    def _scored(
        self, tasks: Sequence[Task], scorer: Scorer, *, entropy_gradient: bool = False
    ) -> Iterator[dict[Task, dict[Turn, Scored]]]:
        """A micro-batch at a time."""
        owners = {turn.experience: (task, turn) for task in tasks for turn in task.turns}
        groups = [[turn.experience for turn in task.turns] for task in tasks]
        in_pairs = self._config.algorithm.advantage == "preference"
        for micro in pack(groups, self._config.optimizer.micro_batch_tokens, whole_groups=in_pairs):
            found: defaultdict[Task, dict[Turn, Scored]] = defaultdict(dict)
            for experience, scored in zip(micro.experiences, scorer(micro, entropy_gradient), strict=True):
                task, turn = owners[experience]
                found[task][turn] = scored
            yield found

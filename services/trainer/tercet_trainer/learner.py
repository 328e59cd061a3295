"""One training step: from a batch to new weights."""

import logging
import math
import random
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from tercet.config import Config
from tercet.experience import Batch
from tercet.models.loading import Model
from tercet_trainer import ranks
from tercet_trainer.algorithms.parts import Parts
from tercet_trainer.episodes import Task, Turn, set_advantages, tasks_of
from tercet_trainer.logprobs import Scored, Scorer
from tercet_trainer.objective import Objective
from tercet_trainer.packing import MicroBatch, pack, pack_evenly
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
        """Each rank scores its share, and all get the whole."""
        turns = {turn.experience: turn for task in tasks for turn in task.turns}
        lengths = [turn.length for turn in turns.values()]
        table = torch.zeros(2, sum(lengths), device=self.policy.model.device)  # log-probabilities and values
        places = dict(zip(turns, table.split(lengths, dim=1), strict=True))
        with model as scorer:
            for micro in self._micro_batches(tasks):
                for experience, scored in zip(micro.experiences, scorer(micro), strict=True):
                    if experience in places:
                        places[experience][0] = scored.logprobs
                        places[experience][1] = 0 if scored.values is None else scored.values
        ranks.add_up(table)
        for experience, (logprobs, values) in places.items():
            setattr(turns[experience], name, logprobs)
            if name == "old":
                turns[experience].values = values

    def _backward(self, tasks: Sequence[Task], objective: Objective) -> float:
        owners = {turn.experience: (task, turn) for task in tasks for turn in task.turns}
        total = torch.zeros((), device=self.policy.model.device)
        for micro in self._micro_batches(tasks):
            scores = self.policy.scorer(micro, entropy_gradient=objective.settings.entropy_bonus > 0)
            found: defaultdict[Task, dict[Turn, Scored]] = defaultdict(dict)
            for experience, scored in zip(micro.experiences, scores, strict=True):
                if experience in owners:
                    task, turn = owners[experience]
                    found[task][turn] = scored
            # Even a filler goes backward through every output, since ranks must exchange the same gradients.
            unused = [0 * each.sum() for each in (scores[0].logprobs, scores[0].values) if each is not None]
            loss = torch.stack([*(objective.loss(task, scored) for task, scored in found.items()), *unused]).sum()
            if loss.requires_grad:
                (loss * ranks.count()).backward()  # FSDP takes the mean over ranks
            total += loss.detach()
        return ranks.add_up(total).item()

    def _micro_batches(self, tasks: Sequence[Task]) -> Iterable[MicroBatch]:
        """This rank's."""
        groups = [[turn.experience for turn in task.turns] for task in tasks]
        limit, in_pairs = self._config.optimizer.micro_batch_tokens, self._config.algorithm.advantage == "preference"
        if ranks.count() == 1:
            return pack(groups, limit, whole_groups=in_pairs)
        return pack_evenly(groups, limit, ranks.count(), whole_groups=in_pairs)[ranks.rank()]

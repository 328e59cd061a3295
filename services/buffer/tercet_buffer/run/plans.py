"""How a run gets its batches: one small class for each mode."""

import itertools
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import sqlalchemy as sa

from tercet.config import Config
from tercet.records import wire
from tercet.records.experience import EVAL_TABLE, TRAIN_TABLE
from tercet.schedule import Schedule, learning_rate
from tercet_buffer.db import schema
from tercet_buffer.run import assignments, difficulty, metrics, snapshots
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables import holds, stored
from tercet_buffer.tables.admission import Admission
from tercet_buffer.tables.sampling import Sampler

log = logging.getLogger(__name__)

Figures = dict[str, float]

# How far past the trainer batches are recorded, given a choice, and how many tasks an explore-only run has open.
_BATCHES_AHEAD = 2
_OPEN_TASKS = 512
_SUPERVISED_STEPS_AHEAD = 16


class FixedPlan:
    """Each step has its own tasks and version, and its batch closes when all of them are stored or dropped."""

    def __init__(self, config: Config, tasks: TaskSets, admission: Admission) -> None:
        self._config, self._tasks, self._admission = config, tasks, admission

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Figures]:
        """Plan what can be sampled now, record each batch that is ready, and yield its figures."""
        for step in range(_last_planned_step(db) + 1, schedule.steps + 1):
            if (version := self._version_for(db, schedule, step, newest)) is None:
                break
            self._plan_step(db, step, version)
        for step, rows in self._settled_steps(db):
            yield self._record_batch(db, step, assignments.serials(db, rows), rows)

    def version_to_hand_out(self, db: sa.Connection, held: Sequence[assignments.Row]) -> int | None:
        """The version that an explorer should hold, given the assignments that it has."""
        return held[0].version if held else assignments.oldest_pending_version(db)

    def versions_to_come(self, db: sa.Connection, schedule: Schedule) -> set[int]:
        """What work not planned yet will need. Counts the step after the last, so that a run can be made longer."""
        return snapshots.versions_from(db, schedule.version_for(_last_planned_step(db) + 1))

    def spare_versions(self, db: sa.Connection) -> set[int]:
        """Versions that are kept, but not rebuilt if they are lost."""
        return _newest(db)

    def _version_for(self, db: sa.Connection, schedule: Schedule, step: int, newest: int) -> int | None:
        """None if the step cannot be planned yet."""
        return version if (version := schedule.version_for(step)) <= newest else None

    def _plan_step(self, db: sa.Connection, step: int, version: int) -> None:
        self._plan(db, version, [(step, slot, task) for slot, task in enumerate(self._tasks.train_indices(step))])

    def _plan(self, db: sa.Connection, version: int, slots: Iterable[tuple[int, int, int]]) -> None:
        """Each of `slots` is a step, a slot in it, and the task that it gets unless tasks are chosen by difficulty."""
        chosen, taken, tasks = [], set[int](), self._tasks
        for step, slot, task in slots:
            if (target := self._config.tasks.target_pass_rate) and not tasks.train.source_of(task).demonstrations:
                another = partial(tasks.other_than, task, numbers := tasks.numbers(step, slot))
                taken.add(task := difficulty.choose(db, task, another, taken, target, version, numbers))
            chosen.append((step, slot, task))
        assignments.plan(db, TRAIN_TABLE, version, chosen)

    def _settled_steps(self, db: sa.Connection) -> Iterator[tuple[int, Sequence[assignments.Row]]]:
        """Close training steps in order, up to the first that still has open assignments."""
        in_order = True
        for step, settled in assignments.unclosed_steps(db, TRAIN_TABLE).items():
            if in_order := settled and not self._refill(db, step) and in_order:
                yield step, assignments.close_step(db, TRAIN_TABLE, step)

    def _refill(self, db: sa.Connection, step: int) -> bool:
        """Put other tasks in place of those that a filter dropped. Round r has the slots from r * per_step."""
        if not (rounds := self._config.algorithm.refills):
            return False
        per_step, rows = self._config.tasks.per_step, assignments.of_step(db, TRAIN_TABLE, step)
        done = rows[-1].slot // per_step
        dropped = [row for row in rows if row.slot // per_step == done and row.reason in assignments.FILTERED]
        if done >= rounds or not dropped:
            return False
        slots = [(row.slot + per_step, row.task_index) for row in dropped]
        others = [(step, slot, self._tasks.other_than(task, self._tasks.numbers(-step, slot))) for slot, task in slots]
        self._plan(db, dropped[0].version, others)
        return True

    def _record_batch(
        self, db: sa.Connection, step: int, serials: Sequence[int], rows: Sequence[assignments.Row]
    ) -> Figures:
        stored.record_batch(db, stored.TRAINER, step, serials, hyperparameters(self._config, step, self._tasks.steps))
        return record_figures(db, metrics.ROLLOUT, step, serials, rows)


class AsyncPlan(FixedPlan):
    """Work takes the newest version, and a group gets its step when it is batched."""

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Figures]:
        assignments.raise_pending_version(db, TRAIN_TABLE, newest)
        while (step := stored.last_batch(db, stored.TRAINER) + 1) <= schedule.steps:
            oldest_allowed = step - 1 - self._config.sync.max_staleness
            stale = [row for row in assignments.unbatched(db, TRAIN_TABLE) if row.version < oldest_allowed <= newest]
            assignments.discard(db, stale, "stale", f"older than `sync.max_staleness` allows at step {step}")
            size = len(self._tasks.train_indices(step))
            waiting = assignments.unbatched(db, TRAIN_TABLE)
            ready = [row for row in waiting if row.state == "stored"][:size]
            # This batch is some slow groups' last chance, so it waits for them until the trainer will soon need it.
            is_early = step > (metrics.last_step(db, metrics.TRAINER) or 0) + _BATCHES_AHEAD
            can_wait = is_early and any(row.state != "stored" and row.version == oldest_allowed for row in waiting)
            if oldest_allowed > newest or len(ready) < size or can_wait:
                self._fill_room(db, step, min(schedule.steps, newest + self._config.sync.max_staleness + 1), newest)
                return
            yield self._record_batch(db, step, assignments.serials(db, ready), assignments.close(db, ready, step))
        # Only a run that was made shorter has any left.
        assignments.discard(db, assignments.unbatched(db, TRAIN_TABLE), "surplus", "the run ended first")

    def version_to_hand_out(self, db: sa.Connection, held: Sequence[assignments.Row]) -> int | None:
        """The newest, unless an evaluation needs an older one; but never older than a held assignment's."""
        if evaluating := [row.version for row in held if row.table_name == EVAL_TABLE]:
            return int(evaluating[0])
        waiting = assignments.oldest_pending_version(db)
        if waiting is None:
            return snapshots.newest_version(db) if held else None
        return max([waiting, *(row.version for row in held)])

    def versions_to_come(self, db: sa.Connection, schedule: Schedule) -> set[int]:
        return _newest(db)

    def _fill_room(self, db: sa.Connection, first: int, last: int, newest: int) -> None:
        """Open just as many assignments as the steps up to `last` can still use."""
        wanted = sum(len(self._tasks.train_indices(step)) for step in range(first, last + 1))
        if (room := wanted - len(assignments.unbatched(db, TRAIN_TABLE))) > 0:
            # The tasks come in the order of a fixed run, whose steps and slots still name them.
            latest = assignments.last_planned(db, TRAIN_TABLE) or (1, -1)
            slots = (
                (step, slot, task)
                for step in itertools.count(latest[0])
                for slot, task in enumerate(self._tasks.train_indices(step))
                if (step, slot) > latest
            )
            self._plan(db, newest, itertools.islice(slots, room))


class SupervisedPlan(FixedPlan):
    """Rows are only tokenized, so any version serves, and steps are prepared ahead of the trainer."""

    def _version_for(self, db: sa.Connection, schedule: Schedule, step: int, newest: int) -> int | None:
        return newest if step <= (metrics.last_step(db, metrics.TRAINER) or 0) + _SUPERVISED_STEPS_AHEAD else None

    def versions_to_come(self, db: sa.Connection, schedule: Schedule) -> set[int]:
        return _newest(db)


class ExplorePlan(FixedPlan):
    """Every step is sampled with the untrained model, and its groups stay unread in their table."""

    def __init__(self, config: Config, tasks: TaskSets, admission: Admission) -> None:
        super().__init__(config, tasks, admission)
        self._last_close = time.monotonic()

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Figures]:
        for step, rows in self._settled_steps(db):
            figures = record_figures(db, metrics.ROLLOUT, step, assignments.serials(db, rows), rows)
            # With no trainer, a step is done once it is sampled.
            metrics.record(db, metrics.TRAINER, step, {"time/step": time.monotonic() - self._last_close})
            self._last_close = time.monotonic()
            yield figures
        done = metrics.last_step(db, metrics.ROLLOUT) or 0
        last = min(schedule.steps, done + 2 + _OPEN_TASKS // self._config.tasks.per_step)
        for step in range(_last_planned_step(db) + 1, last + 1):
            self._plan_step(db, step, newest)
        if done == schedule.steps:
            db.execute(schema.run.update().values(final_step=done))
            holds.end(db, TRAIN_TABLE)


class TrainPlan(FixedPlan):
    """Batches are picked from tables that something else has filled. The run ends early if their data does."""

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Figures]:
        buffer = self._config.buffer
        sampler = Sampler(
            buffer.tables, self._config.tasks.per_step, buffer.policy, buffer.max_uses, reuse_after_end=True
        )
        last = min(schedule.steps, (metrics.last_step(db, metrics.TRAINER) or 0) + _BATCHES_AHEAD)
        for step in range(stored.last_batch(db, stored.TRAINER) + 1, last + 1):
            while (serials := sampler.pick(db, step)) and self._remove_unfit(db, serials):
                pass
            if serials is None:
                return
            if not serials:
                db.execute(schema.run.update().values(steps=step - 1))
                return
            yield self._record_batch(db, step, serials, ())

    def _remove_unfit(self, db: sa.Connection, serials: Sequence[int]) -> bool:
        """Groups may have been written before this run, with its model, was there to check them."""
        unfit = []
        for serial in (each for each in serials if not stored.is_recent(db, each)):
            try:
                self._admission.decode(payload := stored.load_payload(db, serial))
            except wire.MalformedError as error:
                stored.add_dead_letter(db, f"group-{serial}", str(error), payload)
                unfit.append(serial)
        if unfit:
            log.warning("Stored groups that do not fit this model went to the dead letters. See `tercet status`.")
            stored.delete_groups(db, unfit)
        return bool(unfit)

    def versions_to_come(self, db: sa.Connection, schedule: Schedule) -> set[int]:
        return set()


class ServePlan(FixedPlan):
    """Commits make the batches, and explorers follow the newest version."""

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Figures]:
        return iter(())

    def version_to_hand_out(self, db: sa.Connection, held: Sequence[assignments.Row]) -> int | None:
        return snapshots.newest_version(db)

    def versions_to_come(self, db: sa.Connection, schedule: Schedule) -> set[int]:
        return _newest(db)

    def spare_versions(self, db: sa.Connection) -> set[int]:
        """An engine may still be loading the one before the newest."""
        return snapshots.versions_from(db, (snapshots.newest_version(db) or 0) - self._config.sync.interval)


def plan_for(config: Config, tasks: TaskSets, admission: Admission) -> FixedPlan:
    both = SupervisedPlan if config.algorithm.is_supervised else AsyncPlan if config.is_async else FixedPlan
    kinds = {"explore": ExplorePlan, "eval": ExplorePlan, "train": TrainPlan, "serve": ServePlan, "both": both}
    return kinds[config.mode](config, tasks, admission)


def record_figures(
    db: sa.Connection,
    source: str,
    step: int,
    serials: Sequence[int],
    rows: Sequence[assignments.Row],
    other_drops: Sequence[str] = (),
) -> Figures:
    groups = (stored.load_group(db, each) for each in serials)
    figures = metrics.summarize(source, rows, groups, other_drops)
    if "rollout/version" in figures:
        figures["rollout/staleness"] = max(0, step - 1 - figures["rollout/version"])
    metrics.record(db, source, step, figures)
    return figures


def hyperparameters(config: Config, step: int = 1, steps: int = 1) -> dict[str, float]:
    """Every number that a step's update depends on."""
    optimizer = config.optimizer
    return {key: float(value) for key, value in config.algorithm if isinstance(value, int | float)} | {
        "lr": learning_rate(optimizer, step, steps),
        "beta1": optimizer.betas[0],
        "beta2": optimizer.betas[1],
        "weight_decay": optimizer.weight_decay,
        "max_grad_norm": optimizer.max_grad_norm,
        "max_new_tokens": config.rollout.max_new_tokens,
    }


def _newest(db: sa.Connection) -> set[int]:
    newest = snapshots.newest_version(db)
    return set() if newest is None else {newest}


def _last_planned_step(db: sa.Connection) -> int:
    """Retention may have deleted the assignments of closed steps, but never their figures."""
    return max((assignments.last_planned(db, TRAIN_TABLE) or (0,))[0], metrics.last_step(db, metrics.ROLLOUT) or 0)

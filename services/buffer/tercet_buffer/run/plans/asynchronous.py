"""`mode: both` with `sync.mode: async`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import sqlalchemy as sa

from tercet.config import Config
from tercet.records.experience import EVAL_TABLE, TRAIN_TABLE
from tercet.schedule import Schedule
from tercet_buffer.run import assignments, batches, metrics, snapshots
from tercet_buffer.run.assignments import TaskSlot
from tercet_buffer.run.metrics import Metrics
from tercet_buffer.run.plans.assigning import AssigningPlan
from tercet_buffer.run.plans.base import BATCHES_AHEAD
from tercet_buffer.run.plans.fixed import FixedPlan
from tercet_buffer.tables import stored


class AsyncPlan(AssigningPlan):
    """Work takes the newest version, and a group gets its step when it is batched."""

    follows_newest_version = True
    refills_without_limit = True

    @staticmethod
    def fingerprint(config: Config) -> dict[str, Any]:
        return FixedPlan.fingerprint(config)

    def resume(self, db: sa.Connection) -> None:
        """Keep every assignment, since the step in its name does not say which batch it is for."""

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Metrics]:
        assignments.raise_pending_version(db, TRAIN_TABLE, newest)
        max_staleness = self._config.sync.max_staleness
        for step in range(stored.last_batch(db, stored.TRAINER) + 1, schedule.steps + 1):
            oldest_allowed = step - 1 - max_staleness
            members = []
            if oldest_allowed <= newest:
                self._drop_stale(db, step, oldest_allowed)
                members = self._members_of(db, step, oldest_allowed)
            if not members:
                self._fill_room(db, step, min(schedule.steps, newest + max_staleness + 1), newest)
                return
            serials = assignments.serials(db, members)
            rows = assignments.close(db, members, step)
            yield batches.record(db, self._config, step, self._tasks.steps, serials, rows)
        # Only a run that was made shorter has any left.
        assignments.discard(db, assignments.unbatched(db, TRAIN_TABLE), "surplus", "the run ended first")

    def version_to_hand_out(self, db: sa.Connection, held: Sequence[assignments.Row]) -> int | None:
        """The newest, unless an evaluation needs an older one; but never older than a held assignment's."""
        for row in held:
            if row.table_name == EVAL_TABLE:
                return row.version
        waiting = self.oldest_waiting_version(db)
        if waiting is None:
            return snapshots.newest_version(db) if held else None
        return max([waiting, *(row.version for row in held)])

    def _drop_stale(self, db: sa.Connection, step: int, oldest_allowed: int) -> None:
        stale = [row for row in assignments.unbatched(db, TRAIN_TABLE) if row.version < oldest_allowed]
        assignments.discard(db, stale, "stale", f"older than `sync.max_staleness` allows at step {step}")

    def _members_of(self, db: sa.Connection, step: int, oldest_allowed: int) -> list[assignments.Row]:
        """The assignments for a step's batch, oldest version first. Empty if the batch has to wait."""
        size = len(self._tasks.train_indices(step))
        unbatched = assignments.unbatched(db, TRAIN_TABLE)
        ready = [row for row in unbatched if row.state == "stored"]
        if len(ready) < size:
            return []
        # This batch is some slow groups' last chance, so it waits for them until the trainer will soon need it.
        is_early = step > metrics.trained_steps(db) + BATCHES_AHEAD
        has_stragglers = any(row.state != "stored" and row.version == oldest_allowed for row in unbatched)
        return [] if is_early and has_stragglers else ready[:size]

    def _fill_room(self, db: sa.Connection, first: int, last: int, newest: int) -> None:
        """Open just as many assignments as the steps from `first` to `last` can still use."""
        wanted = sum(len(self._tasks.train_indices(step)) for step in range(first, last + 1))
        room = wanted - len(assignments.unbatched(db, TRAIN_TABLE))
        if room > 0:
            self._plan(db, newest, itertools.islice(self._unplanned_slots(db), room))

    def _unplanned_slots(self, db: sa.Connection) -> Iterator[TaskSlot]:
        """The slots to come, without end, in the order of a fixed run, whose steps and slots still name them."""
        last_step, last_number = assignments.last_planned(db, TRAIN_TABLE) or (1, -1)
        yield from self._slots_of(last_step)[last_number + 1 :]
        for step in itertools.count(last_step + 1):
            yield from self._slots_of(step)

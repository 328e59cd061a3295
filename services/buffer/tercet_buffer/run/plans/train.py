"""`mode: train`: learn from stored groups."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from tercet.config import Config, load_saved_config
from tercet.errors import TercetError
from tercet.images.files import digests_in
from tercet.records import wire
from tercet.records.experience import EVAL_TABLE
from tercet.schedule import Schedule
from tercet_buffer.db import images
from tercet_buffer.db.schema import groups
from tercet_buffer.db.store import Store
from tercet_buffer.run import batches, metrics, state
from tercet_buffer.run.metrics import Metrics
from tercet_buffer.run.plans.base import BATCHES_AHEAD, Plan
from tercet_buffer.tables import holds, stored
from tercet_buffer.tables.admission import TableRoles
from tercet_buffer.tables.sampling import Sampler

log = logging.getLogger(__name__)

_COPIED_AT_A_TIME = 100


class TrainPlan(Plan):
    """Batches are picked from tables that something else has filled. The run ends early if their data does."""

    is_fed_by_writers = True
    takes_over_from = "explore"

    @staticmethod
    def table_roles(config: Config) -> TableRoles:
        return TableRoles(trained=tuple(config.buffer.tables), assigned=(EVAL_TABLE,), unreadable=(EVAL_TABLE,))

    @staticmethod
    def fingerprint(config: Config) -> dict[str, Any]:
        source = config.buffer.source
        return {"buffer.source": os.path.relpath(source, config.run_dir) if source else None}

    def fill_tables(self, store: Store) -> None:
        """Copy the groups of `buffer.source`. Ids are kept, so doing it again after a crash adds only the rest."""
        source = self._config.buffer.source
        with store.reading() as db:
            has_begun = stored.last_batch(db, stored.TRAINER) > 0
        if not source or has_begun:
            return
        tables = self._config.buffer.tables
        wanted = sa.select(groups.c.serial, groups.c.table_name, groups.c.id).where(groups.c.table_name.in_(tables))
        with closing(Store(load_saved_config(source))) as other, other.reading() as theirs:
            rows = theirs.execute(wanted.order_by(groups.c.serial)).all()
            for start in range(0, len(rows), _COPIED_AT_A_TIME):
                with store.writing() as db:
                    for row in rows[start : start + _COPIED_AT_A_TIME]:
                        if not stored.find_group(db, row.table_name, row.id):
                            self._copy_group(db, theirs, row.serial, source)
        with store.writing() as db:
            for table in tables:
                holds.end(db, table)

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Metrics]:
        last = min(schedule.steps, metrics.trained_steps(db) + BATCHES_AHEAD)
        for step in range(stored.last_batch(db, stored.TRAINER) + 1, last + 1):
            serials = self._pick(db, step)
            if serials is None:
                return
            if not serials:
                state.update(db, steps=step - 1)
                return
            yield batches.record(db, self._config, step, self._tasks.steps, serials)

    def provisional_steps(self, db: sa.Connection, steps: int) -> list[int]:
        """Until the next batch is there, the last one so far may turn out to be the run's last, and be evaluated."""
        last = stored.last_batch(db, stored.TRAINER)
        return [last] if self._config.eval and 0 < last < steps else []

    def why_unscored(self) -> str:
        return "Its tables had no group with a reward."

    def _versions_to_come(self, db: sa.Connection) -> set[int]:
        return set()

    def _copy_group(self, db: sa.Connection, theirs: sa.Connection, serial: int, source: Path) -> None:
        payload = stored.load_payload(theirs, serial)
        try:
            group = self._admission.decode_stored(payload)
            images.add(db, images.load_all(theirs, digests_in([group])))
            self._admission.check_images(db, group)
            self._admission.add(db, [(group, payload)])
        except wire.MalformedError as error:
            raise TercetError(f"buffer.source: a group in {source} does not fit this model: {error}.") from None

    def _pick(self, db: sa.Connection, step: int) -> list[int] | None:
        """The serials of a step's batch: None if it has to wait for more groups, and empty if the data has ended."""
        buffer, size = self._config.buffer, self._config.tasks.per_step
        sampler = Sampler(buffer.tables, size, buffer.policy, buffer.max_uses, reuse_after_end=True)
        while serials := sampler.pick(db, step):
            removed = self._remove_unfit(db, serials)
            if not removed:
                break
        return serials

    def _remove_unfit(self, db: sa.Connection, serials: Sequence[int]) -> list[int]:
        """Move the groups that do not fit the model to the dead letters, and return their serials.

        They may have been written before this run, with its model, was there to check them.
        """
        unfit = []
        for serial in serials:
            if stored.is_recent(db, serial):
                continue
            payload = stored.load_payload(db, serial)
            try:
                self._admission.check_images(db, self._admission.decode_stored(payload))
            except wire.MalformedError as error:
                stored.add_dead_letter(db, f"group-{serial}", str(error), payload)
                unfit.append(serial)
        if unfit:
            log.warning("Stored groups that do not fit this model went to the dead letters. See `tercet status`.")
            stored.delete_groups(db, unfit)
        return unfit

"""`mode: both` with SFT or DPO."""

from collections.abc import Sequence

import sqlalchemy as sa

from tercet import run_folder
from tercet.records.experience import EVAL_TABLE
from tercet.schedule import Schedule
from tercet_buffer.run import assignments, metrics
from tercet_buffer.run.plans.base import only_the_newest
from tercet_buffer.run.plans.fixed import FixedPlan

_STEPS_AHEAD = 16


class SupervisedPlan(FixedPlan):
    """Rows are only tokenized, so any version serves, and steps are prepared ahead of the trainer."""

    def buffer_tokenizes(self) -> bool:
        """It does so with the tokenizer that the trainer saves. A host that lacks it leaves the rows to explorers."""
        return self._config.tokenizes_in_buffer and (self._config.run_dir / run_folder.TOKENIZER).is_dir()

    def oldest_waiting_version(self, db: sa.Connection) -> int | None:
        if self.buffer_tokenizes():
            return assignments.oldest_pending_version(db, EVAL_TABLE)
        return super().oldest_waiting_version(db)

    def table_to_hand_out(self, db: sa.Connection, version: int, held: Sequence[assignments.Row]) -> str | None:
        if self.buffer_tokenizes():
            return EVAL_TABLE
        return super().table_to_hand_out(db, version, held)

    def needed_versions(self, db: sa.Connection) -> list[int]:
        has_explorers = self._config.samples_tasks or not self.buffer_tokenizes()
        return super().needed_versions(db) if has_explorers else []

    def _version_for(self, db: sa.Connection, schedule: Schedule, step: int, newest: int) -> int | None:
        return newest if step <= metrics.trained_steps(db) + _STEPS_AHEAD else None

    def _versions_to_come(self, db: sa.Connection) -> set[int]:
        return only_the_newest(db)

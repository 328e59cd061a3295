"""Every question that the buffer asks of a mode, with the answer that most modes give."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import sqlalchemy as sa

from tercet.config import Config
from tercet.records.experience import EVAL_TABLE, TRAIN_TABLE
from tercet.schedule import Schedule
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments, snapshots
from tercet_buffer.run.metrics import Metrics
from tercet_buffer.run.tasksets import TaskSets
from tercet_buffer.tables.admission import Admission, TableRoles

# How far past the trainer batches are recorded, where the plan has a choice.
BATCHES_AHEAD = 2


class Plan(ABC):
    """One mode's decisions. All that it knows of the run is in the database, so a restarted buffer decides alike."""

    # Whether its metrics go to `monitor.backends`.
    is_monitored: ClassVar[bool] = True
    # Whether it fails if it reaches its last step with nothing scored.
    must_score: ClassVar[bool] = True
    # Whether clients drive it through the endpoint. Explorers then hold weights without work, and it never finishes.
    is_served: ClassVar[bool] = False
    # Whether a client's write to a table can complete a batch.
    is_fed_by_writers: ClassVar[bool] = False
    # Whether training work is sampled with whichever version is newest, and may be dropped as stale while leased.
    follows_newest_version: ClassVar[bool] = False
    # Whether it replaces filtered groups without limit. Those are then no progress, or the run might never end.
    refills_without_limit: ClassVar[bool] = False
    # The mode, if any, whose run folder it can take over, under any algorithm.
    takes_over_from: ClassVar[str | None] = None

    def __init__(self, config: Config, tasks: TaskSets, admission: Admission) -> None:
        self._config = config
        self._tasks = tasks
        self._admission = admission

    # Starting and resuming

    @staticmethod
    def table_roles(config: Config) -> TableRoles:
        both = (TRAIN_TABLE, EVAL_TABLE)
        return TableRoles(trained=(TRAIN_TABLE,), assigned=both, unreadable=both)

    @staticmethod
    def fingerprint(config: Config) -> dict[str, Any]:
        """The settings that a resumed run may not change in this mode, besides those of every mode."""
        return {}

    def open(self, db: sa.Connection) -> None:  # noqa: B027
        """Prepare the ledger, in the transaction that marks the run as running."""

    def resume(self, db: sa.Connection) -> None:  # noqa: B027
        """Fit what an earlier start has planned to this start's config."""

    def fill_tables(self, store: Store) -> None:  # noqa: B027
        """Store the groups that exist before the first step, in as many transactions as that takes."""

    # Making batches

    @abstractmethod
    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Metrics]:
        """Plan the work that the `newest` version allows, close each step that is ready, and yield its metrics."""

    def provisional_steps(self, db: sa.Connection, steps: int) -> list[int]:
        """The steps that may yet turn out to need an evaluation, in a run of at most `steps`."""
        return []

    @staticmethod
    def is_idle(db: sa.Connection) -> bool:
        """Whether the run has nothing to do, and may stay so for any length of time."""
        return False

    def why_unscored(self) -> str | None:
        """Why nothing was ever scored. None if the last task's problem says it best."""
        return None

    # Handing out work

    def buffer_tokenizes(self) -> bool:
        """Whether the buffer itself turns the training assignments into groups."""
        return False

    def oldest_waiting_version(self, db: sa.Connection) -> int | None:
        """The oldest version with assignments that wait for an explorer."""
        return assignments.oldest_pending_version(db)

    def version_to_hand_out(self, db: sa.Connection, held: Sequence[assignments.Row]) -> int | None:
        """The version that an explorer should hold, given the assignments that it has."""
        if held:
            return held[0].version
        return self.oldest_waiting_version(db)

    def table_to_hand_out(self, db: sa.Connection, version: int, held: Sequence[assignments.Row]) -> str | None:
        """The one table whose assignments an explorer may take now, or None for both.

        Where each side uses every core, an evaluation must be over before the trainer can get a batch.
        """
        holds_evaluation = any(row.table_name == EVAL_TABLE for row in held)
        is_evaluating = holds_evaluation or assignments.has_pending(db, EVAL_TABLE, version)
        return EVAL_TABLE if is_evaluating and not self._config.overlaps else None

    # Keeping versions

    def needed_versions(self, db: sa.Connection) -> list[int]:
        """The versions that open or future work is sampled with, oldest first. They are rebuilt if they are lost."""
        return sorted(assignments.open_versions(db) | self._versions_to_come(db))

    def spare_versions(self, db: sa.Connection) -> set[int]:
        """Versions that are kept, but not rebuilt if they are lost."""
        return only_the_newest(db)

    def _versions_to_come(self, db: sa.Connection) -> set[int]:
        """The published versions that work which is not planned yet will need."""
        return only_the_newest(db)


def only_the_newest(db: sa.Connection) -> set[int]:
    """The newest version as a set, which is empty before the first."""
    newest = snapshots.newest_version(db)
    return set() if newest is None else {newest}

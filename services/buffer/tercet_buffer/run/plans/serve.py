"""`mode: serve`: learn from feedback on what the endpoint has answered."""

from collections.abc import Iterator, Sequence

import sqlalchemy as sa

from tercet.schedule import Schedule
from tercet_buffer.run import assignments, metrics, snapshots
from tercet_buffer.run.metrics import Metrics
from tercet_buffer.run.plans.base import Plan
from tercet_buffer.tables import stored


class ServePlan(Plan):
    """Commits make the batches, in `tercet_buffer.serve`, and explorers follow the newest version."""

    is_served = True

    def advance(self, db: sa.Connection, schedule: Schedule, newest: int) -> Iterator[Metrics]:
        return iter(())

    @staticmethod
    def is_idle(db: sa.Connection) -> bool:
        return metrics.last_step(db, metrics.TRAINER) == stored.last_batch(db, stored.TRAINER)

    def version_to_hand_out(self, db: sa.Connection, held: Sequence[assignments.Row]) -> int | None:
        return snapshots.newest_version(db)

    def spare_versions(self, db: sa.Connection) -> set[int]:
        """The newest two, since an engine may still be loading the one before the newest."""
        newest = snapshots.newest_version(db) or 0
        return snapshots.versions_from(db, newest - self._config.sync.interval)

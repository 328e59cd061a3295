"""The one row that says whether the run is running, how long it is, and which trainer it has."""

from typing import Any

import sqlalchemy as sa

from tercet_buffer.db import schema

Run = sa.Row[Any]

_RUN = schema.run.select()


class StaleTrainerError(Exception):
    """A newer trainer has attached."""


def find(db: sa.Connection) -> Run | None:
    """The run, or None if none has been started in this ledger."""
    return db.execute(_RUN).first()


def current(db: sa.Connection, trainer_epoch: int | None = None) -> Run:
    """The run, which must exist. Given a trainer's epoch, it raises if that trainer has been replaced."""
    run = db.execute(_RUN).one()
    if trainer_epoch is not None and trainer_epoch != run.trainer_epoch:
        raise StaleTrainerError(f"epoch {trainer_epoch} has been replaced by epoch {run.trainer_epoch}")
    return run


def fingerprint(run: Run) -> dict[str, Any]:
    """The settings that the run was started with, and that a resumed run may not change."""
    return run.meaning


def update(db: sa.Connection, **columns: Any) -> None:
    db.execute(schema.run.update().values(**columns))


def end(db: sa.Connection, state: str, failure: str = "") -> None:
    """Mark the run as "finished" or "failed", unless it has ended already."""
    still_running = schema.run.update().filter_by(state="running")
    db.execute(still_running.values(state=state, failure=failure.replace("\0", "")))

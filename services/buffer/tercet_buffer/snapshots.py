"""The versions and checkpoints that exist. A folder that is not recorded here does not."""

import sqlalchemy as sa

from tercet.folders import CHECKPOINTS, DELTA, VERSIONS
from tercet.v1.common_pb2 import Snapshot
from tercet_buffer.schema import snapshots

_step = snapshots.c.step


def newest_version(db: sa.Connection) -> int | None:
    return db.scalar(sa.select(sa.func.max(_step)).filter_by(kind=VERSIONS))


def version(db: sa.Connection, step: int) -> Snapshot | None:
    row = db.execute(snapshots.select().filter_by(kind=VERSIONS, step=step)).first()
    return Snapshot(step=step, folder=row.folder, checksum=row.checksum) if row else None


def record_version(db: sa.Connection, step: int, folder: str, checksum: str = "") -> None:
    if not version(db, step):
        db.execute(snapshots.insert(), {"kind": VERSIONS, "step": step, "folder": folder, "checksum": checksum})


def versions(db: sa.Connection) -> list[Snapshot]:
    """All that were ever published, most of which have since been deleted."""
    return [
        Snapshot(step=row.step, folder=row.folder) for row in db.execute(snapshots.select().filter_by(kind=VERSIONS))
    ]


def checkpoints(db: sa.Connection) -> list[Snapshot]:
    """Newest first."""
    rows = db.execute(snapshots.select().filter_by(kind=CHECKPOINTS).order_by(_step.desc()))
    return [Snapshot(step=row.step, folder=row.folder) for row in rows]


def record_checkpoint(db: sa.Connection, checkpoint: Snapshot, keep: int) -> int:
    """Returns the step of the oldest one that is kept."""
    # A trainer writes at or before a recorded step only after it found those checkpoints damaged.
    forget = snapshots.delete().filter_by(kind=CHECKPOINTS)
    db.execute(forget.where(_step >= checkpoint.step))
    db.execute(snapshots.insert(), {"kind": CHECKPOINTS, "step": checkpoint.step, "folder": checkpoint.folder})
    oldest = checkpoints(db)[:keep][-1].step
    db.execute(forget.where(_step < oldest))
    return oldest


def needed_folders(db: sa.Connection, oldest_version: int) -> list[str]:
    """A delta needs every version back to the last full one."""
    full = sa.select(_step).filter_by(kind=VERSIONS).where(_step <= oldest_version, ~snapshots.c.folder.endswith(DELTA))
    first = db.scalar(full.order_by(_step.desc()).limit(1)) or 0
    versions = db.scalars(sa.select(snapshots.c.folder).filter_by(kind=VERSIONS).where(_step >= first))
    return [*versions, *(checkpoint.folder for checkpoint in checkpoints(db))]

"""Bound the database: delete old groups that have been used, and that nothing could ask for again."""

import sqlalchemy as sa

from tercet_buffer.db.schema import batch_groups, batches, groups, readers
from tercet_buffer.run import assignments
from tercet_buffer.tables import stored

_AT_A_TIME = 500


def trim(db: sa.Connection, keep: int) -> None:
    """Delete all but the newest `keep` spent groups of each table, and the records of acknowledged batches.

    Unread groups, and those in a batch that its reader has not acknowledged, are not spent. The trainer acknowledges
    up to its oldest kept checkpoint.
    """
    for table in db.scalars(sa.select(groups.c.table_name).distinct()).all():
        _trim_table(db, table, keep)
    for reader in db.execute(readers.select()).all():
        # The last acknowledged batch stays, since the next number follows from it.
        db.execute(batches.delete().filter_by(reader=reader.name).where(batches.c.number < reader.acknowledged))


def forgotten_batches(db: sa.Connection, keep: int | None) -> int:
    """How many of the trainer's first batches may have been trimmed, so that no replay can count on them."""
    was_never_trimmed = keep is None and stored.batch_hyperparameters(db, stored.TRAINER, 1) is not None
    return 0 if was_never_trimmed else stored.acknowledged(db, stored.TRAINER)


def _trim_table(db: sa.Connection, table: str, keep: int) -> None:
    acknowledged = sa.select(readers.c.acknowledged).where(readers.c.name == batch_groups.c.reader).scalar_subquery()
    awaited = sa.select(batch_groups.c.serial).where(batch_groups.c.number > sa.func.coalesce(acknowledged, 0))
    spent = sa.select(groups.c.serial, groups.c.id).filter_by(table_name=table)
    spent = spent.where(groups.c.uses > 0, groups.c.serial.not_in(awaited)).order_by(groups.c.serial.desc())
    # An explore-only run's groups may be read before their step has closed.
    unclosed = {assignments.name(row.step, row.slot) for row in assignments.unbatched(db, table)}
    surplus = [row for row in db.execute(spent.offset(keep)) if row.id not in unclosed]
    for start in range(0, len(surplus), _AT_A_TIME):
        chunk = surplus[start : start + _AT_A_TIME]
        stored.delete_groups(db, [row.serial for row in chunk])
        assignments.forget_stored(db, table, [row.id for row in chunk])

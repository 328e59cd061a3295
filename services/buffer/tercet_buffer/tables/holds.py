"""Writers' holds on tables. A table that has been held, and now is not, has ended."""

import time

import sqlalchemy as sa

from tercet_buffer.db.schema import holds


def acquire(db: sa.Connection, table: str, writer: str, ttl_s: float) -> None:
    gone = (holds.c.writer == writer) | (holds.c.expires_at < time.time())
    db.execute(holds.delete().filter_by(table_name=table).where(gone))
    db.execute(
        holds.insert(), {"table_name": table, "writer": writer, "ttl_s": ttl_s, "expires_at": time.time() + ttl_s}
    )


def release(db: sa.Connection, table: str, writer: str) -> None:
    """The row stays, as the record that the table has been held."""
    db.execute(holds.update().filter_by(table_name=table, writer=writer).values(expires_at=0))


def end(db: sa.Connection, table: str) -> None:
    """For a table that the buffer has filled itself."""
    acquire(db, table, "buffer", 0)
    release(db, table, "buffer")


def reopen(db: sa.Connection, table: str) -> None:
    db.execute(holds.delete().filter_by(table_name=table, writer="buffer"))


def holders(db: sa.Connection) -> dict[str, int]:
    """For each table that has ever been held, how many writers hold it now."""
    live = sa.func.count().filter(holds.c.expires_at > time.time())
    return {row[0]: row[1] for row in db.execute(sa.select(holds.c.table_name, live).group_by(holds.c.table_name))}


def has_expired(db: sa.Connection) -> bool:
    return db.execute(holds.select().where(holds.c.expires_at.between(1, time.time()))).first() is not None


def release_expired(db: sa.Connection) -> None:
    db.execute(holds.update().where(holds.c.expires_at <= time.time()).values(expires_at=0))


def extend_all(db: sa.Connection) -> None:
    """Writers could not renew while the buffer was down."""
    db.execute(holds.update().where(holds.c.expires_at > 0).values(expires_at=time.time() + holds.c.ttl_s))

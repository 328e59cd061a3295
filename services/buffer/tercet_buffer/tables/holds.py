"""Writers' holds on tables. A table that has been held, and now is not, has ended."""

import time

import sqlalchemy as sa

from tercet_buffer.db.schema import holds

_RELEASED = 0  # in place of the time at which a hold expires
_BUFFER = "buffer"  # the writer, for a table that the buffer fills itself


def acquire(db: sa.Connection, table: str, writer: str, ttl_s: float) -> None:
    """Take a hold, or renew it, for `ttl_s`."""
    gone = (holds.c.writer == writer) | (holds.c.expires_at < time.time())
    db.execute(holds.delete().filter_by(table_name=table).where(gone))
    db.execute(
        holds.insert(), {"table_name": table, "writer": writer, "ttl_s": ttl_s, "expires_at": time.time() + ttl_s}
    )


def release(db: sa.Connection, table: str, writer: str) -> None:
    """End a hold. Its row stays, as the record that the table has been held."""
    db.execute(holds.update().filter_by(table_name=table, writer=writer).values(expires_at=_RELEASED))


def end(db: sa.Connection, table: str) -> None:
    """Mark the end of a table that the buffer has filled itself."""
    acquire(db, table, _BUFFER, 0)
    release(db, table, _BUFFER)


def reopen(db: sa.Connection, table: str) -> None:
    """Undo `end`."""
    db.execute(holds.delete().filter_by(table_name=table, writer=_BUFFER))


def holders(db: sa.Connection) -> dict[str, int]:
    """For each table that has ever been held, how many writers hold it now."""
    live = sa.func.count().filter(holds.c.expires_at > time.time())
    return dict(db.execute(sa.select(holds.c.table_name, live).group_by(holds.c.table_name)).all())


def has_expired(db: sa.Connection) -> bool:
    """Whether any hold has run out, and is not yet marked as released."""
    expired = holds.select().where(holds.c.expires_at > _RELEASED, holds.c.expires_at <= time.time())
    return db.execute(expired).first() is not None


def release_expired(db: sa.Connection) -> None:
    db.execute(holds.update().where(holds.c.expires_at <= time.time()).values(expires_at=_RELEASED))


def extend_all(db: sa.Connection) -> None:
    """Give every hold a fresh term, since writers could not renew while the buffer was down."""
    db.execute(holds.update().where(holds.c.expires_at > _RELEASED).values(expires_at=time.time() + holds.c.ttl_s))

"""Totals that outlive the rows that they count."""

import sqlalchemy as sa

from tercet_buffer.db.schema import counters

DROPPED = "dropped/"

_ALL = counters.select()


def add(db: sa.Connection, name: str, amount: int = 1) -> None:
    if not amount:
        return
    updated = db.execute(counters.update().filter_by(name=name).values(total=counters.c.total + amount))
    if not updated.rowcount:
        db.execute(counters.insert(), {"name": name, "total": amount})


def read(db: sa.Connection, prefix: str = "") -> dict[str, int]:
    """The totals whose names start with `prefix`, by the rest of their names."""
    rows = db.execute(_ALL)
    return {row.name.removeprefix(prefix): row.total for row in rows if row.name.startswith(prefix)}

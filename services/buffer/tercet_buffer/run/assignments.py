"""The life of an assignment: pending, leased any number of times, then stored or dropped for good."""

import re
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from tercet.net.streams import Setback
from tercet_buffer.db.schema import assignments
from tercet_buffer.tables import stored

MAX_FAILURES = 2  # once in its job, once alone
MAX_LOSSES = 25
FILTERED = ("filtered", "no_signal")

Row = sa.Row[Any]

_column = assignments.c
_is_open = (_column.state == "pending") | (_column.state == "leased")

# Building a statement costs several times as much as running it, so those on every step's path are built once.
_in_table = _column.table_name == sa.bindparam("in_table")
_in_step = _in_table & (_column.step == sa.bindparam("in_step"))
_in_slot = _in_step & (_column.slot == sa.bindparam("in_slot"))
_FIND = assignments.select().where(_in_slot)
_UPDATE = assignments.update().where(_in_slot)
_PLAN = assignments.insert()
_CLOSE_STEP = assignments.update().where(_in_step)
_LAST_PLANNED = sa.select(_column.step, _column.slot).where(_in_table)
_LAST_PLANNED = _LAST_PLANNED.order_by(_column.step.desc(), _column.slot.desc()).limit(1)
_HELD_BY = assignments.select().filter_by(state="leased", explorer=sa.bindparam("explorer"))
_FIRST_OPEN = assignments.select().where(_is_open).order_by(_column.version, _column.step, _column.state).limit(1)
_OLDEST_PENDING = sa.select(sa.func.min(_column.version)).filter_by(state="pending")
_OPEN_VERSIONS = sa.select(_column.version).where(_is_open).distinct()
_ONE_PENDING = (
    assignments.select().where(_in_table).filter_by(state="pending", version=sa.bindparam("version")).limit(1)
)
_OPEN_BY_STEP = sa.select(_column.step, sa.func.count().filter(_is_open)).where(_in_table, _column.batch.is_(None))
_OPEN_BY_STEP = _OPEN_BY_STEP.group_by(_column.step).order_by(_column.step)
_IN_BATCH = assignments.select().where(_in_table).filter_by(batch=sa.bindparam("batch"))
_IN_BATCH = _IN_BATCH.order_by(_column.step, _column.slot)
_DROPS = sa.select(_column.reason, sa.func.count()).filter_by(state="dropped").group_by(_column.reason)


def name(step: int, slot: int) -> str:
    """An assignment's id, which is also its group's."""
    return f"{step}.{slot}"


def plan(db: sa.Connection, table: str, version: int, slots: Sequence[tuple[int, int, int]]) -> None:
    """Each of `slots` is a step, a slot in it, and a task's index."""
    shared = {"table_name": table, "version": version, "state": "pending"}
    db.execute(_PLAN, [shared | {"step": step, "slot": slot, "task_index": task} for step, slot, task in slots])


def last_planned(db: sa.Connection, table: str) -> tuple[int, int] | None:
    """Its step and slot."""
    row = db.execute(_LAST_PLANNED, {"in_table": table}).first()
    return (row.step, row.slot) if row else None


def find(db: sa.Connection, table: str, assignment_id: str) -> Row | None:
    if not (parts := re.fullmatch(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})", assignment_id)):
        return None
    return db.execute(_FIND, {"in_table": table, "in_step": int(parts[1]), "in_slot": int(parts[2])}).first()


def held_by(db: sa.Connection, explorer: str) -> Sequence[Row]:
    return db.execute(_HELD_BY, {"explorer": explorer}).all()


def find_leased(db: sa.Connection, lease: str) -> Row | None:
    return db.execute(assignments.select().filter_by(lease=lease)).first()


def first_open(db: sa.Connection) -> Row | None:
    return db.execute(_FIRST_OPEN).first()


def held_leases(db: sa.Connection) -> list[str]:
    return list(db.scalars(sa.select(_column.lease).filter_by(state="leased")))


def oldest_pending_version(db: sa.Connection) -> int | None:
    return db.scalar(_OLDEST_PENDING)


def open_versions(db: sa.Connection) -> set[int]:
    return set(db.scalars(_OPEN_VERSIONS))


def lease(
    db: sa.Connection, explorer: str, version: int, limit: int, explorers: int, only_table: str | None
) -> list[tuple[Row, str]]:
    """Lease up to `limit` of a version's pending assignments, but no more than this explorer's fair share."""
    wanted = {"version": version} | ({"table_name": only_table} if only_table else {})
    holders = db.scalars(sa.select(_column.explorer).filter_by(**wanted).where(_is_open)).all()
    share = -(-len(holders) // explorers) - holders.count(explorer)
    query = assignments.select().filter_by(state="pending", **wanted)
    query = query.order_by(_column.table_name, _column.step, _column.slot).limit(max(0, min(limit, share)))
    leased = [(row, secrets.token_hex(8)) for row in db.execute(query).all()]
    shared = {"state": "leased", "explorer": explorer}
    changes = [(row, shared | {"lease": token, "leased_at": row.leased_at or time.time()}) for row, token in leased]
    _update_all(db, changes)
    return leased


def has_pending(db: sa.Connection, table: str, version: int) -> bool:
    return db.execute(_ONE_PENDING, {"in_table": table, "version": version}).first() is not None


def raise_pending_version(db: sa.Connection, table: str, version: int) -> None:
    older = assignments.update().filter_by(table_name=table, state="pending").where(_column.version < version)
    db.execute(older.values(version=version))


def store(db: sa.Connection, rows: Sequence[Row], versions: Sequence[int]) -> None:
    """Settle assignments whose groups have come, each with the version that sampled it."""
    shared = {"state": "stored", "lease": None, "settled_at": time.time()}
    _update_all(db, [(row, shared | {"version": version}) for row, version in zip(rows, versions, strict=True)])


def serials(db: sa.Connection, rows: Sequence[Row]) -> list[int]:
    """The groups of those that are stored."""
    keys = [(row.table_name, name(row.step, row.slot)) for row in rows if row.state == "stored"]
    found = stored.find_serials(db, keys)
    return [found[key] for key in keys if key in found]


def discard(db: sa.Connection, rows: Sequence[Row], reason: str, detail: str) -> None:
    """Drop assignments that no batch has, whatever state they are in."""
    for row in rows:
        stored.delete_groups(db, serials(db, [row]))
        _update(
            db, row, state="dropped", reason=reason, detail=detail, lease=None, explorer=None, settled_at=time.time()
        )


def erase(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    """As if they had never been planned."""
    for serial in serials(db, db.execute(assignments.select().where(*conditions)).all()):
        stored.delete_groups(db, [serial])
    db.execute(assignments.delete().where(*conditions))


def forget_stored(db: sa.Connection, table: str, ids: Sequence[str]) -> None:
    """Once their groups are deleted. The last one planned stays, since planning goes on from it."""
    last = last_planned(db, table)
    for row in filter(None, (find(db, table, each) for each in ids) if last else ()):
        if row.batch is not None and (row.step, row.slot) != last:
            db.execute(assignments.delete().filter_by(table_name=table, step=row.step, slot=row.slot))


def set_back(db: sa.Connection, row: Row, setback: Setback) -> bool:
    """End the lease. Returns whether the assignment was dropped, rather than put back."""
    failures, losses = row.failures + (setback.kind == "failed"), row.losses + (setback.kind == "lost")
    dropped = setback.kind == "refused" or failures >= MAX_FAILURES or losses >= MAX_LOSSES
    outcome: dict[str, Any] = {"state": "pending", "alone": row.alone or setback.kind != "lost"}
    if dropped:
        outcome = {"state": "dropped", "reason": setback.reason, "detail": setback.detail, "settled_at": time.time()}
    _update(db, row, lease=None, explorer=None, failures=failures, losses=losses, **outcome)
    return dropped


def unclosed_steps(db: sa.Connection, table: str) -> dict[int, bool]:
    """The steps that no batch or evaluation accounts for yet, in order, and whether each is fully settled."""
    return {step: not waiting for step, waiting in db.execute(_OPEN_BY_STEP, {"in_table": table})}


def close_step(db: sa.Connection, table: str, step: int) -> Sequence[Row]:
    db.execute(_CLOSE_STEP, {"in_table": table, "in_step": step, "batch": step})
    return in_batch(db, table, step)


def of_step(db: sa.Connection, table: str, step: int) -> Sequence[Row]:
    return db.execute(assignments.select().filter_by(table_name=table, step=step).order_by(_column.slot)).all()


def in_batch(db: sa.Connection, table: str, batch: int) -> Sequence[Row]:
    return db.execute(_IN_BATCH, {"in_table": table, "batch": batch}).all()


def unbatched(db: sa.Connection, table: str) -> Sequence[Row]:
    """Those that may still get into a batch, oldest version first."""
    query = assignments.select().filter_by(table_name=table, batch=None).where(_column.state != "dropped")
    return db.execute(query.order_by(_column.version, _column.step, _column.slot)).all()


def close(db: sa.Connection, rows: Sequence[Row], batch: int) -> Sequence[Row]:
    """Put them in a batch, which also accounts for all that were dropped since the last. Returns both kinds."""
    table = rows[0].table_name
    _update_all(db, [(row, {"batch": batch}) for row in rows])
    db.execute(assignments.update().filter_by(table_name=table, batch=None, state="dropped").values(batch=batch))
    return in_batch(db, table, batch)


def count_open(db: sa.Connection) -> dict[str, int]:
    counts = db.execute(sa.select(_column.state, sa.func.count()).where(_is_open).group_by(_column.state))
    return {"pending": 0, "leased": 0} | {row[0]: row[1] for row in counts}


def drops(db: sa.Connection) -> dict[str, int]:
    return {row[0]: row[1] for row in db.execute(_DROPS)}


def _update(db: sa.Connection, row: Row, **values: Any) -> None:
    _update_all(db, [(row, values)])


def _update_all(db: sa.Connection, changes: Sequence[tuple[Row, Mapping[str, Any]]]) -> None:
    """Give each row its new values, which must all be for the same columns."""
    parameters = [
        {"in_table": row.table_name, "in_step": row.step, "in_slot": row.slot, **values} for row, values in changes
    ]
    if parameters:
        db.execute(_UPDATE, parameters)

"""The life of an assignment: pending, leased any number of times, then stored or dropped for good."""

import math
import re
import secrets
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from tercet.net.streams import Setback
from tercet_buffer.db.schema import assignments
from tercet_buffer.tables import stored

MAX_FAILURES = 2  # once in its job, once alone
MAX_LOSSES = 25
_SUSPECT_LOSSES = 3  # after which a task may itself be what kills its job
OPEN = ("pending", "leased")  # the states that can still change
FILTERED = ("filtered", "no_signal")  # the reasons for a drop that a refill can make up for

Row = sa.Row[Any]

_ID = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})")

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
_OLDEST_PENDING_IN_TABLE = _OLDEST_PENDING.where(_in_table)
_OPEN_VERSIONS = sa.select(_column.version).where(_is_open).distinct()
_ONE_PENDING = (
    assignments.select().where(_in_table).filter_by(state="pending", version=sa.bindparam("version")).limit(1)
)
_OPEN_BY_STEP = sa.select(_column.step, sa.func.count().filter(_is_open)).where(_in_table, _column.batch.is_(None))
_OPEN_BY_STEP = _OPEN_BY_STEP.group_by(_column.step).order_by(_column.step)
_IN_BATCH = assignments.select().where(_in_table).filter_by(batch=sa.bindparam("batch"))
_IN_BATCH = _IN_BATCH.order_by(_column.step, _column.slot)
_DROPS = sa.select(_column.reason, sa.func.count()).filter_by(state="dropped").group_by(_column.reason)


class TaskSlot(NamedTuple):
    """A place in a step, with the task that it gets."""

    step: int
    number: int
    task_index: int


def name(step: int, slot: int) -> str:
    """An assignment's id, which is also its group's."""
    return f"{step}.{slot}"


def plan(db: sa.Connection, table: str, version: int, slots: Sequence[TaskSlot]) -> None:
    """Add a pending assignment for each slot."""
    shared = {"table_name": table, "version": version, "state": "pending"}
    rows = [shared | {"step": slot.step, "slot": slot.number, "task_index": slot.task_index} for slot in slots]
    db.execute(_PLAN, rows)


def last_planned(db: sa.Connection, table: str) -> tuple[int, int] | None:
    """The step and slot of a table's last assignment, if it has any."""
    row = db.execute(_LAST_PLANNED, {"in_table": table}).first()
    return (row.step, row.slot) if row else None


def last_planned_step(db: sa.Connection, table: str) -> int | None:
    last = last_planned(db, table)
    return last[0] if last else None


def find(db: sa.Connection, table: str, assignment_id: str) -> Row | None:
    parts = _ID.fullmatch(assignment_id)
    if not parts:
        return None
    return db.execute(_FIND, {"in_table": table, "in_step": int(parts[1]), "in_slot": int(parts[2])}).first()


def held_by(db: sa.Connection, explorer: str) -> Sequence[Row]:
    return db.execute(_HELD_BY, {"explorer": explorer}).all()


def find_leased(db: sa.Connection, lease: str) -> Row | None:
    return db.execute(assignments.select().filter_by(lease=lease)).first()


def first_open(db: sa.Connection) -> Row | None:
    """An open assignment of the oldest version and step; a leased one if there is any."""
    return db.execute(_FIRST_OPEN).first()


def oldest_lease_time(db: sa.Connection) -> float | None:
    """When the oldest assignment that is leased now was first handed out, in Unix seconds."""
    return db.scalar(sa.select(sa.func.min(assignments.c.leased_at)).filter_by(state="leased"))


def held_leases(db: sa.Connection) -> list[str]:
    return list(db.scalars(sa.select(_column.lease).filter_by(state="leased")))


def oldest_pending_version(db: sa.Connection, table: str | None = None) -> int | None:
    """The oldest version with a pending assignment: in one table, or with None in both."""
    if table:
        return db.scalar(_OLDEST_PENDING_IN_TABLE, {"in_table": table})
    return db.scalar(_OLDEST_PENDING)


def open_versions(db: sa.Connection) -> set[int]:
    return set(db.scalars(_OPEN_VERSIONS))


def fair_share(db: sa.Connection, explorer: str, explorers: int, version: int, table: str | None) -> int:
    """How many more of a version's open assignments an explorer may take, if `explorers` are to share them evenly."""
    holders = db.scalars(sa.select(_column.explorer).filter_by(**_matching(version, table)).where(_is_open)).all()
    return max(0, math.ceil(len(holders) / explorers) - holders.count(explorer))


def pending(db: sa.Connection, version: int, table: str | None, limit: int) -> Sequence[Row]:
    """The first of a version's pending assignments, from one table or both."""
    query = assignments.select().filter_by(state="pending", **_matching(version, table))
    return db.execute(query.order_by(_column.table_name, _column.step, _column.slot).limit(limit)).all()


def lease(db: sa.Connection, holder: str, rows: Sequence[Row]) -> list[tuple[Row, str]]:
    """Lease pending assignments. Returns each with its lease."""
    leased = [(row, secrets.token_hex(8)) for row in rows]
    shared = {"state": "leased", "explorer": holder}
    changes = [(row, shared | {"lease": token, "leased_at": row.leased_at or time.time()}) for row, token in leased]
    _update_all(db, changes)
    return leased


def has_pending(db: sa.Connection, table: str, version: int) -> bool:
    return db.execute(_ONE_PENDING, {"in_table": table, "version": version}).first() is not None


def raise_pending_version(db: sa.Connection, table: str, version: int) -> None:
    """Have the pending assignments of older versions sampled with this one."""
    older = assignments.update().filter_by(table_name=table, state="pending").where(_column.version < version)
    db.execute(older.values(version=version))


def store(db: sa.Connection, rows: Sequence[Row], versions: Sequence[int]) -> None:
    """Settle assignments whose groups have come, each with the version that sampled it."""
    shared = {"state": "stored", "lease": None, "settled_at": time.time()}
    _update_all(db, [(row, shared | {"version": version}) for row, version in zip(rows, versions, strict=True)])


def serials(db: sa.Connection, rows: Sequence[Row]) -> list[int]:
    """The serials of these assignments' groups, in order, leaving out those that have none."""
    keys = [(row.table_name, name(row.step, row.slot)) for row in rows if row.state == "stored"]
    found = stored.find_serials(db, keys)
    return [found[key] for key in keys if key in found]


def discard(db: sa.Connection, rows: Sequence[Row], reason: str, detail: str) -> None:
    """Drop assignments that no batch has, whatever state they are in."""
    for row in rows:
        stored.delete_groups(db, serials(db, [row]))
        _update(db, row, lease=None, explorer=None, **_as_dropped(reason, detail))


def erase(db: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    """Delete the assignments that meet the conditions, and their groups, as if they had never been planned."""
    rows = db.execute(assignments.select().where(*conditions)).all()
    for serial in serials(db, rows):
        stored.delete_groups(db, [serial])
    db.execute(assignments.delete().where(*conditions))


def forget_stored(db: sa.Connection, table: str, ids: Sequence[str]) -> None:
    """Delete assignments whose groups have been deleted. The last one planned stays: planning goes on from it."""
    last = last_planned(db, table)
    if last is None:
        return
    for assignment_id in ids:
        row = find(db, table, assignment_id)
        if row is not None and row.batch is not None and (row.step, row.slot) != last:
            db.execute(assignments.delete().filter_by(table_name=table, step=row.step, slot=row.slot))


def set_back(db: sa.Connection, row: Row, setback: Setback) -> bool:
    """End an assignment's lease. Returns whether the assignment was dropped, rather than put back."""
    failures = row.failures + (setback.kind == "failed")
    losses = row.losses + (setback.kind == "lost")
    is_dropped = setback.kind == "refused" or failures >= MAX_FAILURES or losses >= MAX_LOSSES
    if is_dropped:
        outcome = _as_dropped(setback.reason, setback.detail)
    else:
        # If user code may be to blame, it next runs in a job of its own, where it harms no neighbour.
        outcome = {"state": "pending", "alone": row.alone or setback.kind != "lost" or losses >= _SUSPECT_LOSSES}
    _update(db, row, lease=None, explorer=None, failures=failures, losses=losses, **outcome)
    return is_dropped


def unclosed_steps(db: sa.Connection, table: str) -> dict[int, bool]:
    """The steps that no batch or evaluation accounts for yet, in order, and whether each is fully settled."""
    return {step: not waiting for step, waiting in db.execute(_OPEN_BY_STEP, {"in_table": table})}


def close_step(db: sa.Connection, table: str, step: int) -> Sequence[Row]:
    """Put a step's assignments in the batch of the same number, and return them."""
    db.execute(_CLOSE_STEP, {"in_table": table, "in_step": step, "batch": step})
    return in_batch(db, table, step)


def of_step(db: sa.Connection, table: str, step: int) -> Sequence[Row]:
    return db.execute(assignments.select().filter_by(table_name=table, step=step).order_by(_column.slot)).all()


def in_batch(db: sa.Connection, table: str, batch: int) -> Sequence[Row]:
    return db.execute(_IN_BATCH, {"in_table": table, "batch": batch}).all()


def unbatched(db: sa.Connection, table: str) -> Sequence[Row]:
    """The assignments that may still get into a batch, oldest version first."""
    query = assignments.select().filter_by(table_name=table, batch=None).where(_column.state != "dropped")
    return db.execute(query.order_by(_column.version, _column.step, _column.slot)).all()


def close(db: sa.Connection, rows: Sequence[Row], batch: int) -> Sequence[Row]:
    """Put assignments in a batch, which also accounts for all dropped since the last batch. Returns both kinds."""
    table = rows[0].table_name
    _update_all(db, [(row, {"batch": batch}) for row in rows])
    db.execute(assignments.update().filter_by(table_name=table, batch=None, state="dropped").values(batch=batch))
    return in_batch(db, table, batch)


def count_open(db: sa.Connection) -> dict[str, int]:
    """How many assignments are in each of the open states."""
    counts = db.execute(sa.select(_column.state, sa.func.count()).where(_is_open).group_by(_column.state))
    return dict.fromkeys(OPEN, 0) | dict(counts.all())


def drops(db: sa.Connection) -> dict[str, int]:
    """How many assignments were dropped, by reason."""
    return dict(db.execute(_DROPS).all())


def _matching(version: int, table: str | None) -> dict[str, Any]:
    return {"version": version, "table_name": table} if table else {"version": version}


def _as_dropped(reason: str, detail: str) -> dict[str, Any]:
    return {"state": "dropped", "reason": reason, "detail": detail, "settled_at": time.time()}


def _update(db: sa.Connection, row: Row, **values: Any) -> None:
    _update_all(db, [(row, values)])


def _update_all(db: sa.Connection, changes: Sequence[tuple[Row, Mapping[str, Any]]]) -> None:
    """Give each row its new values, which must all be for the same columns."""
    parameters = [
        {"in_table": row.table_name, "in_step": row.step, "in_slot": row.slot, **values} for row, values in changes
    ]
    if parameters:
        db.execute(_UPDATE, parameters)

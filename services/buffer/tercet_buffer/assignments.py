"""The life of an assignment: pending, leased any number of times, then stored or dropped for good."""

import re
import secrets
import time
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from tercet.streams import Setback
from tercet_buffer.schema import assignments

MAX_FAILURES = 2  # once in its job, once alone
MAX_LOSSES = 25

Row = sa.Row[Any]

_column = assignments.c
_is_open = _column.state.in_(("pending", "leased"))


def plan(db: sa.Connection, table: str, step: int, version: int, task_indices: Sequence[int]) -> None:
    shared = {"table_name": table, "step": step, "version": version, "state": "pending"}
    rows = [shared | {"slot": slot, "task_index": index} for slot, index in enumerate(task_indices)]
    db.execute(assignments.insert(), rows)


def last_planned(db: sa.Connection, table: str) -> int | None:
    return db.scalar(sa.select(sa.func.max(_column.step)).where(_column.table_name == table))


def find(db: sa.Connection, table: str, assignment_id: str) -> Row | None:
    if not (parts := re.fullmatch(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})", assignment_id)):
        return None
    return db.execute(assignments.select().filter_by(table_name=table, step=int(parts[1]), slot=int(parts[2]))).first()


def find_leased(db: sa.Connection, lease: str) -> Row | None:
    return db.execute(assignments.select().filter_by(lease=lease)).first()


def first_open(db: sa.Connection) -> Row | None:
    order = (_column.version, _column.step, _column.state)
    return db.execute(assignments.select().where(_is_open).order_by(*order).limit(1)).first()


def held_leases(db: sa.Connection) -> list[str]:
    return list(db.scalars(sa.select(_column.lease).filter_by(state="leased")))


def oldest_version(db: sa.Connection, *states: str) -> int | None:
    return db.scalar(sa.select(sa.func.min(_column.version)).where(_column.state.in_(states)))


def lease(db: sa.Connection, explorer: str, version: int, limit: int, explorers: int) -> list[tuple[Row, str]]:
    """Lease up to `limit` of a version's pending assignments, but no more than this explorer's fair share."""
    holders = db.scalars(sa.select(_column.explorer).where(_is_open, _column.version == version)).all()
    share = -(-len(holders) // explorers) - holders.count(explorer)
    # "eval" sorts first: an evaluation is over before the trainer gets a batch and wants the same cores.
    query = assignments.select().filter_by(state="pending", version=version)
    query = query.order_by(_column.table_name, _column.step, _column.slot).limit(max(0, min(limit, share)))
    leased = [(row, secrets.token_hex(8)) for row in db.execute(query).all()]
    for row, token in leased:
        _update(db, row, state="leased", lease=token, explorer=explorer, leased_at=row.leased_at or time.time())
    return leased


def store(db: sa.Connection, row: Row) -> None:
    _update(db, row, state="stored", lease=None, explorer=None, settled_at=time.time())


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
    query = sa.select(_column.step, sa.func.count().filter(_is_open)).filter_by(table_name=table, batch=None)
    return {step: not waiting for step, waiting in db.execute(query.group_by(_column.step).order_by(_column.step))}


def close_step(db: sa.Connection, table: str, step: int) -> Sequence[Row]:
    db.execute(assignments.update().filter_by(table_name=table, step=step).values(batch=step))
    return db.execute(assignments.select().filter_by(table_name=table, step=step).order_by(_column.slot)).all()


def drops(db: sa.Connection) -> dict[str, int]:
    query = sa.select(_column.reason, sa.func.count()).filter_by(state="dropped").group_by(_column.reason)
    return {reason: count for reason, count in db.execute(query)}  # noqa: C416 (dict() would take it for a mapping)


def _update(db: sa.Connection, row: Row, **values: Any) -> None:
    db.execute(assignments.update().filter_by(table_name=row.table_name, step=row.step, slot=row.slot).values(values))

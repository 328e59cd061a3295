"""Groups in named tables, and the batches made of them."""

import time
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from tercet.experience import Group
from tercet_buffer.schema import batch_groups, batches, dead_letters, groups, payloads, readers

TRAINER = "trainer"  # the reader whose batch numbers are the run's steps

_DEAD_LETTER_BYTES = 64 << 10
_DEAD_LETTERS_KEPT = 1000


def find_group(db: sa.Connection, table: str, group_id: str) -> int | None:
    return db.scalar(sa.select(groups.c.serial).where(groups.c.table_name == table, groups.c.id == group_id))


def add_group(db: sa.Connection, group: Group, payload: bytes) -> int:
    """The payload is stored as it came. Returns its serial."""
    version = min((each.version for each in group.experiences if each.version is not None), default=None)
    row = {"table_name": group.table, "id": group.id, "version": version, "stored_at": time.time()}
    serial = db.execute(groups.insert().returning(groups.c.serial), row).scalar_one()
    db.execute(payloads.insert(), {"serial": serial, "payload": payload})
    return serial


def delete_groups(db: sa.Connection, serials: Sequence[int]) -> None:
    for table in (batch_groups, payloads, groups):
        db.execute(table.delete().where(table.c.serial.in_(serials)))


def load_payload(db: sa.Connection, serial: int) -> bytes:
    payload: bytes = db.execute(sa.select(payloads.c.payload).where(payloads.c.serial == serial)).scalar_one()
    return payload


def load_payloads(db: sa.Connection, serials: Sequence[int], max_bytes: int) -> list[bytes]:
    """As many from the front as fit, and at least one; but none from the first that has been deleted."""
    found: list[bytes] = []
    for serial in serials:
        payload = db.scalar(sa.select(payloads.c.payload).where(payloads.c.serial == serial))
        if payload is None or ((max_bytes := max_bytes - len(payload)) < 0 and found):
            break
        found.append(payload)
    return found


def last_batch(db: sa.Connection, reader: str) -> int:
    return db.scalar(sa.select(sa.func.max(batches.c.number)).where(batches.c.reader == reader)) or 0


def record_batch(
    db: sa.Connection, reader: str, number: int, serials: Sequence[int], hyperparameters: Mapping[str, float]
) -> None:
    key = {"reader": reader, "number": number}
    db.execute(batches.insert(), key | {"hyperparameters": hyperparameters})
    if serials:
        members = [key | {"position": position, "serial": serial} for position, serial in enumerate(serials)]
        db.execute(batch_groups.insert(), members)
        count_use(db, serials)


def count_use(db: sa.Connection, serials: Sequence[int]) -> None:
    if serials:
        use = groups.update().where(groups.c.serial == sa.bindparam("used")).values(uses=groups.c.uses + 1)
        db.execute(use, [{"used": serial} for serial in serials])


def count_unread(db: sa.Connection, table: str) -> int:
    return db.scalar(sa.select(sa.func.count()).select_from(groups).filter_by(table_name=table, uses=0)) or 0


def acknowledged(db: sa.Connection, reader: str) -> int:
    return db.scalar(sa.select(readers.c.acknowledged).filter_by(name=reader)) or 0


def acknowledge(db: sa.Connection, reader: str, number: int) -> None:
    if number > acknowledged(db, reader):
        db.execute(readers.delete().filter_by(name=reader))
        db.execute(readers.insert(), {"name": reader, "acknowledged": number})


def batch_hyperparameters(db: sa.Connection, reader: str, number: int) -> dict[str, float] | None:
    """None if the batch is not recorded yet."""
    return db.scalar(sa.select(batches.c.hyperparameters).filter_by(reader=reader, number=number))


def batch_members(db: sa.Connection, reader: str, number: int) -> list[tuple[int, str]]:
    """The serial and id of each group, in order."""
    query = sa.select(groups.c.serial, groups.c.id).join_from(batch_groups, groups)
    query = query.where(batch_groups.c.reader == reader, batch_groups.c.number == number)
    return [(serial, group_id) for serial, group_id in db.execute(query.order_by(batch_groups.c.position))]


def add_dead_letter(db: sa.Connection, entry_id: str, reason: str, payload: bytes) -> None:
    db.execute(dead_letters.delete().filter_by(id=entry_id))  # an entry comes again if its acknowledgement was lost
    row = {
        "id": entry_id,
        "reason": reason.replace("\0", ""),
        "payload": payload[:_DEAD_LETTER_BYTES],
        "received_at": time.time(),
    }
    db.execute(dead_letters.insert(), row)
    newest = sa.select(dead_letters.c.id).order_by(dead_letters.c.received_at.desc()).limit(_DEAD_LETTERS_KEPT)
    db.execute(dead_letters.delete().where(dead_letters.c.id.not_in(newest)))

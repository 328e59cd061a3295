"""The tables as clients use them. Each method is one transaction; none blocks or touches a socket."""

from collections.abc import Sequence

from tercet import wire
from tercet.config import BufferOnlyConfig, Config
from tercet_buffer import holds, retention, tables
from tercet_buffer.admission import Admission
from tercet_buffer.sampling import Sampler
from tercet_buffer.store import Store


class OutOfRangeError(Exception):
    """A batch number that the reader cannot ask for."""


class ClientTables:
    def __init__(self, config: Config | BufferOnlyConfig, store: Store, admission: Admission) -> None:
        self._config, self._store, self._admission = config.buffer, store, admission
        self._trimmed_at = -1
        with store.writing() as db:
            holds.extend_all(db)

    def write(self, payloads: Sequence[bytes]) -> int | None:
        """How many groups were new; None, with nothing stored, if a table is full."""
        decoded = []
        for index, payload in enumerate(payloads):
            try:
                decoded.append(self._admission.decode(payload))
            except wire.MalformedError as error:
                raise wire.MalformedError(f"group {index}: {error}") from None
        if capacity := self._config.capacity:
            with self._store.reading() as db:
                new = {group.table for group in decoded if not tables.find_group(db, group.table, group.id)}
                if any(tables.count_unread(db, table) >= capacity for table in new):
                    return None
        with self._store.writing() as db:
            return sum(self._admission.add(db, *pair) for pair in zip(decoded, payloads, strict=True))

    def acquire(self, table: str, writer: str, ttl_s: float) -> int:
        with self._store.writing() as db:
            holds.acquire(db, table, writer, ttl_s)
            return holds.holders(db)[table]

    def release(self, table: str, writer: str) -> int:
        with self._store.writing() as db:
            holds.release(db, table, writer)
            return holds.holders(db).get(table, 0)

    def read(self, reader: str, number: int, sampler: Sampler) -> tuple[int, list[int]] | None:
        """The batch's number and serials, which are empty at the end of the data. None if it has to wait."""
        if closed := sampler.tables.keys() & self._admission.unreadable:
            raise ValueError(f"the table '{min(closed)}' belongs to the run; `tercet dump` prints what it trained on")
        if sampler.policy == "fifo" and sampler.largest_share() > (self._config.capacity or sampler.size):
            raise ValueError(
                f"a batch of {sampler.size} could never fill: `buffer.capacity` is {self._config.capacity}"
            )
        with self._store.reading() as db:
            done, last = tables.acknowledged(db, reader), tables.last_batch(db, reader)
            number = number or done + 1
            if not done < number <= last + 1:
                raise OutOfRangeError(f"the reader '{reader}' can read batches {done + 1} to {last + 1}, not {number}")
            if number <= last:
                return number, [serial for serial, _ in tables.batch_members(db, reader, number)]
            serials = sampler.pick(db, number)
        if serials:
            with self._store.writing() as db:
                tables.record_batch(db, reader, number, serials, {})
        return None if serials is None else (number, serials)

    def acknowledge(self, reader: str, number: int) -> None:
        with self._store.writing() as db:
            if number > tables.last_batch(db, reader):
                raise OutOfRangeError(f"the reader '{reader}' has no batch {number} yet")
            tables.acknowledge(db, reader, number)

    def maintain(self) -> None:
        """Call about once a second. Writes, and so wakes blocked readers, only if there is something to do."""
        self._store.check_fence()
        with self._store.reading() as db:
            expired = holds.has_expired(db)
        if expired or (self._config.retention is not None and self._trimmed_at != self._store.commits):
            with self._store.writing() as db:
                holds.release_expired(db)
                if self._config.retention is not None:
                    retention.trim(db, self._config.retention)
            self._trimmed_at = self._store.commits

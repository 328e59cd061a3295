"""The tables as clients use them. Each method is one transaction; none blocks or touches a socket."""

import itertools
from collections import Counter
from collections.abc import Sequence

from tercet.config import BufferOnlyConfig, Config
from tercet.records import wire
from tercet_buffer.db.store import Store
from tercet_buffer.run import retention
from tercet_buffer.tables import holds, stored
from tercet_buffer.tables.admission import Admission
from tercet_buffer.tables.sampling import Sampler


class OutOfRangeError(Exception):
    """A batch number that the reader cannot ask for."""


class ClientTables:
    def __init__(self, config: Config | BufferOnlyConfig, store: Store, admission: Admission) -> None:
        self._config, self._store, self._admission = config.buffer, store, admission
        self._trimmed_at = -1
        with store.writing() as db:
            holds.extend_all(db)

    def write(self, requests: Sequence[Sequence[bytes]]) -> list[int | wire.MalformedError | None]:
        """Several writes in one commit. For each, how many groups were new; or why nothing of it was stored.

        None means that a table is full.
        """
        outcomes: list[int | wire.MalformedError | None] = []
        accepted: dict[int, list[stored.Decoded]] = {}
        for number, payloads in enumerate(requests):
            try:
                decoded = [self._decode(index, payload) for index, payload in enumerate(payloads)]
                if self._has_room(decoded, [pair for each in accepted.values() for pair in each]):
                    accepted[number] = decoded
                outcomes.append(None)
            except wire.MalformedError as error:
                outcomes.append(error)
        if accepted:
            with self._store.writing() as db:
                are_new = iter(self._admission.add(db, [pair for each in accepted.values() for pair in each]))
            for number, decoded in accepted.items():
                outcomes[number] = sum(itertools.islice(are_new, len(decoded)))
        return outcomes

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
            done, last = stored.acknowledged(db, reader), stored.last_batch(db, reader)
            number = number or done + 1
            if not done < number <= last + 1:
                raise OutOfRangeError(f"the reader '{reader}' can read batches {done + 1} to {last + 1}, not {number}")
            if number <= last:
                return number, [serial for serial, _ in stored.batch_members(db, reader, number)]
            serials = sampler.pick(db, number)
        if serials:
            with self._store.writing() as db:
                stored.record_batch(db, reader, number, serials, {})
        return None if serials is None else (number, serials)

    def acknowledge(self, reader: str, number: int) -> None:
        with self._store.writing() as db:
            if number > stored.last_batch(db, reader):
                raise OutOfRangeError(f"the reader '{reader}' has no batch {number} yet")
            stored.acknowledge(db, reader, number)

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

    def _decode(self, index: int, payload: bytes) -> stored.Decoded:
        try:
            self._admission.check_unassigned(group := self._admission.decode(payload))
        except wire.MalformedError as error:
            raise wire.MalformedError(f"group {index}: {error}") from None
        return group, payload

    def _has_room(self, decoded: Sequence[stored.Decoded], ahead: Sequence[stored.Decoded]) -> bool:
        if not (capacity := self._config.capacity):
            return True
        with self._store.reading() as db:
            known, coming = (
                stored.find_ids(db, [group for group, _ in decoded]),
                Counter(each.table for each, _ in ahead),
            )
            growing = {group.table for group, _ in decoded if (group.table, group.id) not in known}
            return all(stored.count_unread(db, table) + coming[table] < capacity for table in growing)

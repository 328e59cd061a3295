"""The tables as clients use them. Each method is one transaction; none blocks or touches a socket."""

import itertools
import time
from collections import Counter
from collections.abc import Sequence

from tercet.config import BufferOnlyConfig, Config
from tercet.images.files import digests_in
from tercet.records import wire
from tercet_buffer.db import images
from tercet_buffer.db.store import Store
from tercet_buffer.run import assignments, retention
from tercet_buffer.tables import holds, stored
from tercet_buffer.tables.admission import Admission
from tercet_buffer.tables.sampling import Sampler

IMAGE_GRACE_S = 60.0  # for which an image that nothing names is kept


class OutOfRangeError(Exception):
    """A batch number that the reader cannot ask for."""


class ClientTables:
    def __init__(self, config: Config | BufferOnlyConfig, store: Store, admission: Admission) -> None:
        self._config, self._store, self._admission = config.buffer, store, admission
        self._trimmed_at = -1  # the store's count of commits after the last trim
        self._started_at = time.time()
        with store.writing() as db:
            holds.extend_all(db)

    def write(self, requests: Sequence[Sequence[bytes]]) -> list[int | wire.MalformedError | None]:
        """Store several writes in one commit.

        Returns for each how many groups were new, or the error that refused it whole, or None if a table is full.
        """
        outcomes: list[int | wire.MalformedError | None] = []
        accepted: list[stored.Decoded] = []
        sizes: dict[int, int] = {}  # of the accepted requests, by their number
        for number, payloads in enumerate(requests):
            try:
                decoded = [self._decode(index, payload) for index, payload in enumerate(payloads)]
                if self._has_room(decoded, accepted):
                    accepted += decoded
                    sizes[number] = len(decoded)
                outcomes.append(None)
            except wire.MalformedError as error:
                outcomes.append(error)
        if sizes:
            with self._store.writing() as db:
                are_new = iter(self._admission.add(db, accepted))
            for number, size in sizes.items():
                outcomes[number] = sum(itertools.islice(are_new, size))
        return outcomes

    def put_image(self, digest: str, data: bytes) -> bool:
        """Store a file that has been checked, or without `data` renew one. Returns whether it is stored."""
        with self._store.writing() as db:
            if not data:
                return images.renew(db, digest)
            images.add(db, {digest: data})
            return True

    def acquire(self, table: str, writer: str, ttl_s: float) -> int:
        """Take or renew a writer's hold on a table. Returns how many hold it."""
        with self._store.writing() as db:
            holds.acquire(db, table, writer, ttl_s)
            return holds.holders(db)[table]

    def release(self, table: str, writer: str) -> int:
        """End a writer's hold on a table. Returns how many still hold it."""
        with self._store.writing() as db:
            holds.release(db, table, writer)
            return holds.holders(db).get(table, 0)

    def read(self, reader: str, number: int, sampler: Sampler) -> tuple[int, list[int]] | None:
        """Find or make a reader's batch. Number 0 asks for the first that it has not acknowledged.

        Returns the batch's number and serials, which are empty at the end of the data; or None if it has to wait.
        """
        if closed := sampler.tables.keys() & self._admission.roles.unreadable:
            raise ValueError(f"the table '{min(closed)}' belongs to the run; `tercet dump` prints what it trained on")
        capacity = self._config.capacity
        if sampler.policy == "fifo" and sampler.largest_share() > (capacity or sampler.size):
            raise ValueError(f"a batch of {sampler.size} could never fill: `buffer.capacity` is {capacity}")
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
        """Release expired holds, apply `buffer.retention`, and delete unused images. Call it about once a second.

        It writes, and so wakes blocked readers, only if there is something to do.
        """
        self._store.check_fence()
        with self._store.reading() as db:
            expired = holds.has_expired(db)
        may_have_surplus = self._config.retention is not None and self._trimmed_at != self._store.commits
        if expired or may_have_surplus:
            with self._store.writing() as db:
                holds.release_expired(db)
                if self._config.retention is not None:
                    retention.trim(db, self._config.retention)
            self._trimmed_at = self._store.commits
        self._sweep_images()

    def _sweep_images(self) -> None:
        """Delete the images that nothing names, unless work that is under way may yet name them."""
        horizon = time.time() - IMAGE_GRACE_S
        if horizon < self._started_at:  # a writer may have waited for this buffer to start
            return
        with self._store.reading() as db:
            candidates = images.touched_before(db, horizon)
            if candidates and (leased_at := assignments.oldest_lease_time(db)):
                candidates = images.touched_before(db, min(horizon, leased_at - IMAGE_GRACE_S))
        if candidates:
            with self._store.writing() as db:
                images.sweep(db, candidates)

    def _decode(self, index: int, payload: bytes) -> stored.Decoded:
        try:
            group = self._admission.decode(payload)
            self._admission.check_unassigned(group)
            if digests_in([group]):
                with self._store.reading() as db:
                    self._admission.check_images(db, group)
        except wire.MalformedError as error:
            raise wire.MalformedError(f"group {index}: {error}") from None
        return group, payload

    def _has_room(self, decoded: Sequence[stored.Decoded], ahead: Sequence[stored.Decoded]) -> bool:
        """Whether every table that a write would add to is below its capacity, once the groups `ahead` are in."""
        capacity = self._config.capacity
        if not capacity:
            return True
        coming = Counter(group.table for group, _ in ahead)
        with self._store.reading() as db:
            known = stored.find_ids(db, [group for group, _ in decoded])
            growing = {group.table for group, _ in decoded if (group.table, group.id) not in known}
            return all(stored.count_unread(db, table) + coming[table] < capacity for table in growing)

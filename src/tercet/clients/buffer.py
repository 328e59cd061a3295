"""Write to the buffer's tables and read batches from them. Nothing here imports torch."""

import asyncio
import contextlib
import dataclasses
import threading
import time
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, Literal, Self, TypeVar

import grpc

from tercet.errors import TercetError
from tercet.images import files
from tercet.net import rpc
from tercet.net.service import SerialThread
from tercet.records import wire
from tercet.records.experience import Batch, Experience, Group
from tercet.v1 import tables_pb2 as pb
from tercet.v1.tables_pb2_grpc import TableServiceStub

T = TypeVar("T")
Writable = Experience | Group | Iterable[Experience | Group]

_POLICIES = {"fifo": pb.POLICY_FIFO, "replay": pb.POLICY_REPLAY, "priority": pb.POLICY_PRIORITY}
_RECONNECT_S = 30.0
_RETRY_PAUSE_S = 0.1
_RENEWALS_A_HOLD = 3  # so that a hold outlasts a renewal that is lost
_DEFAULT_RENEWAL_S = 10  # if `hold_s` is 0, which leaves the time to the buffer
# A write is split into requests of at most about this size.
_REQUEST_BYTES = 8 << 20
_REQUEST_GROUPS = 1000


class EndOfDataError(TercetError):
    """Every writer has released the reader's tables, and nothing in them is unread."""


class _Connection:
    """A channel to the buffer's table service, whose failures become Python's own exceptions."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.channel = rpc.blocking_channel(address)
        self.stub = TableServiceStub(self.channel)

    def call(self, method: Callable[..., T], request: Any, blocks_s: float = 0) -> T:
        """Make a call that may block for `blocks_s`. Each is safe to repeat, so it rides out a buffer's restart."""
        deadline = time.monotonic() + blocks_s + _RECONNECT_S
        while True:
            try:
                return method(request, timeout=blocks_s + _RECONNECT_S, wait_for_ready=True)
            except grpc.RpcError as error:
                code, details = error.code(), error.details()
                if code in (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.OUT_OF_RANGE):
                    raise ValueError(details) from None
                if code == grpc.StatusCode.UNAUTHENTICATED:
                    raise PermissionError(details) from None
                if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
                    raise TimeoutError(details) from None
                if code not in rpc.TRANSIENT or time.monotonic() > deadline:
                    raise ConnectionError(f"The buffer at {self.address} did not answer: {details}") from None
                time.sleep(_RETRY_PAUSE_S)


def _waits(timeout_s: float, longest_s: float = 30.0) -> Iterator[float]:
    """Split a long wait into short ones, and yield their lengths. There is always at least one."""
    deadline = time.monotonic() + timeout_s
    yield min(timeout_s, longest_s)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest_s)


class BufferWriter:
    """Writes to one table. As a context manager it holds the table, which keeps readers from seeing its end."""

    def __init__(self, address: str, table: str, *, hold_s: float = 30.0) -> None:
        """Connect to a buffer. A hold is renewed in the background, and expires `hold_s` after this process dies."""
        self._connection = _Connection(address)
        self._table = table
        self._hold = pb.AcquireRequest(table=table, writer=uuid.uuid4().hex, ttl_s=hold_s)
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def acquire(self) -> int:
        """Hold the table, so that its readers wait for more data. Returns how many writers hold it."""
        holders = self._connection.call(self._connection.stub.Acquire, self._hold).holders
        if not self._renewer:
            self._released.clear()
            self._renewer = threading.Thread(target=self._renew, daemon=True)
            self._renewer.start()
        return holders

    def release(self) -> int:
        """Give up the hold on the table. Returns how many writers still hold it."""
        if self._renewer:
            self._released.set()
            self._renewer.join()
            self._renewer = None
        request = pb.ReleaseRequest(table=self._table, writer=self._hold.writer)
        return self._connection.call(self._connection.stub.Release, request).holders

    def write(self, data: Writable, *, timeout_s: float = 600.0) -> int:
        """Store groups, and return how many were new once they are on disk. A lone experience is a group of one.

        Raises ValueError for malformed data, and TimeoutError if the table stays full. Many groups go in several
        requests, and those before a failure stay stored; writing a Group again does not store it twice.
        """
        items = [data] if isinstance(data, Experience | Group) else data
        stored = 0
        payloads: list[bytes] = []
        images: dict[str, bytes] = {}
        size = 0
        for item in items:
            group = self._as_group(item)
            payloads.append(self._encode(group))
            its_images = files.files_in([group])
            images |= its_images
            size += len(payloads[-1]) + sum(map(len, its_images.values()))
            if size >= _REQUEST_BYTES or len(payloads) == _REQUEST_GROUPS:
                stored += self._send(payloads, images, timeout_s)
                payloads, images = [], {}
                size = 0
        if payloads:
            stored += self._send(payloads, images, timeout_s)
        return stored

    def close(self) -> None:
        """Release the table if it is held, and disconnect."""
        try:
            if self._renewer:
                self.release()
        finally:
            self._connection.channel.close()

    def __enter__(self) -> Self:
        self.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _as_group(self, item: Experience | Group) -> Group:
        if not isinstance(item, Experience | Group):
            raise TypeError(f"write() takes Experience and Group objects, not a {type(item).__name__}")
        return item if isinstance(item, Group) else Group([item])

    def _encode(self, group: Group) -> bytes:
        payload = wire.encode_group(dataclasses.replace(group, table=self._table))
        if len(payload) > wire.MAX_GROUP_BYTES:
            raise ValueError(f"a group has {len(payload):,} bytes; the limit is {wire.MAX_GROUP_BYTES:,}")
        return payload

    def _send(self, payloads: list[bytes], images: files.Files, timeout_s: float) -> int:
        for wait_s in _waits(timeout_s):
            self._put_images(images)  # before each try, since an image that no group names is soon deleted
            with contextlib.suppress(TimeoutError):
                request = pb.WriteRequest(groups=payloads, timeout_s=wait_s)
                return self._connection.call(self._connection.stub.Write, request, wait_s).stored
        raise TimeoutError(f"The table '{self._table}' stayed full for {timeout_s:g} s.")

    def _put_images(self, images: files.Files) -> None:
        put = partial(self._connection.call, self._connection.stub.PutImage)
        for digest, data in images.items():
            if not put(pb.PutImageRequest(digest=digest)).is_stored:
                put(pb.PutImageRequest(digest=digest, data=data))

    def _renew(self) -> None:
        interval_s = self._hold.ttl_s / _RENEWALS_A_HOLD or _DEFAULT_RENEWAL_S
        while not self._released.wait(interval_s):
            with contextlib.suppress(ConnectionError):  # the next write reports it
                self._connection.call(self._connection.stub.Acquire, self._hold)


class BufferReader:
    """Reads numbered batches. A new reader with the same `name` first gets those that were not acknowledged."""

    def __init__(
        self,
        address: str,
        tables: str | Mapping[str, float],
        *,
        name: str,
        batch_size: int = 1,
        policy: Literal["fifo", "replay", "priority"] = "fifo",
        max_uses: int | None = None,
    ) -> None:
        """Connect to a buffer. `tables` is one name, or names with their shares of a batch."""
        if policy not in _POLICIES:
            raise ValueError(f"policy should be one of {', '.join(_POLICIES)}, not {policy!r}")
        self._connection = _Connection(address)
        shares = {tables: 1.0} if isinstance(tables, str) else tables
        self._request = partial(
            pb.ReadRequest, reader=name, tables=shares, policy=_POLICIES[policy], max_uses=max_uses or 0
        )
        self._name, self._batch_size = name, batch_size
        self._next_number = 0

    def read(self, size: int | None = None, *, timeout_s: float = 600.0) -> Batch:
        """The next batch. Raises TimeoutError if there is no full one yet, and EndOfDataError if none will come."""
        for wait_s in _waits(timeout_s):
            if batch := self._fetch(size, wait_s):
                return self._take(batch)
        raise TimeoutError(f"No full batch came in {timeout_s:g} s.")

    def acknowledge(self, batch: Batch) -> None:
        """Tell the buffer that this batch and all before it are done with, so that they are not sent again."""
        request = pb.AcknowledgeRequest(reader=self._name, number=batch.number)
        self._connection.call(self._connection.stub.Acknowledge, request)

    def __iter__(self) -> Iterator[Batch]:
        """Batches until the end of the data. Each is acknowledged when the loop comes back for the next."""
        with contextlib.suppress(EndOfDataError):
            while True:
                batch = self.read()
                yield batch
                self.acknowledge(batch)

    def close(self) -> None:
        self._connection.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch(self, size: int | None, wait_s: float) -> Batch | None:
        """Get the next batch, or None if the wait runs out. Until `_take` is called, the same one comes again."""
        if size is None:
            size = self._batch_size
        request = self._request(number=self._next_number, size=size, timeout_s=wait_s)
        parts = self._connection.call(self._read_parts, request, wait_s)
        first = parts[0]
        if first.outcome == pb.OUTCOME_END_OF_DATA:
            raise EndOfDataError("The data has ended.")
        if first.outcome == pb.OUTCOME_TIMED_OUT:
            return None
        groups = [wire.decode_group(payload) for part in parts for payload in part.groups]
        get = partial(self._connection.call, self._connection.stub.GetImage)
        if digests := files.digests_in(groups):
            files.attach(groups, {digest: get(pb.GetImageRequest(digest=digest)).data for digest in digests})
        return Batch(first.number, groups)

    def _read_parts(self, request: pb.ReadRequest, **options: Any) -> list[pb.ReadResponse]:
        """Read a batch's stream to its end, so that a failure half way through repeats the whole call."""
        return list(self._connection.stub.Read(request, **options))

    def _take(self, batch: Batch) -> Batch:
        """Move on past a batch that has reached the caller."""
        self._next_number = batch.number + 1
        return batch


class AsyncBufferWriter:
    """BufferWriter, for asyncio."""

    def __init__(self, address: str, table: str, *, hold_s: float = 30.0) -> None:
        self._writer = BufferWriter(address, table, hold_s=hold_s)
        self._thread = SerialThread("writer")

    async def acquire(self) -> int:
        return await self._thread(self._writer.acquire)

    async def release(self) -> int:
        return await self._thread(self._writer.release)

    async def write(self, data: Writable, *, timeout_s: float = 600.0) -> int:
        return await self._thread(self._writer.write, data, timeout_s=timeout_s)

    async def close(self) -> None:
        await asyncio.to_thread(self._writer.close)  # not behind a cancelled write, which closing ends

    async def __aenter__(self) -> Self:
        await self.acquire()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


class AsyncBufferReader:
    """BufferReader, for asyncio. A read that is cancelled loses nothing."""

    def __init__(
        self,
        address: str,
        tables: str | Mapping[str, float],
        *,
        name: str,
        batch_size: int = 1,
        policy: Literal["fifo", "replay", "priority"] = "fifo",
        max_uses: int | None = None,
    ) -> None:
        self._reader = BufferReader(address, tables, name=name, batch_size=batch_size, policy=policy, max_uses=max_uses)
        self._thread = SerialThread("reader")

    async def read(self, size: int | None = None, *, timeout_s: float = 600.0) -> Batch:
        for wait_s in _waits(timeout_s, longest_s=1):  # so that a cancelled read soon frees the thread
            if batch := await self._thread(self._reader._fetch, size, wait_s):
                return self._reader._take(batch)
        raise TimeoutError(f"No full batch came in {timeout_s:g} s.")

    async def acknowledge(self, batch: Batch) -> None:
        await self._thread(self._reader.acknowledge, batch)

    async def __aiter__(self) -> AsyncIterator[Batch]:
        with contextlib.suppress(EndOfDataError):
            while True:
                batch = await self.read()
                yield batch
                await self.acknowledge(batch)

    async def close(self) -> None:
        self._reader.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

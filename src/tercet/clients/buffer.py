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
_REQUEST_BYTES = 8 << 20
_REQUEST_GROUPS = 1000


class EndOfDataError(TercetError):
    """Every writer has released the reader's tables, and nothing in them is unread."""


class _Connection:
    def __init__(self, address: str) -> None:
        self.address, self.channel = address, rpc.blocking_channel(address)
        self.stub = TableServiceStub(self.channel)

    def call(self, method: Callable[..., T], request: Any, blocks_s: float = 0) -> T:
        """Every call is safe to repeat, so a restart of the buffer is ridden out."""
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
                time.sleep(0.1)


def _waits(timeout_s: float, longest_s: float = 30.0) -> Iterator[float]:
    """A long wait as several short ones. There is always at least one."""
    deadline = time.monotonic() + timeout_s
    yield min(timeout_s, longest_s)
    while (left := deadline - time.monotonic()) > 0:
        yield min(left, longest_s)


class BufferWriter:
    """Writes to one table. As a context manager it holds the table, which keeps readers from seeing its end."""

    def __init__(self, address: str, table: str, *, hold_s: float = 30.0) -> None:
        """A hold is renewed in the background, and expires `hold_s` after this process dies."""
        self._connection, self._table = _Connection(address), table
        self._hold = pb.AcquireRequest(table=table, writer=uuid.uuid4().hex, ttl_s=hold_s)
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def acquire(self) -> int:
        """Returns how many writers hold the table."""
        holders = self._connection.call(self._connection.stub.Acquire, self._hold).holders
        if not self._renewer:
            self._released.clear()
            self._renewer = threading.Thread(target=self._renew, daemon=True)
            self._renewer.start()
        return holders

    def release(self) -> int:
        """Returns how many writers still hold the table."""
        if self._renewer:
            self._released.set()
            self._renewer.join()
            self._renewer = None
        request = pb.ReleaseRequest(table=self._table, writer=self._hold.writer)
        return self._connection.call(self._connection.stub.Release, request).holders

    def write(self, data: Writable, *, timeout_s: float = 600.0) -> int:
        """Returns, once they are on disk, how many groups were new. A lone experience is a group of one.

        Raises ValueError for malformed data, and TimeoutError if the table stays full. Many groups go in several
        requests, and those before a failure stay stored; writing a Group again does not store it twice.
        """
        payloads: list[bytes] = []
        stored = size = 0
        for item in [data] if isinstance(data, Experience | Group) else data:
            if not isinstance(item, Experience | Group):
                raise TypeError(f"write() takes Experience and Group objects, not a {type(item).__name__}")
            group = item if isinstance(item, Group) else Group([item])
            payloads.append(wire.encode_group(dataclasses.replace(group, table=self._table)))
            if len(payloads[-1]) > wire.MAX_GROUP_BYTES:
                raise ValueError(f"a group has {len(payloads[-1]):,} bytes; the limit is {wire.MAX_GROUP_BYTES:,}")
            size += len(payloads[-1])
            if size >= _REQUEST_BYTES or len(payloads) == _REQUEST_GROUPS:
                stored, payloads, size = stored + self._send(payloads, timeout_s), [], 0
        return stored + (self._send(payloads, timeout_s) if payloads else 0)

    def close(self) -> None:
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

    def _send(self, payloads: list[bytes], timeout_s: float) -> int:
        for wait_s in _waits(timeout_s):
            with contextlib.suppress(TimeoutError):
                request = pb.WriteRequest(groups=payloads, timeout_s=wait_s)
                return self._connection.call(self._connection.stub.Write, request, wait_s).stored
        raise TimeoutError(f"The table '{self._table}' stayed full for {timeout_s:g} s.")

    def _renew(self) -> None:
        while not self._released.wait(self._hold.ttl_s / 3 or 10):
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
        """`tables` is one name, or names with their shares of a batch."""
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
        """Be done with this batch and all before it."""
        request = pb.AcknowledgeRequest(reader=self._name, number=batch.number)
        self._connection.call(self._connection.stub.Acknowledge, request)

    def __iter__(self) -> Iterator[Batch]:
        """Batches until the end of the data. Each is acknowledged when the loop comes back for the next."""
        with contextlib.suppress(EndOfDataError):
            while True:
                yield (batch := self.read())
                self.acknowledge(batch)

    def close(self) -> None:
        self._connection.channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch(self, size: int | None, wait_s: float) -> Batch | None:
        """Does not move on, so a batch that its caller never got is fetched again."""
        request = self._request(
            number=self._next_number, size=self._batch_size if size is None else size, timeout_s=wait_s
        )
        parts = self._connection.call(lambda *a, **k: list(self._connection.stub.Read(*a, **k)), request, wait_s)
        if parts[0].outcome == pb.OUTCOME_END_OF_DATA:
            raise EndOfDataError("The data has ended.")
        if parts[0].outcome == pb.OUTCOME_TIMED_OUT:
            return None
        return Batch(parts[0].number, [wire.decode_group(payload) for part in parts for payload in part.groups])

    def _take(self, batch: Batch) -> Batch:
        self._next_number = batch.number + 1
        return batch


class AsyncBufferWriter:
    """BufferWriter, for asyncio."""

    def __init__(self, address: str, table: str, *, hold_s: float = 30.0) -> None:
        self._writer, self._thread = BufferWriter(address, table, hold_s=hold_s), SerialThread("writer")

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
                yield (batch := await self.read())
                await self.acknowledge(batch)

    async def close(self) -> None:
        self._reader.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

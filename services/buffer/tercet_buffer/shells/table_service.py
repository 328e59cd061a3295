"""A gRPC shell over the tables: it checks requests, and does the waiting."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from functools import partial

import grpc

from tercet.config.base import MAX_STEPS
from tercet.images import pictures
from tercet.images.sources import DIGEST
from tercet.net import rpc
from tercet.records import counts, wire
from tercet.v1 import tables_pb2 as pb
from tercet.v1 import tables_pb2_grpc
from tercet_buffer.calls import Calls
from tercet_buffer.client_tables import ClientTables
from tercet_buffer.db import images
from tercet_buffer.run.status import count_tables
from tercet_buffer.shells.group_commit import GroupCommit
from tercet_buffer.shells.refusals import as_status
from tercet_buffer.tables import stored
from tercet_buffer.tables.sampling import Order, Sampler

MAX_GROUPS = 10_000
MAX_WRITE_VALUES = 1 << 24  # in all of a write's groups together
MAX_WRITE_OBJECTS = 1 << 21
MAX_TABLES = 64
MAX_WAIT_S = 3600
MAX_NAME = 200
MIN_HOLD_S = 0.1
DEFAULT_HOLD_S = 30
MIN_SHARE, MAX_SHARE = 1e-9, 1e9
_MESSAGE_BYTES = 1 << 20
_UNCOUNTED_BYTES = MAX_WRITE_OBJECTS  # a value takes a byte at least, so a smaller write is within both limits
_POLICIES: dict[int, Order] = {
    pb.POLICY_UNSPECIFIED: "fifo",
    pb.POLICY_FIFO: "fifo",
    pb.POLICY_REPLAY: "replay",
    pb.POLICY_PRIORITY: "priority",
}


class TableService(tables_pb2_grpc.TableServiceServicer):
    def __init__(self, client_tables: ClientTables, calls: Calls) -> None:
        self._tables, self._calls = client_tables, calls
        self._writes = GroupCommit(client_tables, calls)

    async def Write(self, request: pb.WriteRequest, context: rpc.Context) -> pb.WriteResponse:
        async with as_status(context):
            _within(len(request.groups), 0, MAX_GROUPS, "the number of groups")
            _within(request.timeout_s, 0, MAX_WAIT_S, "timeout_s")
            payloads = list(request.groups)
            if sum(map(len, payloads)) > _UNCOUNTED_BYTES:
                await asyncio.to_thread(_check_totals, payloads)
            new_groups = await self._writes.write(payloads, request.timeout_s)
        if new_groups is None:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the table has `buffer.capacity` unread groups")
        return pb.WriteResponse(stored=new_groups)

    async def Acquire(self, request: pb.AcquireRequest, context: rpc.Context) -> pb.AcquireResponse:
        async with as_status(context):
            table, writer = _name(request.table, "table"), _name(request.writer, "writer")
            ttl_s = request.ttl_s or DEFAULT_HOLD_S
            _within(ttl_s, MIN_HOLD_S, MAX_WAIT_S, "ttl_s")
            return pb.AcquireResponse(holders=await self._calls.run(self._tables.acquire, table, writer, ttl_s))

    async def Release(self, request: pb.ReleaseRequest, context: rpc.Context) -> pb.ReleaseResponse:
        async with as_status(context):
            table, writer = _name(request.table, "table"), _name(request.writer, "writer")
            return pb.ReleaseResponse(holders=await self._calls.run(self._tables.release, table, writer))

    async def Read(self, request: pb.ReadRequest, context: rpc.Context) -> AsyncIterator[pb.ReadResponse]:
        async with as_status(context):
            reader, sampler = _reader(request.reader), _sampler(request)
            _within(request.timeout_s, 0, MAX_WAIT_S, "timeout_s")
            attempt = partial(self._tables.read, reader, request.number, sampler)
            found = await self._calls.retry(attempt, request.timeout_s)
        if found is None:
            yield pb.ReadResponse(outcome=pb.OUTCOME_TIMED_OUT)
            return
        number, serials = found
        if not serials:
            yield pb.ReadResponse(outcome=pb.OUTCOME_END_OF_DATA)
        while serials:
            payloads = await self._calls.read(stored.load_payloads, serials, _MESSAGE_BYTES)
            serials = serials[len(payloads) :]
            if not payloads:
                await context.abort(grpc.StatusCode.OUT_OF_RANGE, "the batch was acknowledged and deleted meanwhile")
            yield pb.ReadResponse(outcome=pb.OUTCOME_BATCH, number=number, groups=payloads)

    async def Acknowledge(self, request: pb.AcknowledgeRequest, context: rpc.Context) -> pb.AcknowledgeResponse:
        async with as_status(context):
            await self._calls.run(self._tables.acknowledge, _reader(request.reader), request.number)
        return pb.AcknowledgeResponse()

    async def ListTables(self, request: pb.ListTablesRequest, context: rpc.Context) -> pb.ListTablesResponse:
        return pb.ListTablesResponse(tables=await self._calls.read(count_tables))

    async def PutImage(self, request: pb.PutImageRequest, context: rpc.Context) -> pb.PutImageResponse:
        async with as_status(context):
            digest, data = _digest(request.digest), request.data
            if data:
                await asyncio.to_thread(_check_image, digest, data)
            return pb.PutImageResponse(is_stored=await self._calls.run(self._tables.put_image, digest, data))

    async def GetImage(self, request: pb.GetImageRequest, context: rpc.Context) -> pb.GetImageResponse:
        async with as_status(context):
            data = await self._calls.read(images.load, _digest(request.digest))
        if data is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the ledger has no image {request.digest}")
        return pb.GetImageResponse(data=data)


def _digest(text: str) -> str:
    if not DIGEST.fullmatch(text):
        raise ValueError("an image's digest should be its SHA-256, as 64 hexadecimal digits in lower case")
    return text


def _check_image(digest: str, data: bytes) -> None:
    try:
        found = pictures.Picture.of(data).digest
    except pictures.ImageError as error:
        raise ValueError(str(error)) from None
    if found != digest:
        raise ValueError(f"the image's SHA-256 is {found}, and not {digest}")


def _check_totals(payloads: Sequence[bytes]) -> None:
    """Raise if a write's groups hold too much, alone or together."""
    total = counts.Counts(0, 0)
    for index, payload in enumerate(payloads):
        try:
            found = wire.check_limits(payload)
        except wire.MalformedError as error:
            raise wire.MalformedError(f"group {index}: {error}") from None
        total = counts.Counts(total.values + found.values, total.objects + found.objects)
        if total.values > MAX_WRITE_VALUES or total.objects > MAX_WRITE_OBJECTS:
            raise ValueError(
                f"a write may hold {MAX_WRITE_VALUES:,} values, and {MAX_WRITE_OBJECTS:,} maps and lists. "
                "Send its groups in several writes"
            )


def _sampler(request: pb.ReadRequest) -> Sampler:
    _within(request.size, 1, MAX_GROUPS, "size")
    _within(request.max_uses, 0, MAX_STEPS, "max_uses")
    _within(len(request.tables), 1, MAX_TABLES, "the number of tables")
    for table, share in request.tables.items():
        _name(table, "table")
        _within(share, MIN_SHARE, MAX_SHARE, f"the share of '{table}'")
    if request.policy not in _POLICIES:
        raise ValueError(f"there is no policy {request.policy}")
    return Sampler(dict(request.tables), request.size, _POLICIES[request.policy], request.max_uses or None)


def _reader(name: str) -> str:
    if name == stored.TRAINER:
        raise ValueError(f"the reader name '{name}' is reserved for the run's trainer")
    return _name(name, "reader")


def _name(name: str, what: str) -> str:
    """Return a name, if it is one that can be stored."""
    if not 1 <= len(name) <= MAX_NAME or "\0" in name:
        raise ValueError(f"a {what}'s name should have 1 to {MAX_NAME} characters, none of them NUL")
    return name


def _within(value: float, low: float, high: float, what: str) -> None:
    if not low <= value <= high:
        raise ValueError(f"{what} is {value}, but should be from {low:g} to {high:g}")

"""Read the buffer's batches from Redis, in order, whatever is restarted meanwhile."""

import asyncio
import logging
from collections import deque
from typing import TYPE_CHECKING

import redis

from tercet.net import rpc, streams
from tercet.records import wire
from tercet.records.experience import Batch
from tercet.v1.buffer_pb2 import SendBatchesRequest

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

log = logging.getLogger(__name__)

_READ_ENTRIES = 64
_RETRY_S = 0.2


class _GapError(Exception):
    """The stream does not continue where the reader is."""


class BatchReader:
    """Reads batches from a stream that the buffer fills on request: for each batch a header, and then its groups.

    Acknowledging an entry only frees the stream's window: a batch stays in SQL and can be asked for again.
    """

    def __init__(self, buffer: "BufferServiceAsyncStub", redis_url: str, epoch: int, steps: int) -> None:
        self._buffer = buffer
        self._epoch = epoch
        self._redis = streams.connect(redis_url)
        self._stream = ""  # its key in Redis; empty until one has been asked for
        self._next_number = 0  # of the batch that the stream continues with
        self._taken: deque[streams.Fields] = deque()  # entries that are read but not yet used
        self.steps = steps  # the run's length, as the buffer last gave it

    async def read(self, number: int) -> Batch | None:
        """Wait for a batch, or return None if the run ends before it. The buffer's stall time-out bounds the wait."""
        while number <= self.steps:
            try:
                return await self._read(number)
            except (_GapError, wire.MalformedError, redis.RedisError) as error:
                log.info("Asking for batch %d on a fresh stream: %s", number, error)
                self._leave_stream()
                await asyncio.sleep(_RETRY_S)
        return None

    def _leave_stream(self) -> None:
        self._stream = ""
        self._taken.clear()

    async def _read(self, number: int) -> Batch:
        if number != self._next_number:  # the trainer has gone to a checkpoint
            self._leave_stream()
        self._next_number = number + 1
        if not self._stream:
            self._stream = await self._request(number)
        header = wire.unpack(await self._next(number, b"batch"))
        if header.get("number") != number or not {"groups", "hyperparameters"} <= header.keys():
            raise _GapError(f"it holds batch {header.get('number')}")
        groups = []
        for expected_id in header["groups"]:
            group = wire.decode_group(await self._next(number, b"group"))
            if group.id != expected_id:
                raise _GapError(f"it holds the group {group.id} in place of {expected_id}")
            groups.append(group)
        return Batch(number, groups, header["hyperparameters"])

    async def _next(self, number: int, field: bytes) -> bytes:
        """Wait for the stream's next entry, which belongs to batch `number`, and return its `field`."""
        while not self._taken:
            entries = await streams.read(self._redis, self._stream, _READ_ENTRIES)
            if entries:
                await streams.acknowledge(self._redis, self._stream, list(entries))
                self._taken.extend(entries.values())
            else:
                fed_stream = await self._request(number)
                if fed_stream != self._stream or number > self.steps:
                    raise _GapError("the buffer no longer feeds it")
        fields = self._taken.popleft()
        if field not in fields:
            raise _GapError(f"its next entry is not a {field.decode()}")
        return fields[field]

    async def _request(self, number: int) -> str:
        """Ask for the batches from `number` on. Returns the stream that the buffer feeds, and updates `steps`."""
        request = SendBatchesRequest(epoch=self._epoch, number=number, stream=self._stream)
        sending = await rpc.call_buffer(self._buffer.SendBatches, request)
        self.steps = sending.steps
        return sending.stream

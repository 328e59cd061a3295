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


class _GapError(Exception):
    """The stream does not continue where the reader is."""


class BatchReader:
    """Acknowledging an entry only frees the stream's window: a batch stays in SQL and can be asked for again."""

    def __init__(self, buffer: "BufferServiceAsyncStub", redis_url: str, epoch: int, steps: int) -> None:
        self._buffer, self._epoch = buffer, epoch
        self._redis = streams.connect(redis_url)
        self._stream, self._next_number = "", 0
        self._taken: deque[streams.Fields] = deque()
        self.steps = steps

    async def read(self, number: int) -> Batch | None:
        """Blocks until the batch is whole; None if the run ends before it. The buffer's stall time-out bounds this."""
        while number <= self.steps:
            try:
                return await self._read(number)
            except (_GapError, wire.MalformedError, redis.RedisError) as error:
                log.info("Asking for batch %d on a fresh stream: %s", number, error)
                self._stream = ""
                self._taken.clear()
                await asyncio.sleep(0.2)
        return None

    async def _read(self, number: int) -> Batch:
        if number != self._next_number:  # the trainer has gone to a checkpoint
            self._stream = ""
            self._taken.clear()
        self._next_number = number + 1
        self._stream = self._stream or await self._request(number)
        header = wire.unpack(await self._next(number, b"batch"))
        if header.get("number") != number or not {"groups", "hyperparameters"} <= header.keys():
            raise _GapError(f"it holds batch {header.get('number')}")
        groups = []
        for expected in header["groups"]:
            groups.append(wire.decode_group(await self._next(number, b"group")))
            if groups[-1].id != expected:
                raise _GapError(f"it holds the group {groups[-1].id} in place of {expected}")
        return Batch(number, groups, header["hyperparameters"])

    async def _next(self, number: int, field: bytes) -> bytes:
        while not self._taken:
            if entries := await streams.read(self._redis, self._stream, _READ_ENTRIES):
                await streams.acknowledge(self._redis, self._stream, list(entries))
                self._taken.extend(entries.values())
            elif await self._request(number) != self._stream or number > self.steps:
                raise _GapError("the buffer no longer feeds it")
        if field not in (fields := self._taken.popleft()):
            raise _GapError(f"its next entry is not a {field.decode()}")
        return fields[field]

    async def _request(self, number: int) -> str:
        request = SendBatchesRequest(epoch=self._epoch, number=number, stream=self._stream)
        sending = await rpc.call_buffer(self._buffer.SendBatches, request)
        self.steps = sending.steps
        return sending.stream

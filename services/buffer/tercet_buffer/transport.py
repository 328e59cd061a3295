"""The buffer's ends of the two Redis streams."""

import asyncio
import contextlib
import itertools
import logging
import time
import uuid

import redis
import redis.asyncio

from tercet.errors import TercetError
from tercet.net import rpc, streams
from tercet.records import wire
from tercet_buffer.calls import Calls
from tercet_buffer.run.ledger import Ledger
from tercet_buffer.tables import stored

log = logging.getLogger(__name__)

READ_ENTRIES = 64
BATCH_WINDOW = 128  # entries that the trainer has not acknowledged
_GROUPS_AT_ONCE = 64
_BYTES_AT_ONCE = 8 << 20
_FIRST_PAUSE_S = 0.002
_LONGEST_PAUSE_S = 0.25
_BATCH_STREAMS = "tercet:batches:"


async def take_in(client: redis.asyncio.Redis, calls: Calls, ledger: Ledger) -> None:
    """Move the experience stream's entries into the ledger, for ever.

    An entry is acknowledged only once it is committed. After a crash, those that were read but not acknowledged, which
    Redis calls pending, come first.
    """
    last_contact = time.monotonic()
    while True:
        try:
            await streams.ensure_group(client, streams.EXPERIENCES)
            await client.delete(streams.RUN_ENDED)
            pending = True
            while True:
                entries = await streams.read(client, streams.EXPERIENCES, READ_ENTRIES, pending=pending)
                last_contact = time.monotonic()
                if entries:
                    await calls.run(ledger.receive, entries)
                    await streams.acknowledge(client, streams.EXPERIENCES, list(entries))
                else:
                    # When idle, it looks at the pending ones again: a replaced buffer may have read some more.
                    pending = not pending
        except redis.RedisError as error:
            if time.monotonic() - last_contact > rpc.RECONNECT_TIMEOUT_S:
                raise TercetError(f"Waited {rpc.RECONNECT_TIMEOUT_S} s for Redis: {error}") from None
            log.info("Waiting for Redis: %s", error)
            await asyncio.sleep(_LONGEST_PAUSE_S)


class BatchSender:
    """Sends the trainer its batches, on one stream at a time.

    It never repairs a stream: the reader sees the gap and asks for a fresh one.
    """

    def __init__(self, client: redis.asyncio.Redis, calls: Calls) -> None:
        self._client, self._calls = client, calls
        self._stream = ""
        self._feeding: asyncio.Task[None] | None = None

    async def send_from(self, number: int, current: str) -> str:
        """Start a stream at batch `number`, unless the trainer's `current` one is still fed. Returns its name."""
        if self._feeding and not self._feeding.done() and current == self._stream:
            return current
        if self._feeding:
            self._feeding.cancel()
        self._stream = stream = f"{_BATCH_STREAMS}{uuid.uuid4().hex}"
        with contextlib.suppress(redis.RedisError):
            async for abandoned in self._client.scan_iter(f"{_BATCH_STREAMS}*", count=1000):
                await self._client.delete(abandoned)
            await streams.ensure_group(self._client, stream)
            self._feeding = asyncio.create_task(self._feed(stream, number))
        return stream

    async def _feed(self, stream: str, first: int) -> None:
        with contextlib.suppress(redis.RedisError):
            for number in itertools.count(first):
                await self._send_batch(stream, number)

    async def _send_batch(self, stream: str, number: int) -> None:
        """Wait until a batch is recorded, then send its header and its groups."""
        hyperparameters = await self._hyperparameters_once_recorded(number)
        members = await self._calls.read(stored.batch_members, stored.TRAINER, number)
        header = {"number": number, "groups": [name for _, name in members], "hyperparameters": hyperparameters}
        await self._add(stream, {b"batch": wire.pack(header)})
        serials = [serial for serial, _ in members]
        while serials:
            payloads = await self._calls.read(stored.load_payloads, serials[:_GROUPS_AT_ONCE], _BYTES_AT_ONCE)
            if not payloads:  # they have been deleted
                return
            await self._add(stream, *({b"group": payload} for payload in payloads))
            serials = serials[len(payloads) :]

    async def _hyperparameters_once_recorded(self, number: int) -> dict[str, float]:
        while True:
            change = self._calls.next_change
            hyperparameters = await self._calls.read(stored.batch_hyperparameters, stored.TRAINER, number)
            if hyperparameters is not None:
                return hyperparameters
            await change.wait()

    async def _add(self, stream: str, *entries: streams.Fields) -> None:
        """Add entries once there is room, however long that takes. A trainer that never reads stalls the run."""
        pause = _FIRST_PAUSE_S
        while await self._client.xlen(stream) + len(entries) > BATCH_WINDOW:
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        pipeline = self._client.pipeline(transaction=False)
        for fields in entries:
            pipeline.xadd(stream, fields)  # type: ignore[arg-type]
        await pipeline.execute()

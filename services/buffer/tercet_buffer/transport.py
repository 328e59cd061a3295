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
BATCH_WINDOW = 128
_SENT, _SENT_BYTES = 64, 8 << 20  # at once
_BATCH_STREAMS = "tercet:batches:"


async def take_in(client: redis.asyncio.Redis, calls: Calls, ledger: Ledger) -> None:
    """Commit to SQL, and only then acknowledge. After a crash, what was read but not acknowledged comes first."""
    last_contact = time.monotonic()
    while True:
        try:
            await streams.ensure_group(client, streams.EXPERIENCES)
            await client.delete(streams.RUN_ENDED)
            pending = True
            while True:
                entries = await streams.read(client, streams.EXPERIENCES, READ_ENTRIES, pending=pending)
                # Also look when idle: a replaced buffer may have read entries that it could not commit.
                last_contact, pending = time.monotonic(), pending == bool(entries)
                if entries:
                    await calls.run(ledger.receive, entries)
                    await streams.acknowledge(client, streams.EXPERIENCES, list(entries))
        except redis.RedisError as error:
            if time.monotonic() - last_contact > rpc.RECONNECT_TIMEOUT_S:
                raise TercetError(f"Waited {rpc.RECONNECT_TIMEOUT_S} s for Redis: {error}") from None
            log.info("Waiting for Redis: %s", error)
            await asyncio.sleep(0.25)


class BatchSender:
    """Feeds one stream at a time. It never repairs one: the reader sees the gap and asks for a fresh stream."""

    def __init__(self, client: redis.asyncio.Redis, calls: Calls) -> None:
        self._client, self._calls = client, calls
        self._stream = ""
        self._feeding: asyncio.Task[None] | None = None

    async def send_from(self, number: int, current: str) -> str:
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
        calls = self._calls
        with contextlib.suppress(redis.RedisError):
            for number in itertools.count(first):
                while True:
                    change = calls.next_change
                    if (settings := await calls.read(stored.batch_hyperparameters, stored.TRAINER, number)) is not None:
                        break
                    await change.wait()
                members = await calls.read(stored.batch_members, stored.TRAINER, number)
                header = {"number": number, "groups": [name for _, name in members], "hyperparameters": settings}
                await self._add(stream, {b"batch": wire.pack(header)})
                serials = [serial for serial, _ in members]
                while serials and (payloads := await calls.read(stored.load_payloads, serials[:_SENT], _SENT_BYTES)):
                    await self._add(stream, *({b"group": payload} for payload in payloads))
                    serials = serials[len(payloads) :]

    async def _add(self, stream: str, *entries: streams.Fields) -> None:
        """Waits however long a step takes. A trainer that never reads again trips the stall time-out."""
        pause = 0.002
        while await self._client.xlen(stream) + len(entries) > BATCH_WINDOW:
            await asyncio.sleep(pause)
            pause = min(2 * pause, 0.25)
        pipeline = self._client.pipeline(transaction=False)
        for fields in entries:
            pipeline.xadd(stream, fields)  # type: ignore[arg-type]
        await pipeline.execute()

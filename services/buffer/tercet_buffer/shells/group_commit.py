"""Writes that arrive while one is being committed share the next commit, and its wait for the disk."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tercet.net.service import wait
from tercet_buffer.calls import Calls
from tercet_buffer.client_tables import ClientTables

# A commit takes no more writes once it has this much.
_MAX_BYTES = 32 << 20
_MAX_GROUPS = 10_000


class _Write(NamedTuple):
    payloads: list[bytes]
    answer: asyncio.Future[int | None]


class GroupCommit:
    def __init__(self, tables: ClientTables, calls: Calls) -> None:
        self._tables, self._calls = tables, calls
        self._waiting: deque[_Write] = deque()
        self._committing: asyncio.Task[None] | None = None

    async def write(self, payloads: Sequence[bytes], timeout_s: float) -> int | None:
        """Store groups, and return how many were new; or None if a table stayed full for `timeout_s`."""
        deadline = time.monotonic() + timeout_s
        while True:
            change = self._calls.next_change
            write = _Write(list(payloads), asyncio.get_running_loop().create_future())
            self._waiting.append(write)
            if not self._committing or self._committing.done():
                self._committing = asyncio.create_task(self._commit_all())
            stored = await write.answer
            if stored is not None or time.monotonic() >= deadline:
                return stored
            await wait(change, deadline - time.monotonic())

    async def _commit_all(self) -> None:
        while self._waiting:
            writes = self._take_for_one_commit()
            outcomes: Sequence[int | Exception | None]
            try:
                outcomes = await self._calls.run(self._tables.write, [write.payloads for write in writes])
            except Exception as error:  # raised again in each caller
                outcomes = [error] * len(writes)
            for write, outcome in zip(writes, outcomes, strict=True):
                if write.answer.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    write.answer.set_exception(outcome)
                else:
                    write.answer.set_result(outcome)

    def _take_for_one_commit(self) -> list[_Write]:
        writes = []
        size = groups = 0
        while self._waiting and size < _MAX_BYTES and groups < _MAX_GROUPS:
            write = self._waiting.popleft()
            writes.append(write)
            size += sum(len(payload) for payload in write.payloads)
            groups += len(write.payloads)
        return writes

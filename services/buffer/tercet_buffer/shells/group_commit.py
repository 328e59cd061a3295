"""Writes that arrive while one is being committed share the next commit, and its wait for the disk."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence

from tercet.net.service import wait
from tercet_buffer.calls import Calls
from tercet_buffer.client_tables import ClientTables

_MAX_BYTES = 32 << 20
_MAX_GROUPS = 10_000


class GroupCommit:
    def __init__(self, tables: ClientTables, calls: Calls) -> None:
        self._tables, self._calls = tables, calls
        self._waiting: deque[tuple[list[bytes], asyncio.Future[int | None]]] = deque()
        self._committing: asyncio.Task[None] | None = None

    async def write(self, payloads: Sequence[bytes], timeout_s: float) -> int | None:
        """How many groups were new; None if a table stayed full."""
        deadline = time.monotonic() + timeout_s
        while True:
            change, answer = self._calls.next_change, asyncio.get_running_loop().create_future()
            self._waiting.append((list(payloads), answer))
            if not self._committing or self._committing.done():
                self._committing = asyncio.create_task(self._commit_all())
            if (stored := await answer) is not None or time.monotonic() >= deadline:
                return stored
            await wait(change, deadline - time.monotonic())

    async def _commit_all(self) -> None:
        while self._waiting:
            taken, size, count = [], 0, 0
            while self._waiting and size < _MAX_BYTES and count < _MAX_GROUPS:
                taken.append(write := self._waiting.popleft())
                size, count = size + sum(map(len, write[0])), count + len(write[0])
            outcomes: Sequence[int | Exception | None]
            try:
                outcomes = await self._calls.run(self._tables.write, [payloads for payloads, _ in taken])
            except Exception as error:  # raised again in each caller
                outcomes = [error] * len(taken)
            for (_, answer), outcome in zip(taken, outcomes, strict=True):
                if not answer.cancelled():
                    answer.set_exception(outcome) if isinstance(outcome, Exception) else answer.set_result(outcome)

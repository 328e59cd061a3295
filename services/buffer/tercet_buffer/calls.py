"""Reach the ledger from the event loop, and wait for it to change."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from tercet.errors import ReplacedError
from tercet.net.service import SerialThread, wait
from tercet.records.wire import MalformedError
from tercet_buffer.db.store import Store

P = ParamSpec("P")
T = TypeVar("T")

# The errors that are the caller's, and so do not end the buffer.
BAD_INPUT = (ValueError, MalformedError, sa.exc.DataError)


class Calls:
    """Runs all SQL on one thread, in the order that it was asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = SerialThread("ledger")
        self._announced = store.commits
        # Take this before looking at the ledger, then wait on it: a change in between is not missed.
        self.next_change = asyncio.Event()
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def read(self, query: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a function with a connection for reading."""

        def in_transaction() -> T:
            with self._store.reading() as db:
                return query(db, *args, **kwargs)

        return await self.run(in_transaction)

    async def run(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call a method on the ledger's thread.

        A call that fails in storage ends the buffer, whose memory may no longer match the database.
        """
        try:
            return await self._thread(method, *args, **kwargs)
        except BAD_INPUT:
            raise
        except (sa.exc.SQLAlchemyError, OSError, ReplacedError) as error:
            cause = await self._thread(self._replacement) or error
            if not self._broken.done():
                self._broken.set_exception(cause)
            # Never answer: a client then sees a buffer that has gone away, and tries again on the next one.
            await asyncio.Event().wait()
            raise
        finally:
            self._announce_commits()

    async def retry(self, attempt: Callable[[], T | None], timeout_s: float) -> T | None:
        """Try again after each change in the database, until the attempt gives something or time is up."""
        deadline = time.monotonic() + timeout_s
        while True:
            change = self.next_change
            result = await self.run(attempt)
            if result is not None or time.monotonic() >= deadline:
                return result
            await wait(change, deadline - time.monotonic())

    async def until_broken(self) -> None:
        """Wait until a call fails in storage, and raise its error."""
        await self._broken

    def _announce_commits(self) -> None:
        if self._announced != self._store.commits:
            self._announced = self._store.commits
            self.next_change.set()
            self.next_change = asyncio.Event()

    def _replacement(self) -> ReplacedError | None:
        """The error to end with if a newer buffer has taken over.

        A buffer that froze in a transaction first notices only that the server has cut it off.
        """
        with contextlib.suppress(sa.exc.SQLAlchemyError):
            try:
                self._store.check_fence()
            except ReplacedError as error:
                return error
        return None

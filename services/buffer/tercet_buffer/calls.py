"""Reach the ledger from the event loop, and wait for it to change."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import sqlalchemy as sa

from tercet.errors import TercetError
from tercet.service import SerialThread
from tercet_buffer.store import Store

P = ParamSpec("P")
T = TypeVar("T")


class Calls:
    """All SQL runs on one thread, in the order that it was asked for."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._thread = SerialThread("ledger")
        self._announced = store.commits
        # Take this before looking at the ledger, then wait on it: a change in between is not missed.
        self.next_change = asyncio.Event()
        self._broken: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def read(self, query: Callable[Concatenate[sa.Connection, P], T], *args: P.args, **kwargs: P.kwargs) -> T:
        def in_transaction() -> T:
            with self._store.reading() as db:
                return query(db, *args, **kwargs)

        return await self.run(in_transaction)

    async def run(self, method: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """A call that fails in storage ends the buffer, whose memory may no longer match the database."""
        try:
            return await self._thread(method, *args, **kwargs)
        except (sa.exc.SQLAlchemyError, OSError, TercetError) as error:
            if not self._broken.done():
                self._broken.set_exception(error)
            raise
        finally:
            if self._announced != self._store.commits:
                self._announced = self._store.commits
                changed, self.next_change = self.next_change, asyncio.Event()
                changed.set()

    async def until_broken(self) -> None:
        await self._broken


async def wait(event: asyncio.Event, timeout_s: float) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(event.wait(), timeout_s)

"""Reach the ledger from the event loop, and wait for it to change."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import Concatenate, ParamSpec, TypeVar

import grpc
import sqlalchemy as sa

from tercet.errors import ReplacedError, first_line
from tercet.net import rpc
from tercet.net.service import SerialThread, wait
from tercet.records.wire import MalformedError
from tercet_buffer.client_tables import OutOfRangeError
from tercet_buffer.db.store import Store
from tercet_buffer.run.ledger import StaleTrainerError

P = ParamSpec("P")
T = TypeVar("T")

_BAD_INPUT = (ValueError, MalformedError, sa.exc.DataError)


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
        except _BAD_INPUT:
            raise
        except (sa.exc.SQLAlchemyError, OSError, ReplacedError) as error:
            cause = await self._thread(self._replacement) or error
            if not self._broken.done():
                self._broken.set_exception(cause)
            # Never answer: a client then sees a buffer that has gone away, and tries again on the next one.
            await asyncio.Event().wait()
            raise
        finally:
            if self._announced != self._store.commits:
                self._announced = self._store.commits
                changed, self.next_change = self.next_change, asyncio.Event()
                changed.set()

    async def retry(self, attempt: Callable[[], T | None], timeout_s: float) -> T | None:
        """Try again after each change in the database, until the attempt gives something or time is up."""
        deadline = time.monotonic() + timeout_s
        while True:
            change = self.next_change
            if (result := await self.run(attempt)) is not None or time.monotonic() >= deadline:
                return result
            await wait(change, deadline - time.monotonic())

    def _replacement(self) -> ReplacedError | None:
        """A buffer that froze in a transaction first notices only that the server has cut it off."""
        with contextlib.suppress(sa.exc.SQLAlchemyError):
            try:
                self._store.check_fence()
            except ReplacedError as error:
                return error
        return None

    async def until_broken(self) -> None:
        await self._broken


@contextlib.asynccontextmanager
async def as_status(context: rpc.Context) -> AsyncIterator[None]:
    """Answer a caller's mistake with its gRPC status."""
    try:
        yield
    except StaleTrainerError as error:
        await context.abort(grpc.StatusCode.ABORTED, str(error))
    except OutOfRangeError as error:
        await context.abort(grpc.StatusCode.OUT_OF_RANGE, str(error))
    except rpc.RefusedError as error:
        await context.abort(error.code, str(error))
    except _BAD_INPUT as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, first_line(error)[:1000])

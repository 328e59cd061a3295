"""The buffer's process: the tables and, if the config describes a run, its ledger."""

import asyncio
import contextlib
import importlib
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

import redis
import redis.asyncio

from tercet import run_folder
from tercet.config import BufferOnlyConfig, Config, save_config
from tercet.errors import TercetError
from tercet.net import rpc, streams
from tercet.net.service import Addresses, until_first_ends, wait
from tercet.v1.buffer_pb2 import RUN_STATE_FAILED, RUN_STATE_RUNNING
from tercet.v1.buffer_pb2_grpc import add_BufferServiceServicer_to_server
from tercet.v1.episodes_pb2_grpc import add_EpisodeServiceServicer_to_server
from tercet.v1.tables_pb2_grpc import add_TableServiceServicer_to_server
from tercet_buffer.calls import Calls
from tercet_buffer.client_tables import ClientTables
from tercet_buffer.db.store import Store
from tercet_buffer.monitors.feeding import Monitors
from tercet_buffer.run import plans
from tercet_buffer.run.ledger import Ledger
from tercet_buffer.serve.served import ServedEpisodes
from tercet_buffer.shells.episode_service import EpisodeService
from tercet_buffer.shells.run_service import RunService
from tercet_buffer.shells.table_service import TableService
from tercet_buffer.transport import BatchSender, take_in

log = logging.getLogger(__name__)

# After the end the buffer keeps answering for this long, so that every service learns of it.
LINGER_S = 10
# The notice of the end is renewed every second, and so does not outlast this buffer to mislead the next run.
_NOTICE_TTL_S = 3


class Buffer:
    """Creating it takes over the database. `run` serves until the run ends, or for ever if there is none."""

    def __init__(self, config: Config | BufferOnlyConfig, addresses: Addresses) -> None:
        self._config, self._addresses = config, addresses
        # On PostgreSQL a new buffer fences off the old one. On SQLite a frozen one could hold the file for ever.
        self._lock = None if config.buffer.url else run_folder.lock(config.run_dir, "buffer")
        config.run_dir.mkdir(parents=True, exist_ok=True)
        self._store = Store(config, patience_s=rpc.RECONNECT_TIMEOUT_S)
        self._admission = plans.admission_for(config)
        self._store.take_over()
        self._tables = ClientTables(config, self._store, self._admission)
        self._calls = Calls(self._store)
        self._table_service = add_TableServiceServicer_to_server, TableService(self._tables, self._calls)

    async def run(self, *, stop_redis: bool) -> None:
        if isinstance(self._config, Config):
            await self._serve_run(self._config, stop_redis=stop_redis)
            return
        save_config(self._config)
        async with rpc.serving(self._addresses.listen, self._table_service):
            await until_first_ends(self._maintain_tables(), self._calls.until_broken())

    async def _serve_run(self, config: Config, *, stop_redis: bool) -> None:
        plan = plans.plan_class(config)
        ledger = Ledger(config, self._store, self._admission)
        client = streams.connect(self._addresses.redis)
        save_config(config)
        monitors = Monitors(config, config.monitor.backends if plan.is_monitored else [])
        service = RunService(ledger, self._calls, BatchSender(client, self._calls), monitors)
        servicers: list[rpc.Servicer] = [(add_BufferServiceServicer_to_server, service), self._table_service]
        chores: list[Callable[[], Coroutine[Any, Any, None]]] = [self._maintain_tables]
        if config.tokenizes_in_buffer:
            chores.append(partial(self._tokenize_rows, config, ledger))
        if plan.is_served:
            episodes = EpisodeService(ServedEpisodes(config, self._store, self._admission), self._calls)
            servicers.append((add_EpisodeServiceServicer_to_server, episodes))
            chores.append(episodes.maintain)
        async with rpc.serving(self._addresses.listen, *servicers):
            await until_first_ends(
                self._until_ended(ledger),
                take_in(client, self._calls, ledger),
                self._calls.until_broken(),
                *(chore() for chore in chores),
            )
            status = await self._calls.run(ledger.status)
            await monitors.finish(failed=status.state == RUN_STATE_FAILED)
            log.info("The run has %s", f"failed: {status.detail}" if status.detail else "finished")
            await _announce_the_end(client, status.detail)
        if stop_redis:
            with contextlib.suppress(redis.RedisError):
                await client.shutdown(nosave=True)
        if status.state == RUN_STATE_FAILED:
            raise TercetError(status.detail)

    async def _until_ended(self, ledger: Ledger) -> None:
        while (await self._calls.run(ledger.status)).state == RUN_STATE_RUNNING:
            await wait(self._calls.next_change, 1)
            await self._calls.run(ledger.maintain)

    async def _tokenize_rows(self, config: Config, ledger: Ledger) -> None:
        # The import takes seconds, in which the trainer loads its model and the buffer has to answer.
        await asyncio.to_thread(importlib.import_module, "tercet_buffer.tokenizing")
        from tercet_buffer.tokenizing import tokenize_rows

        await tokenize_rows(config, self._calls, ledger)

    async def _maintain_tables(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self._calls.run(self._tables.maintain)


async def _announce_the_end(client: redis.asyncio.Redis, failure: str) -> None:
    """Linger, with a notice in Redis for the workers, which have no channel to the buffer."""
    for _ in range(LINGER_S):
        with contextlib.suppress(redis.RedisError):
            await client.set(streams.RUN_ENDED, failure, ex=_NOTICE_TTL_S)
        await asyncio.sleep(1)

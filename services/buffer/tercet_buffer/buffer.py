"""The buffer's process: the tables and, if the config describes a run, its ledger."""

import asyncio
import contextlib
import logging

import redis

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
from tercet_buffer.run.ledger import Ledger
from tercet_buffer.serve.served import ServedEpisodes
from tercet_buffer.shells.episode_service import EpisodeService
from tercet_buffer.shells.run_service import RunService
from tercet_buffer.shells.table_service import TableService
from tercet_buffer.tables.admission import Admission
from tercet_buffer.transport import BatchSender, take_in

log = logging.getLogger(__name__)

# After the end the buffer keeps answering for this long, so that every service learns of it.
LINGER_S = 10


class Buffer:
    def __init__(self, config: Config | BufferOnlyConfig, addresses: Addresses) -> None:
        self._config, self._addresses = config, addresses
        # On PostgreSQL a new buffer fences off the old one. On SQLite a frozen one could hold the file for ever.
        self._lock = None if config.buffer.url else run_folder.lock(config.run_dir, "buffer")
        config.run_dir.mkdir(parents=True, exist_ok=True)
        self._store, self._admission = Store(config, patience_s=rpc.RECONNECT_TIMEOUT_S), Admission(config)
        self._store.take_over()
        self._tables, self._calls = ClientTables(config, self._store, self._admission), Calls(self._store)
        self._table_service = add_TableServiceServicer_to_server, TableService(self._tables, self._calls)

    async def run(self, *, stop_redis: bool) -> None:
        if isinstance(self._config, Config):
            await self._serve_run(self._config, stop_redis=stop_redis)
            return
        save_config(self._config)
        async with rpc.serving(self._addresses.listen, self._table_service):
            await until_first_ends(self._maintain_tables(), self._calls.until_broken())

    async def _serve_run(self, config: Config, *, stop_redis: bool) -> None:
        ledger, client = Ledger(config, self._store, self._admission), streams.connect(self._addresses.redis)
        save_config(config)
        monitors = Monitors(config)
        service = RunService(ledger, self._calls, BatchSender(client, self._calls), monitors)
        servicers: list[rpc.Servicer] = [(add_BufferServiceServicer_to_server, service), self._table_service]
        chores = [self._maintain_tables]
        if config.mode == "serve":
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
            for _ in range(LINGER_S):
                with contextlib.suppress(redis.RedisError):
                    await client.set(streams.RUN_ENDED, status.detail, ex=3)
                await asyncio.sleep(1)
        if stop_redis:
            with contextlib.suppress(redis.RedisError):
                await client.shutdown(nosave=True)
        if status.state == RUN_STATE_FAILED:
            raise TercetError(status.detail)

    async def _until_ended(self, ledger: Ledger) -> None:
        while (await self._calls.run(ledger.status)).state == RUN_STATE_RUNNING:
            await wait(self._calls.next_change, 1)
            await self._calls.run(ledger.maintain)

    async def _maintain_tables(self) -> None:
        while True:
            await asyncio.sleep(1)
            await self._calls.run(self._tables.maintain)

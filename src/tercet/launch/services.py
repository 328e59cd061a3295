"""The process around each service."""

import asyncio
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc

from tercet import scratch
from tercet.config import load_buffer_config, load_config
from tercet.errors import DISK_FULL, EXIT_DISK_FULL, EXIT_ERROR, EXIT_REPLACED, ReplacedError
from tercet.launch.ranks import start_ranks
from tercet.net import prometheus, security, streams
from tercet.net.service import Addresses, SerialThread, lasting_cause, take_part
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.weights import shared_memory

__all__ = ["Addresses", "buffer", "explorer", "trainer", "worker"]

LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"


def buffer(path: Path, overrides: Sequence[str], addresses: Addresses, *, stop_redis: bool) -> None:
    from tercet_buffer.buffer import Buffer

    config = load_buffer_config(path, overrides)

    async def serve() -> None:
        service = Buffer(config, addresses)
        gc.freeze()  # what the imports made is no garbage, and each full collection would look through it again
        await service.run(stop_redis=stop_redis)

    with _process(addresses):
        _run(serve())


def trainer(path: Path, overrides: Sequence[str], addresses: Addresses) -> None:
    config = load_config(path, overrides)

    async def work(buffer: grpc.aio.Channel) -> None:
        await asyncio.wrap_future(imported)
        from tercet_trainer.trainer import Trainer

        await Trainer(config, addresses, BufferServiceStub(buffer)).run()

    async def follow(_: grpc.aio.Channel) -> None:
        await asyncio.wrap_future(imported)
        from tercet_trainer.follower import follow

        await SerialThread("learner")(follow, config)

    with _process(addresses):
        imported = _import_meanwhile("tercet_trainer.trainer")
        _run(take_part(addresses.buffer, follow if start_ranks(config) else work))


def explorer(path: Path, overrides: Sequence[str], addresses: Addresses) -> None:
    config = load_config(path, overrides)

    async def work(buffer: grpc.aio.Channel) -> None:
        await asyncio.wrap_future(imported)
        from tercet_explorer.explorer import Explorer

        await Explorer(config, addresses, buffer).run()

    with _process(addresses):
        imported = _import_meanwhile("tercet_explorer.explorer")
        _run(take_part(addresses.buffer, work, explorer=addresses.reachable))


def worker(path: Path, overrides: Sequence[str], addresses: Addresses) -> None:
    from tercet_explorer.worker.worker import run_worker

    config = load_config(path, overrides)
    with _process(addresses):
        run_worker(config, addresses.redis)


def _import_meanwhile(module: str) -> Future[None]:
    """It takes seconds, in which the buffer comes up; or in which the run turns out to be over already."""

    def work() -> None:
        gc.disable()  # imports make many objects and no garbage
        try:
            for name in (module, "transformers.modeling_utils"):
                importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()

    return ThreadPoolExecutor(1, "imports").submit(work)


def _run(service: Coroutine[Any, Any, None]) -> None:
    asyncio.new_event_loop().run_until_complete(service)  # asyncio.run would wait for threads on the way out


@contextmanager
def _process(addresses: Addresses) -> Iterator[None]:
    """A service has no shutdown procedure. It must survive SIGKILL anyway, so it stops by exiting at once."""
    streams.check_url(addresses.redis)
    if addresses.listen:  # now, rather than after waiting for the other services
        security.check_listening(addresses.listen.rpartition(":")[0])
    if (metrics := os.environ.get("TERCET_METRICS")) and os.environ.get("LOCAL_RANK", "0") == "0":
        prometheus.serve(metrics)
    handler = logging.StreamHandler()
    handler.setFormatter(_Indented(LOG_FORMAT))
    logging.root.addHandler(handler)
    for package in ("tercet", "tercet_buffer", "tercet_explorer", "tercet_trainer"):
        logging.getLogger(package).setLevel(logging.INFO)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: _exit(128 + number))
    try:
        yield
    except Exception as error:
        cause = lasting_cause(error)
        with suppress(OSError):  # the log may be on the disk that is full
            print(f"error: {cause}" if cause else traceback.format_exc(), file=sys.stderr)
        if isinstance(error, ReplacedError):
            _exit(EXIT_REPLACED)
        _exit(EXIT_DISK_FULL if cause == DISK_FULL else EXIT_ERROR if cause else 1)
    _exit(0)


def _exit(code: int) -> None:
    scratch.remove()
    shared_memory.remove_own()
    os._exit(code)  # a thread may be in the middle of a training step


class _Indented(logging.Formatter):
    """Continuation lines start with a tab, by which the launcher tells them from other output."""

    def format(self, record: logging.LogRecord) -> str:
        return super().format(record).replace("\n", "\n\t")

"""The process around each service: its config, its log, its signals and its exit code."""

import asyncio
import gc
import importlib
import io
import logging
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Coroutine, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import grpc

from tercet import scratch
from tercet.config import load_buffer_config, load_config
from tercet.errors import DISK_FULL, EXIT_DISK_FULL, EXIT_ERROR, EXIT_REPLACED, ReplacedError
from tercet.launch import alerts
from tercet.launch.ranks import start_ranks
from tercet.net import prometheus, security, streams
from tercet.net.service import Addresses, SerialThread, lasting_cause, take_part
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.weights import shared_memory

__all__ = ["Addresses", "buffer", "explorer", "trainer", "worker"]

_LOG_FORMAT = "%(asctime)s %(levelname)s %(message)s"
_EXIT_CRASH = 1
_EXIT_BY_SIGNAL = 128  # plus the signal's number, as a shell reports it


def buffer(path: Path, overrides: Sequence[str], addresses: Addresses, *, stop_redis: bool) -> None:
    from tercet_buffer.buffer import Buffer

    async def serve() -> None:
        service = Buffer(config, addresses)
        gc.freeze()  # what the imports made is no garbage, and each full collection would look through it again
        await service.run(stop_redis=stop_redis)

    with _service_process():
        config = load_buffer_config(path, overrides)
        _prepare_network(addresses)
        _run(serve())


def trainer(path: Path, overrides: Sequence[str], addresses: Addresses) -> None:
    async def lead(buffer: grpc.aio.Channel) -> None:
        await asyncio.wrap_future(imported)
        from tercet_trainer.trainer import Trainer

        await Trainer(config, addresses, BufferServiceStub(buffer)).run()

    async def follow(_: grpc.aio.Channel) -> None:
        await asyncio.wrap_future(imported)
        from tercet_trainer.follower import follow

        await SerialThread("learner")(follow, config)

    with _service_process():
        config = load_config(path, overrides)
        _prepare_network(addresses)
        rank = start_ranks(config.trainer.count, partial(trainer, path, overrides, addresses))
        imported = _import_in_background("tercet_trainer.trainer")
        _run(take_part(addresses.buffer, lead if rank == 0 else follow))


def explorer(path: Path, overrides: Sequence[str], addresses: Addresses) -> None:
    async def work(buffer: grpc.aio.Channel) -> None:
        await asyncio.wrap_future(imported)
        from tercet_explorer.explorer import Explorer

        await Explorer(config, addresses, buffer).run()

    with _service_process():
        config = load_config(path, overrides)
        _prepare_network(addresses)
        imported = _import_in_background("tercet_explorer.explorer")
        _run(take_part(addresses.buffer, work, explorer=addresses.reachable))


def worker(path: Path, overrides: Sequence[str], addresses: Addresses) -> None:
    from tercet_explorer.worker.worker import run_worker

    with _service_process():
        config = load_config(path, overrides)
        _prepare_network(addresses)
        run_worker(config, addresses.redis)


def _import_in_background(module: str) -> Future[None]:
    """Import a module that needs torch. In those seconds the buffer comes up, or the run turns out to be over."""

    def import_all() -> None:
        gc.disable()  # imports make many objects and no garbage
        try:
            for name in (module, "transformers.modeling_utils"):
                importlib.import_module(name)
            gc.freeze()
        finally:
            gc.enable()

    return ThreadPoolExecutor(1, "imports").submit(import_all)


def _run(service: Coroutine[Any, Any, None]) -> None:
    asyncio.new_event_loop().run_until_complete(service)  # asyncio.run would wait for threads on the way out


def _prepare_network(addresses: Addresses) -> None:
    """Refuse bad addresses now, and not after waiting for the other services. Start the Prometheus endpoint."""
    streams.check_url(addresses.redis)
    if addresses.listen:
        host = addresses.listen.rpartition(":")[0]
        security.check_listening(host)
    metrics_address = os.environ.get("TERCET_METRICS")
    if metrics_address and os.environ.get("LOCAL_RANK", "0") == "0":
        prometheus.serve(metrics_address)


@contextmanager
def _service_process() -> Iterator[None]:
    """Set the process up as a service, and end it when the block ends.

    A service has no shutdown procedure. It must survive SIGKILL anyway, so it stops by exiting at once.
    """
    # Being started by multiprocessing changes its default. Under another one, user code would leak named semaphores.
    multiprocessing.set_start_method(None, force=True)
    _start_logging()
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: _exit(_EXIT_BY_SIGNAL + number))
    try:
        yield
    except Exception as error:
        cause = lasting_cause(error)
        with suppress(OSError):  # the log may be on the disk that is full
            print(f"error: {cause}" if cause else traceback.format_exc(), file=sys.stderr)
            if cause:
                alerts.send(alerts.Alert("cause", cause))
        _exit(_exit_code(error, cause))
    _exit(0)


def _start_logging() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The process exits without flushing what user code has printed.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    text_handler = logging.StreamHandler()
    text_handler.setFormatter(logging.Formatter(_LOG_FORMAT))
    logging.root.addHandler(text_handler)
    logging.root.addHandler(alerts.WarningHandler())
    for package in ("tercet", "tercet_buffer", "tercet_explorer", "tercet_trainer"):
        logging.getLogger(package).setLevel(logging.INFO)


def _exit_code(error: Exception, cause: str | None) -> int:
    if isinstance(error, ReplacedError):
        return EXIT_REPLACED
    if cause == DISK_FULL:
        return EXIT_DISK_FULL
    return EXIT_ERROR if cause else _EXIT_CRASH


def _exit(code: int) -> NoReturn:
    scratch.remove()
    shared_memory.remove_own()
    os._exit(code)  # a thread may be in the middle of a training step

"""Start a server only while nothing else on its GPU is loading.

vLLM sizes its KV cache from how the GPU's free memory changes while it starts. Whatever another process allocates
meanwhile, it takes for its own.
"""

import asyncio
import fcntl
import logging
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

import grpc

from tercet import scratch
from tercet.config import Config
from tercet.net import rpc
from tercet.v1.buffer_pb2 import GetStatusRequest
from tercet.v1.trainer_pb2 import GetProgressRequest, GetProgressResponse
from tercet.v1.trainer_pb2_grpc import TrainerServiceStub

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

log = logging.getLogger(__name__)

POLL_S = 0.25
ABSENCE_S = 10.0  # a trainer that is being restarted answers within this; one that is not must not stop sampling
_ANSWER_S = 10.0
_IDLE = ("waiting", "done")


def may_share_with_trainer(config: Config, index: int) -> bool:
    """Whether the config puts a server on a device of the trainer's. It cannot tell if they are on separate hosts."""
    if not config.trains:
        return False
    ranks = config.trainer.count
    defaults = [f"cuda:{rank}" for rank in range(ranks)] if ranks > 1 else [config.model.device]
    trainer_gpus = {_gpu_number(device) for device in config.trainer.devices or defaults}
    server_gpus = config.rollout.vllm.devices[index] if config.rollout.vllm.devices else [0]
    return not trainer_gpus.isdisjoint(server_gpus)


def _gpu_number(device: str) -> int:
    """The 1 of `cuda:1`, or 0 for a device without a number."""
    _, _, number = device.partition(":")
    return int(number or 0)


@asynccontextmanager
async def start_lock(gpus: Iterable[str]) -> AsyncIterator[None]:
    """Wait until no other server is starting on these GPUs, also from another explorer, and keep them waiting."""
    async with AsyncExitStack() as locks:
        for gpu in sorted(set(gpus)):  # in one order, so that two servers never wait for each other
            name = f".tercet-vllm-{os.getuid()}-{quote(gpu, safe='')}.lock"
            await locks.enter_async_context(_locked(scratch.folder().parent / name))
        yield


@asynccontextmanager
async def _locked(path: Path) -> AsyncIterator[None]:
    """Hold a lock file, and remove it afterwards. The lock of a process that is killed is free at once."""
    while True:
        with path.open("a") as file:
            if _try_lock(file.fileno(), path):
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return
        await asyncio.sleep(POLL_S)


def _try_lock(descriptor: int, path: Path) -> bool:
    with suppress(BlockingIOError, FileNotFoundError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return os.path.samestat(os.fstat(descriptor), path.stat())  # its last holder may have just removed it
    return False


class _Stage(NamedTuple):
    """How far a trainer has come. While this stays the same, so does its memory, more or less."""

    epoch: int
    has_trained: bool


class TrainerWatch:
    """Follows the run's trainer while a server starts."""

    def __init__(self, buffer: "BufferServiceAsyncStub | None") -> None:
        """`buffer` is None where there is no trainer to wait for."""
        self._buffer = buffer
        self._settled: _Stage | None = None  # the trainer that was waited for; None if there was none

    async def wait_until_settled(self, timeout_s: float) -> None:
        """Wait until the trainer's memory has stopped growing, or it has been absent for a while."""
        if not self._buffer:
            return
        deadline = time.monotonic() + timeout_s
        last_seen = time.monotonic()
        earlier: GetProgressResponse | None = None
        announced = False
        while time.monotonic() < deadline:
            try:
                progress = await self._progress()
            except TimeoutError:
                continue
            self._settled = _stage_of(progress)
            if progress:
                last_seen = time.monotonic()
            if time.monotonic() - last_seen > ABSENCE_S or _has_settled(earlier, progress):
                return
            if progress and progress.activity == "loading" and not announced:
                log.info("vLLM waits for the trainer to load")
                announced = True
            earlier = progress
            await asyncio.sleep(POLL_S)
        log.warning("The trainer is still loading after %g s. vLLM starts beside it.", timeout_s)

    async def has_changed(self) -> bool:
        """Whether a trainer has come, gone, been replaced or begun the run's first step since `wait_until_settled`."""
        if not self._buffer:
            return False
        try:
            progress = await self._progress()
        except TimeoutError:
            return False
        return _stage_of(progress) != self._settled

    async def _progress(self) -> GetProgressResponse | None:
        """What the trainer is doing, or None if none is there. Raises TimeoutError if it is too busy to answer."""
        assert self._buffer
        status = await rpc.call_buffer(self._buffer.GetStatus, GetStatusRequest())
        if not status.trainer:
            return None
        async with rpc.channel(status.trainer) as channel:
            try:
                progress: GetProgressResponse = await TrainerServiceStub(channel).GetProgress(
                    GetProgressRequest(), timeout=_ANSWER_S
                )
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise TimeoutError from None
                return None
        return progress


def _stage_of(progress: GetProgressResponse | None) -> _Stage | None:
    if not progress:
        return None
    return _Stage(progress.epoch, has_trained=progress.step > 0 or progress.activity == "training")


def _has_settled(earlier: GetProgressResponse | None, now: GetProgressResponse | None) -> bool:
    """Whether the trainer stands idle, or has finished a step. Its first step allocates gradients and Adam's state."""
    if not earlier or not now or earlier.epoch != now.epoch or "loading" in (earlier.activity, now.activity):
        return False
    is_idle = earlier.activity in _IDLE and now.activity in _IDLE
    return is_idle or now.step > earlier.step

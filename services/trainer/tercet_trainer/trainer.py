"""The trainer's main loop."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import grpc
from google.protobuf.message import Message
from prometheus_client import Counter, Gauge

from tercet import folders, rpc
from tercet.chat import Chat
from tercet.config import Config
from tercet.errors import TercetError
from tercet.schedule import Schedule
from tercet.service import Addresses, SerialThread, until_first_ends
from tercet.v1 import buffer_pb2, explorer_pb2, explorer_pb2_grpc, trainer_pb2, trainer_pb2_grpc
from tercet_trainer import checkpoints, ranks
from tercet_trainer.batches import BatchReader
from tercet_trainer.follower import lead_step, start_learner
from tercet_trainer.learner import Learner
from tercet_trainer.publishing import Publisher, read_published

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

log = logging.getLogger(__name__)

_STEP = Gauge("tercet_trainer_step", "Steps applied to the weights in memory")
_SECONDS = Counter("tercet_trainer_seconds", "Time spent, by activity", ["activity"])
_FETCH_BYTES = 2 << 20  # within gRPC's default limit


class Trainer(trainer_pb2_grpc.TrainerServiceServicer):
    _learner: Learner
    _publisher: Publisher

    def __init__(self, config: Config, addresses: Addresses, buffer: "BufferServiceAsyncStub") -> None:
        self._config, self._addresses, self._buffer = config, addresses, buffer
        self._thread, self._writer = SerialThread("learner"), SerialThread("publisher")
        self._progress = trainer_pb2.GetProgressResponse(activity="loading")
        self._published = -1
        self._seconds: dict[str, float] = {}
        self._outbox: asyncio.Queue[tuple[int, dict[str, float], bool]] = asyncio.Queue()
        self._notices: asyncio.Queue[tuple[int, Sequence[str]]] = asyncio.Queue()

    async def run(self) -> None:
        _STEP.set_function(lambda: self._progress.step)
        async with rpc.serving(self._addresses.listen, (trainer_pb2_grpc.add_TrainerServiceServicer_to_server, self)):
            try:
                await until_first_ends(self._train(), self._record_steps(), self._notify_explorers())
            except Exception as error:
                # A trainer that froze and woke may have had its files pruned. It must not blame the run for that.
                if self._progress.epoch and not isinstance(error, rpc.BufferGoneError):
                    await self._check_fence()
                raise

    async def GetProgress(
        self, request: trainer_pb2.GetProgressRequest, context: rpc.Context
    ) -> trainer_pb2.GetProgressResponse:
        return self._progress

    async def Fetch(
        self, request: trainer_pb2.FetchRequest, context: rpc.Context
    ) -> AsyncIterator[trainer_pb2.FetchResponse]:
        offset, file = request.offset, (self._config.run_dir, request.folder, request.file)
        try:
            while data := await asyncio.to_thread(read_published, *file, offset, _FETCH_BYTES):
                yield trainer_pb2.FetchResponse(data=data)
                offset += len(data)
        except LookupError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error)[:1000])

    async def _train(self) -> None:
        request = buffer_pb2.AttachTrainerRequest(address=self._addresses.reachable)
        run = await rpc.call_buffer(self._buffer.AttachTrainer, request)
        schedule = Schedule(self._config, run.steps)
        self._progress.epoch, self._published = run.epoch, run.version if run.HasField("version") else -1
        self._progress.step = step = checkpointed = await self._thread(self._load, run)
        log.info("Training from step %d under epoch %d", step, run.epoch)
        await self._hand_over(step, {}, publish=step == 0)

        batches = BatchReader(self._buffer, self._addresses.redis, run.epoch, run.steps)
        while True:
            with self._doing("waiting", "time/wait"):
                if not (batch := await batches.read(step + 1)):
                    break
                if self._config.takes_turns_on_gpu:
                    await self._have_the_gpu_freed()
            with self._doing("training", "time/train"):
                metrics = await self._thread(lead_step, self._learner, batch)
            self._progress.step = step = batch.number
            await self._hand_over(step, metrics, publish=schedule.publishes(step))
            if step % self._config.checkpoint.every == 0:
                await self._checkpoint(checkpointed := step)

        await self._hand_over(step, {}, publish=True)
        if checkpointed != step:
            await self._checkpoint(step)
        await self._write_final(step)
        await asyncio.Event().wait()  # the last evaluation may still be running

    async def _write_final(self, step: int) -> None:
        await self._outbox.join()
        await self._thread(self._stage)
        staged = await self._writer(self._publisher.write_final, step)
        await self._check_fence()
        await self._thread(folders.move, staged, self._config.run_dir / folders.FINAL)
        request = buffer_pb2.RecordFinalRequest(epoch=self._progress.epoch, step=step)
        await rpc.call_buffer(self._buffer.RecordFinal, request)
        self._progress.activity = "done"

    async def _check_fence(self) -> None:
        """Raises if a newer trainer has attached."""
        request = buffer_pb2.RecordFinalRequest(epoch=self._progress.epoch, dry_run=True)
        await rpc.call_buffer(self._buffer.RecordFinal, request)

    def _load(self, run: buffer_pb2.AttachTrainerResponse) -> int:
        config = self._config
        started = run.HasField("version")
        chat = Chat(config, config.run_dir / folders.TOKENIZER if started else config.model.path)
        if (teacher := config.algorithm.teacher) and not chat.shares_tokens_with(Chat(config, teacher)):
            raise TercetError(f"algorithm.teacher: {teacher} gives token ids other meanings than the model does.")
        self._learner = start_learner(config)
        self._publisher = Publisher(config, run.epoch, self._learner.policy.staged, chat)
        return checkpoints.restore(self._learner.policy, config.run_dir, run.checkpoints)

    def _stage(self) -> None:
        ranks.order("stage")
        self._learner.policy.stage()

    async def _hand_over(self, step: int, metrics: dict[str, float], *, publish: bool) -> None:
        """Have a step recorded, and its weights published, while the next one is trained."""
        publish = publish and step > self._published  # replay publishes nothing again
        with self._doing("publishing", "time/sync"):
            await self._outbox.join()
            if publish:
                await self._thread(self._stage)
                self._published = step
        seconds, self._seconds = self._seconds, {}
        times = seconds | {"time/step": sum(seconds.values()), "time/end": time.time()}
        self._outbox.put_nowait((step, metrics and metrics | times, publish))

    async def _record_steps(self) -> None:
        while True:
            step, metrics, publish = await self._outbox.get()
            request = buffer_pb2.RecordStepRequest(epoch=self._progress.epoch, step=step, metrics=metrics)
            if publish:
                started = time.perf_counter()
                version, sizes = await self._writer(self._publisher.publish, step)
                request.version_folder, request.version_checksum = version.folder, version.checksum
                request.metrics.update(metrics and sizes | {"time/publish": time.perf_counter() - started})
            recorded = await rpc.call_buffer(self._buffer.RecordStep, request)
            if publish:
                self._notices.put_nowait((step, recorded.explorers))
            await self._prune(recorded.keep)
            self._outbox.task_done()

    async def _checkpoint(self, step: int) -> None:
        with self._doing("checkpointing", "time/checkpoint"):
            await self._outbox.join()  # replay could not publish a version from before its checkpoint
            epoch, policy = self._progress.epoch, self._learner.policy
            checkpoint = await self._thread(checkpoints.write, policy, self._config.run_dir, step, epoch)
            request = buffer_pb2.RecordCheckpointRequest(epoch=epoch, checkpoint=checkpoint)
            await self._prune((await rpc.call_buffer(self._buffer.RecordCheckpoint, request)).keep)

    async def _prune(self, keep: Sequence[str]) -> None:
        await self._writer(folders.prune, self._config.run_dir, keep, self._progress.epoch)

    async def _have_the_gpu_freed(self) -> None:
        status = await rpc.call_buffer(self._buffer.GetStatus, buffer_pb2.GetStatusRequest())
        request, patience_s = explorer_pb2.SleepRequest(), self._config.stall_timeout_s
        await asyncio.gather(*(_tell(address, "Sleep", request, patience_s) for address in status.explorers))

    async def _notify_explorers(self) -> None:
        """Beside the training loop, so that a dead explorer does not hold it up."""
        while True:
            version, explorers = await self._notices.get()
            notice = explorer_pb2.NotifyRequest(version=version)
            await asyncio.gather(*(_tell(address, "Notify", notice, 1) for address in explorers))

    @contextmanager
    def _doing(self, activity: str, metric: str) -> Iterator[None]:
        self._progress.activity = activity
        started = time.perf_counter()
        yield
        _SECONDS.labels(activity).inc(time.perf_counter() - started)
        self._seconds[metric] = self._seconds.get(metric, 0.0) + time.perf_counter() - started


async def _tell(address: str, method: str, request: Message, timeout_s: float) -> None:
    """An explorer that does not answer has gone, or will find out by itself."""
    async with rpc.channel(address) as channel:
        try:
            await getattr(explorer_pb2_grpc.ExplorerServiceStub(channel), method)(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            log.info("The explorer at %s missed a call to %s: %s", address, method, error.details())

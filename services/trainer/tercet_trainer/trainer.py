"""The trainer's main loop."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import grpc
import torch

from tercet import folders, rpc
from tercet.chat import Chat
from tercet.config import Config
from tercet.errors import TercetError
from tercet.models.loading import share_threads
from tercet.schedule import Schedule
from tercet.service import Addresses, SerialThread, until_first_ends
from tercet.v1 import buffer_pb2, explorer_pb2, explorer_pb2_grpc, trainer_pb2, trainer_pb2_grpc
from tercet_trainer.batches import BatchReader
from tercet_trainer.learner import Learner
from tercet_trainer.policy import load_base
from tercet_trainer.snapshots import Snapshots

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

log = logging.getLogger(__name__)


class Trainer(trainer_pb2_grpc.TrainerServiceServicer):
    _learner: Learner
    _snapshots: Snapshots

    def __init__(self, config: Config, addresses: Addresses, buffer: "BufferServiceAsyncStub") -> None:
        self._config, self._addresses, self._buffer = config, addresses, buffer
        self._thread = SerialThread("learner")
        self._progress = trainer_pb2.GetProgressResponse(activity="loading")
        self._published = -1
        self._seconds: dict[str, float] = {}
        self._notices: asyncio.Queue[tuple[int, Sequence[str]]] = asyncio.Queue()

    async def run(self) -> None:
        async with rpc.serving(self._addresses.listen, (trainer_pb2_grpc.add_TrainerServiceServicer_to_server, self)):
            try:
                await until_first_ends(self._train(), self._notify_explorers())
            except Exception as error:
                # A trainer that froze and woke may have had its files pruned. It must not blame the run for that.
                if self._progress.epoch and not isinstance(error, rpc.BufferGoneError):
                    await self._check_fence()
                raise

    async def GetProgress(
        self, request: trainer_pb2.GetProgressRequest, context: rpc.Context
    ) -> trainer_pb2.GetProgressResponse:
        return self._progress

    async def _train(self) -> None:
        run = await rpc.call_buffer(self._buffer.AttachTrainer, buffer_pb2.AttachTrainerRequest())
        schedule = Schedule(self._config, run.steps)
        self._progress.epoch, self._published = run.epoch, run.version if run.HasField("version") else -1
        self._progress.step = step = checkpointed = await self._thread(self._load, run)
        log.info("Training from step %d under epoch %d", step, run.epoch)
        await self._record(step, {}, publish=step == 0)

        batches = BatchReader(self._buffer, self._addresses.redis, run.epoch, run.steps)
        while True:
            with self._doing("waiting", "time/wait"):
                if not (batch := await batches.read(step + 1)):
                    break
            with self._doing("training", "time/train"):
                metrics = await self._thread(self._learner.step, batch)
            self._progress.step = step = batch.number
            await self._record(step, metrics, publish=schedule.publishes(step))
            if step % self._config.checkpoint.every == 0:
                await self._checkpoint(checkpointed := step)

        await self._record(step, {}, publish=True)
        if checkpointed != step:
            await self._checkpoint(step)
        await self._write_final(step)
        await asyncio.Event().wait()  # the last evaluation may still be running

    async def _write_final(self, step: int) -> None:
        staged = await self._thread(self._snapshots.stage_final, step)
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
        share_threads(config, "trainer")
        torch.manual_seed(config.seed)
        started = run.HasField("version")
        chat = Chat(config, config.run_dir / folders.TOKENIZER if started else config.model.path)
        if (teacher := config.algorithm.teacher) and not chat.shares_tokens_with(Chat(config, teacher)):
            raise TercetError(f"algorithm.teacher: {teacher} gives token ids other meanings than the model does.")
        self._learner = Learner(config, load_base(config))
        self._snapshots = Snapshots(config.run_dir, run.epoch, self._learner.policy, chat)
        return self._snapshots.restore(run.checkpoints)

    async def _record(self, step: int, metrics: dict[str, float], *, publish: bool) -> None:
        publish = publish and step > self._published  # replay publishes nothing again
        with self._doing("publishing", "time/sync"):
            folder = await self._thread(self._snapshots.publish, step) if publish else ""
        seconds, self._seconds = self._seconds, {}
        request = buffer_pb2.RecordStepRequest(
            epoch=self._progress.epoch,
            step=step,
            metrics=metrics and metrics | seconds | {"time/step": sum(seconds.values())},
            version_folder=folder,
        )
        recorded = await rpc.call_buffer(self._buffer.RecordStep, request)
        if publish:
            self._published = step
            self._notices.put_nowait((step, recorded.explorers))
        with self._doing("waiting", "time/wait"):
            await self._thread(self._snapshots.prune, recorded.keep)

    async def _checkpoint(self, step: int) -> None:
        with self._doing("checkpointing", "time/checkpoint"):
            checkpoint = await self._thread(self._snapshots.checkpoint, step)
            request = buffer_pb2.RecordCheckpointRequest(epoch=self._progress.epoch, checkpoint=checkpoint)
            recorded = await rpc.call_buffer(self._buffer.RecordCheckpoint, request)
            await self._thread(self._snapshots.prune, recorded.keep)

    async def _notify_explorers(self) -> None:
        """Beside the training loop, so that a dead explorer does not hold it up."""
        while True:
            version, explorers = await self._notices.get()
            await asyncio.gather(*(_notify(address, version) for address in explorers))

    @contextmanager
    def _doing(self, activity: str, metric: str) -> Iterator[None]:
        self._progress.activity = activity
        started = time.perf_counter()
        yield
        self._seconds[metric] = self._seconds.get(metric, 0.0) + time.perf_counter() - started


async def _notify(address: str, version: int) -> None:
    async with rpc.channel(address) as channel:
        try:
            notice = explorer_pb2.NotifyRequest(version=version)
            await explorer_pb2_grpc.ExplorerServiceStub(channel).Notify(notice, timeout=1)
        except grpc.aio.AioRpcError as error:
            log.info("The explorer at %s missed the notice of version %d: %s", address, version, error.details())

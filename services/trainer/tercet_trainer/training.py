"""The trainer's main loop, for one epoch: get back to where the run stands, and train to its end."""

import asyncio
import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prometheus_client import Counter

from tercet import run_folder
from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.net import rpc
from tercet.net.service import SerialThread, until_first_ends
from tercet.records.experience import Batch, Experience
from tercet.schedule import Schedule
from tercet.v1 import buffer_pb2, trainer_pb2
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders
from tercet.weights.roads import Versions
from tercet_trainer.batches import BatchReader
from tercet_trainer.explorers import Explorers
from tercet_trainer.leader import Leader
from tercet_trainer.recorder import BegunCheckpoint, Recorder, TrainedStep
from tercet_trainer.sampler_check import SamplerCheck
from tercet_trainer.state.publishing import Publisher
from tercet_trainer.state.spacing import Spacing

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

log = logging.getLogger(__name__)

_SECONDS = Counter("tercet_trainer_seconds", "Time spent, by activity", ["activity"])


@dataclass(frozen=True)
class Loaded:
    """What the trainer loads once, and keeps from one epoch to the next."""

    thread: SerialThread  # the only one that may call `leader`
    leader: Leader
    publisher: Publisher
    spacing: Spacing
    chat: Chat


class _VersionLostError(Exception):
    """Ends the epoch. The next one starts by rebuilding what is gone."""


class Training:
    def __init__(
        self,
        config: Config,
        loaded: Loaded,
        run: buffer_pb2.AttachTrainerResponse,
        buffer: "BufferServiceAsyncStub",
        redis_url: str,
        progress: trainer_pb2.GetProgressResponse,
    ) -> None:
        self._config, self._run, self._buffer, self._progress = config, run, buffer, progress
        self._thread, self._leader, self._chat = loaded.thread, loaded.leader, loaded.chat
        self._publisher, self._spacing = loaded.publisher, loaded.spacing
        self._explorers = Explorers(buffer)
        self._batches = BatchReader(buffer, redis_url, run.epoch, run.steps)
        self._recorder = Recorder(config, buffer, self._explorers, loaded.publisher, loaded.spacing, run.epoch)
        self._check = SamplerCheck(config, run, self._explorers, self._gap_to)
        self._published = run.version if run.HasField("version") else -1
        self._checkpointed = 0
        self._seconds: dict[str, float] = {}
        self._is_recovering = True
        self._lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def run(self) -> None:
        """Train. It returns only if a version was lost, once all that it has begun is recorded."""
        await until_first_ends(self._train_until_a_loss(), self._recorder.run())

    async def is_whole(self, version: Snapshot) -> bool:
        """Check the trainer's copy of a version, and have it rebuilt if it is lost and still needed."""
        if self._is_recovering:
            return False
        is_whole = await asyncio.to_thread(Versions(self._config).is_whole, version)
        if not is_whole and version.folder in self._recorder.kept and not self._lost.done():
            log.warning("Version %d is gone or damaged. It is being rebuilt.", version.step)
            self._lost.set_result(None)
        return is_whole

    async def _train_until_a_loss(self) -> None:
        await self._recover()
        try:
            await self._train_to_the_end()
            await self._lost  # the last evaluation may still need a version
        except _VersionLostError:
            pass
        await self._recorder.join()

    async def _recover(self) -> None:
        """Publish the needed versions that are gone, and load the newest checkpoint."""
        self._publisher.forget_base()
        await self._recorder.prune_checkpoints([checkpoint.folder for checkpoint in self._run.checkpoints])
        for version in self._run.needed_versions:
            if not await asyncio.to_thread(Versions(self._config).is_whole, version):
                await self._rebuild(version.step)
        await self._go_towards(self._run.steps)
        step = self._leader.step
        log.info("Training from step %d under epoch %d", step, self._run.epoch)
        if any(checkpoint.step == step for checkpoint in self._run.checkpoints) or step == 0:
            self._checkpointed = step
        if self._published < 0:
            await self._thread(self._save_tokenizer)
        await self._hand_over({}, publish=step == 0)
        await self._recorder.steps.join()
        self._is_recovering = False

    async def _rebuild(self, version: int) -> None:
        await self._go_towards(version)
        log.info("Rebuilding version %d from step %d", version, self._leader.step)
        while self._leader.step < version and (batch := await self._batches.read(self._leader.step + 1)):
            await self._hand_over(await self._train(batch), publish=False)
        await self._hand_over({}, publish=True, is_rebuilt=True)

    async def _go_towards(self, step: int) -> None:
        before, self._progress.activity = self._leader.step, "loading"
        await self._thread(self._leader.go_towards, step, self._run.checkpoints, self._run.forgotten_batches)
        self._progress.step = self._leader.step
        if self._leader.step != before:
            self._spacing.note_start()

    async def _train_to_the_end(self) -> None:
        schedule = Schedule(self._config, self._run.steps)
        while batch := await self._next_batch():
            with self._doing("waiting", "time/wait"):
                await self._check.before_training(batch)
            metrics = await self._train(batch)
            await self._hand_over(metrics, publish=schedule.publishes(batch.number))
        last = self._leader.step  # a train-only run may have ended early
        await self._hand_over({}, publish=Schedule(self._config, last).publishes(last))
        if self._checkpointed != self._leader.step:
            await self._checkpoint(in_background=False)
        await self._write_final()

    async def _next_batch(self) -> Batch | None:
        """Wait for it, and begin a checkpoint whenever one falls due. None after the last."""
        if self._leader.step >= self._batches.steps:
            return None
        reading = asyncio.create_task(self._batches.read(self._leader.step + 1))
        outcomes: list[asyncio.Future[Any]] = [reading, self._lost]
        try:
            while True:
                if self._spacing.seconds_until_due() == 0:
                    await self._checkpoint(in_background=True)
                patience_s = self._spacing.seconds_until_due()
                with self._doing("waiting", "time/wait"):
                    timeout_s = None if patience_s == math.inf else patience_s
                    await asyncio.wait(outcomes, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
                if self._lost.done():
                    raise _VersionLostError
                if reading.done():
                    return reading.result()
        finally:
            reading.cancel()

    async def _train(self, batch: Batch) -> dict[str, float]:
        if self._config.takes_turns_on_gpu and not self._is_recovering:
            with self._doing("waiting", "time/wait"):
                await self._explorers.put_to_sleep(self._config.stall_timeout_s)
        started, held_before_s = time.monotonic(), self._leader.held_s
        with self._doing("training", "time/train"):
            metrics = await self._thread(self._leader.train, batch)
        if held_s := self._leader.held_s - held_before_s:  # that is a checkpoint's pause, and not training
            self._seconds["time/train"] -= held_s
            self._seconds["time/checkpoint"] = self._seconds.get("time/checkpoint", 0.0) + held_s
        self._progress.step = batch.number
        self._spacing.note_step(batch.number, training_s := time.monotonic() - started)
        self._check.after_training(batch, metrics, training_s)
        return metrics

    async def _gap_to(self, experiences: Sequence[Experience]) -> float:
        return await self._thread(self._leader.gap_to, experiences)

    async def _hand_over(self, metrics: dict[str, float], *, publish: bool, is_rebuilt: bool = False) -> None:
        """Have the step recorded, and its weights published, while the next one is trained."""
        step, version = self._leader.step, None
        with self._doing("publishing", "time/sync"):
            await self._recorder.steps.join()
            if is_rebuilt or (publish and step > self._published):  # replay publishes nothing again
                version = await self._thread(self._publisher.stage, self._run.epoch, is_rebuilt=is_rebuilt)
                self._published = max(step, self._published)
        seconds, self._seconds = self._seconds, {}
        if metrics:
            metrics |= seconds | {"time/step": sum(seconds.values()), "time/end": time.time()}
        self._recorder.steps.put_nowait(TrainedStep(step, metrics, version))

    async def _checkpoint(self, *, in_background: bool) -> None:
        step = self._leader.step
        with self._doing("checkpointing", "time/checkpoint"):
            await self._recorder.checkpoints.join()  # one at a time
            started_at = time.monotonic()
            name = run_folder.snapshot_name(run_folder.CHECKPOINTS, step, self._run.epoch)
            unfinished = folders.begin(self._config.run_dir / name)
            written = await self._thread(self._leader.start_checkpoint, unfinished, in_background=in_background)
        self._spacing.note_start()
        self._checkpointed = step
        begun = BegunCheckpoint(Snapshot(step=step, folder=name), unfinished, written, started_at)
        self._recorder.checkpoints.put_nowait(begun)

    async def _write_final(self) -> None:
        await self._recorder.join()
        self._progress.activity = "publishing"
        staged = await self._thread(self._stage_final)
        await check_fence(self._buffer, self._run.epoch)
        await self._thread(folders.move, staged, self._config.run_dir / run_folder.FINAL)
        request = buffer_pb2.RecordFinalRequest(epoch=self._run.epoch, step=self._leader.step)
        await rpc.call_buffer(self._buffer.RecordFinal, request)
        self._progress.activity = "done"

    def _stage_final(self) -> Path:
        """Write it among this epoch's versions, where a successor prunes it before it can become `final/`."""
        self._publisher.save_needed()
        name = run_folder.snapshot_name(run_folder.VERSIONS, self._leader.step, self._run.epoch)
        with folders.writing(path := self._config.run_dir / f"{name}.final") as folder:
            self._leader.write_weights(folder)
            self._chat.tokenizer.save_pretrained(folder)
        return path

    def _save_tokenizer(self) -> None:
        with folders.writing(self._config.run_dir / run_folder.TOKENIZER) as folder:
            self._chat.tokenizer.save_pretrained(folder)

    @contextmanager
    def _doing(self, activity: str, metric: str) -> Iterator[None]:
        self._progress.activity = activity
        started = time.perf_counter()
        yield
        _SECONDS.labels(activity).inc(time.perf_counter() - started)
        self._seconds[metric] = self._seconds.get(metric, 0.0) + time.perf_counter() - started


async def check_fence(buffer: "BufferServiceAsyncStub", epoch: int) -> None:
    """Raises if a newer trainer has attached."""
    await rpc.call_buffer(buffer.RecordFinal, buffer_pb2.RecordFinalRequest(epoch=epoch, dry_run=True))

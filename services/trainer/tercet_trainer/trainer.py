"""The trainer service: a gRPC shell around the training loop."""

import asyncio
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import grpc
from prometheus_client import Gauge

from tercet import run_folder
from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.errors import TercetError
from tercet.net import rpc
from tercet.net.service import Addresses, SerialThread
from tercet.v1 import buffer_pb2, trainer_pb2, trainer_pb2_grpc
from tercet_trainer.follower import Rank
from tercet_trainer.leader import Leader
from tercet_trainer.state.publishing import Publisher
from tercet_trainer.state.sending import read_published
from tercet_trainer.state.spacing import Spacing
from tercet_trainer.training import Loaded, Training, check_fence

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

_STEP = Gauge("tercet_trainer_step", "Steps applied to the weights in memory")
_FETCH_BYTES = 2 << 20  # within gRPC's default limit


class Trainer(trainer_pb2_grpc.TrainerServiceServicer):
    def __init__(self, config: Config, addresses: Addresses, buffer: "BufferServiceAsyncStub") -> None:
        self._config, self._addresses, self._buffer = config, addresses, buffer
        self._thread = SerialThread("learner")
        self._progress = trainer_pb2.GetProgressResponse(activity="loading")
        self._training: Training | None = None

    async def run(self) -> None:
        _STEP.set_function(lambda: self._progress.step)
        async with rpc.serving(self._addresses.listen, (trainer_pb2_grpc.add_TrainerServiceServicer_to_server, self)):
            try:
                await self._train()
            except Exception as error:
                # A trainer that froze and woke may have had its files pruned. It must not blame the run for that.
                if self._progress.epoch and not isinstance(error, rpc.BufferGoneError):
                    await check_fence(self._buffer, self._progress.epoch)
                raise

    async def GetProgress(
        self, request: trainer_pb2.GetProgressRequest, context: rpc.Context
    ) -> trainer_pb2.GetProgressResponse:
        return self._progress

    async def Fetch(
        self, request: trainer_pb2.FetchRequest, context: rpc.Context
    ) -> AsyncIterator[trainer_pb2.FetchResponse]:
        offset, file = request.offset, (self._config, request.folder, request.file)
        try:
            while data := await asyncio.to_thread(read_published, *file, offset, _FETCH_BYTES):
                yield trainer_pb2.FetchResponse(data=data)
                offset += len(data)
        except LookupError as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error)[:1000])

    async def Rebuild(self, request: trainer_pb2.RebuildRequest, context: rpc.Context) -> trainer_pb2.RebuildResponse:
        is_whole = self._training is not None and await self._training.is_whole(request.version)
        return trainer_pb2.RebuildResponse(is_whole=is_whole)

    async def _train(self) -> None:
        """A lost version is recovered from as a crash is, under a new epoch, but with the model still loaded."""
        loaded: Loaded | None = None
        while True:
            request = buffer_pb2.AttachTrainerRequest(address=self._addresses.reachable)
            run = await rpc.call_buffer(self._buffer.AttachTrainer, request)
            self._progress.epoch = run.epoch
            loaded = loaded or await self._thread(self._load, run)
            self._training = Training(self._config, loaded, run, self._buffer, self._addresses.redis, self._progress)
            await self._training.run()
            await check_fence(self._buffer, run.epoch)

    def _load(self, run: buffer_pb2.AttachTrainerResponse) -> Loaded:
        config = self._config
        started = run.HasField("version")
        chat = Chat(config, config.run_dir / run_folder.TOKENIZER if started else config.model.path)
        if (teacher := config.algorithm.teacher) and not chat.shares_tokens_with(Chat(config, teacher)):
            raise TercetError(f"algorithm.teacher: {teacher} gives token ids other meanings than the model does.")
        leader = Leader(config, Rank(config))
        spacing = Spacing(config.checkpoint.every, leader.checkpoint_size)
        return Loaded(self._thread, leader, Publisher(config, leader), spacing, chat)

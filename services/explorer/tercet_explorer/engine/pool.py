"""An explorer's engines."""

import asyncio
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from tercet import run_folder
from tercet.chat.renderer import Chat
from tercet.config import Config
from tercet.net.service import SerialThread, until_first_ends
from tercet.v1.common_pb2 import Snapshot
from tercet.weights.roads import Versions
from tercet_explorer.engine.base import Engine

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub


class Engines:
    def __init__(self, config: Config, versions: Versions, buffer: "BufferServiceAsyncStub | None" = None) -> None:
        self._config, self._versions = config, versions
        self.all = [make_engine(config, index, buffer) for index in range(config.rollout.engine_count)]
        self.tokenizer_thread, self._file_thread = SerialThread("tokenizer"), SerialThread("versions")
        self.chat: Chat | None = None  # the trainer saves the tokenizer with version 0
        self._turns: Counter[int] = Counter()
        self._open: dict[Engine, tuple[Path | None, ExitStack]] = {}  # the folders that vLLM servers have loaded

    async def run(self) -> None:
        await until_first_ends(*(engine.run() for engine in self.all))

    def hold(self, version: int, only: Engine | None = None) -> bool:
        """Whether the engines have a version, so that it need not be loaded again even if it has been rebuilt."""
        engines = [only] if only else self.all
        open_folders = (self._open[engine][0] for engine in engines if engine in self._open)
        are_loaded = all(engine.version == version and not engine.loading for engine in engines)
        return are_loaded and all(folder is None or folder.is_dir() for folder in open_folders)

    async def load(self, weights: Snapshot, only: Engine | None = None) -> None:
        """Load a version. The engines keep answering while its files are fetched or rebuilt.

        Raises VersionGoneError, with the engines as they were, if it is missing or damaged.
        """
        engines = [only] if only else self.all
        if self._config.rollout.engine == "vllm":
            await asyncio.gather(*(self._load_and_keep_open(engine, weights) for engine in engines))
            return
        with ExitStack() as stack:
            folder, end_token = await self._file_thread(self._open_version, weights, stack)
            for engine in engines:  # in turn: transformers cannot load two models at once in one process
                await engine.load(folder, weights.step, end_token)

    def choose(self, preferred: int | None = None) -> int:
        """The preferred engine if it has weights; else the least loaded that is not loading. Equals take turns."""
        if preferred is not None and preferred < len(self.all) and self.all[preferred].version is not None:
            return preferred

        def burden(index: int) -> tuple[bool, bool, int, int]:
            engine = self.all[index]
            return engine.version is None, engine.loading, engine.replies_under_way, self._turns[index]

        self._turns[chosen := min(range(len(self.all)), key=burden)] += 1
        return chosen

    async def _load_and_keep_open(self, engine: Engine, weights: Snapshot) -> None:
        """A vLLM server reads the folder again if it restarts, so the trainer must not use it for another version."""
        with ExitStack() as stack:
            folder, end_token = await self._file_thread(self._open_version, weights, stack)
            await engine.load(folder, weights.step, end_token)
            if engine in self._open:
                self._open[engine][1].close()
            self._open[engine] = folder, stack.pop_all()

    def _open_version(self, weights: Snapshot, stack: ExitStack) -> tuple[Path | None, int | None]:
        """Its folder, or None for the untrained model, and the tokenizer's end token."""
        folder = stack.enter_context(self._versions.open(weights)) if weights.folder else None
        self.chat = self.chat or self._load_chat(weights)
        return folder, self.chat.tokenizer.eos_token_id

    def _load_chat(self, weights: Snapshot) -> Chat:
        if weights.folder.startswith(run_folder.VERSIONS):
            return Chat(self._config, self._versions.tokenizer(weights))
        return Chat.of_run(self._config)


def make_engine(config: Config, index: int = 0, buffer: "BufferServiceAsyncStub | None" = None) -> Engine:
    if config.rollout.engine == "vllm":
        from tercet_explorer.engine.vllm.engine import VllmEngine

        return VllmEngine(config, index, buffer)
    from tercet_explorer.engine.torch.engine import TorchEngine

    devices = config.rollout.devices
    return TorchEngine(config.with_own_device(devices[index % len(devices)]) if devices else config)

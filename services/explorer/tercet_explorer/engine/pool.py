"""An explorer's engines."""

import asyncio
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING

from tercet import folders
from tercet.chat import Chat
from tercet.config import Config
from tercet.service import SerialThread, until_first_ends
from tercet.v1.common_pb2 import Snapshot
from tercet.versions import Versions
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

    async def run(self) -> None:
        await until_first_ends(*(engine.run() for engine in self.all))

    async def load(self, weights: Snapshot, only: Engine | None = None) -> None:
        """The engines keep answering while the files are fetched or rebuilt."""
        self.chat = self.chat or await self._file_thread(self._load_chat, weights)
        folder = await self._file_thread(self._whole, weights)
        engines, end_token = [only] if only else self.all, self.chat.tokenizer.eos_token_id
        # transformers cannot load two models at once in one process.
        for together in [engines] if self._config.rollout.engine == "vllm" else [[engine] for engine in engines]:
            await asyncio.gather(*(engine.load(folder, weights.step, end_token) for engine in together))

    def choose(self, preferred: int | None = None) -> int:
        """The preferred engine if it has weights; else the least loaded that is not loading. Equals take turns."""
        if preferred is not None and preferred < len(self.all) and self.all[preferred].version is not None:
            return preferred

        def burden(index: int) -> tuple[bool, bool, int, int]:
            engine = self.all[index]
            return engine.version is None, engine.loading, engine.replies_under_way, self._turns[index]

        self._turns[chosen := min(range(len(self.all)), key=burden)] += 1
        return chosen

    def _whole(self, weights: Snapshot) -> Path | None:
        return self._versions.whole(weights) if weights.folder else None

    def _load_chat(self, weights: Snapshot) -> Chat:
        if weights.folder.startswith(folders.VERSIONS):
            return Chat(self._config, self._versions.tokenizer(weights))
        return Chat.of_run(self._config)


def make_engine(config: Config, index: int = 0, buffer: "BufferServiceAsyncStub | None" = None) -> Engine:
    if config.rollout.engine == "vllm":
        from tercet_explorer.engine.vllm.engine import VllmEngine

        return VllmEngine(config, index, buffer)
    from tercet_explorer.engine.torch.engine import TorchEngine

    devices = config.rollout.devices
    return TorchEngine(config.with_own_device(devices[index % len(devices)]) if devices else config)

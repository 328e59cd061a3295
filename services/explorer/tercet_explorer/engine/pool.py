"""An explorer's engines."""

from collections import Counter

from tercet.chat import Chat
from tercet.config import Config
from tercet.service import SerialThread, until_first_ends
from tercet.v1.common_pb2 import Snapshot
from tercet_explorer.engine.torch_engine import TorchEngine


class Engines:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.all = [TorchEngine(_on_device(config, index)) for index in range(config.rollout.engines)]
        self.tokenizer_thread = SerialThread("tokenizer")
        self.chat: Chat | None = None  # the trainer saves the tokenizer with version 0
        self._turns: Counter[int] = Counter()

    async def run(self) -> None:
        await until_first_ends(*(engine.run() for engine in self.all))

    async def load(self, weights: Snapshot, only: TorchEngine | None = None) -> None:
        """One engine at a time, so that the others keep answering."""
        self.chat = self.chat or await self.tokenizer_thread(Chat.of_run, self._config)
        folder = self._config.run_dir / weights.folder if weights.folder else None
        for engine in [only] if only else self.all:
            await engine.load(folder, weights.step, self.chat.tokenizer.eos_token_id)

    def choose(self, preferred: int | None = None) -> int:
        """The preferred engine if it has weights; else the least loaded that is not loading. Equals take turns."""
        if preferred is not None and preferred < len(self.all) and self.all[preferred].version is not None:
            return preferred

        def burden(index: int) -> tuple[bool, bool, int, int]:
            engine = self.all[index]
            return engine.version is None, engine.loading, engine.replies_under_way, self._turns[index]

        self._turns[chosen := min(range(len(self.all)), key=burden)] += 1
        return chosen


def _on_device(config: Config, index: int) -> Config:
    if not (devices := config.rollout.devices):
        return config
    return config.model_copy(
        update={"model": config.model.model_copy(update={"device": devices[index % len(devices)]})}
    )

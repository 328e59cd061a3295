"""`tercet trainer` or `tercet explorer` with an engine and an update that cost nothing."""

import asyncio
import random
from pathlib import Path

from tercet.cli.main import main
from tercet_explorer.engine import pool
from tercet_explorer.engine.base import Engine, Reply, Request
from tercet_trainer.learner import Learner

VOCABULARY, LONGEST_REPLY = 38, 256

_numbers = random.Random(0)
_TOKENS = [[_numbers.randrange(1, VOCABULARY) for _ in range(LONGEST_REPLY)] for _ in range(16)]
_LOGPROBS = [-_numbers.random() for _ in range(LONGEST_REPLY)]


class FreeEngine(Engine):
    """Answers at once, with replies that were made beforehand."""

    async def run(self) -> None:
        await asyncio.Event().wait()

    def end(self, reply: Reply) -> None:
        reply.finish_reason = "stop"

    async def _load(self, folder: Path | None, version: int, end_tokens: list[int]) -> None:
        self._vocab_size = self.context = 1000

    def _begin(self, request: Request) -> None:
        request.versions.add(self.version or 0)
        for reply in request.replies:
            reply.tokens = _numbers.choice(_TOKENS)[: request.max_new_tokens]
            reply.logprobs, reply.finish_reason = _LOGPROBS[: request.max_new_tokens], "length"
        self._announce([request])


if __name__ == "__main__":
    pool.make_engine = lambda config, index=0, buffer=None: FreeEngine()
    Learner.step = lambda self, batch: {"actor/loss": 0.0}  # type: ignore[method-assign]
    main()

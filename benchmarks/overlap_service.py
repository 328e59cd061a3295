"""`tercet trainer` or `tercet explorer` with stand-ins that only take time, for the overlap simulation."""

import asyncio
import random
import time
from pathlib import Path

from tercet.cli.main import main
from tercet.records.experience import Batch
from tercet_explorer.engine import pool
from tercet_explorer.engine.base import Engine, Reply, Request
from tercet_trainer.learner import Learner

SLOTS = 16  # groups that the engine decodes at once
MEDIAN_S, SIGMA, LONGEST_S = 0.6, 0.8, 4.0  # a group's time is log-normal, up to the length limit
TRAIN_S = 0.7
URGENT_S = 0.1  # for the trainer's check of the weights: the wait for the next free slot, and 16 tokens


def seconds_for(prompt: list[int], seed: int) -> float:
    return min(LONGEST_S, MEDIAN_S * random.Random(f"{prompt}/{seed}").lognormvariate(0, SIGMA))


class TimedEngine(Engine):
    def __init__(self) -> None:
        super().__init__()
        self._slots, self._tasks = asyncio.Semaphore(SLOTS), set[asyncio.Task[None]]()

    async def run(self) -> None:
        await asyncio.Event().wait()

    def end(self, reply: Reply) -> None:
        reply.finish_reason = "stop"

    async def _load(self, folder: Path | None, version: int, end_tokens: list[int]) -> None:
        self._vocab_size = self.context = 1000

    def _begin(self, request: Request) -> None:
        self._tasks.add(task := asyncio.create_task(self._take_time(request)))
        task.add_done_callback(self._tasks.discard)

    async def _take_time(self, request: Request) -> None:
        if request.urgent:
            version = self.version or 0
            await asyncio.sleep(URGENT_S)
        else:
            async with self._slots:
                version = self.version or 0
                await asyncio.sleep(seconds_for(list(request.prompt), request.replies[0].seed))
        for reply in request.replies:
            request.extend(reply, 0, -1.0, version, {0})
        self._announce([request])


def timed_step(self: Learner, batch: Batch) -> dict[str, float]:
    time.sleep(TRAIN_S)
    return {"actor/loss": 0.0}


if __name__ == "__main__":
    pool.make_engine = lambda config, index=0, buffer=None: TimedEngine()
    Learner.step = timed_step  # type: ignore[method-assign]
    Learner.gap_to = lambda self, experiences: 0.0  # type: ignore[method-assign]
    main()

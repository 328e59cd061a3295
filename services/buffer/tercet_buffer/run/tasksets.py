"""Which task and seed each slot of each step gets: a pure function of the config and the files."""

import bisect
import functools
import itertools
import json
import math
import random
from collections.abc import Sequence
from fractions import Fraction

import numpy as np
import xxhash

from tercet.config import Config
from tercet.config.base import MAX_STEPS
from tercet.config.data import Source
from tercet.data.sets import TaskSet
from tercet.records.experience import EVAL_TABLE, TRAIN_TABLE
from tercet.v1.buffer_pb2 import Assignment
from tercet.v1.common_pb2 import Sampling
from tercet_buffer.run import assignments


class Tasks:
    """Several sets end to end, so that one index names a task."""

    def __init__(self, sources: Sequence[Source], key: str) -> None:
        self.sets = [TaskSet(source, key) for source in sources]
        self.starts = [0, *itertools.accumulate(map(len, self.sets))]
        self.checksum = ", ".join(f"{len(each)} tasks with the checksum {each.fingerprint[:12]}" for each in self.sets)

    def __len__(self) -> int:
        return self.starts[-1]

    def find(self, index: int) -> tuple[int, int]:
        """The number of its set, and its row there."""
        number = bisect.bisect_right(self.starts, index) - 1
        return number, index - self.starts[number]

    def source_of(self, index: int) -> Source:
        return self.sets[self.find(index)[0]].source

    def locate(self, index: int) -> str:
        number, row = self.find(index)
        return self.sets[number].locate(row)

    def as_json(self, index: int) -> str:
        number, row = self.find(index)
        tasks = self.sets[number]
        task_id = tasks.id(row) if len(self.sets) == 1 else f"{tasks.source.label}/{tasks.id(row)}"
        return json.dumps({"id": task_id, "set": number, "row": tasks.row(row)}, default=str)


class TaskSets:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.train, self.held_out = Tasks(config.train_sources, "tasks"), Tasks(config.eval_sources, "eval")
        self._steps_per_epoch = math.ceil(len(self.train) / config.tasks.per_step) or MAX_STEPS
        self.steps = min(MAX_STEPS, config.steps or (config.epochs or 1) * self._steps_per_epoch)
        if config.mode == "eval":
            self.steps = 0

    def of(self, table: str) -> Tasks:
        return self.train if table == TRAIN_TABLE else self.held_out

    def train_indices(self, step: int) -> Sequence[int]:
        """With one set, the last step of an epoch may be short. Several go round at their own pace."""
        per_step = self._config.tasks.per_step
        if len(self.train.sets) > 1:
            return [self._nth(*self._mix(place)) for place in range((step - 1) * per_step, step * per_step)]
        (epoch, position), size = divmod(step - 1, self._steps_per_epoch), len(self.train)
        return [
            self._nth(0, epoch * size + row) for row in range(size)[position * per_step : (position + 1) * per_step]
        ]

    def other_than(self, index: int, numbers: random.Random) -> int:
        """A random task from the same set, which may happen to be the same."""
        number, _ = self.train.find(index)
        return self.train.starts[number] + int(numbers.random() * len(self.train.sets[number]))

    def numbers(self, step: int, slot: int) -> random.Random:
        return random.Random(f"{self._config.seed}/{step}/{slot}")

    def assignment(self, table: str, step: int, slot: int, task_index: int) -> Assignment:
        config = self._config
        settings = config.eval if table == EVAL_TABLE and config.eval else config.rollout
        # Every evaluation draws the same numbers, so that a change in its score is the model's.
        stream = f"{config.seed}/{table}/{0 if table == EVAL_TABLE else step}/{slot}"
        return Assignment(
            id=assignments.name(step, slot),
            table=table,
            task_json=self.of(table).as_json(task_index),
            sampling=Sampling(
                samples=settings.samples,
                temperature=settings.temperature,
                max_new_tokens=config.rollout.max_new_tokens,
                seed=xxhash.xxh3_64_intdigest(stream.encode()),
            ),
            step=step,
            steps=self.steps,
            any_version=config.is_async and table != EVAL_TABLE,
            steps_per_epoch=self._steps_per_epoch,
        )

    def _mix(self, place: int) -> tuple[int, int]:
        """The set that the run's `place`th task comes from, and how many it has given before. The mix is even."""
        weights = [Fraction(each.source.weight or len(each)) for each in self.train.sets]
        for number, weight in enumerate(weights):
            share = weight / sum(weights[number:])
            before, after = (math.floor(count * share + Fraction(1, 2)) for count in (place, place + 1))
            if after > before:
                break
            place -= before
        return number, before

    def _nth(self, number: int, ordinal: int) -> int:
        epoch, row = divmod(ordinal, size := len(self.train.sets[number]))
        if self._config.tasks.shuffle:
            row = int(_shuffled(self._config.seed, epoch, number, size)[row])
        return self.train.starts[number] + row


@functools.lru_cache(maxsize=512)
def _shuffled(seed: int, epoch: int, number: int, count: int) -> np.ndarray:
    # RandomState, because NumPy promises that its stream never changes; a resumed run must see the same order.
    return np.random.RandomState([seed, epoch, number] if number else [seed, epoch]).permutation(count).astype(np.int32)

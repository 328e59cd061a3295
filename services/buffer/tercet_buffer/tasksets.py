"""Which task and seed each slot of each step gets: a pure function of the config and the files."""

import functools
import json
import math
from collections.abc import Sequence

import numpy as np
import xxhash

from tercet.config import Config
from tercet.config.schema import MAX_STEPS
from tercet.experience import EVAL_TABLE
from tercet.tasks import TaskFile
from tercet.v1.buffer_pb2 import Assignment
from tercet.v1.common_pb2 import Sampling
from tercet_buffer import assignments


class TaskSets:
    def __init__(self, config: Config) -> None:
        self._config = config
        path = config.tasks.path if config.mode != "train" else None
        self.train = TaskFile(path, "tasks.path") if path else None
        self.held_out = TaskFile(config.eval.path, "eval.path") if config.eval else None
        self.files = [file for file in (self.train, self.held_out) if file]
        self._steps_per_epoch = math.ceil(len(self.train) / config.tasks.per_step) if self.train else MAX_STEPS
        self.steps = min(MAX_STEPS, config.steps or (config.epochs or 1) * self._steps_per_epoch)

    def train_indices(self, step: int) -> Sequence[int]:
        """The last step of an epoch may be short."""
        assert self.train
        tasks = self._config.tasks
        epoch, position = divmod(step - 1, self._steps_per_epoch)
        chosen = slice(position * tasks.per_step, (position + 1) * tasks.per_step)
        if not tasks.shuffle:
            return range(len(self.train))[chosen]
        return [int(index) for index in _shuffled(self._config.seed, epoch, len(self.train))[chosen]]

    def eval_indices(self) -> Sequence[int]:
        assert self.held_out and self._config.eval
        return range(len(self.held_out))[: self._config.eval.limit]

    def file(self, table: str) -> TaskFile:
        file = self.held_out if table == EVAL_TABLE else self.train
        assert file
        return file

    def assignment(self, table: str, step: int, slot: int, task_index: int) -> Assignment:
        config = self._config
        settings = config.eval if table == EVAL_TABLE and config.eval else config.rollout
        # Every evaluation draws the same numbers, so that a change in its score is the model's.
        stream = f"{config.seed}/{table}/{0 if table == EVAL_TABLE else step}/{slot}"
        return Assignment(
            id=assignments.name(step, slot),
            table=table,
            task_json=json.dumps(vars(self.file(table)[task_index])),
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


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    # RandomState, because NumPy promises that its stream never changes; a resumed run must see the same order.
    return np.random.RandomState([seed, epoch]).permutation(count)

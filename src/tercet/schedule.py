"""The fixed schedule: which version samples a step, and what follows a step. Pure arithmetic."""

import math
from dataclasses import dataclass

from tercet.config import Config


@dataclass(frozen=True)
class Schedule:
    config: Config
    steps: int

    @classmethod
    def for_tasks(cls, config: Config, task_count: int) -> "Schedule":
        return cls(config, config.steps or (config.epochs or 1) * steps_per_epoch(config, task_count))

    def version_for(self, step: int) -> int:
        sync = self.config.sync
        return sync.interval * max(0, (step - 1 - sync.offset) // sync.interval)

    def evaluates(self, step: int) -> bool:
        held_out = self.config.eval
        if held_out is None:
            return False
        return step in (0, self.steps) or (held_out.every is not None and step % held_out.every == 0)

    def publishes(self, step: int) -> bool:
        return step % self.config.sync.interval == 0 or step == self.steps or self.evaluates(step)

    def checkpoints(self, step: int) -> bool:
        return step % self.config.checkpoint.every == 0 or step == self.steps


def steps_per_epoch(config: Config, task_count: int) -> int:
    return math.ceil(task_count / config.tasks.per_step)

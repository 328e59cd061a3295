"""The fixed schedule: which version samples a step, what follows a step, and its learning rate. Pure arithmetic."""

import math
from dataclasses import dataclass

from tercet.config import Config
from tercet.config.training import OptimizerConfig


@dataclass(frozen=True)
class Schedule:
    config: Config
    steps: int

    def version_for(self, step: int) -> int:
        sync = self.config.sync
        return sync.interval * max(0, (step - 1 - sync.offset) // sync.interval)

    def evaluates(self, step: int) -> bool:
        held_out = self.config.eval
        if held_out is None:
            return False
        if self.config.mode == "explore":
            return step == 0  # the weights never change
        return step in (0, self.steps) or (held_out.every is not None and step % held_out.every == 0)

    def publishes(self, step: int) -> bool:
        synced = self.config.mode in ("both", "serve") and step % self.config.sync.interval == 0
        synced = synced and not self.config.algorithm.is_supervised
        return synced or step in (0, self.steps) or self.evaluates(step)


def learning_rate(optimizer: OptimizerConfig, step: int, steps: int) -> float:
    if step <= optimizer.warmup_steps:
        return optimizer.lr * step / optimizer.warmup_steps
    if optimizer.decay == "none":
        return optimizer.lr
    done = (step - 1 - optimizer.warmup_steps) / (steps - optimizer.warmup_steps)
    left = 1 - done if optimizer.decay == "linear" else (1 + math.cos(math.pi * done)) / 2
    return optimizer.min_lr + (optimizer.lr - optimizer.min_lr) * left

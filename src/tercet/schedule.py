"""The fixed schedule: which version samples a step, and what follows a step. Pure arithmetic."""

from dataclasses import dataclass

from tercet.config import Config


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
        return synced or step in (0, self.steps) or self.evaluates(step)

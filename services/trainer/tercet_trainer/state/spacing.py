"""When a checkpoint is due."""

import math
import time
from collections.abc import Callable
from typing import Literal

MAX_REPLAY_S = 600.0
COST_SHARE = 0.015  # under the 2% that is promised, since a checkpoint may take longer than the one before
# Until one has been timed, a checkpoint is taken to be this slow.
_ASSUMED_START_S, _ASSUMED_BYTES_A_SECOND = 1.0, 200e6


class Spacing:
    """With `auto`, a checkpoint costs all the time from its start until it is recorded, though most is in the
    background. Where the two limits conflict, the one on replay wins."""

    def __init__(self, every: int | Literal["auto"], size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._every, self._clock = every, clock
        self._cost_s = _ASSUMED_START_S + size / _ASSUMED_BYTES_A_SECOND
        self._started_at = clock()
        self._steps_s: list[float] = []  # each step's training, since the last checkpoint began
        self._last_step = 0

    def note_step(self, step: int, training_s: float) -> None:
        self._steps_s.append(training_s)
        self._last_step = step

    def note_start(self) -> None:
        self._started_at, self._steps_s = self._clock(), []

    def note_cost(self, seconds: float) -> None:
        self._cost_s = seconds

    def seconds_until_due(self) -> float:
        """0 if one is due now. Infinite if none will be until another step is trained."""
        if not self._steps_s:
            return math.inf
        if self._every != "auto":
            return 0 if self._last_step % self._every == 0 else math.inf
        # The next chance is a step away, and the steps during the write would be replayed too.
        if sum(self._steps_s) + max(self._steps_s) + self._cost_s >= MAX_REPLAY_S:
            return 0
        return max(0.0, self._started_at + self._cost_s / COST_SHARE - self._clock())

"""When a checkpoint is due."""

import math
import time
from collections.abc import Callable
from typing import Literal

MAX_REPLAY_S = 600.0  # the most training that a crash should lose
# The share of the time for checkpoints. It is under the 2% that is promised, since one may take longer than the last.
COST_SHARE = 0.015
# Until one has been timed, a checkpoint is taken to be this slow.
_ASSUMED_START_S = 1.0
_ASSUMED_BYTES_A_SECOND = 200e6


class Spacing:
    """Spaces checkpoints: every so many steps or, with `auto`, within both `COST_SHARE` and `MAX_REPLAY_S`.

    Where those two conflict, the limit on replay wins. A checkpoint's cost is all the time from its start until it is
    recorded, though most of that is in the background.
    """

    def __init__(self, every: int | Literal["auto"], size: int, clock: Callable[[], float] = time.monotonic) -> None:
        self._every = every
        self._clock = clock
        self._cost_s = _ASSUMED_START_S + size / _ASSUMED_BYTES_A_SECOND
        self._started_at = clock()
        self._steps_s: list[float] = []  # each step's training, since the last checkpoint began
        self._last_step = 0

    def note_step(self, step: int, training_s: float) -> None:
        """Count a trained step as one that a crash would lose."""
        self._steps_s.append(training_s)
        self._last_step = step

    def note_start(self) -> None:
        """Count from now, since a checkpoint has begun or has been loaded."""
        self._started_at = self._clock()
        self._steps_s = []

    def note_cost(self, seconds: float) -> None:
        """Expect the next checkpoint to take as long as the last one did."""
        self._cost_s = seconds

    def seconds_until_due(self) -> float:
        """The time until the next checkpoint: 0 if it is due, and infinite if it waits for another step."""
        if not self._steps_s:
            return math.inf
        if self._every != "auto":
            return 0 if self._last_step % self._every == 0 else math.inf
        # The next chance is a step away, and the steps during the write would be replayed too.
        replay_s = sum(self._steps_s) + max(self._steps_s) + self._cost_s
        if replay_s >= MAX_REPLAY_S:
            return 0
        affordable_at = self._started_at + self._cost_s / COST_SHARE
        return max(0.0, affordable_at - self._clock())

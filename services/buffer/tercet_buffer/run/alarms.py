"""Tell the user about trouble once, and stop a run in which nothing works."""

import logging
from collections.abc import Callable, Mapping

log = logging.getLogger(__name__)

# Consecutive tasks on which the user's code fails. Less is tolerated from code that has never worked.
UNPROVEN_STREAK = 8
PROVEN_STREAK = 32
# Consecutive steps without a signal, after which the user is warned.
QUIET_STEPS = 10
_MAX_WARNINGS = 20


class Watchdog:
    """Measures how long the run has gone without progress."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._last_progress = clock()

    def note_progress(self) -> None:
        self._last_progress = self._clock()

    def quiet_s(self) -> float:
        return self._clock() - self._last_progress


class Alarms:
    """Counts failed tasks and steps without a signal. It is kept in memory, so a restart counts afresh."""

    def __init__(self, tasks_per_step: int) -> None:
        self._proven_streak = max(PROVEN_STREAK, 2 * tasks_per_step)
        self._warned: set[str] = set()
        self._streak = self._quiet_steps = 0
        self.last_problem = "Every reward function returned None."

    def warn(self, kind: str, message: str) -> None:
        """Log a problem. The first of each kind is a warning, which the user sees; the rest stay in the log."""
        first = kind not in self._warned and len(self._warned) < _MAX_WARNINGS
        if first:
            self._warned.add(kind)
        log.log(logging.WARNING if first else logging.INFO, "%s", message)

    def task_scored(self) -> None:
        self._streak = 0

    def task_failed(self, kind: str, problem: str) -> None:
        self._streak += 1
        self.last_problem = problem
        self.warn(kind, problem)

    def reason_to_stop(self, *, ever_scored: bool, count_under_way: Callable[[], int]) -> str | None:
        """Why the run should fail, if too many tasks in a row have.

        Failures come back sooner than scores do, so they count only once they outnumber the tasks under way.
        """
        tolerated = self._proven_streak if ever_scored else UNPROVEN_STREAK
        if self._streak < tolerated or self._streak <= count_under_way():
            return None
        return f"{self._streak} tasks in a row could not be scored. The last:\n{self.last_problem}"

    def step_closed(self, summary: Mapping[str, float], *, compares: bool) -> None:
        """Look at a step's metrics. An algorithm that `compares` replies learns nothing from equal rewards."""
        has_signal = not compares or summary.get("rollout/no_signal", 1) < 1
        self._quiet_steps = 0 if has_signal else self._quiet_steps + 1
        if self._quiet_steps == QUIET_STEPS:
            log.warning(
                "For %d steps, the replies to each task have all had the same reward, so nothing is being learned. "
                "The tasks may be too hard or too easy, or `rollout.max_new_tokens` too low.",
                QUIET_STEPS,
            )

"""Tell the user about trouble once, and stop a run in which nothing works."""

import logging

log = logging.getLogger(__name__)

# Consecutive tasks on which the user's code fails. Less is tolerated from code that has never worked.
UNPROVEN_STREAK = 8
PROVEN_STREAK = 32
QUIET_STEPS = 10
_MAX_WARNINGS = 20


class Alarms:
    def __init__(self, tasks_per_step: int) -> None:
        self._proven_streak = max(PROVEN_STREAK, 2 * tasks_per_step)
        self._warned: set[str] = set()
        self._streak = self._quiet_steps = 0
        self.last_problem = "Every reward function returned None."

    def warn(self, kind: str, message: str) -> None:
        """The first of each kind is a warning; the rest go to the log only."""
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

    def reason_to_stop(self, *, ever_scored: bool) -> str | None:
        if self._streak < (self._proven_streak if ever_scored else UNPROVEN_STREAK):
            return None
        return f"{self._streak} tasks in a row could not be scored. The last:\n{self.last_problem}"

    def step_closed(self, *, has_signal: bool) -> None:
        self._quiet_steps = 0 if has_signal else self._quiet_steps + 1
        if self._quiet_steps == QUIET_STEPS:
            log.warning(
                "For %d steps, the replies to each task have all had the same reward, so nothing is being learned. "
                "The tasks may be too hard or too easy, or `rollout.max_new_tokens` too low.",
                QUIET_STEPS,
            )

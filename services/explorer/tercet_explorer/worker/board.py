"""Memory shared across a job's fork, on which the parent sees what each assignment is doing.

The fork may be stuck in code that never yields, so the parent cannot ask it anything.
"""

import mmap
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

_WAITING, _SENT = 0.0, -1.0  # any other value is the deadline of user code that is running now


class Board:
    def __init__(self, assignments: int, timeout_s: float) -> None:
        self._cells = np.frombuffer(mmap.mmap(-1, 8 * assignments), np.float64)
        self._time_left = [timeout_s] * assignments

    @contextmanager
    def user_code(self, index: int) -> Iterator[None]:
        """An assignment's clock runs only inside these blocks."""
        self._cells[index] = deadline = time.monotonic() + self._time_left[index]
        try:
            yield
        finally:
            self._cells[index] = _WAITING
            self._time_left[index] = deadline - time.monotonic()

    def mark_sent(self, index: int) -> None:
        self._cells[index] = _SENT

    def unsent(self) -> list[int]:
        return np.flatnonzero(self._cells != _SENT).tolist()

    def in_user_code(self) -> list[int]:
        return np.flatnonzero(self._cells > 0).tolist()

    def overdue(self) -> list[int]:
        cells = self._cells.copy()
        return np.flatnonzero((cells > 0) & (cells < time.monotonic())).tolist()

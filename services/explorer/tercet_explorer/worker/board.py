"""Memory shared across a job's fork, on which the parent sees what each assignment is doing.

The fork may be stuck in code that never yields, so the parent cannot ask it anything.
"""

import mmap
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

_WAITING = 0.0  # any other value is the deadline of user code that is running now
_TICK_S = 0.05


class Board:
    def __init__(self, assignments: int, timeout_s: float) -> None:
        self._cells = np.frombuffer(mmap.mmap(-1, 8 * assignments), np.float64)
        self._time_left: defaultdict[int, float] = defaultdict(lambda: timeout_s)
        self._running: dict[int, Callable[[], bool]] = {}
        self._lock, self._ticker = threading.Lock(), threading.Thread(target=self._credit_waits, daemon=True)

    def use_only(self, assignments: int) -> None:
        """Have this process look at the first cells alone."""
        self._cells = self._cells[:assignments]

    @contextmanager
    def user_code(self, index: int, paused: Callable[[], bool]) -> Iterator[None]:
        """An assignment's clock runs only inside these blocks, and not while it is `paused` for the model."""
        if not self._ticker.ident:
            self._ticker.start()
        with self._lock:
            self._cells[index], self._running[index] = time.monotonic() + self._time_left[index], paused
        try:
            yield
        finally:
            with self._lock:
                self._time_left[index], self._cells[index] = self._cells[index] - time.monotonic(), _WAITING
                del self._running[index]

    def _credit_waits(self) -> None:
        """Deadlines are pushed back, never lifted: code that holds the interpreter's lock stops this thread too."""
        while True:
            started = time.monotonic()
            time.sleep(_TICK_S)
            with self._lock:
                for index, paused in self._running.items():
                    self._cells[index] += (time.monotonic() - started) * paused()

    def in_user_code(self) -> list[int]:
        return np.flatnonzero(self._cells > 0).tolist()

    def overdue(self) -> list[int]:
        cells = self._cells.copy()
        return np.flatnonzero((cells > 0) & (cells < time.monotonic())).tolist()

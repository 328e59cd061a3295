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
_GRACE_S = 1.0  # for the fork to end an overdue assignment itself, which spares the others
_CELL = np.dtype(np.float64)


class Board:
    """A clock for each assignment of a job. The fork runs the clocks, and the worker reads their deadlines."""

    def __init__(self, assignments: int, timeout_s: float, timeout_hint: str = "") -> None:
        self.timeout_message = f"your code ran past rollout.timeout_s ({timeout_s:g} s){timeout_hint}"
        self.on_deadline: Callable[[int], object] = lambda index: None  # called on the clocks' thread
        self._cells = np.frombuffer(mmap.mmap(-1, _CELL.itemsize * assignments), _CELL)
        self._time_left: defaultdict[int, float] = defaultdict(lambda: timeout_s)
        self._running: dict[int, Callable[[], bool]] = {}  # for each clock that runs, whether it is paused
        self._lock = threading.Lock()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def use_only(self, assignments: int) -> None:
        """Have this process look at the first cells alone."""
        self._cells = self._cells[:assignments]

    @contextmanager
    def user_code(self, index: int, paused: Callable[[], bool]) -> Iterator[None]:
        """Run an assignment's clock inside the block, except while it is `paused` for the model or for its turn."""
        if not self._ticker.ident:
            self._ticker.start()
        with self._lock:
            self._cells[index] = time.monotonic() + self._time_left[index]
            self._running[index] = paused
        try:
            yield
        finally:
            self.stop(index)

    def stop(self, index: int) -> None:
        """Stop an assignment's clock, if it is running."""
        with self._lock:
            if self._running.pop(index, None):
                self._time_left[index] = self._cells[index] - time.monotonic()
                self._cells[index] = _WAITING

    def _tick(self) -> None:
        """Push back the deadlines of paused clocks, tick by tick, and report those that have passed.

        They are never lifted, since code that holds the interpreter's lock stops this thread too.
        """
        while True:
            started = time.monotonic()
            time.sleep(_TICK_S)
            with self._lock:
                now = time.monotonic()
                for index, paused in self._running.items():
                    if paused():
                        self._cells[index] += now - started
                    elif self._cells[index] < now:
                        self.on_deadline(index)

    def in_user_code(self) -> list[int]:
        """The assignments whose clock is running."""
        return np.flatnonzero(self._cells > _WAITING).tolist()

    def overdue(self) -> list[int]:
        """The assignments that are past their deadline, and that the fork has failed to end."""
        cells = self._cells.copy()
        return np.flatnonzero((cells > _WAITING) & (cells < time.monotonic() - _GRACE_S)).tolist()

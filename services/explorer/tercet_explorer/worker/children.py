"""The processes that a worker forks: each leads a process group, so that what user code starts is killed with it."""

import contextlib
import logging
import os
import random
import signal
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

import psutil

log = logging.getLogger(__name__)

FROZEN_S = 20.0  # a process that has been stopped by a signal for this long is killed
_SIGNAL_NAMES = {member.value: member.name for member in signal.Signals}  # most real-time signals have none


class _Closable(Protocol):
    def close(self) -> None: ...


End = TypeVar("End", bound=_Closable)

_workers_ends: weakref.WeakSet[Any] = weakref.WeakSet()


def kept_from_children(end: End) -> End:
    """Have every child close this end of a pipe. Otherwise the other end would not notice when its peer has gone."""
    _workers_ends.add(end)
    return end


class Child:
    """Forks a process that calls `main` and exits, and is the worker's handle on it."""

    def __init__(self, main: Callable[[], None]) -> None:
        self.pid = os.fork()
        if self.pid == 0:
            _live(main)
        self._status: int | None = None
        self._stopped_at: float | None = None
        self.was_frozen = False

    def has_exited(self) -> bool:
        """Whether it has exited, or has been killed here for being frozen."""
        if self._status is None:
            state = psutil.Process(self.pid).status()
            now = time.monotonic()
            self._stopped_at = (self._stopped_at or now) if state == psutil.STATUS_STOPPED else None
            self.was_frozen = self._stopped_at is not None and now - self._stopped_at > FROZEN_S
            if self.was_frozen or state == psutil.STATUS_ZOMBIE:
                self.end()
        return self._status is not None

    @property
    def is_stopped(self) -> bool:
        """As of the last `has_exited`."""
        return self._stopped_at is not None

    def end(self) -> str:
        """Kill it, and whatever user code started in it. Returns how it died."""
        if self._status is None:
            for kill in (os.kill, os.killpg):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(self.pid, signal.SIGKILL)
            _, self._status = os.waitpid(self.pid, 0)
        code = os.waitstatus_to_exitcode(self._status)
        if self.was_frozen:
            return f"the worker's process was frozen for {FROZEN_S:g} s"
        if code < 0:
            return f"the worker's process died of {_SIGNAL_NAMES.get(-code, f'signal {-code}')}"
        return f"the worker's process exited with {code}"


def _live(main: Callable[[], None]) -> NoReturn:
    code = 1
    try:
        os.setpgrp()
        for end in list(_workers_ends):
            end.close()
        # As in any Python program. If it were ignored here, it would be in the user's subprocesses too.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        _seed_afresh()
        main()
        code = 0
    except EOFError:
        pass  # its peer has gone
    except BaseException:
        log.exception("A worker's fork failed")
    finally:
        os._exit(code)


def _seed_afresh() -> None:
    """Or every fork would draw the same numbers."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()

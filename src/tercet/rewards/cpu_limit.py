"""Limit a check by the processor time that it uses, so that a busy machine does not change its result."""

import os
import signal
import threading
import time
from collections.abc import Callable

_TICK_S = 0.05


class _OutOfTime(BaseException):
    """Not an Exception, so that the code which it interrupts does not catch it and go on."""


def holds_within(seconds: float, check: Callable[[], bool]) -> bool:
    """What `check` returns, or False if it needs more than `seconds` of processor time."""
    if threading.current_thread() is threading.main_thread():
        return _with_timer(seconds, check)
    # Only a signal can interrupt a huge power, and only a main thread gets signals. In a fork, this thread is one.
    child = os.fork()
    if child == 0:
        holds = False
        try:
            holds = _with_timer(seconds, check)
        finally:
            os._exit(0 if holds else 1)
    _, status = os.waitpid(child, 0)
    return status == 0


def _with_timer(seconds: float, check: Callable[[], bool]) -> bool:
    deadline = time.thread_time() + seconds
    is_checking = True

    def interrupt(*_: object) -> None:
        if is_checking and time.thread_time() > deadline:  # the timer counts the other threads' time too
            raise _OutOfTime

    earlier_handler = signal.signal(signal.SIGVTALRM, interrupt)
    earlier_timer = signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_S, _TICK_S)
    try:
        return check()
    except _OutOfTime:
        return False
    finally:
        is_checking = False
        signal.setitimer(signal.ITIMER_VIRTUAL, *earlier_timer)
        signal.signal(signal.SIGVTALRM, earlier_handler)

"""Kill processes that have frozen, so that they are replaced as dead ones are.

A process is frozen if, at every look for a minute, it is either
- stopped, as by SIGSTOP or a debugger, or
- silent: it answers no call, and neither it nor its children compute or read anything.

So a long step, a load or a compilation is no freeze. Looks are counted and time is not, so neither is a time in which
the watcher itself did not run, as when the machine sleeps.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import grpc
import psutil
import redis
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tercet.errors import TercetError
from tercet.net import rpc, streams

VARIABLE = "TERCET_FROZEN_AFTER_S"
DEFAULT_LIMIT_S = 60.0

_LOOKS = 12  # within the limit
_CALL_TIMEOUT_S = 1.0
# Threads that wait for the GIL wake often, so even a deadlocked process uses a little of a core.
_BUSY_SHARE = 0.03
# The trainer's native code may wait for a device with the GIL held, and a kill by mistake would recur at every try.
_TRAINERS_PATIENCE = 10
_STOPPED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


@dataclass(frozen=True)
class Watched:
    """A process that the run cannot do without."""

    name: str
    process: psutil.Process
    address: str | None = None  # where it answers calls, if it does


def limit_s() -> float:
    """For how long a process may be frozen."""
    text = os.environ.get(VARIABLE) or str(DEFAULT_LIMIT_S)
    with suppress(ValueError):
        if 1 <= float(text) < math.inf:
            return float(text)
    raise TercetError(f"{VARIABLE} should be a number of seconds, at least 1, and is {text!r:.40}.")


def with_helpers(service: Watched) -> Iterator[Watched]:
    """A service, and the processes that do a part of its work: the trainer's other ranks, or an explorer's vLLM."""
    yield service
    if service.name not in ("trainer", "explorer"):
        return
    for child in _descendants(service.process):
        with suppress(OSError):
            if os.getsid(child.pid) == os.getsid(service.process.pid):
                yield Watched(f"{service.name}'s helper process", child)


class FreezeWatch:
    """Looks at processes from a thread of its own, since a frozen one may hold up whoever waits for it."""

    def __init__(self, list_watched: Callable[[], Iterable[Watched]], tell: Callable[[str], None]) -> None:
        """Each look is at what `list_watched` gives then. Before each kill, `tell` gets a sentence about it."""
        self._list_watched, self._tell = list_watched, tell
        self._limit_s = limit_s()
        self._records: dict[Watched, _Record] = {}
        self._is_closed = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._watch, name="freezes", daemon=True).start()

    def close(self) -> None:
        self._is_closed.set()

    def look(self) -> None:
        """Look at each process once, and kill those that are frozen."""
        self._records = {watched: self._records.get(watched) or _Record(watched) for watched in self._list_watched()}
        for watched, record in list(self._records.items()):
            with suppress(psutil.Error):  # it has died meanwhile
                record.update()
                if symptom := record.symptom(self._limit_s):
                    self._tell(f"The {watched.name} (pid {watched.process.pid}) is frozen: it has {symptom}.")
                    watched.process.kill()
                    del self._records[watched]

    def _watch(self) -> None:
        while not self._is_closed.wait(self._limit_s / _LOOKS):
            self.look()


class _Record:
    """For how many looks in a row a process has been stopped, and for how many silent."""

    def __init__(self, watched: Watched) -> None:
        self._watched = watched
        self._stopped_looks = self._silent_looks = 0
        self._own_cpu_s = self._family_cpu_s = 0.0
        self._disk_bytes = 0
        self._measured_at = time.monotonic()

    def update(self) -> None:
        if self._is_stopped():
            self._stopped_looks += 1
            return
        self._stopped_looks = 0
        is_silent = self._watched.address and not self._has_worked() and _ignores_calls(self._watched)
        self._silent_looks = self._silent_looks + 1 if is_silent else 0

    def symptom(self, limit_s: float) -> str | None:
        """What shows that it is frozen, or None if it is not."""
        if self._stopped_looks >= _LOOKS:
            return f"been stopped for {limit_s:g} s"
        patience = _TRAINERS_PATIENCE if self._watched.name == "trainer" else 1
        if self._silent_looks >= patience * _LOOKS:
            return f"neither answered nor worked for {patience * limit_s:g} s"
        return None

    def _is_stopped(self) -> bool:
        """Whether it is stopped, and has not run since the last look. A profiler stops it only briefly."""
        process = self._watched.process
        before, self._own_cpu_s = self._own_cpu_s, sum(process.cpu_times()[:2])
        return process.status() in _STOPPED and self._own_cpu_s == before

    def _has_worked(self) -> bool:
        """Whether it or its children have computed, or used a disk, since the last look."""
        cpu_s, disk_bytes, now = 0.0, 0, time.monotonic()
        for process in (self._watched.process, *_descendants(self._watched.process)):
            with suppress(psutil.Error):
                cpu_s += sum(process.cpu_times()[:4])  # with that of the children that have ended
                if hasattr(process, "io_counters"):  # macOS has none
                    disk_bytes += process.io_counters().read_bytes
        has_computed = cpu_s - self._family_cpu_s > _BUSY_SHARE * (now - self._measured_at)
        has_read = disk_bytes > self._disk_bytes
        self._family_cpu_s, self._disk_bytes, self._measured_at = cpu_s, disk_bytes, now
        return has_computed or has_read or self._watched.process.status() == psutil.STATUS_DISK_SLEEP


def _descendants(process: psutil.Process) -> list[psutil.Process]:
    try:
        return process.children(recursive=True)
    except psutil.Error:
        return []


def _ignores_calls(watched: Watched) -> bool:
    """Whether a call times out. A service that is still starting refuses the connection, which is an answer."""
    assert watched.address
    try:
        if watched.name == "redis":
            with streams.connect_blocking(f"redis://{watched.address}?socket_timeout={_CALL_TIMEOUT_S}") as client:
                client.ping()
        else:
            with rpc.blocking_channel(watched.address) as channel:
                health: Any = health_pb2_grpc.HealthStub(channel)
                health.Check(health_pb2.HealthCheckRequest(), timeout=_CALL_TIMEOUT_S)
    except redis.RedisError as error:
        return isinstance(error, redis.TimeoutError)
    except grpc.RpcError as error:
        return error.code() == grpc.StatusCode.DEADLINE_EXCEEDED
    return False

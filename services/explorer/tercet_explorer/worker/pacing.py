"""Decide how many plain calls a job runs at once: many while they wait, and one while they compute.

Calls that compute gain little from running together. They lose much if each loads a model, or gives its subprocess a
limit in wall time.
"""

import sys
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress

import psutil

_YOUNGEST_S = 0.005  # a younger call may not have been read yet
_COMPUTING_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_SLEEPERS_A_COMPUTER = 4  # with at least so many waiting calls for each that computes, their number may double
# A call that computes for ten times as long as is usual, and a second at least, holds up no other any longer.
_STUCK_FACTOR, _STUCK_AT_LEAST_S = 10, 1.0
_USUAL_AT_FIRST_S = 3.0
# Calls that wait, and of late took less CPU time than this on average, need no limit.
_CHEAP_S, _CALLS_TO_JUDGE, _NEWEST_WEIGHT = 0.02, 8, 0.1


class Pacer:
    """Sets `allowed` from what the processes of the running calls are doing."""

    def __init__(self) -> None:
        self.allowed = 1
        self.has_seen_waiting = False
        self._ended = 0
        self._ended_s = 0.0
        self._recent_cpu_s = 0.0  # of a call
        self._cpu_s: dict[int, float] = {}  # each process's, at the last look
        self._parents: dict[int, int] = {}  # kept between looks, since a machine may have thousands of processes

    def note_end(self, seconds: float, cpu_s: float) -> None:
        self._recent_cpu_s += _NEWEST_WEIGHT * (cpu_s - self._recent_cpu_s)
        self._ended += 1
        self._ended_s += seconds

    def look(self, starts: Mapping[int, float]) -> None:
        """Take a look at the running calls. `starts` has when each began, by the pid of its lane."""
        if self.has_seen_waiting and self._ended >= _CALLS_TO_JUDGE and self._recent_cpu_s < _CHEAP_S:
            self.allowed = sys.maxsize  # a look at hundreds of processes would cost more than the calls do
            return
        now = time.monotonic()
        ages = {pid: now - start for pid, start in starts.items() if now - start > _YOUNGEST_S}
        if not ages:
            return
        usual_s = self._ended_s / self._ended if self._ended else _USUAL_AT_FIRST_S
        stuck_s = max(_STUCK_AT_LEAST_S, _STUCK_FACTOR * usual_s)
        active = self._computing_lanes(ages)
        computing = sum(ages[pid] < stuck_s for pid in active)
        waiting = len(ages) - len(active)
        self.has_seen_waiting |= waiting > 0
        may_double = computing * _SLEEPERS_A_COMPUTER <= waiting
        self.allowed = len(ages) - computing + (max(1, waiting) if may_double else 1)

    def _computing_lanes(self, lanes: Collection[int]) -> set[int]:
        """Those of some lanes that compute, themselves or in a process under them."""
        self._parents = {pid: self._parents.get(pid) or _parent_of(pid) for pid in psutil.pids()}
        children = defaultdict(list)
        for pid, parent in self._parents.items():
            children[parent].append(pid)
        computing, cpu_s = set(), {}
        for lane in lanes:
            family = [lane]
            for pid in family:
                family += children.pop(pid, [])
                with suppress(psutil.Error):  # it has ended
                    about = psutil.Process(pid).as_dict(["status", "cpu_times"])
                    cpu_s[pid] = sum(about["cpu_times"][:2]) if about["cpu_times"] else 0
                    # The state is only its main thread's.
                    if about["status"] in _COMPUTING_STATES or cpu_s[pid] > self._cpu_s.get(pid, cpu_s[pid]):
                        computing.add(lane)
        self._cpu_s = cpu_s
        return computing


def _parent_of(pid: int) -> int:
    """A process's parent, or -1 if that cannot be read."""
    try:
        return int(psutil.Process(pid).ppid())
    except psutil.Error:
        return -1

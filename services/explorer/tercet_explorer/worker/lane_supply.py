"""Where lanes come from. The worker forks them, since a job's fork has gRPC's threads, and must not fork itself."""

import asyncio
import contextlib
import multiprocessing
import os
import pickle
import resource
import time
from collections.abc import Iterator
from multiprocessing import reduction
from multiprocessing.connection import Connection

import psutil

from tercet import plain_code
from tercet_explorer.worker.children import Child, kept_from_children

_MEMORY_TO_LEAVE = 512 << 20


class LaneOrders:
    """The job's side. Its calls block for the few milliseconds that the worker takes."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def start(self) -> tuple[int, Connection] | None:
        """A new lane's pid and its connection. None if the worker has no room for more."""
        with _exiting_if_worker_is_gone():
            self._connection.send(None)
            pid = self._connection.recv()
            return (pid, Connection(reduction.recv_handle(self._connection))) if pid else None

    def end(self, pid: int) -> str:
        """Have a lane killed. Returns how it died, which may have been earlier."""
        with _exiting_if_worker_is_gone():
            self._connection.send(pid)
            return str(self._connection.recv())


@contextlib.contextmanager
def _exiting_if_worker_is_gone() -> Iterator[None]:
    """Without its worker a job can deliver nothing, and would only show the user a traceback for each task."""
    try:
        yield
    except (EOFError, ConnectionError):
        os._exit(1)


class LaneSupply:
    """The worker's side, for one job."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lanes: dict[int, Child] = {}
        self.ready: list[tuple[Child, Connection]] = []
        self.most = 0  # that the job has had at once

    def __len__(self) -> int:
        return len(self._lanes)

    def prepare(self) -> None:
        """Fork a lane before the job asks for it, so that no step waits for that."""
        self.ready.append(_fork_lane())

    def fill_order(self, *, has_room: bool) -> None:
        """Answer the job's next order. Its first lane needs no room."""
        with contextlib.suppress(EOFError, OSError):  # the job has died, which its own handle shows
            pid = self.connection.recv()
            if pid:
                self.connection.send(self._lanes.pop(pid).end())
            elif self._lanes and not (has_room and (self.ready or has_memory())):
                self.connection.send(None)
            else:
                self._hand_over(*self._take_lane())

    def end_the_dead(self) -> None:
        """Kill the lanes that are frozen, and the children of dead ones, which may hold their connections open."""
        for lane in self._lanes.values():
            lane.has_exited()

    def close(self) -> None:
        for lane, connection in self.ready:
            lane.end()
            connection.close()
        for lane in self._lanes.values():
            lane.end()
        self._lanes, self.ready = {}, []
        self.connection.close()

    def _take_lane(self) -> tuple[Child, Connection]:
        while self.ready:
            lane, connection = self.ready.pop()
            if not (lane.has_exited() or lane.is_stopped):
                return lane, connection
            lane.end()
            connection.close()
        return _fork_lane()

    def _hand_over(self, lane: Child, connection: Connection) -> None:
        self._lanes[lane.pid] = lane
        self.most = max(self.most, len(self._lanes))
        with connection:
            self.connection.send(lane.pid)
            reduction.send_handle(self.connection, connection.fileno(), lane.pid)


def has_memory() -> bool:
    """Whether the machine has room for another lane."""
    return bool(psutil.virtual_memory().available > _MEMORY_TO_LEAVE)


def _fork_lane() -> tuple[Child, Connection]:
    ours, its = multiprocessing.Pipe()
    kept_from_children(ours)
    with its:
        return Child(lambda: _serve_until_closed(its)), ours


def _serve_until_closed(connection: Connection) -> None:
    with contextlib.suppress(OSError):  # its job has ended in the middle of a call
        _serve(connection)


def _serve(connection: Connection) -> None:
    """A lane's life: answer one call after another, each with the CPU time that it took."""
    loop = asyncio.new_event_loop()
    # A fork's first call takes milliseconds, to copy the pages that it touches. So this one is made beforehand.
    loop.run_until_complete(plain_code.answer(pickle.dumps((plain_code.call, (int,)))))
    while True:
        request, cpu_s = connection.recv_bytes(), _cpu_s()
        answer = loop.run_until_complete(plain_code.answer(request))
        plain_code.flush_output()  # a lane ends by being killed, with no time for that
        connection.send((answer, _cpu_s() - cpu_s))


def _cpu_s() -> float:
    """Of this process, and of the subprocesses that it has waited for."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime

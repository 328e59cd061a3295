"""Where lanes come from. The worker forks them, since a job's fork has gRPC's threads, and must not fork itself."""

import asyncio
import contextlib
import multiprocessing
import sys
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
        self._connection.send(None)
        pid = self._connection.recv()
        return (pid, Connection(reduction.recv_handle(self._connection))) if pid else None

    def end(self, pid: int) -> str:
        """Have a lane killed. Returns how it died, which may have been earlier."""
        self._connection.send(pid)
        return str(self._connection.recv())


class LaneSupply:
    """The worker's side, for one job."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._lanes: dict[int, Child] = {}
        self._ready: tuple[Child, Connection] | None = None

    def __len__(self) -> int:
        return len(self._lanes)

    def prepare(self) -> None:
        """Fork the job's first lane now, so that no step waits for it."""
        self._ready = _fork_lane()

    def fill_order(self, *, has_room: bool) -> None:
        """Answer the job's next order. Its first lane needs no room."""
        with contextlib.suppress(EOFError, OSError):  # the job has died, which its own handle shows
            pid = self.connection.recv()
            if pid:
                self.connection.send(self._lanes.pop(pid).end())
            elif self._lanes and not (has_room and psutil.virtual_memory().available > _MEMORY_TO_LEAVE):
                self.connection.send(None)
            else:
                self._hand_over(*self._take_lane())

    def end_the_dead(self) -> None:
        """Kill the lanes that are frozen, and the children of dead ones, which may hold their connections open."""
        for lane in self._lanes.values():
            lane.has_exited()

    def close(self) -> None:
        if self._ready:
            self._ready[0].end()
            self._ready[1].close()
        for lane in self._lanes.values():
            lane.end()
        self._lanes, self._ready = {}, None
        self.connection.close()

    def _take_lane(self) -> tuple[Child, Connection]:
        ready, self._ready = self._ready, None
        if ready and not (ready[0].has_exited() or ready[0].is_stopped):
            return ready
        if ready:
            ready[0].end()
            ready[1].close()
        return _fork_lane()

    def _hand_over(self, lane: Child, connection: Connection) -> None:
        self._lanes[lane.pid] = lane
        with connection:
            self.connection.send(lane.pid)
            reduction.send_handle(self.connection, connection.fileno(), lane.pid)


def _fork_lane() -> tuple[Child, Connection]:
    ours, its = multiprocessing.Pipe()
    kept_from_children(ours)
    with its:
        return Child(lambda: _serve(its)), ours


def _serve(connection: Connection) -> None:
    """A lane's life: answer one call after another."""
    loop = asyncio.new_event_loop()
    while True:
        answer = loop.run_until_complete(plain_code.answer(connection.recv_bytes()))
        with contextlib.suppress(OSError, ValueError):  # a lane ends by being killed, with no time to flush
            sys.stdout.flush()
        connection.send_bytes(answer)

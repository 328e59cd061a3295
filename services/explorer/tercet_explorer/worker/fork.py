"""The process that runs one job. It is forked before its job comes, so that no step waits for it to start."""

import contextlib
import multiprocessing
import socket
from collections.abc import Iterator

from tercet.net.streams import Setback
from tercet_explorer.jobs import MAX_ASSIGNMENTS, Work
from tercet_explorer.worker.board import Board
from tercet_explorer.worker.children import Child, kept_from_children
from tercet_explorer.worker.job import JobRunner, Links
from tercet_explorer.worker.lane_supply import LaneOrders, LaneSupply
from tercet_explorer.worker.outcomes import OutcomeReader, OutcomeWriter


class Fork:
    """Forks a process for one job, and is the worker's handle on it and on its lanes."""

    def __init__(self, runner: JobRunner, timeout_s: float, likely_explorer: str | None) -> None:
        self._board = Board(MAX_ASSIGNMENTS, timeout_s, runner.timeout_hint)
        its_pipe, self._pipe = multiprocessing.Pipe(duplex=False)
        our_orders, its_orders = multiprocessing.Pipe()
        our_socket, its_socket = socket.socketpair()
        for end in (self._pipe, our_orders, our_socket):
            kept_from_children(end)

        def main() -> None:
            links = Links(its_pipe.recv, OutcomeWriter(its_socket), self._board, LaneOrders(its_orders))
            runner.run(links, likely_explorer)

        with its_pipe, its_orders, its_socket:
            self._process = Child(main)
        self.outcomes = OutcomeReader(our_socket)
        self.lanes = LaneSupply(our_orders)
        self._leases: list[str] = []

    def is_ready(self) -> bool:
        """Whether it can take a job. It may have been killed, or frozen, while it waited."""
        return not (self._process.has_exited() or self._process.is_stopped)

    def give(self, work: Work) -> None:
        """Start the job. If the fork has died, `must_end` will say so."""
        self._leases = [assignment.lease for assignment in work.assignments]
        self._board.use_only(len(self._leases))
        self.outcomes.awaited = set(range(len(self._leases)))
        with contextlib.suppress(ConnectionError):
            self._pipe.send(work)

    def must_end(self) -> bool:
        """Whether it has died or is frozen, or user code has kept it from enforcing a deadline itself."""
        self.lanes.end_the_dead()
        if self._process.has_exited():
            return True
        return bool(self._board.overdue()) and not self._process.is_stopped

    def end(self) -> list[Setback]:
        """Kill it, its lanes, and whatever user code started. Returns a setback for each outcome that is missing."""
        overdue = self._board.overdue()
        self._pipe.close()
        death = self._process.end()
        self.lanes.close()
        self.outcomes.close()
        return list(self._setbacks(overdue, death))

    def _setbacks(self, overdue: list[int], death: str) -> Iterator[Setback]:
        """Only an assignment that is surely to blame pays for it."""
        running = [] if self._process.was_frozen else self._board.in_user_code()
        for index in sorted(self.outcomes.awaited):
            lease = self._leases[index]
            was_alone_in_user_code = running == [index]
            is_another_overdue = any(other != index for other in overdue)
            is_to_blame = was_alone_in_user_code and not is_another_overdue
            if not running:
                yield Setback(lease, kind="lost", reason="lost", detail=death)
            elif not is_to_blame:
                yield Setback(lease, kind="bystander", reason="bystander")
            elif overdue:
                yield Setback(lease, "failed", "timeout", self._board.timeout_message)
            else:
                yield Setback(lease, "failed", "crash", f"{death} while it ran your code")

"""The process that runs one job. It is forked before its job comes, so that no step waits for it to start."""

import asyncio
import contextlib
import logging
import multiprocessing
import os
import random
import signal
import socket
from multiprocessing.connection import Connection
from typing import NoReturn

import psutil

from tercet_explorer.jobs import MAX_ASSIGNMENTS, Work
from tercet_explorer.worker.board import Board
from tercet_explorer.worker.outcomes import OutcomeReader, OutcomeWriter
from tercet_explorer.worker.rollouts import JobRunner

log = logging.getLogger(__name__)


class Fork:
    """Forks a process for one job, and is the worker's handle on it."""

    def __init__(self, runner: JobRunner, timeout_s: float, likely_explorer: str | None) -> None:
        self.board = Board(MAX_ASSIGNMENTS, timeout_s)
        its_pipe, self._pipe = multiprocessing.Pipe(duplex=False)
        our_socket, its_socket = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            self._pipe.close()
            our_socket.close()
            _live(runner, its_pipe, OutcomeWriter(its_socket), self.board, likely_explorer)
        its_pipe.close()
        its_socket.close()
        self.outcomes = OutcomeReader(our_socket)

    def give(self, work: Work) -> None:
        """Start the job. If the fork has died, `has_exited` will say so."""
        self.board.use_only(len(work.assignments))
        self.outcomes.awaited = set(range(len(work.assignments)))
        with contextlib.suppress(ConnectionError):
            self._pipe.send(work)

    def has_exited(self) -> bool:
        # The socket shows an exit at once, unless user code has forked and keeps it open.
        return self.outcomes.has_ended or psutil.Process(self._pid).status() == psutil.STATUS_ZOMBIE

    def end(self) -> int:
        """Kill it, and whatever user code started. Returns its wait status."""
        self._pipe.close()
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                kill(self._pid, signal.SIGKILL)
        _, status = os.waitpid(self._pid, 0)
        self.outcomes.close()
        return status


def _live(
    runner: JobRunner, pipe: Connection, outcomes: OutcomeWriter, board: Board, likely_explorer: str | None
) -> NoReturn:
    """Wait for a job, run it, and exit."""
    code = 1
    try:
        os.setpgrp()
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        random.seed()
        asyncio.run(runner.run(pipe.recv, outcomes, board, likely_explorer))
        code = 0
    except EOFError:
        pass  # the worker has gone
    except BaseException:
        log.exception("A job failed")
    finally:
        os._exit(code)

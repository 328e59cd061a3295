"""The rq worker: forks for each job, and kills the fork when user code passes its deadline."""

import asyncio
import contextlib
import logging
import os
import select
import signal
import time
from collections.abc import Iterator
from typing import Any

import psutil
import redis
import rq
from google.protobuf.json_format import ParseError
from prometheus_client import Counter
from rq.exceptions import DeserializationError, StopRequested
from rq.executions import Execution
from rq.job import Job
from rq.serializers import JSONSerializer

from tercet import rpc, streams
from tercet.config import Config
from tercet.errors import TercetError
from tercet.streams import Setback
from tercet_explorer import jobs
from tercet_explorer.jobs import RolloutJob, Work
from tercet_explorer.worker.board import Board
from tercet_explorer.worker.rollouts import Rollouts

log = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 0.5
_ALIVE_TTL_S = 10
_ASSIGNMENTS = Counter("tercet_worker_assignments", "Assignments that were run, by outcome", ["outcome"])


class RolloutWorker(rq.Worker):
    max_connection_wait_time = 1.0
    dequeue_timeout = 1  # how soon an idle worker notices the end of the run

    def __init__(self, client: redis.Redis, rollouts: Rollouts, timeout_s: float) -> None:
        super().__init__([jobs.open_queue(client)], connection=client, job_class=RolloutJob, serializer=JSONSerializer)
        self._rollouts, self._timeout_s = rollouts, timeout_s
        self._last_contact = time.monotonic()

    def subscribe(self) -> None:
        """No commands over pub/sub: its thread would be forked with every job, and can hang a shutdown."""

    def _install_signal_handlers(self) -> None:
        """Stop at once. The leases of an interrupted job are handed out again."""

    def heartbeat(self, timeout: int | None = None, pipeline: Any = None) -> None:
        if pipeline is None:  # between jobs
            silent = time.monotonic() - self._last_contact > rpc.RECONNECT_TIMEOUT_S
            if silent or self.connection.exists(streams.RUN_ENDED):
                raise StopRequested
            self._last_contact = time.monotonic()
            self.connection.set(jobs.worker_alive_key(), 1, ex=_ALIVE_TTL_S)
        super().heartbeat(timeout, pipeline)

    def execute_job(self, job: Job, queue: rq.Queue) -> None:
        assert isinstance(job, RolloutJob)
        execution = self.prepare_execution(job)
        try:
            work = job.work()
            board = Board(len(work.assignments), self._timeout_s)
        except (ValueError, TypeError, OSError, ParseError, DeserializationError) as error:
            log.warning("Refused a job that is not rollouts: %s", error)
            self.handle_job_failure(job, queue, exc_string=str(error), execution=execution)
            return
        job.run = lambda: asyncio.run(self._rollouts.run(work, board))
        self._beat(job, jobs.RUNNING)
        overdue, status = self._run_fork(job, queue, execution, board)
        self._last_contact = time.monotonic()
        _ASSIGNMENTS.labels("sent").inc(len(work.assignments) - len(board.unsent()))
        for setback in _setbacks(work, board, overdue, status, self._timeout_s):
            _ASSIGNMENTS.labels(setback.reason).inc()
            self.connection.xadd(streams.EXPERIENCES, setback.fields())  # type: ignore[arg-type]
        self._beat(job, jobs.ENDED)
        self.executions.pop(execution.id, None)
        if status:
            self.handle_job_failure(job, queue, exc_string=_describe_exit(status), execution=execution)

    def _run_fork(self, job: Job, queue: rq.Queue, execution: Execution, board: Board) -> tuple[list[int], int]:
        """Returns the assignments that passed their deadline, and the fork's wait status."""
        exited, held_by_fork = os.pipe()
        self.fork_work_horse(job, queue)
        os.close(held_by_fork)
        fork = self.horse_pid
        try:
            # The pipe shows an exit at once, unless user code has forked and keeps it open.
            while not select.select([exited], [], [], _WATCH_INTERVAL_S)[0] and not _has_exited(fork):
                if board.overdue():
                    break
                with contextlib.suppress(redis.RedisError):
                    self._beat(job, jobs.RUNNING)
                    if time.monotonic() - self._last_contact > self.job_monitoring_interval:
                        self.maintain_heartbeats(job, execution)
                        self._last_contact = time.monotonic()
                    if self.connection.exists(streams.RUN_ENDED):
                        break
            overdue = board.overdue()
        finally:
            os.close(exited)
            for kill in (os.kill, os.killpg):  # the fork, and whatever user code started
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    kill(fork, signal.SIGKILL)
        return overdue, os.waitpid(fork, 0)[1]

    def _beat(self, job: Job, state: bytes) -> None:
        self.connection.set(jobs.heartbeat_key(job.id), state, ex=jobs.HEARTBEAT_TTL_S[state])
        self.connection.set(jobs.worker_alive_key(), 1, ex=_ALIVE_TTL_S)


def _has_exited(pid: int) -> bool:
    return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def _setbacks(work: Work, board: Board, overdue: list[int], status: int, timeout_s: float) -> Iterator[Setback]:
    """Account for each assignment that the fork did not deliver. Only one that is surely to blame pays for it."""
    running = board.in_user_code()
    for index in board.unsent():
        lease = work.assignments[index].lease
        if not running:
            yield Setback(lease, "lost", "lost", _describe_exit(status))
        elif running != [index] or overdue not in ([], running):
            yield Setback(lease, "bystander", "bystander")
        elif overdue:
            yield Setback(lease, "failed", "timeout", f"your code ran past rollout.timeout_s ({timeout_s:g} s)")
        else:
            yield Setback(lease, "failed", "crash", f"{_describe_exit(status)} while it ran your code")


def _describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    return f"the worker's process {f'died of {signal.Signals(-code).name}' if code < 0 else f'exited with {code}'}"


def run_worker(config: Config, redis_url: str) -> None:
    client = streams.connect_blocking(redis_url)
    rollouts: Rollouts | None = None
    deadline = time.monotonic() + rpc.RECONNECT_TIMEOUT_S
    # rq gives up when Redis fails in mid-job, so each pass is a new rq worker in the same process.
    while True:
        try:
            if (failure := client.get(streams.RUN_ENDED)) is not None:
                break
            deadline = time.monotonic() + rpc.RECONNECT_TIMEOUT_S
            rollouts = rollouts or Rollouts(config, redis_url)
            RolloutWorker(client, rollouts, config.rollout.timeout_s).work(logging_level="WARNING")
        except redis.RedisError as error:
            if time.monotonic() > deadline:
                raise TercetError(f"Waited {rpc.RECONNECT_TIMEOUT_S} s for Redis: {error}") from None
            time.sleep(0.2)
    if failure:
        raise TercetError(failure.decode() if isinstance(failure, bytes) else failure)

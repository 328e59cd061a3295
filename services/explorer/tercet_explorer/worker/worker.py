"""The rq worker: runs each job in a fork, and kills the fork when user code passes its deadline."""

import contextlib
import gc
import logging
import os
import signal
import time
from collections.abc import Iterator
from typing import Any

import redis
import rq
from google.protobuf.json_format import ParseError
from prometheus_client import Counter
from rq.exceptions import DeserializationError, StopRequested
from rq.job import Job
from rq.serializers import JSONSerializer

from tercet.config import Config
from tercet.errors import TercetError
from tercet.net import rpc, streams
from tercet.net.streams import Setback
from tercet_explorer import jobs
from tercet_explorer.jobs import RolloutJob, Work
from tercet_explorer.worker.fork import Fork
from tercet_explorer.worker.outcomes import OutcomeReader
from tercet_explorer.worker.rollouts import JobRunner

log = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 0.5
_FULL_STREAM_PAUSE_S = 0.05
_REDIS_RETRY_PAUSE_S = 0.2
_ALIVE_TTL_S = 10
_ASSIGNMENTS = Counter("tercet_worker_assignments", "Assignments that were run, by outcome", ["outcome"])


class RolloutWorker(rq.Worker):
    """Runs the jobs that rq hands it. Their outcomes go to the experience stream, so rq keeps no record of them."""

    max_connection_wait_time = 1.0
    dequeue_timeout = 1  # how soon an idle worker notices the end of the run

    def __init__(self, client: redis.Redis, runner: JobRunner, timeout_s: float) -> None:
        super().__init__([jobs.open_queue(client)], connection=client, job_class=RolloutJob, serializer=JSONSerializer)
        self._runner, self._timeout_s = runner, timeout_s
        self._last_contact = time.monotonic()
        self._last_heartbeat = -_WATCH_INTERVAL_S
        self._spare: Fork | None = None

    def subscribe(self) -> None:
        """Take no commands over pub/sub: its thread would be forked with every job, and can hang a shutdown."""

    def _install_signal_handlers(self) -> None:
        """Install none, so that a signal stops it at once. The leases of an interrupted job are handed out again."""

    def heartbeat(self, timeout: int | None = None, pipeline: Any = None) -> None:
        """Say that the worker is alive, and stop it if the run has ended. rq calls this several times for each job."""
        now = time.monotonic()
        if pipeline is not None or now - self._last_heartbeat < _WATCH_INTERVAL_S:
            return
        if now - self._last_contact > rpc.RECONNECT_TIMEOUT_S or self.connection.exists(streams.RUN_ENDED):
            raise StopRequested
        self._last_contact = self._last_heartbeat = now
        self.connection.set(jobs.worker_alive_key(), 1, ex=_ALIVE_TTL_S)
        super().heartbeat(timeout)

    def teardown(self) -> None:
        if self._spare:
            self._spare.end()
        super().teardown()  # type: ignore[no-untyped-call]

    def execute_job(self, job: Job, queue: rq.Queue) -> None:
        """Run a job in a fork, send an outcome for each of its assignments, and make the next job's fork."""
        assert isinstance(job, RolloutJob)
        try:
            work = job.work()
        except (ValueError, TypeError, ParseError, DeserializationError) as error:
            log.warning("Refused a job that is not rollouts: %s", error)
            self._forget(job, queue)
            return
        fork = self._take_fork()
        try:
            fork.give(work)
            self._beat(job, jobs.RUNNING)
            self._forget(job, queue)
            overdue = self._watch(job, fork)
        finally:
            status = fork.end()
        self._last_contact = time.monotonic()
        _ASSIGNMENTS.labels("sent").inc(len(work.assignments) - len(fork.outcomes.awaited))
        for setback in _setbacks(work, fork, overdue, status, self._timeout_s):
            _ASSIGNMENTS.labels(setback.reason).inc()
            fork.outcomes.unsent.append(setback.fields())
        self._send_the_rest(job, fork.outcomes)
        self._beat(job, jobs.ENDED)
        self._spare = Fork(self._runner, self._timeout_s, likely_explorer=work.explorer)

    def _take_fork(self) -> Fork:
        """The fork that is waiting, or a new one if that has been killed."""
        spare, self._spare = self._spare, None
        if spare and not spare.has_exited():
            return spare
        if spare:
            spare.end()
        return Fork(self._runner, self._timeout_s, likely_explorer=None)

    def _watch(self, job: Job, fork: Fork) -> list[int]:
        """Pass outcomes on until the fork exits, or has to be killed. Returns the assignments past their deadline."""
        while True:
            fork.outcomes.read(_WATCH_INTERVAL_S)
            if fork.has_exited() or fork.board.overdue():
                break
            with contextlib.suppress(redis.RedisError):
                self._send(fork.outcomes)
                run_goes_on = self._beat(job, jobs.RUNNING)
                if not run_goes_on:
                    break
        return fork.board.overdue()

    def _send(self, outcomes: OutcomeReader) -> None:
        """Add as many outcomes to the experience stream as it has room for."""
        stream, window = streams.EXPERIENCES, streams.EXPERIENCE_WINDOW
        outcomes.unsent = streams.add_what_fits(self.connection, stream, outcomes.unsent, window)

    def _send_the_rest(self, job: Job, outcomes: OutcomeReader) -> None:
        """Send what is left of an ended job, waiting while the stream is full."""
        deadline = time.monotonic() + streams.FULL_STREAM_TIMEOUT_S
        self._send(outcomes)
        while outcomes.unsent:
            run_goes_on = self._beat(job, jobs.RUNNING)
            if not run_goes_on or time.monotonic() >= deadline:
                return
            time.sleep(_FULL_STREAM_PAUSE_S)
            self._send(outcomes)

    def _forget(self, job: Job, queue: rq.Queue) -> None:
        """Remove a job from rq's records."""
        pipeline = self.connection.pipeline()
        pipeline.lrem(queue.intermediate_queue_key, 1, job.id)
        pipeline.delete(job.key)
        pipeline.execute()

    def _beat(self, job: Job, state: bytes) -> bool:
        """Tell the explorer how the job stands. Returns whether the run goes on."""
        pipeline = self.connection.pipeline(transaction=False)
        pipeline.set(jobs.heartbeat_key(job.id), state, ex=jobs.HEARTBEAT_TTL_S[state])
        pipeline.set(jobs.worker_alive_key(), 1, ex=_ALIVE_TTL_S)
        pipeline.exists(streams.RUN_ENDED)
        *_, has_ended = pipeline.execute()
        return not has_ended


def _setbacks(work: Work, fork: Fork, overdue: list[int], status: int, timeout_s: float) -> Iterator[Setback]:
    """Account for each assignment that the fork did not deliver. Only one that is surely to blame pays for it."""
    running = fork.board.in_user_code()
    for index in sorted(fork.outcomes.awaited):
        lease = work.assignments[index].lease
        was_alone_in_user_code = running == [index]
        is_another_overdue = any(other != index for other in overdue)
        is_to_blame = was_alone_in_user_code and not is_another_overdue
        if not running:
            yield Setback(lease, kind="lost", reason="lost", detail=_describe_exit(status))
        elif not is_to_blame:
            yield Setback(lease, kind="bystander", reason="bystander")
        elif overdue:
            yield Setback(lease, "failed", "timeout", f"your code ran past rollout.timeout_s ({timeout_s:g} s)")
        else:
            yield Setback(lease, "failed", "crash", f"{_describe_exit(status)} while it ran your code")


def _describe_exit(status: int) -> str:
    code = os.waitstatus_to_exitcode(status)
    if code < 0:
        return f"the worker's process died of {signal.Signals(-code).name}"
    return f"the worker's process exited with {code}"


def run_worker(config: Config, redis_url: str) -> None:
    """Work on jobs until the run ends. Raises if the run has failed, or Redis stays away."""
    client = streams.connect_blocking(redis_url)
    runner: JobRunner | None = None
    deadline = time.monotonic() + rpc.RECONNECT_TIMEOUT_S
    # rq gives up when Redis fails in mid-job, so each pass is a new rq worker in the same process.
    while True:
        try:
            failure = client.get(streams.RUN_ENDED)  # empty if the run has ended well
            if failure is not None:
                break
            deadline = time.monotonic() + rpc.RECONNECT_TIMEOUT_S
            runner = runner or JobRunner(config)
            gc.freeze()  # or a fork's collections would touch, and so copy, every page that the imports filled
            RolloutWorker(client, runner, config.rollout.timeout_s).work(logging_level="WARNING")
        except redis.RedisError as error:
            if time.monotonic() > deadline:
                raise TercetError(f"Waited {rpc.RECONNECT_TIMEOUT_S} s for Redis: {error}") from None
            time.sleep(_REDIS_RETRY_PAUSE_S)
    if failure:
        raise TercetError(failure.decode() if isinstance(failure, bytes) else failure)

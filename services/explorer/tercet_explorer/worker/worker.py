"""The rq worker: runs each job in a fork, passes its outcomes on, and kills a fork that is stuck."""

import contextlib
import gc
import logging
import multiprocessing.connection
import time
from dataclasses import dataclass
from typing import Any

import redis
import rq
from google.protobuf.json_format import ParseError
from prometheus_client import Counter
from rq.exceptions import DeserializationError, StopRequested
from rq.job import Job
from rq.serializers import JSONSerializer

from tercet.config import Config
from tercet.config.rollout import RolloutConfig
from tercet.errors import TercetError
from tercet.net import rpc, streams
from tercet_explorer import jobs
from tercet_explorer.jobs import RolloutJob
from tercet_explorer.worker.fork import Fork
from tercet_explorer.worker.job import JobRunner
from tercet_explorer.worker.lane_supply import has_memory
from tercet_explorer.worker.outcomes import OutcomeReader

log = logging.getLogger(__name__)

_WATCH_INTERVAL_S = 0.5
# Outcomes that come this close together are passed on together, and so cost the buffer one transaction.
_GATHER_S = 0.05
_MAX_JOBS = 16  # at once, in one worker
_REDIS_RETRY_PAUSE_S = 0.2
_ALIVE_TTL_S = 10
_STARTING_TTL_S = 6  # of a job's first heartbeat
_ASSIGNMENTS = Counter("tercet_worker_assignments", "Assignments that were run, by outcome", ["outcome"])


@dataclass(eq=False)
class _RunningJob:
    id: str
    fork: Fork
    size: int  # in assignments
    ended_at: float | None = None  # of its fork; its outcomes may still wait for room in the stream


class RolloutWorker(rq.Worker):
    """Runs the jobs that rq hands it. Their outcomes go to the experience stream, so rq keeps no record of them."""

    max_connection_wait_time = 1.0
    dequeue_timeout = 1  # how soon an idle worker notices the end of the run

    def __init__(self, client: redis.Redis, runner: JobRunner, rollout: RolloutConfig) -> None:
        super().__init__([jobs.open_queue(client)], connection=client, job_class=RolloutJob, serializer=JSONSerializer)
        self._runner, self._rollout = runner, rollout
        self._last_contact = time.monotonic()
        self._last_heartbeat = -_WATCH_INTERVAL_S
        self._last_watch = self._last_sent = self._last_taken = 0.0
        self._jobs: list[_RunningJob] = []
        self._spare: Fork | None = None
        self._last_explorer: str | None = None
        self._lanes_needed: int | None = None  # by the last job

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

    def close(self) -> None:
        """End the fork that waits for the next job."""
        if self._spare:
            self._spare.end()

    def execute_job(self, job: Job, queue: rq.Queue) -> None:
        """Run a job. While it has tasks under way, run others beside it, so that a slow task holds up none."""
        self._start(job, queue)
        try:
            while self._jobs:
                self._listen()
                try:
                    self._report()
                    self._take_another(queue)
                except redis.RedisError:
                    if time.monotonic() - self._last_contact > rpc.RECONNECT_TIMEOUT_S:
                        raise
                    time.sleep(_REDIS_RETRY_PAUSE_S)
        finally:
            self._end_all()
        self.prepare()

    def prepare(self) -> None:
        """Make the next job's fork and its lanes, until they are ready or that job has come."""
        self._spare = self._spare or Fork(self._runner, self._rollout.timeout_s, self._last_explorer)
        lanes, wanted = self._spare.lanes, self._runner.lanes_to_prepare(self._lanes_needed)
        while len(lanes.ready) < wanted:
            is_first = not lanes.ready  # which the job needs in any case
            if not is_first and (self.queues[0].count > 0 or not has_memory()):
                return
            lanes.prepare()

    def _start(self, job: Job, queue: rq.Queue) -> None:
        """Give a job to a fork."""
        assert isinstance(job, RolloutJob)
        with contextlib.suppress(redis.RedisError):  # the next report tries again
            self._beat(starting=job.id)  # first, since a large job takes seconds to decode and to hand to its fork
            self._forget(job, queue)
        try:
            work = job.work()
        except (ValueError, TypeError, ParseError, DeserializationError) as error:
            log.warning("Refused a job that is not rollouts: %s", error)
        else:
            fork = self._take_fork()
            fork.give(work)
            self._jobs.append(_RunningJob(job.id, fork, len(work.assignments)))
            self._last_explorer, self._last_taken = work.explorer, time.monotonic()

    def _take_fork(self) -> Fork:
        """The fork that is waiting, or a new one if that has been killed."""
        spare, self._spare = self._spare, None
        if spare and spare.is_ready():
            return spare
        if spare:
            spare.end()
        return Fork(self._runner, self._rollout.timeout_s, likely_explorer=None)

    def _take_another(self, queue: rq.Queue) -> None:
        """Start a queued job if there is room for it. An idle worker, which waits for it, gets it first."""
        under_way = sum(len(job.fork.outcomes.awaited) for job in self._jobs if not job.ended_at)
        has_room = self._runner.uses_lanes and under_way < jobs.JOB_SIZE and 0 < len(self._jobs) < _MAX_JOBS
        if has_room and time.monotonic() - self._last_taken >= _GATHER_S:
            self._last_taken = time.monotonic()
            options: dict[str, Any] = {"job_class": RolloutJob, "serializer": JSONSerializer}
            if found := queue.dequeue_any([queue], None, connection=self.connection, **options):
                self._start(*found)

    def _listen(self) -> None:
        """Take outcomes and orders for lanes from the forks for a moment, and end the forks that are done."""
        live = [job for job in self._jobs if not job.ended_at]
        connections = [end for job in live for end in (job.fork.outcomes.connection, job.fork.lanes.connection)]
        ready = multiprocessing.connection.wait(connections, _GATHER_S)
        now = time.monotonic()
        is_time_to_watch = now - self._last_watch >= _WATCH_INTERVAL_S
        if is_time_to_watch:
            self._last_watch = now
        for job in live:
            fork = job.fork
            if fork.lanes.connection in ready:
                lanes = sum(len(other.fork.lanes) for other in live)
                fork.lanes.fill_order(has_room=lanes < self._rollout.max_concurrent_calls)
            if fork.outcomes.connection in ready:
                fork.outcomes.read(0)
            is_done = not fork.outcomes.awaited or fork.outcomes.has_ended
            if is_done or (is_time_to_watch and fork.must_end()):
                self._end(job)

    def _end(self, job: _RunningJob) -> None:
        """Kill a job's fork, and give each of its assignments an outcome."""
        outcomes = job.fork.outcomes
        with contextlib.suppress(redis.RedisError):  # first, since a step may be waiting for these
            self._send(outcomes)
        setbacks = job.fork.end()
        self._lanes_needed = job.fork.lanes.most
        _ASSIGNMENTS.labels("sent").inc(job.size - len(setbacks))
        for setback in setbacks:
            _ASSIGNMENTS.labels(setback.reason).inc()
            outcomes.unsent.append(setback.fields())
        job.ended_at = time.monotonic()

    def _end_all(self) -> None:
        for job in self._jobs:
            if not job.ended_at:
                job.fork.end()
        self._jobs = []

    def _report(self) -> None:
        """Pass outcomes on, forget the jobs that have none left, and say that the others are alive."""
        now = time.monotonic()
        if now - self._last_sent >= _GATHER_S or any(job.ended_at for job in self._jobs):
            self._last_sent = now
            for job in self._jobs:
                self._send(job.fork.outcomes)
        for job in list(self._jobs):
            if job.ended_at and (not job.fork.outcomes.unsent or now - job.ended_at > streams.FULL_STREAM_TIMEOUT_S):
                key = jobs.heartbeat_key(job.id)
                self.connection.set(key, jobs.ENDED, ex=jobs.HEARTBEAT_TTL_S[jobs.ENDED])
                self._jobs.remove(job)
        if now - self._last_contact >= _WATCH_INTERVAL_S and not self._beat():
            self._end_all()

    def _send(self, outcomes: OutcomeReader) -> None:
        """Add as many outcomes to the experience stream as it has room for."""
        if outcomes.unsent:
            stream, window = streams.EXPERIENCES, streams.EXPERIENCE_WINDOW
            outcomes.unsent = streams.add_what_fits(self.connection, stream, outcomes.unsent, window)

    def _forget(self, job: Job, queue: rq.Queue) -> None:
        """Remove a job from rq's records."""
        pipeline = self.connection.pipeline()
        pipeline.lrem(queue.intermediate_queue_key, 1, job.id)
        pipeline.delete(job.key)
        pipeline.execute()

    def _beat(self, starting: str | None = None) -> bool:
        """Tell the explorers that their jobs are running. Returns whether the run goes on."""
        pipeline = self.connection.pipeline(transaction=False)
        for job in self._jobs:
            pipeline.set(jobs.heartbeat_key(job.id), jobs.RUNNING, ex=jobs.HEARTBEAT_TTL_S[jobs.RUNNING])
        if starting:
            pipeline.set(jobs.heartbeat_key(starting), jobs.RUNNING, ex=_STARTING_TTL_S)
        pipeline.set(jobs.worker_alive_key(), 1, ex=_ALIVE_TTL_S)
        pipeline.exists(streams.RUN_ENDED)
        *_, has_ended = pipeline.execute()
        self._last_contact = time.monotonic()
        return not has_ended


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
            worker = RolloutWorker(client, runner, config.rollout)
            with contextlib.closing(worker):
                worker.prepare()
                worker.work(logging_level="WARNING")
        except redis.RedisError as error:
            if time.monotonic() > deadline:
                raise TercetError(f"Waited {rpc.RECONNECT_TIMEOUT_S} s for Redis: {error}") from None
            time.sleep(_REDIS_RETRY_PAUSE_S)
    if failure:
        raise TercetError(failure.decode() if isinstance(failure, bytes) else failure)

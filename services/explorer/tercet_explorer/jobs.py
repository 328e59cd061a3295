"""What explorers and workers agree on: the rq queue, what a job holds, and its heartbeat."""

import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import redis
import rq
from google.protobuf.json_format import MessageToDict, ParseDict
from rq.job import Job
from rq.serializers import JSONSerializer

from tercet.net import streams
from tercet.v1.buffer_pb2 import Assignment

FUNCTION = "tercet.rollouts"
JOB_SIZE = 64  # assignments, and about as many as a worker has under way
MAX_ASSIGNMENTS = 1 << 16  # in one job
GRACE_S = 1.5  # covers the moment between leaving the queue and the first heartbeat
RUNNING, ENDED = b"running", b"ended"
# After a job ends, its leases are renewed for up to two minutes while the buffer catches up with the stream.
HEARTBEAT_TTL_S = {RUNNING: 3, ENDED: 120}
_FAILURE_TTL_S = 60  # how long rq keeps a job that failed


@dataclass(frozen=True)
class Work:
    """What a job holds."""

    explorer: str  # the address at which its replies are sampled
    version: int
    assignments: Sequence[Assignment]


class RolloutJob(Job):
    """A job that can only be rollouts. rq would import and call any function or callback that Redis names."""

    _FIELDS = frozenset({b"data", b"origin", b"status", b"created_at", b"enqueued_at", b"result_ttl", b"failure_ttl"})

    def restore(self, raw_data: dict[bytes, bytes]) -> Any:
        super().restore({key: value for key, value in raw_data.items() if key in self._FIELDS})

    def work(self) -> Work:
        """Decode the job's arguments. Raises if it is not a job that an explorer would send."""
        if self.func_name != FUNCTION:
            raise ValueError(f"a job may only run {FUNCTION}")
        explorer, version, assignments = self.args
        if not 1 <= len(assignments) <= MAX_ASSIGNMENTS:
            raise ValueError(f"a job should have from 1 to {MAX_ASSIGNMENTS:,} assignments")
        return Work(str(explorer), int(version), [ParseDict(fields, Assignment()) for fields in assignments])


def open_queue(client: redis.Redis) -> rq.Queue:
    return rq.Queue("tercet", connection=client, job_class=RolloutJob, serializer=JSONSerializer)


def heartbeat_key(job_id: str) -> str:
    return f"tercet:heartbeat:{job_id}"


def worker_alive_key() -> str:
    """The key that exists while a worker on this host is alive, for a container's health check."""
    return f"tercet:worker:{socket.gethostname()}"


class Dispatcher:
    """The explorer's side of the queue: it adds jobs and watches them. Its calls block on Redis."""

    def __init__(self, client: redis.Redis) -> None:
        self._client, self._queue = client, open_queue(client)
        self._last_seen: dict[str, float] = {}

    def enqueue(self, job_id: str, work: Work) -> None:
        arguments = (work.explorer, work.version, [MessageToDict(assignment) for assignment in work.assignments])
        self._queue.enqueue_call(
            FUNCTION, arguments, job_id=job_id, description=FUNCTION, result_ttl=0, failure_ttl=_FAILURE_TTL_S
        )

    def vanished(self, job_ids: Sequence[str]) -> set[str]:
        """The jobs that are neither queued nor have a heartbeat: their worker died, or Redis lost them."""
        pipeline = self._client.pipeline()
        pipeline.xlen(streams.EXPERIENCES)
        for job_id in job_ids:
            pipeline.lpos(self._queue.key, job_id)
            pipeline.get(heartbeat_key(job_id))
        try:
            backlog, *answers = pipeline.execute()
        except redis.RedisError:
            return set()  # handing them out again would not help until Redis is back, and then we shall see
        # What an ended job sent is either in the stream or has been taken by the buffer, unless Redis lost it.
        signs_of_life = (RUNNING, ENDED) if backlog else (RUNNING,)
        now = time.monotonic()
        seen_before, self._last_seen = self._last_seen, {}
        for job_id, place_in_queue, heartbeat in zip(job_ids, answers[::2], answers[1::2], strict=True):
            is_there = place_in_queue is not None or heartbeat in signs_of_life
            self._last_seen[job_id] = now if is_there else seen_before.get(job_id, now)
        return {job_id for job_id, seen in self._last_seen.items() if now - seen > GRACE_S}

"""The explorer's main loops: claim assignments, hand them to workers, and keep their leases alive."""

import asyncio
import math
import time
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING

import redis

from tercet.config import Config
from tercet.errors import TercetError
from tercet.net import rpc, streams
from tercet.net.service import SerialThread, until_first_ends, wait
from tercet.v1.buffer_pb2 import Assignment, ClaimRequest, RenewRequest
from tercet_explorer.jobs import JOB_SIZE, Dispatcher, Work
from tercet_explorer.loader import POLL_S, Loader

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

_LEAST_REFILL = JOB_SIZE // 4  # each job costs a fork, so a trickle of small ones would be wasteful
_LARGE_CLAIM_BYTES = 1 << 20
_REDIS_RETRY_PAUSE_S = 0.25


class Claims:
    """The assignments that this explorer holds, from their claim until the buffer has their outcome."""

    def __init__(
        self,
        config: Config,
        buffer: "BufferServiceAsyncStub",
        redis_url: str,
        address: str,
        loader: Loader,
    ) -> None:
        self._buffer, self._address, self._loader = buffer, address, loader
        self._workers = max(1, config.workers // config.rollout.explorers)
        self._dispatcher = Dispatcher(streams.connect_blocking(redis_url))
        self._redis_thread = SerialThread("dispatcher")
        self._held: dict[str, str | None] = {}  # each lease's job, once it has one
        self._undispatched: list[Assignment] = []  # they wait for their version
        self._wake, self._holding = asyncio.Event(), asyncio.Event()
        self.idle = asyncio.Event()  # set while no lease is held
        self.idle.set()

    def wake(self) -> None:
        """Ask the buffer for work now."""
        self._wake.set()

    async def run(self) -> None:
        await until_first_ends(self._claim_forever(), self._renew_forever())

    async def _claim_forever(self) -> None:
        while True:
            self._wake.clear()
            room = self._workers * JOB_SIZE - len(self._held)
            limit = room if room >= _LEAST_REFILL else 0
            claimed = await rpc.call_buffer(self._buffer.Claim, ClaimRequest(address=self._address, limit=limit))
            if claimed.assignments:
                self._held |= dict.fromkeys(assignment.lease for assignment in claimed.assignments)
                self._holding.set()
                self.idle.clear()
                self._undispatched += claimed.assignments
            if claimed.ByteSize() > _LARGE_CLAIM_BYTES:  # the buffer may have kept some back, to fit a message
                self._wake.set()
            if claimed.HasField("weights"):
                is_loaded = await self._loader.load(claimed.weights)
                if is_loaded:
                    await self._dispatch(claimed.weights.step)
            await wait(self._wake, POLL_S)

    async def _dispatch(self, version: int) -> None:
        """Queue the assignments that were waiting for this version."""
        # Leases may have run out meanwhile, if the weights came over a link that broke.
        assignments = [assignment for assignment in self._undispatched if assignment.lease in self._held]
        self._undispatched = []
        for job in split_into_jobs(assignments, self._workers):
            job_id = await self._enqueue(Work(self._address, version, job))
            for assignment in job:
                if assignment.lease in self._held:
                    self._held[assignment.lease] = job_id

    async def _enqueue(self, work: Work) -> str:
        """Queue a job and return its id. It waits while Redis is away, so an outage costs its assignments nothing."""
        deadline = time.monotonic() + rpc.RECONNECT_TIMEOUT_S
        while True:
            job_id = uuid.uuid4().hex
            try:
                await self._redis_thread(self._dispatcher.enqueue, job_id, work)
                return job_id
            except redis.RedisError as error:
                if time.monotonic() > deadline:
                    raise TercetError(f"Waited {rpc.RECONNECT_TIMEOUT_S} s for Redis: {error}") from None
                await asyncio.sleep(_REDIS_RETRY_PAUSE_S)

    async def _renew_forever(self) -> None:
        """Renew the leases of live jobs, give back those of vanished ones, and forget those that have ended."""
        while True:
            await self._holding.wait()
            asked = dict(self._held)
            jobs = list({job for job in asked.values() if job})
            vanished = await self._redis_thread(self._dispatcher.vanished, jobs)
            request = RenewRequest()
            for lease, job in asked.items():
                if job in vanished:
                    request.lost.append(lease)
                else:
                    request.leases.append(lease)
            renewed = await rpc.call_buffer(self._buffer.Renew, request)
            for lease in asked.keys() - set(renewed.leases):
                del self._held[lease]
                self._wake.set()
            if not self._held:
                self._holding.clear()
                self.idle.set()


def split_into_jobs(assignments: Sequence[Assignment], workers: int) -> list[Sequence[Assignment]]:
    """Make a job for each worker, so that slow rewards run in parallel, and one for each assignment that runs alone."""
    together = [assignment for assignment in assignments if not assignment.alone]
    size = max(1, math.ceil(len(together) / workers))
    jobs: list[Sequence[Assignment]] = [together[start : start + size] for start in range(0, len(together), size)]
    return jobs + [[assignment] for assignment in assignments if assignment.alone]

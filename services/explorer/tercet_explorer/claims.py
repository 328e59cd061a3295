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
from tercet_explorer.jobs import Dispatcher, Work
from tercet_explorer.loader import Loader

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub

POLL_S = 1.0
JOB_SIZE = 64


class Claims:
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
        self._is_async = config.is_async
        self._dispatcher = Dispatcher(streams.connect_blocking(redis_url))
        self._redis_thread = SerialThread("dispatcher")
        self._held: dict[str, str | None] = {}  # each lease's job, once it has one
        self._undispatched: list[Assignment] = []  # they wait for their version
        self._wake, self._holding = asyncio.Event(), asyncio.Event()
        self.idle = asyncio.Event()  # set while no lease is held
        self.idle.set()

    def wake(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        await until_first_ends(self._claim_forever(), self._renew_forever())

    async def _claim_forever(self) -> None:
        while True:
            self._wake.clear()
            # Refilling in whole jobs keeps them large; a trickle of small ones would each occupy a worker.
            room = (self._workers * JOB_SIZE - len(self._held)) // JOB_SIZE * JOB_SIZE
            room = min(room, (jobs := self._jobs_to_fill()) * JOB_SIZE)
            claimed = await rpc.call_buffer(self._buffer.Claim, ClaimRequest(address=self._address, limit=room))
            if claimed.assignments:
                self._held |= dict.fromkeys(assignment.lease for assignment in claimed.assignments)
                self._holding.set()
                self.idle.clear()
                self._undispatched += claimed.assignments
            if claimed.HasField("weights") and await self._loader.load(claimed.weights):
                # Leases may have run out meanwhile, if the weights came over a link that broke.
                held = [assignment for assignment in self._undispatched if assignment.lease in self._held]
                self._undispatched = []
                await self._dispatch(claimed.weights.step, held, jobs)
            await wait(self._wake, POLL_S)

    def _jobs_to_fill(self) -> int:
        """A worker is taken until its job's slowest task ends. In async mode, where work comes all the time, it
        therefore waits in the ledger and not in the queue, and some workers are left for the next claim."""
        if not self._is_async:
            return self._workers
        return math.ceil(max(0, self._workers + 1 - len(set(self._held.values()))) / 3)

    async def _dispatch(self, version: int, assignments: Sequence[Assignment], jobs: int) -> None:
        for job in split_into_jobs(assignments, max(1, jobs)):
            job_id = await self._enqueue(Work(self._address, version, job))
            self._held |= {each.lease: job_id for each in job if each.lease in self._held}

    async def _enqueue(self, work: Work) -> str:
        """The leases are kept while Redis is away, so that an outage costs their assignments nothing."""
        deadline = time.monotonic() + rpc.RECONNECT_TIMEOUT_S
        while True:
            try:
                await self._redis_thread(self._dispatcher.enqueue, job_id := uuid.uuid4().hex, work)
                return job_id
            except redis.RedisError as error:
                if time.monotonic() > deadline:
                    raise TercetError(f"Waited {rpc.RECONNECT_TIMEOUT_S} s for Redis: {error}") from None
                await asyncio.sleep(0.25)

    async def _renew_forever(self) -> None:
        while await self._holding.wait():
            asked = dict(self._held)
            jobs = list({job for job in asked.values() if job})
            vanished = await self._redis_thread(self._dispatcher.vanished, jobs)
            request = RenewRequest()
            for lease, job in asked.items():
                (request.lost if job in vanished else request.leases).append(lease)
            renewed = await rpc.call_buffer(self._buffer.Renew, request)
            for lease in asked.keys() - set(renewed.leases):
                del self._held[lease]
                self._wake.set()
            if not self._held:
                self._holding.clear()
                self.idle.set()


def split_into_jobs(assignments: Sequence[Assignment], workers: int) -> list[Sequence[Assignment]]:
    """A job for each worker, so that slow rewards run in parallel; then one each for those that must run alone."""
    together = [assignment for assignment in assignments if not assignment.alone]
    size = max(1, math.ceil(len(together) / workers))
    jobs: list[Sequence[Assignment]] = [together[start : start + size] for start in range(0, len(together), size)]
    return jobs + [[assignment] for assignment in assignments if assignment.alone]

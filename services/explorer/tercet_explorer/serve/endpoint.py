"""Serve mode's operations, which HTTP and gRPC are both thin shells over."""

import asyncio
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

import grpc

from tercet.config import Config
from tercet.net import rpc
from tercet.net.service import wait
from tercet.v1 import episodes_pb2 as pb
from tercet.v1.buffer_pb2 import ClaimRequest, GetStatusRequest
from tercet.v1.common_pb2 import Snapshot
from tercet_explorer.claims import POLL_S
from tercet_explorer.engine.pool import Engines
from tercet_explorer.loader import Loader
from tercet_explorer.serve.completions import Completions, model_name
from tercet_explorer.serve.requests import ChatRequest, TextRequest
from tercet_explorer.serve.responses import Json

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub
    from tercet.v1.episodes_pb2_grpc import EpisodeServiceAsyncStub

_HEALTH_TIMEOUT_S = 2


class Endpoint:
    """Every operation raises RefusedError for a request that cannot be granted."""

    wants_whole = False

    def __init__(
        self,
        config: Config,
        engines: Engines,
        loader: Loader,
        buffer: "BufferServiceAsyncStub",
        episodes: "EpisodeServiceAsyncStub",
        address: str,
    ) -> None:
        self._config, self._engines, self._buffer, self._episodes = config, engines, buffer, episodes
        self._address, self.model = address, model_name(config)
        self._completions, self._pending = Completions(config, engines), 0
        self._loader, self._wake = loader, asyncio.Event()

    def wake(self) -> None:
        self._wake.set()

    async def run(self) -> None:
        """Keep the engines at the newest version, updating one at a time."""
        while True:
            self._wake.clear()
            newest = await self._newest()
            behind = [engine for engine in self._engines.all if newest and not self._engines.hold(newest.step, engine)]
            oldest = min(behind, key=lambda engine: -1 if engine.version is None else engine.version, default=None)
            has_moved_on = newest and oldest and await self._loader.load(newest, only=oldest)
            if not has_moved_on:
                await wait(self._wake, POLL_S)

    async def why_not_ready(self) -> str | None:
        if any(engine.version is None for engine in self._engines.all):
            return "The model is still loading."
        try:
            await self._buffer.GetStatus(GetStatusRequest(), timeout=_HEALTH_TIMEOUT_S)
        except grpc.aio.AioRpcError:
            return "The buffer is not answering, so nothing can be recorded."
        return None

    async def report_health(self, set_health: Callable[[bool], Awaitable[None]]) -> None:
        while True:
            await set_health(ready := not await self.why_not_ready())
            await asyncio.sleep(POLL_S if ready else POLL_S / 10)

    async def complete(self, request: ChatRequest | TextRequest) -> AsyncGenerator[Json, None]:
        """Yields chunks if `request.stream`, else the one response."""
        if self._engines.all[0].version is None:
            raise rpc.RefusedError(grpc.StatusCode.UNAVAILABLE, "The model is still loading.")
        if self._pending and self._pending + request.n > self._config.serve.max_pending:
            problem = f"{self._pending:,} choices are under way, which is the limit (`serve.max_pending`). Try again."
            raise rpc.RefusedError(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        request = request.model_copy(update=self._config.serve.sampling.model_dump(exclude_none=True))
        self._pending += request.n
        try:
            async with aclosing(self._completions.complete(request, self)) as results:
                async for result in results:
                    yield result
        finally:
            self._pending -= request.n

    async def find_turn(self, turn_keys: list[str]) -> pb.Completion | None:
        found: pb.FindTurnResponse = await self._ask_buffer("FindTurn", pb.FindTurnRequest(turn_keys=turn_keys))
        return found.completion if found.HasField("completion") else None

    async def record(self, completion: pb.Completion) -> None:
        await self._ask_buffer("RecordCompletion", pb.RecordCompletionRequest(completion=completion))

    async def feedback(self, request: pb.FeedbackRequest) -> pb.FeedbackResponse:
        response: pb.FeedbackResponse = await self._ask_buffer("Feedback", request)
        return response

    async def commit(self, commit_id: str) -> pb.CommitResponse:
        # With an id, a retry across a restart of the buffer gets the first answer, not that of an empty commit.
        request = pb.CommitRequest(commit_id=commit_id or uuid.uuid4().hex)
        response: pb.CommitResponse = await self._ask_buffer("Commit", request)
        return response

    async def metrics(self) -> dict[str, float]:
        metrics = dict((await self._ask_buffer("GetMetrics", pb.GetMetricsRequest())).metrics)
        for index, engine in enumerate(self._engines.all):
            metrics[f"rollout/model_{index}/model_version"] = -1 if engine.version is None else engine.version
            metrics[f"rollout/model_{index}/running_choices"] = engine.replies_under_way
        return {key: int(value) for key, value in sorted(metrics.items())}

    async def _newest(self) -> Snapshot | None:
        claimed = await rpc.call_buffer(self._buffer.Claim, ClaimRequest(address=self._address))
        return claimed.weights if claimed.HasField("weights") else None

    async def _ask_buffer(self, method: str, request: Any) -> Any:
        try:
            return await rpc.call_buffer(getattr(self._episodes, method), request)
        except grpc.aio.AioRpcError as error:
            raise rpc.RefusedError(error.code(), error.details() or "") from None
        except rpc.BufferGoneError as error:
            raise rpc.RefusedError(grpc.StatusCode.UNAVAILABLE, str(error)) from None

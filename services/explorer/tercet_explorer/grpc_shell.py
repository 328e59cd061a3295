"""Serve mode on the explorer's gRPC service."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import TYPE_CHECKING

import grpc

from tercet.config import Config
from tercet.net import rpc
from tercet.v1 import episodes_pb2
from tercet.v1 import explorer_pb2 as pb
from tercet_explorer.serve import requests

if TYPE_CHECKING:
    from tercet_explorer.serve.endpoint import Endpoint
    from tercet_explorer.serve.responses import Json


class ServeCalls:
    """Part of the explorer's servicer."""

    _config: Config
    _endpoint: "Endpoint | None"

    async def Complete(self, request: pb.CompleteRequest, context: rpc.Context) -> pb.CompleteResponse:
        async with self._serving(context) as endpoint:
            (body,) = [each async for each in self._complete(endpoint, request.body_json, stream=False)]
        texts = [each["text"] if "text" in each else each["message"]["content"] or "" for each in body["choices"]]
        return pb.CompleteResponse(body_json=json.dumps(body), id=body["id"], texts=texts)

    async def CompleteStream(
        self, request: pb.CompleteStreamRequest, context: rpc.Context
    ) -> AsyncIterator[pb.CompleteStreamResponse]:
        async with (
            self._serving(context) as endpoint,
            aclosing(self._complete(endpoint, request.body_json, stream=True)) as chunks,
        ):
            async for chunk in chunks:
                yield pb.CompleteStreamResponse(chunk_json=json.dumps(chunk))

    async def ListModels(self, request: pb.ListModelsRequest, context: rpc.Context) -> pb.ListModelsResponse:
        async with self._serving(context) as endpoint:
            return pb.ListModelsResponse(ids=[endpoint.model])

    async def Feedback(
        self, request: episodes_pb2.FeedbackRequest, context: rpc.Context
    ) -> episodes_pb2.FeedbackResponse:
        async with self._serving(context) as endpoint:
            return await endpoint.feedback(request)

    async def Commit(self, request: episodes_pb2.CommitRequest, context: rpc.Context) -> episodes_pb2.CommitResponse:
        async with self._serving(context) as endpoint:
            return await endpoint.commit(request.commit_id)

    async def GetMetrics(
        self, request: episodes_pb2.GetMetricsRequest, context: rpc.Context
    ) -> episodes_pb2.GetMetricsResponse:
        async with self._serving(context) as endpoint:
            return episodes_pb2.GetMetricsResponse(metrics=await endpoint.metrics())

    def _complete(self, endpoint: "Endpoint", body: str, *, stream: bool) -> "AsyncGenerator[Json, None]":
        if len(body) > (limit := self._config.serve.max_body_bytes):
            raise rpc.RefusedError(
                grpc.StatusCode.OUT_OF_RANGE, f"The body is over {limit:,} bytes (`serve.max_body_bytes`)."
            )
        asked = requests.parse_either(body)
        asked.stream = stream
        return endpoint.complete(asked)

    @asynccontextmanager
    async def _serving(self, context: rpc.Context) -> "AsyncIterator[Endpoint]":
        if not self._endpoint:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "This run was not started with `tercet serve`.")
        try:
            yield self._endpoint
        except rpc.RefusedError as error:
            await context.abort(error.code, str(error))

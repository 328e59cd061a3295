"""A gRPC shell over the served episodes."""

import asyncio

import grpc

from tercet.net import rpc
from tercet.v1 import episodes_pb2 as pb
from tercet.v1 import episodes_pb2_grpc
from tercet_buffer.calls import Calls
from tercet_buffer.serve import completions
from tercet_buffer.serve.served import ServedEpisodes
from tercet_buffer.shells.refusals import as_status

TRAINER_WAIT_S = 20


class EpisodeService(episodes_pb2_grpc.EpisodeServiceServicer):
    def __init__(self, served: ServedEpisodes, calls: Calls) -> None:
        self._served, self._calls = served, calls

    async def maintain(self) -> None:
        while True:
            await self._calls.run(self._served.maintain)
            await asyncio.sleep(1)

    async def RecordCompletion(
        self, request: pb.RecordCompletionRequest, context: rpc.Context
    ) -> pb.RecordCompletionResponse:
        async with as_status(context):
            await self._calls.run(self._served.record, request.completion)
        return pb.RecordCompletionResponse()

    async def FindTurn(self, request: pb.FindTurnRequest, context: rpc.Context) -> pb.FindTurnResponse:
        async with as_status(context):
            return pb.FindTurnResponse(completion=await self._calls.read(completions.find_turn, request.turn_keys))

    async def Feedback(self, request: pb.FeedbackRequest, context: rpc.Context) -> pb.FeedbackResponse:
        async with as_status(context):
            return await self._calls.run(self._served.add_feedback, request)

    async def Commit(self, request: pb.CommitRequest, context: rpc.Context) -> pb.CommitResponse:
        async with as_status(context):
            response = await self._calls.retry(lambda: self._served.commit(request.commit_id), TRAINER_WAIT_S)
        if response is None:
            problem = "The trainer is more than `sync.max_staleness` batches behind. Nothing was lost; commit again."
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, problem)
        return response

    async def GetMetrics(self, request: pb.GetMetricsRequest, context: rpc.Context) -> pb.GetMetricsResponse:
        return pb.GetMetricsResponse(metrics=await self._calls.run(self._served.metrics))

"""Inside a job's fork: turn each assignment into a group, all of them concurrently."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING

import grpc

from tercet import rpc, streams, wire
from tercet.config import Config
from tercet.errors import TercetError
from tercet.experience import TRAIN_TABLE, Experience, Group
from tercet.rewards.scoring import Sample, Scorer, TrainerState
from tercet.streams import Setback
from tercet.tasks import TaskReader
from tercet.v1.buffer_pb2 import Assignment
from tercet.v1.explorer_pb2 import GenerateRequest
from tercet.v1.explorer_pb2_grpc import ExplorerServiceStub
from tercet_explorer.jobs import Work
from tercet_explorer.worker.board import Board

if TYPE_CHECKING:
    from tercet.v1.explorer_pb2_grpc import ExplorerServiceAsyncStub

_REFUSALS = {grpc.StatusCode.OUT_OF_RANGE: "prompt_too_long", grpc.StatusCode.INVALID_ARGUMENT: "bad_prompt"}

UserCode = Callable[[], AbstractAsyncContextManager[None]]


class Rollouts:
    """Created before the fork, so that the user's code is imported once."""

    def __init__(self, config: Config, redis_url: str) -> None:
        self._reader, self._scorer = TaskReader(config), Scorer(config)
        self._redis_url = redis_url

    async def run(self, work: Work, board: Board) -> None:
        # Channels do not survive a fork, so they are opened here.
        async with rpc.channel(work.explorer) as channel, streams.connect(self._redis_url) as client:
            explorer = ExplorerServiceStub(channel)
            sending: set[asyncio.Task[None]] = set()

            @asynccontextmanager
            async def user_code(index: int) -> AsyncIterator[None]:
                while sending:  # this code may never yield, and would take finished groups down with it
                    await asyncio.wait(sending)
                with board.user_code(index):
                    yield

            async def send(index: int, fields: streams.Fields) -> None:
                await streams.add(
                    client, streams.EXPERIENCES, fields, streams.EXPERIENCE_WINDOW, streams.FULL_STREAM_TIMEOUT_S
                )
                board.mark_sent(index)

            async def deliver(index: int, assignment: Assignment) -> None:
                fields = await self._outcome(explorer, work.version, assignment, partial(user_code, index))
                sending.add(task := asyncio.create_task(send(index, fields)))
                task.add_done_callback(sending.discard)
                await task

            await asyncio.gather(*(deliver(*numbered) for numbered in enumerate(work.assignments)))

    async def _outcome(
        self, explorer: "ExplorerServiceAsyncStub", version: int, assignment: Assignment, user_code: UserCode
    ) -> streams.Fields:
        lease = assignment.lease
        try:
            payload = wire.encode_group(await self._roll_out(explorer, version, assignment, user_code))
        except TercetError as error:
            return Setback(lease, "refused", "bad_task", str(error)).fields()
        except grpc.aio.AioRpcError as error:
            if reason := _REFUSALS.get(error.code()):
                return Setback(lease, "refused", reason, error.details() or "").fields()
            await asyncio.sleep(1)  # or an explorer that cannot be reached would use up a task's chances at once
            return Setback(lease, "lost", "lost", f"its explorer did not answer: {error.details()}").fields()
        if len(payload) > wire.MAX_GROUP_BYTES:
            return Setback(lease, "refused", "too_large", f"the group has {len(payload):,} bytes").fields()
        return {b"group": payload, b"lease": lease.encode()}

    async def _roll_out(
        self, explorer: "ExplorerServiceAsyncStub", version: int, assignment: Assignment, user_code: UserCode
    ) -> Group:
        task = json.loads(assignment.task_json)
        async with user_code():
            prompt, row = self._reader.prepare(task["row"])
        request = GenerateRequest(sampling=assignment.sampling, version=None if assignment.any_version else version)
        if isinstance(prompt, str):
            request.text = prompt
        else:
            request.messages_json = json.dumps(prompt, default=str)
        sampled = await explorer.Generate(request)

        samples = [Sample(reply.text, list(reply.tokens), reply.finish_reason) for reply in sampled.replies]
        # Synchronous rewards run right here, on the main thread, where their own signal-based time-outs work.
        async with user_code():
            scores = await self._scorer.score(prompt, row, samples, _trainer_state(assignment))

        experiences = [
            Experience(
                [*sampled.prompt_tokens, *reply.tokens],
                prompt_length=len(sampled.prompt_tokens),
                logprobs=list(reply.logprobs),
                reward=scores.totals[index],
                rewards=scores.by_function[index],
                version=sampled.version,
                temperature=assignment.sampling.temperature,
                finish_reason=reply.finish_reason,
                episode=index,
                info=scores.extras[index],
            )
            for index, reply in enumerate(sampled.replies)
        ]
        return Group(experiences, assignment.id, assignment.table, task["id"], scores.metrics, scores.error)


def _trainer_state(assignment: Assignment) -> TrainerState:
    trained = assignment.step - 1 if assignment.table == TRAIN_TABLE else assignment.step
    epochs = math.ceil(assignment.steps / assignment.steps_per_epoch)
    return TrainerState(trained, assignment.steps, trained / assignment.steps_per_epoch, epochs)

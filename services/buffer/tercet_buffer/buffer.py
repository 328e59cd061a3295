"""The buffer service: a gRPC shell over the ledger."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

import grpc
import redis

from tercet import folders, rpc, streams
from tercet.config import Config, save_config
from tercet.errors import TercetError
from tercet.service import Addresses, until_first_ends
from tercet.v1 import buffer_pb2 as pb
from tercet.v1 import buffer_pb2_grpc
from tercet_buffer.calls import Calls, wait
from tercet_buffer.ledger import Ledger, StaleTrainerError
from tercet_buffer.store import Store
from tercet_buffer.transport import BatchSender, take_in

log = logging.getLogger(__name__)

# After the end the buffer keeps answering for this long, so that every service learns of it.
LINGER_S = 10


class Buffer(buffer_pb2_grpc.BufferServiceServicer):
    def __init__(self, config: Config, addresses: Addresses) -> None:
        self._listen = addresses.listen
        self._lock = folders.lock(config.run_dir, "buffer")
        store = Store(config.run_dir)
        self._ledger, self._calls = Ledger(config, store), Calls(store)
        save_config(config)
        self._redis = streams.connect(addresses.redis)
        self._sender = BatchSender(self._redis, self._calls)

    async def run(self, *, stop_redis: bool) -> None:
        async with rpc.serving(
            self._listen,
            "BufferService",
            lambda server: buffer_pb2_grpc.add_BufferServiceServicer_to_server(self, server),
        ):
            intake = take_in(self._redis, self._calls, self._ledger)
            await until_first_ends(self._until_ended(), intake, self._calls.until_broken())
            status = await self._calls.run(self._ledger.status)
            log.info("The run has %s", f"failed: {status.detail}" if status.detail else "finished")
            for _ in range(LINGER_S):
                with contextlib.suppress(redis.RedisError):
                    await self._redis.set(streams.RUN_ENDED, status.detail, ex=3)
                await asyncio.sleep(1)
        if stop_redis:
            with contextlib.suppress(redis.RedisError):
                await self._redis.shutdown(nosave=True)
        if status.state == pb.RUN_STATE_FAILED:
            raise TercetError(status.detail)

    async def _until_ended(self) -> None:
        while (await self._calls.run(self._ledger.status)).state == pb.RUN_STATE_RUNNING:
            await asyncio.sleep(1)
            await self._calls.run(self._ledger.check_deadlines)

    async def GetStatus(self, request: pb.GetStatusRequest, context: rpc.Context) -> pb.GetStatusResponse:
        return await self._calls.run(self._ledger.status)

    async def Claim(self, request: pb.ClaimRequest, context: rpc.Context) -> pb.ClaimResponse:
        version = request.version if request.HasField("version") else None
        return await self._calls.run(self._ledger.claim, request.address, request.limit, version)

    async def Renew(self, request: pb.RenewRequest, context: rpc.Context) -> pb.RenewResponse:
        if request.lost:
            await self._calls.run(self._ledger.give_back, request.lost)
        deadline = time.monotonic() + 1
        while True:
            change = self._calls.next_change
            held = await self._calls.run(self._ledger.renew, request.leases)
            if request.lost or len(held) < len(request.leases) or time.monotonic() >= deadline:
                return pb.RenewResponse(leases=held)
            await wait(change, deadline - time.monotonic())

    async def AttachTrainer(self, request: pb.AttachTrainerRequest, context: rpc.Context) -> pb.AttachTrainerResponse:
        return await self._calls.run(self._ledger.attach_trainer)

    async def SendBatches(self, request: pb.SendBatchesRequest, context: rpc.Context) -> pb.SendBatchesResponse:
        async with _as_status(context):
            await self._calls.run(self._ledger.check_trainer, request.epoch)
        return pb.SendBatchesResponse(stream=await self._sender.send_from(request.number, request.stream))

    async def RecordStep(self, request: pb.RecordStepRequest, context: rpc.Context) -> pb.RecordStepResponse:
        async with _as_status(context):
            return await self._calls.run(self._ledger.record_step, request)

    async def RecordCheckpoint(
        self, request: pb.RecordCheckpointRequest, context: rpc.Context
    ) -> pb.RecordCheckpointResponse:
        async with _as_status(context):
            keep = await self._calls.run(self._ledger.record_checkpoint, request.epoch, request.checkpoint)
        return pb.RecordCheckpointResponse(keep=keep)

    async def RecordFinal(self, request: pb.RecordFinalRequest, context: rpc.Context) -> pb.RecordFinalResponse:
        async with _as_status(context):
            await self._calls.run(self._ledger.record_final, request.epoch, request.step)
        return pb.RecordFinalResponse()

    async def Fail(self, request: pb.FailRequest, context: rpc.Context) -> pb.FailResponse:
        await self._calls.run(self._ledger.fail, request.reason or "A client failed the run without a reason.")
        return pb.FailResponse()


@contextlib.asynccontextmanager
async def _as_status(context: rpc.Context) -> AsyncIterator[None]:
    try:
        yield
    except StaleTrainerError as error:
        await context.abort(grpc.StatusCode.ABORTED, str(error))
    except ValueError as error:
        await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

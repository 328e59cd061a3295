"""The trainer's calls to explorers. One that does not answer has gone, or will find out by itself."""

import asyncio
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING

import grpc
from google.protobuf.message import Message

from tercet.net import rpc
from tercet.v1 import buffer_pb2, explorer_pb2, explorer_pb2_grpc

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub
    from tercet.v1.explorer_pb2_grpc import ExplorerServiceAsyncStub

log = logging.getLogger(__name__)

_NOTICE_TIMEOUT_S = 1


class Explorers:
    def __init__(self, buffer: "BufferServiceAsyncStub") -> None:
        self._buffer = buffer
        self._channels: dict[str, grpc.aio.Channel] = {}  # kept open, since a notice is on every step's path
        self._notices: set[asyncio.Task[None]] = set()

    async def addresses(self) -> Sequence[str]:
        status = await rpc.call_buffer(self._buffer.GetStatus, buffer_pb2.GetStatusRequest())
        return status.explorers

    def stub(self, address: str) -> "ExplorerServiceAsyncStub":
        if address not in self._channels:
            self._channels[address] = rpc.channel(address)
        return explorer_pb2_grpc.ExplorerServiceStub(self._channels[address])

    def notify(self, addresses: Sequence[str], version: int) -> None:
        """Tell them of a version. It returns at once, so that a dead explorer does not hold up training."""
        for address in addresses:
            notice = self._tell(address, "Notify", explorer_pb2.NotifyRequest(version=version), _NOTICE_TIMEOUT_S)
            self._notices.add(task := asyncio.create_task(notice))
            task.add_done_callback(self._notices.discard)

    async def put_to_sleep(self, timeout_s: float) -> None:
        """Wait until their vLLM servers have freed the GPU."""
        request = explorer_pb2.SleepRequest()
        await asyncio.gather(*(self._tell(address, "Sleep", request, timeout_s) for address in await self.addresses()))

    async def _tell(self, address: str, method: str, request: Message, timeout_s: float) -> None:
        try:
            await getattr(self.stub(address), method)(request, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            log.info("The explorer at %s missed a call to %s: %s", address, method, error.details())
            self._channels.pop(address, None)  # a new one connects at once, where this one would back off

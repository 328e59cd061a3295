"""The trainer's calls to explorers. One that does not answer has gone, or will find out by itself."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING

import grpc

from tercet.net import rpc
from tercet.v1 import buffer_pb2, explorer_pb2, explorer_pb2_grpc

if TYPE_CHECKING:
    from tercet.v1.buffer_pb2_grpc import BufferServiceAsyncStub
    from tercet.v1.explorer_pb2_grpc import ExplorerServiceAsyncStub

log = logging.getLogger(__name__)

_NOTICE_TIMEOUT_S = 1


class Explorers:
    """The run's explorers, as the trainer reaches them over gRPC."""

    def __init__(self, buffer: "BufferServiceAsyncStub") -> None:
        self._buffer = buffer
        self._channels: dict[str, grpc.aio.Channel] = {}  # kept open, since a notice is on every step's path
        self._notices: set[asyncio.Task[None]] = set()

    async def addresses(self) -> Sequence[str]:
        """Ask the buffer which explorers there are now."""
        status = await rpc.call_buffer(self._buffer.GetStatus, buffer_pb2.GetStatusRequest())
        return status.explorers

    def stub(self, address: str) -> "ExplorerServiceAsyncStub":
        if address not in self._channels:
            self._channels[address] = rpc.channel(address)
        return explorer_pb2_grpc.ExplorerServiceStub(self._channels[address])

    def notify(self, addresses: Sequence[str], version: int) -> None:
        """Tell them of a version. It returns at once, so that a dead explorer does not hold up training."""
        request = explorer_pb2.NotifyRequest(version=version)
        for address in addresses:
            call = self.stub(address).Notify(request, timeout=_NOTICE_TIMEOUT_S)
            notice = asyncio.create_task(self._finish(call, address, "Notify"))
            self._notices.add(notice)  # or it could be collected before it is done
            notice.add_done_callback(self._notices.discard)

    async def put_to_sleep(self, timeout_s: float) -> None:
        """Wait until their vLLM servers have freed the GPU."""
        calls = []
        for address in await self.addresses():
            call = self.stub(address).Sleep(explorer_pb2.SleepRequest(), timeout=timeout_s)
            calls.append(self._finish(call, address, "Sleep"))
        await asyncio.gather(*calls)

    async def _finish(self, call: Awaitable[object], address: str, method: str) -> None:
        """Wait for a call to an explorer. If it fails, that is only logged."""
        try:
            await call
        except grpc.aio.AioRpcError as error:
            log.info("The explorer at %s missed a call to %s: %s", address, method, error.details())
            self._channels.pop(address, None)  # a new one connects at once, where this one would back off

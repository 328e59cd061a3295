"""The ledger's images, as an explorer or a trainer reaches them."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import grpc

from tercet.images import files
from tercet.images.files import FileCache, Files
from tercet.images.pictures import ImageError
from tercet.net import rpc
from tercet.records.experience import Group
from tercet.v1.tables_pb2 import GetImageRequest, PutImageRequest

if TYPE_CHECKING:
    from tercet.v1.tables_pb2_grpc import TableServiceAsyncStub

CACHE_BYTES = 256 << 20
_FETCHED_AT_ONCE = 16


class LedgerImages:
    """Stores and fetches image files, with a cache of the latest. Use it on one event loop."""

    def __init__(self, tables: "TableServiceAsyncStub | None") -> None:
        """Without a buffer's `tables`, it has only what is still in its cache."""
        self._tables = tables
        self._cache = FileCache(CACHE_BYTES)

    async def get(self, digest: str) -> bytes:
        """An image's file. Raises ImageError if the ledger has none."""
        if data := self._cache.get(digest):
            return data
        if not self._tables:
            raise ImageError(f"there is no image {digest}")
        try:
            data = (await rpc.call_buffer(self._tables.GetImage, GetImageRequest(digest=digest))).data
        except grpc.aio.AioRpcError as error:
            raise ImageError(error.details()) from None
        self._cache.add(digest, data)
        return data

    async def put(self, images: Files) -> None:
        """Have the ledger keep some files. Only those that it lacks are sent."""
        for digest, data in images.items():
            self._cache.add(digest, data)
            if not self._tables:
                continue
            renewal = await rpc.call_buffer(self._tables.PutImage, PutImageRequest(digest=digest))
            if not renewal.is_stored:
                await rpc.call_buffer(self._tables.PutImage, PutImageRequest(digest=digest, data=data))

    async def attach(self, groups: Sequence[Group]) -> None:
        """Give each image of some groups its file."""
        if digests := files.digests_in(groups):
            files.attach(groups, await self._get_all(digests))

    async def _get_all(self, digests: Iterable[str]) -> Files:
        turns = asyncio.Semaphore(_FETCHED_AT_ONCE)

        async def fetched(digest: str) -> tuple[str, bytes]:
            async with turns:
                return digest, await self.get(digest)

        return dict(await asyncio.gather(*map(fetched, digests)))

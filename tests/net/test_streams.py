import asyncio

import pytest

from tercet.errors import TercetError
from tercet.net import streams


def test_a_full_stream_makes_writers_wait_and_trims_nothing(redis_url):
    async def scenario():
        async with streams.connect(redis_url) as client:
            await streams.ensure_group(client, "s")
            for number in (b"1", b"2"):
                await streams.add(client, "s", {b"n": number}, window=2, timeout_s=1)
            taken = await streams.read(client, "s", 10)
            with pytest.raises(TercetError, match="make room"):
                await streams.add(client, "s", {b"n": b"3"}, window=2, timeout_s=0.1)
            assert await streams.read(client, "s", 10, pending=True) == taken

            writer = asyncio.create_task(streams.add(client, "s", {b"n": b"3"}, window=2, timeout_s=30))
            await streams.acknowledge(client, "s", list(taken))
            await writer
            assert [fields for _, fields in await client.xrange("s")] == [{b"n": b"3"}]

    asyncio.run(scenario())


def test_large_entries_are_read_a_few_at_a_time_and_small_ones_together(redis_url):
    async def scenario():
        async with streams.connect(redis_url) as client:
            await streams.ensure_group(client, "s")
            entries = [{b"n": bytes([size]) * (size << 20), b"more": b"\xff"} for size in (9, 5, 5, 0, 0, 0, 0)]
            for fields in entries:
                await client.xadd("s", fields)
            reads = [await streams.read(client, "s", 3) for _ in range(4)]
            assert [len(taken) for taken in reads] == [1, 2, 3, 1]
            assert [fields for taken in reads for fields in taken.values()] == entries
            for taken in reads:
                assert await streams.read(client, "s", 3, pending=True) == taken
                await streams.acknowledge(client, "s", list(taken))
            assert await streams.read(client, "s", 3, pending=True) == {}

    asyncio.run(scenario())

import asyncio
import contextlib

from tercet.net.service import until_first_ends


def test_loops_end_together_even_if_one_swallows_its_cancellation():
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def scenario():
        task = asyncio.create_task(until_first_ends(stubborn(), asyncio.sleep(0)))
        return (await asyncio.wait([task], timeout=30))[0]

    assert asyncio.run(scenario())

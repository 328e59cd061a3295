"""Outcomes on their way from a job's fork to the experience stream."""

import asyncio
import socket

import msgpack

from tercet.net import streams
from tercet_explorer.worker.outcomes import OutcomeReader, OutcomeWriter


def test_an_outcome_that_is_larger_than_the_socket_holds_arrives_whole():
    ours, theirs = socket.socketpair()
    reader, outcomes = OutcomeReader(ours), [{b"group": bytes([number]) * (4 << 20)} for number in range(3)]
    reader.awaited = {0, 1, 2}

    def read_all():
        while reader.awaited:
            reader.read(10)

    async def scenario():
        writer = OutcomeWriter(theirs)
        writes = [writer.write(index, outcome) for index, outcome in enumerate(outcomes)]
        await asyncio.gather(asyncio.to_thread(read_all), *writes)

    with ours, theirs:
        asyncio.run(scenario())
    assert reader.unsent == outcomes


def test_half_an_outcome_holds_up_nothing_and_counts_as_none():
    ours, theirs = socket.socketpair()
    reader = OutcomeReader(ours)
    reader.awaited = {0, 1}
    theirs.sendall(msgpack.packb([1, {b"group": b"whole"}]) + msgpack.packb([0, {b"group": b"cut short"}])[:-3])
    reader.read(10)
    assert not reader.has_ended
    theirs.close()
    reader.close()
    assert (reader.unsent, reader.awaited, reader.has_ended) == ([{b"group": b"whole"}], {0}, True)


def test_outcomes_that_the_stream_has_no_room_for_are_kept(redis_url):
    client, outcomes = streams.connect_blocking(redis_url), [{b"n": b"1"}, {b"n": b"2"}, {b"n": b"3"}]
    assert streams.add_what_fits(client, "s", outcomes, window=2) == outcomes[2:]
    assert streams.add_what_fits(client, "s", outcomes[2:], window=2) == outcomes[2:]
    assert streams.add_what_fits(client, "s", outcomes[2:], window=3) == []
    assert [fields for _, fields in client.xrange("s")] == outcomes

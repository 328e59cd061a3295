"""A buffer on its own, as a real process, through the public clients."""

import asyncio
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import grpc
import pytest

from support.projects import Project, wait_for
from tercet import AsyncBufferReader, AsyncBufferWriter, BufferReader, BufferWriter, EndOfDataError, Experience, Group
from tercet.net import rpc
from tercet.v1 import tables_pb2 as pb
from tercet.v1.tables_pb2_grpc import TableServiceStub
from tercet_buffer.tables.sampling import shares


def serve(project, **buffer):
    project.settings = {}
    project.set(run_dir="run", buffer=buffer)
    return project.start_buffer()


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def address(request, tmp_path_factory):
    url = request.getfixturevalue("new_database")() if request.param == "postgresql" else None
    with closing(Project(tmp_path_factory.mktemp("buffer") / "project", Path())) as project:
        yield serve(project, url=url, vocab_size=1000)[1]


@pytest.fixture
def name(request):
    """For this test's own table and reader."""
    return request.node.name


def rows(*numbers, **fields):
    return [Group([Experience([0, number], prompt_length=1, **fields)], id=str(number)) for number in numbers]


def numbers(batch):
    return [int(group.experiences[0].tokens[1]) for group in batch.groups]


def counts(address, table):
    with rpc.blocking_channel(address) as channel:
        listed = TableServiceStub(channel).ListTables(pb.ListTablesRequest()).tables
    return next(((counts.groups, counts.unread) for counts in listed if counts.name == table), (0, 0))


def test_a_group_with_too_many_objects_refuses_its_write(address, name):
    with BufferWriter(address, name) as writer:
        for maps in (100_000, 3_000_000):
            with pytest.raises(ValueError, match=r"group 1: .* too large: .* maps and lists"):
                writer.write([*rows(1), *rows(2, info={"a": [[{}] * 1000] * (maps // 1000)})])
    assert counts(address, name) == (0, 0)


def test_sft_preference_and_experience_data_come_back_as_written(address, name):
    pair = [Experience([1, 2, 3], prompt_length=2, role="chosen"), Experience([1, 2, 4], [0, 0, 1], role="rejected")]
    rollout = Experience([1, 5, 6], prompt_length=1, logprobs=[-0.5, -1], reward=1, version=3, info={"a": ["é"]})
    with BufferWriter(address, name) as writer, BufferReader(address, name, name=name) as reader:
        assert writer.write([Experience([1, 2], prompt_length=1), Group(pair), Group([rollout], task_id="t")]) == 3
        sft, preference, sampled = reader.read(3).groups
    assert sft.experiences[0].logprobs is None and sft.table == name
    assert [(member.role, member.tokens[-1]) for member in preference.experiences] == [("chosen", 3), ("rejected", 4)]
    (read,) = sampled.experiences
    assert (sampled.task_id, read.logprobs.tolist(), read.version, read.info) == ("t", [0, -0.5, -1], 3, {"a": ["é"]})


def test_fifo_reads_each_group_once_in_any_batch_size_and_ids_are_stored_once(address, name):
    with BufferWriter(address, name) as writer, BufferReader(address, name, name=name, batch_size=2) as reader:
        assert (writer.write(rows(1, 2, 3, 3)), writer.write(rows(2, 4, 5, 6))) == (3, 3)
        assert [numbers(reader.read()), numbers(reader.read(3))] == [[1, 2], [3, 4, 5]]
        with pytest.raises(TimeoutError):
            reader.read(timeout_s=0.1)
        assert numbers(reader.read(1)) == [6]


def test_replay_takes_the_least_used_then_the_newest(address, name):
    with BufferWriter(address, name) as writer, BufferReader(address, name, name=name, policy="replay") as reader:
        writer.write(rows(*range(1, 9)))
        assert [numbers(reader.read(4)) for _ in range(4)] == [[8, 7, 6, 5], [4, 3, 2, 1]] * 2
    assert counts(address, name) == (8, 0)


def test_priority_prefers_new_versions_and_few_uses_up_to_a_cap(address, name):
    reader = BufferReader(address, name, name=name, policy="priority", max_uses=2)
    with BufferWriter(address, name) as writer, reader:
        writer.write(rows(1, version=9) + rows(2, version=1) + rows(3, version=1))
        assert [numbers(reader.read())[0] for _ in range(6)] == [1, 1, 3, 2, 3, 2]
        with pytest.raises(TimeoutError):
            reader.read(timeout_s=0)


def test_tables_mix_by_ratio_and_one_that_ends_leaves_its_share(address, name):
    for table, written in (("a", rows(*range(12))), ("b", rows(101, 102))):
        with BufferWriter(address, name + table) as writer:
            writer.write(written)
    with BufferReader(address, {name + "a": 3, name + "b": 1}, name=name, batch_size=4) as reader:
        assert [numbers(batch) for batch in reader] == [[0, 1, 2, 101], [3, 4, 5, 102], [6, 7, 8, 9], [10, 11]]


def test_a_share_too_small_for_one_batch_evens_out():
    totals = sum((Counter(shares({"a": 0.9, "b": 0.07, "c": 0.03}, 2, number)) for number in range(500)), Counter())
    assert totals.total() == 1000 and totals == pytest.approx({"a": 900, "b": 70, "c": 30}, abs=3)


def test_a_batch_comes_again_until_it_is_acknowledged(address, name):
    with BufferWriter(address, name) as writer:
        writer.write(rows(1, 2, 3))
    with BufferReader(address, name, name=name) as crashed:
        crashed.acknowledge(crashed.read())
        crashed.read()
    with BufferReader(address, name, name=name) as reader:
        assert [(batch.number, numbers(batch)) for batch in reader] == [(2, [2]), (3, [3])]


def test_after_the_last_release_a_blocked_reader_drains_and_then_sees_the_end(address, name):
    first, second = BufferWriter(address, name), BufferWriter(address, name)
    assert [first.acquire(), second.acquire(), second.acquire()] == [1, 2, 2]
    first.write(rows(1))
    with BufferReader(address, name, name=name, batch_size=2) as reader, ThreadPoolExecutor() as threads:
        blocked = threads.submit(reader.read, timeout_s=600)
        assert [first.release(), first.release()] == [1, 1]
        time.sleep(0.2)
        assert not blocked.done()
        assert second.release() == 0
        assert numbers(blocked.result(timeout=10)) == [1]
        with pytest.raises(EndOfDataError):
            reader.read()


def test_a_live_writer_keeps_its_hold_and_a_dead_writers_expires(address, name):
    code = (
        "import sys, tercet\nwith tercet.BufferWriter(*sys.argv[1:], hold_s=1): print('torch' in sys.modules); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([sys.executable, "-uc", code, address, name], **pipes) as writer,
        BufferReader(address, name, name=name) as reader,
    ):
        assert writer.stdout.readline() == b"False\n"
        with pytest.raises(TimeoutError):
            reader.read(timeout_s=2)
        writer.kill()
        with pytest.raises(EndOfDataError):
            reader.read(timeout_s=30)


def test_the_async_clients_do_the_same_and_a_cancelled_read_loses_nothing(address, name):
    async def scenario():
        async with AsyncBufferReader(address, name, name=name, batch_size=2) as reader:
            async with AsyncBufferWriter(address, name) as writer:
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(reader.read(), 0.1)
                assert await writer.write(rows(1, 2, 3)) == 3
            return [numbers(batch) async for batch in reader]

    assert asyncio.run(scenario()) == [[1, 2], [3]]


def test_a_large_batch_reaches_a_client_with_the_default_message_limit(address, name):
    with BufferWriter(address, name) as writer:
        writer.write(Experience([1] * 100_000, prompt_length=1) for _ in range(20))
    with grpc.insecure_channel(address) as channel:
        parts = list(TableServiceStub(channel).Read(pb.ReadRequest(reader=name, tables={name: 1}, size=20)))
    assert sum(len(part.groups) for part in parts) == 20


def test_bad_requests_are_refused_with_the_reason_and_store_nothing(address, name):
    with BufferWriter(address, name) as writer, rpc.blocking_channel(address) as channel:
        with pytest.raises(ValueError, match="group 1: the token id 1000 is outside the vocabulary"):
            writer.write(rows(1, 1000))
        with pytest.raises(ValueError, match="finite"):
            writer.write(rows(1, reward=float("nan")))
        stub, read = TableServiceStub(channel), {"reader": name, "tables": {name: 1}, "size": 1}
        for call, request, code, reason in [
            (stub.Write, pb.WriteRequest(groups=[b"\xc1"]), "INVALID_ARGUMENT", "not msgpack"),
            (stub.Write, pb.WriteRequest(groups=[bytes(65 << 20)]), "INVALID_ARGUMENT", "the limit is"),
            (stub.Write, pb.WriteRequest(timeout_s=float("nan")), "INVALID_ARGUMENT", "timeout_s"),
            (stub.Acquire, pb.AcquireRequest(table="a\0", writer="w"), "INVALID_ARGUMENT", "NUL"),
            (stub.Read, pb.ReadRequest(**read | {"size": 0}), "INVALID_ARGUMENT", "size"),
            (stub.Read, pb.ReadRequest(**read | {"tables": {name: -1}}), "INVALID_ARGUMENT", "share"),
            (stub.Read, pb.ReadRequest(**read | {"reader": "trainer"}), "INVALID_ARGUMENT", "reserved"),
            (stub.Read, pb.ReadRequest(**read, number=2**32 - 1), "OUT_OF_RANGE", "can read batches 1 to 1"),
            (stub.Acknowledge, pb.AcknowledgeRequest(reader=name, number=1), "OUT_OF_RANGE", "no batch 1"),
        ]:
            with pytest.raises(grpc.RpcError) as raised:
                list(call(request))
            assert raised.value.code().name == code and reason in raised.value.details()
        assert counts(address, name) == (0, 0) and writer.write(rows(1)) == 1


@pytest.mark.usefixtures("database")
def test_writers_wait_at_capacity_retention_spares_unacknowledged_groups_and_a_kill_loses_nothing(project):
    process, address = serve(project, **project.settings.get("buffer", {}), capacity=3, retention=0)
    with (
        BufferWriter(address, "t") as writer,
        BufferReader(address, "t", name="r") as reader,
        ThreadPoolExecutor() as pool,
    ):
        writer.write(rows(1, 2, 3))
        with pytest.raises(TimeoutError):
            writer.write(rows(4), timeout_s=0.1)
        waiting = pool.submit(writer.write, rows(4))
        process.kill()
        project.start_buffer(address=address)
        reader.acknowledge(reader.read())
        assert waiting.result(timeout=30) == 1
        assert numbers(reader.read()) == [2]
        wait_for(lambda: counts(address, "t") == (3, 2), "the acknowledged group to be deleted")
    assert "t: 3 groups, 2 unread, ended" in project.tercet("status", "run")

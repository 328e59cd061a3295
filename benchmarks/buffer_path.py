"""The durable path from a writer to the trainer, against a bare loop over a Redis stream. The sides alternate.

Ours is a writer, Redis, the buffer of a train-only run and the trainer's batch reader, each a process. Every group is
validated, committed to SQLite, batched, sent again and decoded. The bare loop is one process and Redis.
"""

import argparse
import asyncio
import dataclasses
import multiprocessing
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgpack

import running
from load import sample_group
from tercet import Experience, Group, run_folder
from tercet.config import load_config
from tercet.launch import machine
from tercet.net import rpc, streams
from tercet.records import wire
from tercet.v1 import buffer_pb2, buffer_pb2_grpc
from tercet_buffer.db.store import Store
from tercet_trainer.batches import BatchReader

PER_STEP, SAMPLES, ROWS = 64, 8, 1_000_000
TARGET, NOISE = 0.2, 0.9


@contextmanager
def redis_server(folder: Path) -> Iterator[str]:
    port = next(machine.free_ports())
    command = machine.redis_command(machine.find_redis(), port, folder)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        time.sleep(0.3)
        try:
            yield f"redis://127.0.0.1:{port}"
        finally:
            server.kill()


def bare(url: str, groups: int) -> float:
    client, message = streams.connect_blocking(url), wire.unpack(wire.encode_group(sample_group("0")))
    client.xgroup_create("bare", "readers", id="0", mkstream=True)
    started = time.perf_counter()
    for _ in range(groups):
        client.xadd("bare", {"group": msgpack.packb(message)})
        reply: Any = client.xreadgroup("readers", "reader", {"bare": ">"}, 1)
        ((entry, fields),) = reply[0][1]
        msgpack.unpackb(fields[b"group"])
        client.xack("bare", "readers", entry)
    seconds = time.perf_counter() - started
    client.delete("bare")
    return SAMPLES * groups / seconds


def write(url: str, groups: int, go: Any) -> None:
    async def send() -> None:
        client, group = streams.connect(url), sample_group()
        go.wait()
        for number in range(groups):
            fields = {b"group": wire.encode_group(dataclasses.replace(group, id=str(number)))}
            await streams.add(client, streams.EXPERIENCES, fields, streams.EXPERIENCE_WINDOW, 60)

    asyncio.run(send())


async def train(address: str, url: str, groups: int, go: Any) -> float:
    """All that a trainer does but learn."""
    async with rpc.channel(address) as channel:
        buffer, found = buffer_pb2_grpc.BufferServiceStub(channel), []
        run = await rpc.call_buffer(buffer.AttachTrainer, buffer_pb2.AttachTrainerRequest())
        await buffer.RecordStep(buffer_pb2.RecordStepRequest(epoch=run.epoch, version_folder="versions/0"))
        reader, started = BatchReader(buffer, url, run.epoch, run.steps), time.perf_counter()
        go.set()
        for step in range(1, groups // PER_STEP + 1):
            batch = await reader.read(step)
            assert batch
            found += [group.id for group in batch.groups]
            await buffer.RecordStep(buffer_pb2.RecordStepRequest(epoch=run.epoch, step=step))
        seconds = time.perf_counter() - started
    assert found == [str(number) for number in range(groups)]
    return SAMPLES * groups / seconds


def store_rows(ledger: Path) -> None:
    """Small groups that a client has read, in the table that is trained on."""
    payload = wire.encode_group(Group([Experience([1, 2], prompt_length=1)], id="old", table="train"))
    with closing(sqlite3.connect(ledger)) as db, db:
        db.execute(
            f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {ROWS}) "
            "INSERT INTO groups (serial, table_name, id, uses, stored_at) SELECT i, 'train', i || '-old', 1, 0 FROM n"
        )
        db.execute("INSERT INTO payloads SELECT serial, ? FROM groups", [payload])
        db.execute(f"INSERT INTO batch_groups SELECT 'client', serial / {PER_STEP}, serial, serial FROM groups")


def ours(project: Path, url: str, groups: int, *, filled: bool) -> float:
    address, context = f"127.0.0.1:{next(machine.free_ports())}", multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=project) as run_dir:
        overrides = [f"run_dir={run_dir}", "mode=train", "eval=null", f"tasks.per_step={PER_STEP}"]
        if filled:
            Store(load_config(project / "config.yaml", overrides)).close()
            store_rows(Path(run_dir) / run_folder.LEDGER)
        writer = context.Process(target=write, args=(url, groups, go := context.Event()))
        writer.start()
        with running.tercet("buffer", project / "config.yaml", *overrides, "--listen", address, "--redis", url):
            time.sleep(2)  # for the writer's imports
            rate = asyncio.run(train(address, url, groups, go))
        writer.join()
    streams.connect_blocking(url).flushall()
    return rate


def main() -> None:
    from tiny_project import write_project  # with torch, which the writer's process does without

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=60)
    arguments, rounds = parser.parse_args(), []
    groups = arguments.steps * PER_STEP
    with tempfile.TemporaryDirectory() as name, redis_server(folder := Path(name)) as url:
        write_project(folder)
        for _ in range(arguments.rounds):
            rates = bare(url, groups), ours(folder, url, groups, filled=False), ours(folder, url, groups, filled=True)
            print("Experiences/s: bare {:,.0f}, ours {:,.0f}, with a million rows {:,.0f}".format(*rates), flush=True)
            rounds.append((rates[1] / rates[0], rates[2] / rates[1]))
    ratio, when_full = map(statistics.median, zip(*rounds, strict=True))
    print(f"Ours is {ratio:.2f} of the bare loop (target: {TARGET:g}); with a million rows, {when_full:.2f} of that.")
    sys.exit(ratio < TARGET or when_full < NOISE)


if __name__ == "__main__":
    main()

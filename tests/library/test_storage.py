import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from tercet import run_folder
from tercet.errors import TercetError
from tercet.net import streams
from tercet.net.service import until_first_ends
from tercet.weights import folders
from tercet_buffer.db.store import Store


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(RuntimeError), folders.writing(tmp_path / "a") as folder:
        (folder / "weights").write_text("half")
        assert not (tmp_path / "a").exists()
        raise RuntimeError
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("damage", [lambda file: file.write_text("wrong"), lambda file: file.unlink()])
def test_damage_is_found_by_checksum(tmp_path, damage):
    with folders.writing(tmp_path / "a") as folder:
        (folder / "weights").write_text("right")
    folders.verify(tmp_path / "a")
    damage(tmp_path / "a" / "weights")
    with pytest.raises(folders.DamagedError, match="weights"):
        folders.verify(tmp_path / "a")


def test_pruning_spares_what_is_needed_and_what_a_successor_wrote(tmp_path):
    needed, old, successor = (run_folder.snapshot_name("versions", *key) for key in ((5, 1), (4, 2), (6, 3)))
    for name in (needed, old, successor, "versions/.step-000007.epoch-1.abc.tmp", "versions/notes"):
        (tmp_path / name).mkdir(parents=True)
    folders.prune(tmp_path, "versions", [needed], epoch=2)
    assert {f"versions/{path.name}" for path in tmp_path.glob("versions/*")} == {needed, successor, "versions/notes"}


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


def test_sqlite_is_refused_on_a_network_file_system(project, monkeypatch):
    project.run_dir.mkdir()
    mounts = [
        SimpleNamespace(mountpoint="/", fstype="ext4"),
        SimpleNamespace(mountpoint=str(project.folder), fstype="nfs4"),
    ]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: mounts)
    with pytest.raises(TercetError, match=r"network file system \(nfs4\).*buffer\.url"):
        Store(project.config())
    mounts.append(SimpleNamespace(mountpoint=str(project.run_dir), fstype="xfs"))
    Store(project.config()).close()


def test_loops_end_together_even_if_one_swallows_its_cancellation():
    async def stubborn():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    async def scenario():
        task = asyncio.create_task(until_first_ends(stubborn(), asyncio.sleep(0)))
        return (await asyncio.wait([task], timeout=30))[0]

    assert asyncio.run(scenario())

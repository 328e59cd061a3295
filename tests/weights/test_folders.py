import os
import stat

import pytest

from tercet import run_folder
from tercet.weights import folders


def test_a_folder_appears_whole_or_not_at_all(tmp_path):
    with pytest.raises(RuntimeError), folders.writing(tmp_path / "a") as folder:
        (folder / "weights").write_text("half")
        assert not (tmp_path / "a").exists()
        raise RuntimeError
    assert list(tmp_path.iterdir()) == []
    with folders.writing(tmp_path / "a") as folder:
        (folder / "weights").write_text("whole")
    assert list(tmp_path.iterdir()) == [tmp_path / "a"] and (tmp_path / "a" / "weights").read_text() == "whole"


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o027, 0o640)])
def test_files_get_the_mode_that_the_umask_gives(tmp_path, umask, mode):
    before = os.umask(umask)
    try:
        with folders.writing(tmp_path / "a") as folder:
            (folder / "weights").touch(mode=0o600)
    finally:
        os.umask(before)
    assert stat.S_IMODE((tmp_path / "a" / "weights").stat().st_mode) == mode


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

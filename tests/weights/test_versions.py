"""Deltas, and versions made whole from them."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.learning import leader_of
from tercet import scratch
from tercet.errors import TercetError
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import deltas, folders
from tercet.weights.roads import VersionGoneError, Versions
from tercet_trainer.saved_weights import SavedWeights
from tercet_trainer.state.publishing import Publisher
from tercet_trainer.state.sending import read_published


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    st.integers(0, 70).flatmap(lambda size: st.lists(st.binary(min_size=size, max_size=size), min_size=2, max_size=4))
)
def test_any_bytes_survive_a_chain_of_deltas(tmp_path_factory, states):
    root = tmp_path_factory.mktemp("chain")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(deltas, "_BLOCK_BYTES", 22)
        for number, state in enumerate(states):
            with folders.writing(root / str(number), durable=False) as folder:
                (folder / "weights").write_bytes(state)
            if number:
                (root / f"d{number}").mkdir()
                deltas.write(root / str(number - 1), root / str(number), root / f"d{number}", Snapshot())
        deltas.rebuild(root / "0", sorted(root.glob("d*")), root / "out")
    assert (root / "out/weights").read_bytes() == states[-1]


class Run:
    """A trainer's versions, in which a few weights change each time."""

    def __init__(self, project, count):
        self.config = project.config("sync.delta=true", "sync.full_every=4", "model.dtype=bfloat16")
        self.leader, learner = leader_of(self.config)
        self.policy, self.model = learner.policy, learner.policy.model
        self.publisher = Publisher(self.config, self.leader)
        self.versions, self.sizes, self.weights = [], [], []
        for _ in range(count):
            self.step()

    def step(self):
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter += 0.01 * (torch.rand(parameter.shape) < 0.02)
        self.leader.step += 1
        version, sizes = self.publisher.publish(self.publisher.stage(epoch=1))
        self.policy.saved.write(plain := self.config.run_dir / "plain")
        self.versions.append(version)
        self.sizes.append(sizes["sync/bytes"] / sizes["sync/full_bytes"])
        self.weights.append((plain / "model.safetensors").read_bytes())


def weights_of(versions, version):
    with versions.open(version) as folder:
        return (folder / "model.safetensors").read_bytes()


def test_explorers_that_join_late_skip_or_go_back_get_the_same_bits(project):
    run = Run(project, 7)
    assert [version.folder.endswith(".delta") for version in run.versions] == [
        False,
        True,
        True,
        True,
        False,
        True,
        True,
    ]
    assert all(size == 1 or size < 0.1 for size in run.sizes) and len(set(run.weights)) == 7
    for order in ([0, 1, 2, 3, 4, 5, 6], [3], [1, 3, 6], [3, 2, 6, 1]):
        versions = Versions(run.config)
        for index in order:
            assert weights_of(versions, run.versions[index]) == run.weights[index]


def test_a_version_is_full_when_its_delta_would_not_be_smaller_or_its_files_differ(project):
    run = Run(project, 2)
    run.model.register_parameter("noise", torch.nn.Parameter(torch.zeros(100_000, dtype=torch.bfloat16)))
    run.policy.saved = SavedWeights(run.model, torch.bfloat16)
    run.step()
    for parameter in run.model.parameters():
        parameter.data.view(torch.int16).random_(-(1 << 15), 1 << 15)
    run.step()
    run.step()
    assert [version.folder.endswith(".delta") for version in run.versions] == [False, True, False, False, True]
    assert len(list(project.run_dir.glob("versions/*"))) == 5
    assert weights_of(Versions(run.config), run.versions[4]) == run.weights[4]


def test_damage_is_found_in_a_delta_or_its_base(project):
    run = Run(project, 3)
    for version, name in ((run.versions[1], "2.zst"), (run.versions[0], "model.safetensors")):
        file = project.run_dir / version.folder / name
        file.write_bytes((good := file.read_bytes())[:-1] + bytes([good[-1] ^ 1]))
        with pytest.raises(VersionGoneError, match=version.folder):
            weights_of(Versions(run.config), run.versions[2])
        file.write_bytes(good)
    with pytest.raises(folders.DamagedError, match="rebuilt"):
        deltas.rebuild(
            *(project.run_dir / run.versions[0].folder, [project.run_dir / run.versions[2].folder]),
            project.folder / "out",
        )


def test_only_what_is_missing_is_fetched_and_another_runs_folder_is_not_trusted(project, tmp_path):
    run, asked = Run(project, 4), []
    shutil.copytree(project.run_dir / run.versions[1].folder, tmp_path / "elsewhere" / run.versions[2].folder)

    def fetch(name, out):
        asked.append(name)
        shutil.copytree(project.run_dir / name, out)

    versions = Versions(project.config(f"run_dir={tmp_path / 'elsewhere'}"), fetch)
    before = set(scratch.folder().iterdir())
    for index in (1, 2, 3):
        assert weights_of(versions, run.versions[index]) == run.weights[index]
    assert sorted(asked) == [version.folder for version in run.versions]
    assert len(set(scratch.folder().iterdir()) - before) == 2


def test_the_trainer_sends_published_files_and_no_others(project):
    folder = Run(project, 1).versions[0].folder
    assert (
        read_published(project.config(), folder, "config.json", 1, 5)
        == (project.run_dir / folder / "config.json").read_bytes()[1:6]
    )
    for name, file in (
        (folder, "../../plain/config.json"),
        ("plain", "config.json"),
        (f"{folder}/..", "x"),
        (folder, "x"),
    ):
        with pytest.raises(LookupError):
            read_published(project.config(), name, file, 0, 5)
    with pytest.raises(folders.DamagedError, match="outside"):
        folders.checked_name("../x")


def test_a_newer_delta_format_is_refused(tmp_path):
    (tmp_path / deltas.DESCRIPTION).write_text(json.dumps({"format": 2}))
    with pytest.raises(TercetError, match="newer Tercet"):
        deltas.base_of(tmp_path)


def test_scratch_is_removed_once_its_process_is_dead(tmp_path, monkeypatch):
    monkeypatch.setenv(scratch.VARIABLE, str(tmp_path))
    code = "from tercet import scratch; print(scratch.folder(), flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        scratch.sweep(tmp_path)
        assert len(list(tmp_path.iterdir())) == 1
        process.kill()
    scratch.sweep(tmp_path)
    assert not list(tmp_path.iterdir())

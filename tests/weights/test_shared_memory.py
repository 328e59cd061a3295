"""Versions in shared memory: slots are reused, and no reader ever gets a torn or mistaken version."""

import shutil
import signal
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.learning import leader_of, weights
from support.projects import flip_a_bit, wait_for_checksums
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders, shared_memory
from tercet.weights.roads import VersionGoneError, Versions
from tercet_trainer import saved_weights
from tercet_trainer.state import slots
from tercet_trainer.state.publishing import Publisher
from tercet_trainer.state.sending import read_published


class Trainer:
    """Publishes versions in which every weight is the version's number."""

    def __init__(self, project):
        self.config = project.config()
        self.leader, learner = leader_of(self.config)
        self.model, self.publisher = learner.policy.model, Publisher(self.config, self.leader)

    def publish(self, keep=()):
        self.leader.step += 1
        for parameter in self.model.parameters():
            parameter.data.fill_(self.leader.step)
        version, _ = self.publisher.publish(self.publisher.stage(epoch=1))
        self.publisher.prune([kept.folder for kept in (version, *keep)], epoch=1)
        return version


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setenv(shared_memory.VARIABLE, str(tmp_path / "memory"))
    yield tmp_path / "memory"
    shared_memory.remove_own()


def numbers_in(folder):
    return weights(AutoModelForCausalLM.from_pretrained(folder)).unique().tolist()


def read(versions, version):
    with versions.open(version) as folder:
        return numbers_in(folder)


def test_two_slots_carry_an_on_policy_run_and_nothing_goes_to_the_disk(project, memory):
    trainer, versions = Trainer(project), Versions(project.config())
    published = []
    for step in range(1, 7):
        published.append(trainer.publish())
        assert read(versions, published[-1]) == [step]
    assert len(list(memory.glob("*/*/model.safetensors"))) == 2 and not list(project.run_dir.glob("versions/*"))
    with pytest.raises(VersionGoneError):
        read(versions, published[0])


def test_a_slot_is_not_reused_while_it_is_needed_or_being_read(project, memory):
    trainer, versions = Trainer(project), Versions(project.config())
    needed = trainer.publish()
    with versions.open(trainer.publish([needed])) as being_read:
        for _ in range(4):
            trainer.publish([needed])
        assert numbers_in(being_read) == [2] and read(versions, needed) == [1]


def test_a_write_that_is_cut_short_leaves_neither_the_old_version_nor_the_new(project, memory, monkeypatch):
    trainer, versions = Trainer(project), Versions(project.config())
    old, newest = trainer.publish(), trainer.publish()

    def half_a_copy(mapped):
        next(iter(mapped.values())).fill_(3)
        raise KeyboardInterrupt

    monkeypatch.setattr(trainer.leader, "copy_weights", half_a_copy)
    with pytest.raises(KeyboardInterrupt):
        trainer.publish()
    torn = Snapshot(step=3, folder=old.folder.replace("000001", "000003"))
    assert not versions.is_whole(old) and not versions.is_whole(torn) and read(versions, newest) == [2]


@pytest.mark.parametrize("damage", ["a file is cut short", "a file is deleted", "a bit flips", "all is deleted"])
def test_damage_loses_a_version_and_the_next_ones_are_whole(project, memory, damage):
    trainer, versions = Trainer(project), Versions(project.config())
    version = trainer.publish()
    (file,) = memory.glob("*/*/model.safetensors")
    if damage == "a file is cut short":
        file.write_bytes(file.read_bytes()[:1000])
    elif damage == "a file is deleted":
        file.unlink()
    elif damage == "a bit flips":
        wait_for_checksums(memory)
        flip_a_bit(file)
    else:
        shutil.rmtree(memory)
    assert not versions.is_whole(version)
    assert [read(versions, trainer.publish()) for _ in range(3)] == [[2], [3], [4]]


def test_versions_past_the_last_slot_go_through_the_run_folder(project, memory, monkeypatch):
    monkeypatch.setattr(slots, "MAX_SLOTS", 2)
    trainer, versions, published = Trainer(project), Versions(project.config()), []
    for _ in range(3):
        published.append(trainer.publish(published))
    assert [(project.run_dir / version.folder).is_dir() for version in published] == [False, False, True]
    assert [read(versions, version) for version in published] == [[1], [2], [3]]


def test_a_large_model_is_split_over_files_that_transformers_loads(project, memory, monkeypatch):
    monkeypatch.setattr(saved_weights, "MAX_FILE_BYTES", 30_000)
    with Versions(project.config()).open(Trainer(project).publish()) as folder:
        assert len(list(folder.glob("*.safetensors"))) > 2 and numbers_in(folder) == [1]


def test_another_host_fetches_a_version_from_memory_with_checksums(project, memory, tmp_path):
    version, flipped = Trainer(project).publish(), []

    def fetch(name, out):
        out.mkdir()
        (out / folders.MANIFEST).write_bytes(read_published(project.config(), name, folders.MANIFEST, 0, 10**6))
        for file in folders.checksums(out):
            (out / file).write_bytes(read_published(project.config(), name, file, 0, 10**6) + b"?" * (file in flipped))

    elsewhere = project.config(f"run_dir={tmp_path / 'elsewhere'}")
    assert not Versions(elsewhere).is_here(version) and read(Versions(elsewhere, fetch), version) == [1]
    flipped.append("model.safetensors")
    with pytest.raises(VersionGoneError, match="checksum"):
        read(Versions(elsewhere, fetch), version)
    with pytest.raises(LookupError):
        read_published(project.config(), version.folder, "../run", 0, 10)


def test_a_stopped_run_moves_its_needed_versions_to_its_folder(project, memory):
    trainer = Trainer(project)
    _, newest = trainer.publish(), trainer.publish()
    shared_memory.leave(memory, project.run_dir)
    assert list(memory.iterdir()) and not list(project.run_dir.glob("versions/*"))  # its trainer still lives
    shared_memory._own_areas[-1]._lock.close()
    shared_memory.leave(memory, project.run_dir)
    assert not list(memory.iterdir()) and list(project.run_dir.glob("versions/*")) == [project.run_dir / newest.folder]
    assert read(Versions(project.config()), newest) == [2]


def test_a_damaged_version_is_neither_sent_nor_moved_to_the_run_folder_as_sound(project, memory):
    version = Trainer(project).publish()
    (file,) = memory.glob("*/*/model.safetensors")
    wait_for_checksums(memory)
    as_published = folders.manifest_for(file.parent)
    flip_a_bit(file)
    assert read_published(project.config(), version.folder, folders.MANIFEST, 0, 10**6).decode() == as_published
    shared_memory._own_areas[-1]._lock.close()
    shared_memory.leave(memory, project.run_dir)
    assert not list(memory.iterdir()) and not list(project.run_dir.glob("versions/*"))


def test_a_shared_memory_that_is_no_folder_is_not_called_too_small(project, memory, caplog):
    memory.touch()
    assert read(Versions(project.config()), Trainer(project).publish()) == [1]
    assert "Not a directory" in caplog.text and "larger" not in caplog.text


def test_a_start_removes_what_a_killed_trainer_left_and_nothing_else(memory, tmp_path):
    code = (
        "import sys, pathlib, tercet.weights.shared_memory as memory;"
        "memory.Area(*map(pathlib.Path, sys.argv[1:])); print(flush=True); input()"
    )
    (memory / "tercet-notes").mkdir(parents=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, memory, tmp_path], **pipes) as trainer:
        trainer.stdout.readline()
        shared_memory.sweep(memory)
        assert len(list(memory.iterdir())) == 2
        trainer.send_signal(signal.SIGKILL)
    shared_memory.sweep(memory)
    assert list(memory.iterdir()) == [memory / "tercet-notes"]


def test_with_the_variable_empty_versions_go_through_the_run_folder(project, monkeypatch):
    monkeypatch.setenv(shared_memory.VARIABLE, "")
    version = Trainer(project).publish()
    folders.verify(project.run_dir / version.folder, version.checksum)
    assert torch.equal(torch.tensor(read(Versions(project.config()), version)), torch.ones(1))

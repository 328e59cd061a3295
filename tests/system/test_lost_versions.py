"""Versions are a cache: whatever happens to them, a run ends with the weights that it would have had."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import closing

import pytest
from safetensors.torch import load_file

from support.projects import (
    TERCET,
    Project,
    alive,
    final_weights,
    flip_a_bit,
    start_gated,
    wait_for,
    wait_for_checksums,
)
from support.servers import ask, serve
from tercet.weights import shared_memory

SETTINGS = ("steps=6", "deterministic=true", "checkpoint.every=2", "checkpoint.keep=1", "sync.offset=2")


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, model_folder):
    with closing(Project(tmp_path_factory.mktemp("calm"), model_folder)) as project:
        project.run(*SETTINGS)
        return final_weights(project.run_dir)


@pytest.fixture
def memory(tmp_path, monkeypatch):
    monkeypatch.setenv(shared_memory.VARIABLE, str(tmp_path / "memory"))
    return tmp_path / "memory"


def crash(project, launcher):
    """Kill everything at once, as a power cut does."""
    pids = [launcher.pid, *(service["pid"] for service in project.services())]
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: not any(map(alive, pids)), "the run to die")


def lose_versions(project, memory):
    shutil.rmtree(memory)
    shutil.rmtree(project.run_dir / "versions")


def test_a_crashed_run_without_its_versions_exports_the_newest_weights_and_resumes(project, memory, undisturbed):
    launcher = start_gated(project, 6, *SETTINGS)  # step 6 needs version 3, from before the newest checkpoint
    wait_for(lambda: project.status()["checkpoints"] == [4, 2], "the checkpoints")
    wait_for_checksums(memory)
    crash(project, launcher)
    assert "step 5" in (from_memory := project.tercet("export", "run", "from-memory")) and "replay" not in from_memory
    for file in memory.glob("*/*/model.safetensors"):
        flip_a_bit(file)
    assert "damaged in shared memory. Step 5 is being rebuilt" in project.tercet("export", "run", "replayed")
    exported = [(project.folder / name / "model.safetensors").read_bytes() for name in ("from-memory", "replayed")]
    assert exported[0] == exported[1]

    lose_versions(project, memory)
    project.write("gate", "99")
    project.run(*SETTINGS)
    assert "Rebuilding version 3 from step 2" in (project.run_dir / "logs/trainer.log").read_text()
    assert final_weights(project.run_dir) == undisturbed and not list(memory.iterdir())
    assert [line["step"] for line in project.metrics()] == list(range(1, 7))


def test_versions_that_are_lost_under_a_live_run_are_rebuilt(project, memory, undisturbed):
    launcher = start_gated(project, 4, *SETTINGS)  # versions 2 and 3 wait for the explorer
    lose_versions(project, memory)
    project.write("gate", "99")
    output = project.finish(launcher)
    assert "Version 2 is gone or damaged" in output and "started again" not in output
    assert final_weights(project.run_dir) == undisturbed


@pytest.mark.slow
def test_a_server_that_lost_its_newest_version_still_evaluates_it_and_leaves_it_as_final(project, memory):
    client = serve(project, "deterministic=true")
    for reward in (0, 1):
        client.feedback(reward, ask(client, seed=reward).id, task_id="one")
    client.wait_for_version(client.commit()["explore_step_num"], timeout_s=60)
    project.tercet("export", "run", "before")
    lose_versions(project, memory)

    held_out = ("eval.path=test.jsonl", "eval.prompt=question", "rewards=[rewards.py:score]")
    scores = project.tercet("eval", "run", *held_out, "--json")
    assert json.loads(scores[scores.index("{") : scores.rindex("}") + 1])["step"] == 1
    project.launched[0].send_signal(signal.SIGINT)
    assert "rebuilt by replay" in project.finish(project.launched[0], code=130)
    final, before = (load_file(project.folder / name / "model.safetensors") for name in ("run/final", "before"))
    assert final.keys() == before.keys() and all(final[name].equal(before[name]) for name in final)


@pytest.mark.slow
def test_a_full_shared_memory_sends_versions_through_the_run_folder(project, memory, undisturbed):
    memory.mkdir()
    # In a mount namespace of its own. There is room for one version of the tiny model, and not for two.
    script = f"""
        set -eu
        mount -t tmpfs -o size=140k memory {memory}
        {TERCET} run config.yaml {" ".join(SETTINGS)}
        test -z "$(ls {memory})"
    """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script]
    done = subprocess.run(command, cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 0 and "cannot take a version" in done.stdout + done.stderr, done.stdout + done.stderr
    assert final_weights(project.run_dir) == undisturbed

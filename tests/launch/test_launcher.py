"""Launching is a library call."""

import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from support.projects import DIGITS, alive, start_gated, wait_for

PROGRAM = """
import json, pathlib, signal
from tercet.config import load_config
from tercet.launch.launcher import Observer, launch

class Recorder(Observer):
    warnings = []
    def on_warning(self, message):
        self.warnings.append(message)

if __name__ == "__main__":
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    config = load_config(pathlib.Path("config.yaml"))
    first, second = launch(config, Recorder()), launch(config, Observer())
    assert (first.status.step, first.was_finished_before) == (2, False)
    assert (second.status.step, second.was_finished_before) == (2, True)
    assert set(Recorder.warnings) == {"two\\nlines"}, Recorder.warnings
    assert handlers == [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
"""

TALKATIVE = f"""
import logging
{DIGITS.replace("score", "digits")}
def score(**arguments):
    print("2026-01-01 00:00:00,000 WARNING only printed, as a model might write it")
    logging.getLogger("mine").warning("two\\nlines")
    return digits(**arguments)
"""


def test_a_launch_returns_a_result_passes_on_only_logged_warnings_and_prints_nothing(project, tmp_path):
    project.write("rewards.py", TALKATIVE)
    project.write("random.py", "raise SystemExit('the working folder was searched for modules')")
    (tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, tmp_path / "program.py"], cwd=project.folder, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", ""), project.logs()
    assert "only printed" in project.logs()


# Makes a lock as tqdm does. A named one would stay in /dev/shm.
WITH_A_LOCK = """
import multiprocessing
lock = multiprocessing.RLock()
def advantage(rewards, settings):
    assert lock._semlock.name is None
    return rewards
"""


def test_the_fork_server_can_be_killed_and_a_killed_launcher_leaves_nothing_for_good(project, monkeypatch):
    project.write("parts.py", WITH_A_LOCK)
    with tempfile.TemporaryDirectory() as temporary:  # a socket needs a shorter path than pytest's
        monkeypatch.setenv("TMPDIR", temporary)
        launcher = start_gated(project, 2, "algorithm.advantage=parts.py:advantage")
        trainer = psutil.Process(project.services("trainer")[0]["pid"])
        trainer.parent().kill()
        assert any("The trainer was stopped because the fork server died" in line for line in launcher.stdout)
        wait_for(lambda: not alive(trainer.pid), "the old trainer to end")
        launcher.kill()
        launcher.wait()
        assert list(Path(temporary).rglob("listener-*"))
        project.write("gate", "99")
        project.run("algorithm.advantage=parts.py:advantage")
        assert not list(Path(temporary).rglob("listener-*"))

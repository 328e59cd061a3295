"""Launching is a library call."""

import subprocess
import sys

from support.projects import DIGITS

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

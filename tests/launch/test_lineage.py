"""What user code starts ends with the run, and nothing else does."""

import signal
import subprocess
import sys

import psutil
import pytest

from support.projects import GATED, alive, wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can read another process's limits")

# Each daemon has left its parent and its session, has an empty environment, and ignores SIGTERM.
WITH_DAEMONS = f"""
import subprocess
def start_daemon():
    script = "trap '' TERM; sleep 600 >/dev/null 2>&1 & echo $! >> daemons"
    subprocess.run(["/bin/sh", "-c", script], env={{}}, start_new_session=True)
start_daemon()
{GATED.replace("def score", "def gated")}
def score(**arguments):
    start_daemon()
    return gated(**arguments)
"""


def daemons(project):
    path = project.folder / "daemons"
    return [int(pid) for pid in path.read_text().split()] if path.exists() else []


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=lambda stop: stop.name)
def test_daemons_end_with_the_run_even_if_their_worker_died_before(project, stop):
    project.write("rewards.py", WITH_DAEMONS)
    project.write("gate", "1")
    launcher = project.start("rollout.workers=1")
    with subprocess.Popen(["sleep", "600"], cwd=project.folder, env={}, start_new_session=True) as stranger:
        try:
            wait_for(lambda: len(daemons(project)) >= 2, "the imports of the launcher and the worker")
            wait_for((project.run_dir / "services.json").exists, "the services")
            psutil.Process(project.services("worker")[0]["pid"]).kill()
            wait_for(lambda: len(daemons(project)) >= 3, "the next worker")
            assert all(map(alive, daemons(project)))
            launcher.send_signal(stop)
            launcher.wait()
            wait_for(lambda: not any(map(alive, daemons(project))), "the daemons to end")
            assert stranger.poll() is None
        finally:
            stranger.kill()


INTERRUPTED = """
import os, signal, threading, time
from functools import partial
from tercet.tools.export import in_a_process
threading.Timer(1, os.killpg, (0, signal.SIGINT)).start()
try:
    in_a_process(partial(time.sleep, 600), "sleeps")
except KeyboardInterrupt:
    print("stopped")
"""


def test_ctrl_c_ends_work_in_another_process_quietly():
    command = [sys.executable, "-c", INTERRUPTED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=90, start_new_session=True)
    assert (done.stdout, done.stderr) == ("stopped\n", "")

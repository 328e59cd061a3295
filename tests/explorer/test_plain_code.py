"""What decides where the user's plain functions run, and how many at once."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from support.projects import wait_for
from tercet.errors import TercetError
from tercet.usercode import load_function
from tercet_explorer.worker import children
from tercet_explorer.worker.job import JobRunner
from tercet_explorer.worker.lane_supply import LaneOrders
from tercet_explorer.worker.pacing import Pacer

REWARD = "def score(completions, **_): return {}\n"
TOOL = "def tool(a: int): {}\n"


@pytest.mark.parametrize(
    ("code", "uses_lanes"),
    [
        ("TABLE = {1: 2}\n" + TOOL.format("return TABLE") + REWARD.format("TABLE"), True),
        ("CACHE = {}\n" + TOOL.format("pass") + REWARD.format("CACHE"), True),
        ("LOG = []\ndef read(): return LOG\n" + TOOL.format("LOG.append(a)") + REWARD.format("read()"), False),
        ("last = 0\n" + TOOL.format("global last; last = a") + REWARD.format("last"), False),
        ("class Log: rows = []\n" + TOOL.format("Log.rows.append(a)") + REWARD.format("Log.rows"), False),
        ("import socket\nLINK = socket.socketpair()\n" + TOOL.format("pass") + REWARD.format("LINK"), False),
    ],
    ids=["a constant", "a cache of its own", "a log", "a number", "a class's list", "a connection"],
)
def test_code_that_needs_one_process_gets_one(project, code, uses_lanes):
    project.write("mine.py", code)
    config = project.config(
        "rewards=[mine.py:score]", "rollout.workflow=tools", "rollout.workflow_args.tools=[mine.py:tool]"
    )
    assert JobRunner(config).uses_lanes == uses_lanes


@pytest.mark.parametrize(("work", "allowed"), [("time.sleep(60)", 8), ("while True: pass", 1)])
def test_more_calls_are_allowed_only_while_those_under_way_and_their_subprocesses_wait(work, allowed):
    inner = f"import time\nprint(flush=True)\n{work}"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {inner!r}])"
    options = {"stdout": subprocess.PIPE, "start_new_session": True}
    lanes = [subprocess.Popen([sys.executable, "-c", outer], **options) for _ in range(4)]
    try:
        for lane in lanes:
            lane.stdout.readline()
        time.sleep(0.2)
        pacer = Pacer()
        pacer.look({lane.pid: time.monotonic() - 1 for lane in lanes})
        assert pacer.allowed == allowed
    finally:
        for lane in lanes:
            os.killpg(lane.pid, signal.SIGKILL)
            lane.communicate()


def test_a_frozen_fork_is_killed_and_a_sleeping_one_is_not(monkeypatch):
    monkeypatch.setattr(children, "FROZEN_S", 0.2)
    frozen, sleeping = (children.Child(lambda: time.sleep(60)) for _ in range(2))
    os.kill(frozen.pid, signal.SIGSTOP)
    wait_for(lambda: sleeping.has_exited() or frozen.has_exited(), "a fork to be killed")
    assert not sleeping.has_exited() and "frozen" in frozen.end() and "SIGKILL" in sleeping.end()


def test_a_job_whose_worker_has_gone_exits_at_its_next_order(tmp_path):
    workers_end, jobs_end = multiprocessing.Pipe()
    workers_end.close()

    def job():
        try:
            LaneOrders(jobs_end).start()
        finally:
            (tmp_path / "went on").touch()

    with jobs_end:
        fork = children.Child(job)
    wait_for(fork.has_exited, "the job to exit")
    assert not (tmp_path / "went on").exists()


TRAINS = "trainer = GRPOTrainer(reward_funcs=score)\ntrainer.train()\n"


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (TRAINS, "script.py, line 4"),
        ("def main():\n  trl.SFTTrainer().train()\nmain()", "script.py, line 4"),
        ("from other import x", "other.py, line 2"),
        ("if __name__ == '__main__':\n  GRPOTrainer().train()", None),
        ("import torch\ntorch.nn.Identity().train(False)", None),
    ],
)
def test_a_script_that_trains_on_import_is_refused_before_it_is_run(tmp_path, code, line):
    (tmp_path / "script.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\n{REWARD.format(1)}{code}")
    (tmp_path / "other.py").write_text(TRAINS)
    if line:
        with pytest.raises(TercetError, match=f"would run a training script .*{line}"):
            load_function(f"{tmp_path}/script.py:score", "rewards")
    else:
        load_function(f"{tmp_path}/script.py:score", "rewards")
    assert (tmp_path / "ran").exists() == (line is None)

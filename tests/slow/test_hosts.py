"""Past one process: services on hosts of their own, and a trainer with several ranks."""

import os
import signal
import subprocess
import time
from contextlib import closing

import psutil
import pytest
import torch
from safetensors.torch import load_file

from support.hosts import Network
from support.projects import DIGITS, TERCET, Project, alive, wait_for
from tercet.launch import machine

pytestmark = pytest.mark.slow

TOKEN = "a-long-enough-secret"
PAUSED = DIGITS.replace("    return", "    __import__('time').sleep(0.2)\n    return")


def final(project):
    return torch.cat([weight.flatten() for weight in load_file(project.run_dir / "final/model.safetensors").values()])


def test_hosts_that_share_no_folder_ride_out_partitions_and_end_as_one_machine_does(project, tmp_path, model_folder):
    settings = {"steps": 12, "deterministic": True, "optimizer": {"lr": 1e-3}}
    project.set(**settings)
    project.run()
    hosts = {name: Project(tmp_path / name, model_folder) for name in ("buffer", "trainer", "explorer")}
    for host in hosts.values():
        host.set(**settings, sync={"delta": True, "full_every": 5})
        host.write("rewards.py", PAUSED)
    hosts["explorer"].set(model={"path": "/not/on/this/host"})
    addresses = {"TERCET_REDIS": "redis://10.9.0.1:6379", "TERCET_BUFFER": "10.9.0.1:50051", "TERCET_TOKEN": TOKEN}
    environment, log, processes = os.environ | addresses | {"TERCET_SCRATCH": "scratch"}, tmp_path / "log", []

    with closing(Network(3)) as network, log.open("w") as output:

        def start(number, name, *command):
            options = {"cwd": hosts[name].folder, "env": environment, "stdout": output, "stderr": output}
            processes.append(subprocess.Popen([*network.on(number), *command], **options))

        try:
            start(3, "explorer", TERCET, "explorer", "config.yaml", "--listen=0.0.0.0:50053", "--advertise=10.9.0.3")
            start(3, "explorer", TERCET, "worker", "config.yaml")
            start(2, "trainer", TERCET, "trainer", "config.yaml", "--listen=10.9.0.2:50052")
            start(1, "buffer", TERCET, "buffer", "config.yaml", "--listen=10.9.0.1:50051", "--stop-redis")
            start(1, "buffer", machine.find_redis(), "--bind", "10.9.0.1", "--save", "", "--requirepass", TOKEN)
            ledger = hosts["buffer"]
            ledger.wait_for_step(2)
            network.shell(3, "ip route add blackhole 10.9.0.2")
            wait_for(lambda: "Waiting for the trainer" in log.read_text(), "a fetch to fail")
            network.shell(3, "ip route delete blackhole 10.9.0.2")
            for step, host, seconds in ((5, 3, 10), (8, 2, 3)):  # the first outlasts the explorer's leases
                ledger.wait_for_step(step)
                network.shell(1, f"ip link set port{host} down")
                time.sleep(seconds)
                assert len(ledger.metrics()) < 12
                network.shell(1, f"ip link set port{host} up")
            assert [process.wait(timeout=120) for process in processes] == [0] * 5
        finally:
            print(log.read_text())
            for process in processes:
                process.kill()

    assert ledger.dump() == project.dump() and torch.equal(final(hosts["trainer"]), final(project))
    assert ".delta from the trainer" in log.read_text() and not (ledger.run_dir / "versions").exists()
    assert not hosts["explorer"].run_dir.exists() and not list(tmp_path.glob("*/scratch/*"))


def test_a_killed_rank_is_recovered_and_the_run_resumes_on_fewer(project, tmp_path, model_folder):
    settings = {"deterministic": True, "optimizer": {"lr": 1e-3, "micro_batch_tokens": 30}, "checkpoint": {"every": 3}}
    alone = Project(tmp_path / "alone", model_folder)
    alone.set(**settings, steps=12)
    alone.run()
    project.set(**settings, steps=10, trainer={"ranks": 2})
    project.write("rewards.py", PAUSED)
    launcher = project.start()
    for step, victim in ((4, 1), (7, 0)):
        project.wait_for_step(step)
        first = psutil.Process(project.services("trainer")[0]["pid"])
        ranks = [first.pid, *(child.pid for child in first.children())]
        assert len(ranks) == 2
        os.kill(ranks[victim], signal.SIGKILL)
        wait_for(lambda ranks=ranks: not any(map(alive, ranks)), "both ranks to go")
    assert project.finish(launcher).count("has been started again") == 2
    assert len(list(max(project.run_dir.glob("checkpoints/*")).glob("*.distcp"))) == 2

    project.run("trainer.ranks=1", "steps=12")
    assert [row["tokens"] for row in project.dump()] == [row["tokens"] for row in alone.dump()]
    start = torch.cat([weight.flatten() for weight in load_file(model_folder / "model.safetensors").values()])
    assert (final(project) - final(alone)).norm() < 0.01 * (final(alone) - start).norm()


FAILS_ONCE = """
import os, pathlib, torch
def loss(logprobs, old, advantages, settings):
    if os.environ["RANK"] == "1" and not pathlib.Path("failed").exists():
        pathlib.Path("failed").touch()
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return -advantages * logprobs
"""


def test_when_one_rank_runs_out_of_memory_all_start_again_with_smaller_micro_batches(project):
    project.write("parts.py", FAILS_ONCE)
    output = project.run("trainer.ranks=2", "algorithm.loss=parts.py:loss")
    assert "Out of memory in the trainer" in output and output.count("has been started again") == 1
    assert [line["step"] for line in project.metrics() if line["actor/micro_batches"] > 2] == [1, 2]

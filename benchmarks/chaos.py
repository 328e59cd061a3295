"""Kill real processes at seeded random moments, then audit the ledger and compare with an undisturbed run."""

import argparse
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import redis

import chaos_aim
from chaos_audit import audit, fingerprint
from tercet.net import rpc, streams
from tercet.weights import shared_memory
from tiny_project import write_project

TARGET_RESUME_S = 10.0
PATIENCE_S = 120.0
# Killing Redis also takes its data, since it saves none; "flush" takes the data and leaves the connections.
FAULTS = {"worker": 4, "job": 3, "explorer": 1, "buffer": 4, "trainer": 1, "redis": 4, "flush": 1, "everything": 0.5}
# "versions" deletes them all under the live run.
FAULTS |= {"versions": 1, "everything and versions": 0.5}
KILLS_NOTHING = ("flush", "versions")
# These wait for their moment, which only comes while the run is at work. So they only ever open a burst.
AIMED = {"trainer in a handover": "trainer", "explorer in a handover": "explorer", "trainer in a checkpoint": "trainer"}
AIMED_SHARE = 0.6
SCHEDULES = {
    "on-policy": ["deterministic=true"],
    "one step ahead": ["deterministic=true", "sync.interval=2", "sync.offset=1"],
    "async": ["sync.mode=async", "sync.max_staleness=2"],
}


class RunEndedError(Exception):
    pass


class Run:
    def __init__(self, project: Path, name: str, overrides: list[str]) -> None:
        self.folder, self._memory = project / name, Path(os.environ[shared_memory.VARIABLE])
        self._command = [sys.executable, "-m", "tercet", "run", str(project / "config.yaml"), f"run_dir={self.folder}"]
        self._command += overrides
        self._output = project / f"{name}.txt"
        self.start()

    def start(self) -> None:
        with self._output.open("a") as output:
            self.launcher = subprocess.Popen(self._command, stdout=output, stderr=subprocess.STDOUT)

    def finish(self) -> None:
        if self.launcher.wait(timeout=20 * PATIENCE_S):
            sys.exit(f"The run failed:\n{self._output.read_text()[-3000:]}")
        if left := list(self._memory.iterdir()):
            sys.exit(f"The run left {left[0]} in shared memory.")

    def services(self, name: str | None = None) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError):
            listed = json.loads((self.folder / "services.json").read_text())
            return [service for service in listed if name in (None, service["name"])]
        return []

    def step(self) -> int:
        metrics = self.folder / "metrics.jsonl"
        return metrics.read_text().count("\n") - 1 if metrics.exists() else -1

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if self.launcher.poll() is not None:
                raise RunEndedError
            if time.monotonic() > deadline:
                self.launcher.kill()
                sys.exit(f"Stuck waiting for {what}:\n{self._output.read_text()[-3000:]}")
            time.sleep(0.1)

    def is_up(self, dead: set[int]) -> bool:
        """Every killed process has been replaced, and every service that has an address answers."""
        services = self.services()
        if not services or dead & {service["pid"] for service in services}:
            return False
        try:
            self.redis().ping()
        except (redis.RedisError, IndexError):
            return False
        return all(
            rpc.is_serving(service["address"], 1)
            for service in services
            if service["address"] and service["name"] != "redis"
        )

    def redis(self) -> redis.Redis:
        return streams.connect_blocking(f"redis://{self.services('redis')[0]['address']}")

    def inflict(self, fault: str, numbers: random.Random) -> set[int]:
        """Returns the processes that were killed; none if there was nothing to kill just then."""
        if fault == "flush":
            with suppress(redis.RedisError, IndexError):
                self.redis().flushall()
            return set()
        if fault == "versions":
            chaos_aim.delete_versions(self.folder, self._memory)
            return set()
        with suppress(psutil.Error, IndexError):
            if fault in AIMED:
                return self._inflict_aimed(fault)
            if fault.startswith("everything"):
                listed = [psutil.Process(service["pid"]) for service in self.services()]
                victims = [psutil.Process(self.launcher.pid), *listed]
            elif fault == "job":
                forks = [
                    fork for worker in self.services("worker") for fork in psutil.Process(worker["pid"]).children()
                ]
                victims = [numbers.choice(forks)]
            else:
                victims = [psutil.Process(numbers.choice(self.services(fault))["pid"])]
            if any(victim.status() == psutil.STATUS_ZOMBIE for victim in victims):
                return set()
            for victim in victims:
                with suppress(ProcessLookupError):
                    os.kill(victim.pid, signal.SIGKILL)
            if fault.startswith("everything"):
                self.launcher.wait()
                if fault.endswith("versions"):
                    chaos_aim.delete_versions(self.folder, self._memory)
                self.start()
            return {victim.pid for victim in victims}
        return set()

    def _inflict_aimed(self, fault: str) -> set[int]:
        victim = psutil.Process(self.services(AIMED[fault])[0]["pid"])
        moments = {
            "trainer in a handover": partial(chaos_aim.is_filling_a_slot, victim, self._memory),
            "explorer in a handover": partial(chaos_aim.is_reading_a_slot, victim, self._memory),
            "trainer in a checkpoint": partial(chaos_aim.is_writing_a_checkpoint, self.folder),
        }
        return {victim.pid} if chaos_aim.kill_while(victim, moments[fault]) else set()


def choose_burst(numbers: random.Random) -> list[str]:
    faults = numbers.choices(list(FAULTS), list(FAULTS.values()), k=numbers.choice((1, 2, 4, 6, 8)))
    if numbers.random() < AIMED_SHARE:
        faults[0] = numbers.choice(list(AIMED))
    return faults


def disturb(run: Run, steps: int, quota: int, numbers: random.Random, resumes: dict[str, list[float]]) -> Counter[str]:
    """Strike in bursts, so that faults also land on processes that are still recovering from the last."""
    kills: Counter[str] = Counter()
    with suppress(RunEndedError):
        run.wait_until(lambda: run.is_up(set()), "the services to start")
        while kills.total() < quota and run.step() < steps:
            burst, dead = [], set[int]()
            for fault in choose_burst(numbers):
                time.sleep(numbers.uniform(0, 0.7))
                if fault == "job" and "job" in burst:
                    continue  # to be killed twice in its own code is how a task is rightly dropped
                killed = run.inflict(fault, numbers)
                kills.update([fault] if killed else [])
                burst += [fault] if killed or fault in KILLS_NOTHING else []
                dead |= killed
            run.wait_until(lambda dead=dead: run.is_up(dead), f"the services to return after {burst}")  # type: ignore[misc]
            # Two steps, since the first may only be work that was done before the fault.
            up_at, goal = time.monotonic(), run.step() + 2
            run.wait_until(lambda goal=goal: run.step() >= goal, f"work to resume after {burst}")  # type: ignore[misc]
            if burst:
                resumes[burst[0] if len(burst) == 1 else "several at once"].append(time.monotonic() - up_at)
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=500, help="over all runs")
    parser.add_argument("--steps", type=int, default=80, help="in one run")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--schedule", action="append", choices=SCHEDULES, help="default: each in turn")
    arguments = parser.parse_args()
    schedules, numbers = arguments.schedule or list(SCHEDULES), random.Random(arguments.seed)

    kills: Counter[str] = Counter()
    resumes: defaultdict[str, list[float]] = defaultdict(list)
    undisturbed: dict[str, dict[str, str]] = {}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        os.environ[shared_memory.VARIABLE] = memory  # of its own, so that no other run's versions are deleted
        write_project(project := Path(folder))
        number = 0
        while kills.total() < arguments.kills or number < len(schedules):
            schedule, number = schedules[number % len(schedules)], number + 1
            overrides = [f"steps={arguments.steps}", *SCHEDULES[schedule]]
            quota = -(-(arguments.kills - kills.total()) // max(1, len(schedules) - number + 1))
            run = Run(project, f"run-{number}", overrides)
            try:
                kills += (inflicted := disturb(run, arguments.steps, quota, numbers, resumes))
                run.finish()
            finally:
                run.launcher.kill()
            verdict = audit(run.folder)
            if "deterministic=true" in overrides:
                if schedule not in undisturbed:
                    (calm := Run(project, f"calm-{number}", overrides)).finish()
                    undisturbed[schedule] = fingerprint(calm.folder)
                if differing := [
                    k for k, value in fingerprint(run.folder).items() if value != undisturbed[schedule][k]
                ]:
                    sys.exit(
                        f"Run {number} ({schedule}): its {' and '.join(differing)} differ from an undisturbed run's."
                    )
                verdict += "; batches and final weights identical to an undisturbed run's"
            print(f"run {number} ({schedule}), {inflicted.total()} kills: {verdict}", flush=True)

    print(f"{kills.total()} kills: {', '.join(f'{fault} {count}' for fault, count in kills.most_common())}")
    print(f"Seconds from all services being up to two more trained steps (target: {TARGET_RESUME_S:g}):")
    for fault, seconds in sorted(resumes.items()):
        print(
            f"  {fault:<24} {len(seconds):>3} times, median {statistics.median(seconds):.1f}, worst {max(seconds):.1f}"
        )


if __name__ == "__main__":
    main()

"""A simulation of how well sampling and training overlap. The services are real; the engine and the update only wait.

Groups take long-tailed times. A schedule's figure is its steps per second, over those of the slower side alone.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from buffer_path import redis_server
from overlap_service import SLOTS, TRAIN_S, seconds_for
from tercet import folders
from tercet.cli.machine import free_ports
from tiny_project import write_project

PER_STEP, WARM_UP, TARGET = 12, 5, 0.95
SCHEDULES = {
    "async, max_staleness 8": ["sync={mode: async, max_staleness: 8}"],
    "async, max_staleness 2": ["sync={mode: async, max_staleness: 2}"],
    "one step ahead": ["sync.offset=1"],
    "on-policy": [],
}


def run(folder: Path, overrides: list[str], steps: int) -> tuple[float, int]:
    """Seconds a step, and the groups that were dropped as stale."""
    with ExitStack() as stack:
        run_dir, ports = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_ports()
        buffer = f"127.0.0.1:{next(ports)}"
        environment = os.environ | {"TERCET_REDIS": stack.enter_context(redis_server(run_dir)), "TERCET_BUFFER": buffer}
        environment["TERCET_SCRATCH"] = str(run_dir)
        config = [str(folder / "config.yaml"), f"run_dir={run_dir}", f"tasks.per_step={PER_STEP}", "steps=1000"]
        config += ["eval=null", "checkpoint.every=1000", "rollout.workers=8", *overrides]
        timed, plain = [str(Path(__file__).with_name("overlap_service.py"))], ["-m", "tercet"]
        for arguments in (
            [*plain, "buffer", *config, f"--listen={buffer}"],
            *([*timed, name, *config, f"--listen=127.0.0.1:{next(ports)}"] for name in ("trainer", "explorer")),
            *[[*plain, "worker", *config]] * 8,
        ):
            process = subprocess.Popen([sys.executable, *arguments], env=environment, stderr=subprocess.DEVNULL)
            stack.enter_context(process)
            stack.callback(process.kill)
        metrics, deadline = run_dir / folders.METRICS, time.monotonic() + 120 + 10 * steps
        while not metrics.exists() or metrics.read_text().count("\n") < WARM_UP + steps:
            if time.monotonic() > deadline:
                sys.exit(f"The run with {overrides} did not get there.")
            time.sleep(0.5)
        lines = [json.loads(line) for line in metrics.read_text().split("\n")[WARM_UP : WARM_UP + steps]]
    return statistics.fmean(line["time/step"] for line in lines), sum(line["rollout/dropped"] for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--only", action="append", choices=list(SCHEDULES))
    arguments, numbers = parser.parse_args(), random.Random(0)
    sampling_s = PER_STEP / SLOTS * statistics.fmean(seconds_for([], numbers.getrandbits(64)) for _ in range(10_000))
    print(f"Alone, a step takes {sampling_s:.2f} s to sample and {TRAIN_S:.2f} s to train.")
    shares: dict[str, list[float]] = {name: [] for name in arguments.only or SCHEDULES}
    with tempfile.TemporaryDirectory() as folder:
        write_project(Path(folder))
        (Path(folder) / "rewards.py").write_text("def digits(completions, **_): return range(len(completions))")
        (Path(folder) / "tasks.jsonl").write_text('{"prompt": "a task"}\n' * PER_STEP * 100)
        for seed in range(arguments.rounds):
            for name, results in shares.items():
                seconds, stale = run(Path(folder), [*SCHEDULES[name], f"seed={seed}"], arguments.steps)
                results.append(max(sampling_s, TRAIN_S) / seconds)
                print(
                    f"{name}: {results[-1]:.1%}, with {stale} of {arguments.steps * PER_STEP} groups stale", flush=True
                )
    medians = [statistics.median(results) for results in shares.values()]
    print(f"Medians: {', '.join(f'{each:.1%}' for each in medians)} (target for the first: {TARGET:.0%}).")
    sys.exit(medians[0] < TARGET)


if __name__ == "__main__":
    main()

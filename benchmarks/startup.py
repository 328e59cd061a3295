"""From `tercet run` to the first trained step, against importing torch and transformers and loading the model once.

The step is as small as one can be, so that it is start-up that is timed: one task, two replies of one token.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import running
from step import HERE, MODEL
from tercet import folders

ROUNDS, TARGET_RATIO, TARGET_HELP_S = 5, 2.0, 0.3
LOAD = f"import torch, transformers; transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}); print(flush=True)"
TINY_STEP = ["eval=null", "tasks.per_step=1", "rollout.samples=2", "rollout.max_new_tokens=1"]


def until_output(*command: str | Path) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.readline()
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def until_first_step() -> float:
    with tempfile.TemporaryDirectory() as run_dir:
        metrics, started = Path(run_dir) / folders.METRICS, time.perf_counter()
        with running.tercet(
            "run", HERE.parent / "examples/addition/config.yaml", f"run_dir={run_dir}", *TINY_STEP
        ) as run:
            run.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
            return time.perf_counter() - started


def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        rounds.append((until_output(sys.executable, "-c", LOAD), until_first_step()))
        print("Loading the model: {:.1f} s; to the first step: {:.1f} s".format(*rounds[-1]), flush=True)
    ratio = statistics.median(ours / baseline for baseline, ours in rounds)
    for_help = statistics.median(until_output(Path(sys.executable).with_name("tercet"), "--help") for _ in range(9))
    print(f"Start-up takes {ratio:.2f} times as long (target: {TARGET_RATIO:g}).")
    print(f"`tercet --help` takes {for_help:.2f} s (target: {TARGET_HELP_S:g}).")
    sys.exit(ratio > TARGET_RATIO or for_help > TARGET_HELP_S)


if __name__ == "__main__":
    main()

"""From `tercet run` to the first step, against importing torch and transformers and loading the model once.

The step is as small as one can be, so that it is start-up that is timed: one task, two replies of one token.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import running
from step_project import HERE, MODEL
from tercet import run_folder
from tercet.net import rpc
from tercet.v1.trainer_pb2 import GetProgressRequest
from tercet.v1.trainer_pb2_grpc import TrainerServiceStub

ROUNDS, TARGET_RATIO, TARGET_HELP_S = 3, 2.0, 0.3
LOAD = f"import torch, transformers; transformers.AutoModelForCausalLM.from_pretrained({MODEL!r}); print(flush=True)"
TINY_STEP = ["eval=null", "tasks.per_step=1", "rollout.samples=2", "rollout.max_new_tokens=1"]


def until_output(*command: str | Path) -> float:
    started = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout and process.stdout.readline()
        seconds = time.perf_counter() - started
        process.communicate()
    return seconds


def until_first_step() -> tuple[float, float]:
    """Until its replies are sampled and the trainer has them; and until it is trained, published and recorded."""
    with tempfile.TemporaryDirectory() as run_dir:
        metrics, started = Path(run_dir) / run_folder.METRICS, time.perf_counter()
        with running.tercet(
            "run", HERE.parent / "examples/addition/config.yaml", f"run_dir={run_dir}", *TINY_STEP
        ) as run:
            with rpc.blocking_channel(run.address(Path(run_dir), "trainer")) as channel:
                ask = partial(TrainerServiceStub(channel).GetProgress, GetProgressRequest(), wait_for_ready=True)
                run.wait_until(lambda: (progress := ask(timeout=60)).step or progress.activity == "training")
            begun = time.perf_counter() - started
            run.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
            return begun, time.perf_counter() - started


def main() -> None:
    rounds = []
    for _ in range(ROUNDS):
        rounds.append((until_output(sys.executable, "-c", LOAD), *until_first_step()))
        print(
            "Loading the model: {:.1f} s. The first step begins at {:.1f} s, and is recorded at {:.1f} s.".format(
                *rounds[-1]
            ),
            flush=True,
        )
    ratio, recorded = (statistics.median(times[place] / times[0] for times in rounds) for place in (1, 2))
    for_help = statistics.median(until_output(Path(sys.executable).with_name("tercet"), "--help") for _ in range(9))
    print(f"Start-up takes {ratio:.2f} times as long (target: {TARGET_RATIO:g}); {recorded:.2f} with the whole step.")
    print(f"`tercet --help` takes {for_help:.2f} s (target: {TARGET_HELP_S:g}).")
    sys.exit(ratio > TARGET_RATIO or for_help > TARGET_HELP_S)


if __name__ == "__main__":
    main()

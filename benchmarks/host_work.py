"""The host's own work for a decoding pass of 512 rows, against that of commit 76486df.

The model is a stand-in that computes nothing, and the graph is one that replays nothing, so what is timed is the
scheduler, the cache's bookkeeping and the handling of tokens. That is what a GPU would be kept waiting for.
"""

import argparse
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tercet_explorer.engine.base import Request

ROOT = Path(__file__).resolve().parent.parent
BASELINE = "76486df"
PROMPTS, SAMPLES, PROMPT_TOKENS, PASSES, VOCABULARY = 64, 8, 16, 250, 8
TARGET = 1 / 3


class StandInModel(torch.nn.Module):
    device, dtype = torch.device("cpu"), torch.float32

    def base_model(self, input_ids: Tensor, **_: object) -> Any:
        return SimpleNamespace(last_hidden_state=torch.zeros(1, input_ids.shape[1], VOCABULARY))

    def get_output_embeddings(self) -> Callable[[Tensor], Tensor]:
        return lambda hidden: hidden


def todays_scheduler() -> Any:
    from tercet.models.memory import EngineSizes
    from tercet_explorer.engine.torch.graphs import Graphs
    from tercet_explorer.engine.torch.pooled import PooledDecoder
    from tercet_explorer.engine.torch.runner import Runner
    from tercet_explorer.engine.torch.scheduler import Scheduler, Weights

    runner = Runner(StandInModel(), EngineSizes(PROMPTS * SAMPLES, slots=200_000, prefill=2048, longest=512))
    runner.graphs = Graphs(runner.device, recorder=lambda work: (lambda: None, work()))
    scheduler = Scheduler()
    scheduler.use(Weights(0, PooledDecoder(runner), [VOCABULARY]))
    return scheduler


def baseline_scheduler() -> Any:
    scheduling = importlib.import_module("tercet_explorer.engine.scheduler")
    decoder = importlib.import_module("tercet_explorer.engine.decoders").FastDecoder(StandInModel())
    scheduler = scheduling.Scheduler(PROMPTS * SAMPLES)
    scheduler.use(scheduling.Weights(0, decoder, [VOCABULARY]))
    return scheduler


def seconds_a_pass(scheduler: Any) -> float:
    """With its share of admitting the requests and handing their replies over."""
    torch.set_num_threads(1)
    times = []
    for _ in range(3):
        work = [Request([seed] * PROMPT_TOKENS, SAMPLES, PASSES, 1.0, seed) for seed in range(PROMPTS)]
        started = time.perf_counter()
        for request in work:
            scheduler.add(request)
        while not scheduler.idle:
            scheduler.step()
        times.append((time.perf_counter() - started) / PASSES)
        assert all(len(reply.tokens) == PASSES for request in work for reply in request.replies)
    return statistics.median(times)


def run_side(side: str, source: Path) -> float:
    path = os.pathsep.join(str(source / folder) for folder in ("src", "services/explorer"))
    command = [sys.executable, __file__, "--side", side]
    return float(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": path}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--side", choices=["today", "baseline"], help="time one side, in this process")
    arguments = parser.parse_args()
    if arguments.side:
        print(seconds_a_pass(todays_scheduler() if arguments.side == "today" else baseline_scheduler()))
        return
    ratios = []
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", BASELINE, "src", "services"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for number in range(1, arguments.rounds + 1):
            before, now = run_side("baseline", Path(old)), run_side("today", ROOT)
            print(f"round {number}: {before * 1e3:.2f} ms a pass at {BASELINE}, {now * 1e3:.2f} ms today", flush=True)
            ratios.append(now / before)
    ratio = statistics.median(ratios)
    print(f"With a stand-in model, the host works {ratio:.2f} times as long (target: under {TARGET:.2f}).")
    sys.exit(ratio >= TARGET)


if __name__ == "__main__":
    main()

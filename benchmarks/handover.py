"""What moving weights costs a run of the 135M model, counted in copies of them in memory.

It times the way from the end of an update to the first token under the new weights, through the real services, and
training's pause for a checkpoint. A copy is timed in the same run, between tensors that are already in memory.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

from by_hand import services, wait_for_lines
from handover_service import MARKS
from step_project import Work, prepare
from tercet.config import load_config
from tercet.models.loading import choose_dtype, load_model

HANDOVER_TARGET, PAUSE_TARGET = 3.0, 2.0
WARM_UP = 4  # steps, in which the slots are made and mapped
CHECKPOINTS, STEPS_APART = 4, 25  # far enough for one to be written before the next is due
# A prompt of a few tokens and a reply of one, so that the weights' way is timed, and not the prompt's.
SMALL_STEP = ["tasks.chat=false", "rollout.samples=2", "rollout.max_new_tokens=1", "steps=100000"]
PROMPT = "Two and two make"


def copy_seconds(tensors: list[torch.Tensor]) -> float:
    """The median time to copy them all."""
    sources, targets = [tensor.clone() for tensor in tensors], [tensor.clone() for tensor in tensors]
    times = []
    for _ in range(9):
        started = time.perf_counter()
        for source, target in zip(sources, targets, strict=True):
            target.copy_(source)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def time_handovers(project: Path, steps: int) -> dict[str, list[float]]:
    """The seconds that each part of each handover took, by the mark at its end."""
    with services(project, [*SMALL_STEP, "checkpoint.every=100000"], "handover_service.py") as run_dir:
        wait_for_lines(run_dir, WARM_UP + steps + 2)
        marks = sorted(json.loads(line) for line in (run_dir / MARKS).read_text().splitlines())
    updates = [place for place, (_, mark) in enumerate(marks) if mark == "updated"]
    parts: defaultdict[str, list[float]] = defaultdict(list)
    for start in updates[WARM_UP : WARM_UP + steps]:
        last, _ = marks[start]
        for now, mark in marks[start + 1 :]:
            parts[mark].append(now - last)
            last = now
            if mark == "first token":
                break
    return parts


def time_checkpoints(project: Path) -> tuple[list[float], float]:
    """Each checkpoint's pause, and what one costs in all: the copy and the write also take cores from the steps.

    Sampling is a step ahead, so that no pause is hidden in a wait for a batch.
    """
    overrides = [*SMALL_STEP, f"checkpoint.every={STEPS_APART}", "sync.offset=1"]
    with services(project, overrides, "handover_service.py") as run_dir:
        lines = wait_for_lines(run_dir, (CHECKPOINTS + 1) * STEPS_APART)
    pauses = [line["time/checkpoint"] for line in lines if "time/checkpoint" in line]
    steps = [line["time/step"] for line in lines[2 * STEPS_APART :]]
    return pauses, STEPS_APART * (statistics.fmean(steps) - statistics.median(steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--only", choices=["handover", "pause"])
    arguments, is_met = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as name:
        prepare(project := Path(name), steps=1, work=Work(prompts=1, prompt_tokens=1, new_tokens=1))
        (project / "tasks.jsonl").write_text(json.dumps({"prompt": PROMPT}) + "\n")
        config = load_config(project / "config.yaml")
        weights = [
            weight.detach() for weight in load_model(config, config.model.path, choose_dtype(config)).parameters()
        ]

        if arguments.only != "pause":
            parts, copy_s = time_handovers(project, arguments.steps), copy_seconds(weights)
            print(f"One copy of the weights in {weights[0].dtype}: {1000 * copy_s:.0f} ms")
            for mark, seconds in parts.items():
                print(f"  {1000 * statistics.median(seconds):4.0f} ms until {mark}")
            whole_s = statistics.median(map(sum, zip(*parts.values(), strict=True)))
            print(f"Handover: {1000 * whole_s:.0f} ms, {whole_s / copy_s:.1f} copies (target: {HANDOVER_TARGET:g})")
            is_met &= whole_s <= HANDOVER_TARGET * copy_s

        if arguments.only != "handover":
            (first_s, *later), cost_s = time_checkpoints(project)
            copy_s = copy_seconds([weight.float() for weight in weights] * 3)  # with Adam's two moments
            pause_s = statistics.median(later)
            print(f"One copy of the state: {1000 * copy_s:.0f} ms")
            print(f"Pause: {1000 * pause_s:.0f} ms, {pause_s / copy_s:.1f} copies (target: {PAUSE_TARGET:g})")
            print(f"The first pause, which also takes the memory for the copy: {first_s / copy_s:.1f} copies")
            print(f"With the slower steps beside it, a checkpoint costs {cost_s:.1f} s")
            is_met &= pause_s <= PAUSE_TARGET * copy_s
    sys.exit(not is_met)


if __name__ == "__main__":
    main()

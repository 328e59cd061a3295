"""A simulation of how well sampling and training overlap. The services are real; the engine and the update only wait.

Groups take long-tailed times. A schedule's figure is its steps per second, over those of the slower side alone.
"""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

from by_hand import services, wait_for_lines
from overlap_service import SLOTS, TRAIN_S, seconds_for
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
    shared = [f"tasks.per_step={PER_STEP}", "steps=1000", "eval=null", "checkpoint.every=1000", "rollout.workers=8"]
    with services(folder, [*shared, *overrides], "overlap_service.py") as run_dir:
        lines = wait_for_lines(run_dir, WARM_UP + steps)[WARM_UP:]
    return statistics.fmean(line["time/step"] for line in lines), sum(int(line["rollout/dropped"]) for line in lines)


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
    print(f"Medians: {', '.join(f'{median:.1%}' for median in medians)} (target for the first: {TARGET:.0%}).")
    sys.exit(medians[0] < TARGET)


if __name__ == "__main__":
    main()

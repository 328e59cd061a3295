"""The services' own time for an on-policy step, with an engine and an update that cost nothing.

A step has 32 tasks, 8 samples and 256 new tokens. The model is tiny, so its weights cost next to nothing either. This
checkout alternates with an earlier commit of the same repository.
"""

import argparse
import json
import os
import random
import statistics
import string
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from by_hand import services, wait_for_lines
from step_project import ON_GPU, SAMPLES
from tiny_project import write_project

ROOT = Path(__file__).resolve().parent.parent
RELEASE, TARGET, WARM_UP = "76486df", 1 / 3, 10
PACKAGES = ("src", "services/buffer", "services/explorer", "services/trainer")


def step_seconds(project: Path, tree: Path, steps: int) -> float:
    """The median time from the end of one step to the end of the next, with the source in `tree`."""
    overrides = [f"tasks.per_step={ON_GPU.prompts}", f"rollout.samples={SAMPLES}", "steps=100000", "eval=null"]
    overrides += [f"rollout.max_new_tokens={ON_GPU.new_tokens}", "checkpoint.every=100000"]
    environment = {"PYTHONPATH": os.pathsep.join(str(tree / package) for package in PACKAGES)}
    with services(project, overrides, "own_time_service.py", environment) as run_dir:
        lines = wait_for_lines(run_dir, WARM_UP + steps)[WARM_UP:]
    return statistics.median(end - start for start, end in pairwise(line["time/end"] for line in lines))


def prepare(project: Path) -> None:
    write_project(project)
    (project / "rewards.py").write_text("def digits(completions, **_): return range(len(completions))")
    numbers = random.Random(0)
    prompts = ("".join(numbers.choices(string.ascii_lowercase, k=ON_GPU.prompt_tokens)) for _ in range(3200))
    (project / "tasks.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=60)
    arguments, shares = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as earlier:
        prepare(Path(project))
        archive = subprocess.check_output(["git", "archive", arguments.against, *PACKAGES], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
        for _ in range(arguments.rounds):
            before, now = (step_seconds(Path(project), tree, arguments.steps) for tree in (Path(earlier), ROOT))
            shares.append(now / before)
            print(f"A step takes {1000 * now:.0f} ms, and {1000 * before:.0f} ms at {arguments.against}.", flush=True)
    share = statistics.median(shares)
    print(f"With an engine and an update that cost nothing: {share:.2f} of the time (target: at most {TARGET:.2f}).")
    sys.exit(share > TARGET)


if __name__ == "__main__":
    main()

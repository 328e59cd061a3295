"""Each service's resident memory over a long run of a tiny model."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil

import running
from tercet import run_folder
from tercet.records.metrics_file import read_lines
from tiny_project import write_project

LOOKS = 4
FLAT = 1.05  # the second half may add this much


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps, sizes = parser.parse_args().steps, dict[str, list[float]]()
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name))
        (folder / "rewards.py").write_text("def digits(completions, **_): return range(len(completions))")
        run_dir, reached, offset = folder / "run", 0, 0
        overrides = [
            f"run_dir={run_dir}",
            f"steps={2 * steps}",
            "eval.every=100",
            "checkpoint.every=100",
            "sync.offset=1",
        ]

        def has_reached(step: int) -> bool:
            nonlocal reached, offset
            lines, offset = read_lines(run_dir, offset)
            reached = lines[-1]["step"] if lines else reached
            return reached >= step

        with running.tercet("run", folder / "config.yaml", *overrides) as run:
            for look in range(1, LOOKS + 1):
                run.wait_until(partial(has_reached, steps * look // LOOKS), timeout_s=120 + steps)
                services = json.loads((run_dir / run_folder.SERVICES).read_text())
                services.append({"name": "launcher", "pid": run.process.pid})
                for entry in services:
                    megabytes = psutil.Process(entry["pid"]).memory_info().rss / 1e6
                    sizes.setdefault(f"{entry['name']} {entry['pid']}", []).append(megabytes)
    print(f"Resident MB after every {steps // LOOKS} steps:")
    for service, found in sizes.items():
        print(f"{service:<20} {' '.join(f'{size:7.1f}' for size in found)}")
    sys.exit(any(len(found) < LOOKS or found[-1] > FLAT * found[LOOKS // 2 - 1] + 1 for found in sizes.values()))


if __name__ == "__main__":
    main()

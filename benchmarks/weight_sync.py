"""Delta against full weight sync: the demo's GRPO steps, with each version published and opened both ways."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from direct import Direct
from tercet import run_folder
from tercet.config import load_config
from tercet.weights import folders, shared_memory
from tercet.weights.roads import Versions
from tercet_trainer.state.publishing import Publisher

DEMO = Path(__file__).resolve().parent.parent / "examples/addition/config.yaml"
TARGET_LR, TARGET_SHARE = 1e-6, 0.05


def measure(lr: float, steps: int, folder: Path) -> float:
    """Returns the largest delta's share of the full bytes."""
    overrides = ["model.dtype=bfloat16", f"optimizer.lr={lr}", f"sync.full_every={steps + 1}"]
    configs = {
        kind: load_config(DEMO, [*overrides, f"run_dir={folder / kind}", f"sync.delta={kind == 'delta'}"])
        for kind in ("full", "delta")
    }
    direct, figures = Direct(configs["full"]), defaultdict(list)
    sides = {kind: (Publisher(config, direct.leader), Versions(config)) for kind, config in configs.items()}
    for step in range(steps + 1):
        if step:
            direct.step(step)
        opened = []
        for kind, (publisher, versions) in sides.items():
            started = time.perf_counter()
            version, sizes = publisher.publish(publisher.stage(epoch=1))
            published = time.perf_counter()
            with versions.open(version) as whole:
                opened.append(folders.checksums(whole))
            figures[kind].append((sizes["sync/bytes"], published - started, time.perf_counter() - published))
        if opened[0] != opened[1]:
            sys.exit(f"Version {step} differs when it is rebuilt from deltas.")
        folders.prune(configs["full"].run_dir, run_folder.VERSIONS, (), epoch=1)

    for kind, rows in figures.items():
        size, publishing, opening = map(statistics.median, zip(*rows[1:], strict=True))
        print(f"lr {lr:g}, {kind}: {size / 1e6:.1f} MB, {publishing:.2f} s to publish, {opening:.2f} s to open")
    shares = [delta[0] / full[0] for delta, full in zip(figures["delta"][1:], figures["full"][1:], strict=True)]
    print(
        f"lr {lr:g}, each delta's share of the full bytes: {' '.join(f'{share:.1%}' for share in shares)}", flush=True
    )
    return max(shares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    os.environ[shared_memory.VARIABLE] = ""  # deltas are for other hosts, so both sides go through files
    steps, largest = parser.parse_args().steps, {}
    for lr in (TARGET_LR, 2e-5):
        with tempfile.TemporaryDirectory() as folder:
            largest[lr] = measure(lr, steps, Path(folder))
    print(f"The largest delta at {TARGET_LR:g} is {largest[TARGET_LR]:.1%} (target: at most {TARGET_SHARE:.0%}).")
    sys.exit(largest[TARGET_LR] > TARGET_SHARE)


if __name__ == "__main__":
    main()

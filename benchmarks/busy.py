"""The demo alone, and beside one process that keeps a core busy. Run it on two cores, as with `taskset -c 0,1`."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = Path(__file__).resolve().parent.parent / "examples" / "addition" / "config.yaml"
TARGET = 2.5


def demo_seconds() -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        command = [sys.executable, "-m", "tercet", "run", str(CONFIG), f"run_dir={folder}"]
        print(subprocess.check_output(command, text=True).partition("Held-out reward: ")[2].partition("\n")[0])
        return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    ratios = []
    for number in range(1, parser.parse_args().rounds + 1):
        alone = demo_seconds()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                beside = demo_seconds()
            finally:
                neighbour.kill()
        print(f"round {number}: {alone:.0f} s alone, {beside:.0f} s beside a busy process", flush=True)
        ratios.append(beside / alone)
    ratio = statistics.median(ratios)
    print(f"A busy neighbour makes the demo take {ratio:.2f} times as long (target: at most {TARGET:g}).")
    sys.exit(ratio > TARGET)


if __name__ == "__main__":
    main()

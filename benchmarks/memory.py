"""What `tercet check` says that a run of SmolLM2-135M needs, against the peaks of the real run. For Linux, on a CPU.

python benchmarks/memory.py [CASE ...] [--short]
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from running import tercet
from step_project import Work, prepare
from tercet import run_folder

STEPS = 2
LONG, SHORT = Work(prompts=2, prompt_tokens=117, new_tokens=64), Work(prompts=2, prompt_tokens=50, new_tokens=8)
CASES = {
    "full": [],
    "lora": ["model.lora={}"],
    "two-ranks": ["trainer.ranks=2"],
    "two-ranks-lora": ["trainer.ranks=2", "model.lora={}"],
    "reference-and-checkpoints": ["algorithm.kl_loss=0.1", "checkpoint.every=1"],
    "offload": ["optimizer.offload=true"],
    "qlora": ["model.lora={}", "model.quantize=nf4"],
    "plain-path": ["model.path=plain", "model.lora={}"],
}
# How `check` names each figure.
PHRASES = {"trainer": "each trainer rank needs", "explorer": "each engine needs", "host": "the host needs"}
TARGET = 0.25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--short", action="store_true", help="replies of 8 tokens, not 64")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"there is no case called {min(unknown)}")
    errors = []
    with tempfile.TemporaryDirectory() as name:
        prepare(folder := Path(name), STEPS, SHORT if arguments.short else LONG)
        write_plain_model(folder)
        print(f"{'GB: estimated / measured':<27}" + "".join(f"{part:<22}" for part in PHRASES))
        for case in arguments.cases or CASES:
            settings = [str(folder / "config.yaml"), f"run_dir={folder / case}", "model.device=cpu", *CASES[case]]
            settings = [setting.replace("=plain", f"={folder / 'plain'}") for setting in settings]
            estimated, measured = estimates(settings), peaks(settings, folder / case)
            cells = []
            for part in PHRASES:
                errors.append(estimated[part] / measured[part] - 1)
                cells.append(f"{estimated[part] / 1e9:.1f} / {measured[part] / 1e9:.2f} ({errors[-1]:+.0%})")
            print(f"{case:<27}" + "".join(f"{cell:<22}" for cell in cells), flush=True)
            shutil.rmtree(folder / case)
    worst = max(map(abs, errors))
    print(f"The largest error is {worst:.0%}. The target is {TARGET:.0%}.")
    sys.exit(worst > TARGET)


def write_plain_model(folder: Path) -> None:
    """The same model, with a kind of position encoding that rules out the fast path."""
    file = shutil.copytree(folder / "model", folder / "plain") / "config.json"
    settings = json.loads(file.read_text())
    settings["rope_parameters"] |= {"rope_type": "dynamic", "factor": 1.0}
    file.write_text(json.dumps(settings))


def estimates(settings: list[str]) -> dict[str, float]:
    output = subprocess.check_output([sys.executable, "-m", "tercet", "check", *settings], text=True)
    return {part: 1e9 * float(re.findall(rf"{phrase} ([\d.]+) GB", output)[0]) for part, phrase in PHRASES.items()}


def peaks(settings: list[str], run_dir: Path) -> dict[str, float]:
    """The peak resident size of the largest rank and of the explorer, and that of all processes together.

    The last counts a shared page once, and is sampled four times a second.
    """
    found = dict.fromkeys(PHRASES, 0.0)
    with tercet("run", *settings) as running:
        while running.process.poll() is None:
            with suppress(psutil.Error, OSError):  # a process has just ended, or none has started
                everything = [running.process, *running.process.children(recursive=True)]
                found["host"] = max(found["host"], sum(kernel_figure(process, "Pss") for process in everything))
                for service in json.loads((run_dir / run_folder.SERVICES).read_text()):
                    if (name := service["name"]) in found:
                        first = psutil.Process(service["pid"])
                        sizes = [kernel_figure(process, "VmHWM") for process in (first, *first.children())]
                        found[name] = max(found[name], *sizes)
            time.sleep(0.25)
        if running.process.returncode:
            raise RuntimeError("The run has failed.")
    return found


def kernel_figure(process: psutil.Process, name: str) -> int:
    """In bytes. A process that has ended has none."""
    text = Path("/proc", str(process.pid), "smaps_rollup" if name == "Pss" else "status").read_text()
    return sum(1024 * int(size) for size in re.findall(rf"^{name}:\s+(\d+)", text, re.MULTILINE))


if __name__ == "__main__":
    main()

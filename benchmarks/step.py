"""Whole GRPO steps: TRL's GRPOTrainer against `tercet run`, in alternating rounds on this machine.

Both train the same model folder on the same prompts with the same reward and memory allocator. The folder's end
token is one that the model does not produce, so that every reply has all 64 tokens on both sides.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from running import resident_bytes
from tercet.cli.machine import allocator_environment

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 117, 64
TARGET_RATIO, TARGET_GB = 2.0, 8.0


@dataclass
class Round:
    step_seconds: list[float]
    peak_gb: float
    lines: list[dict[str, float]]


def prepare(folder: Path, steps: int) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, eos_token="<empty_output>")
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    tokenizer.save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")

    numbers = random.Random(0)
    with (folder / "tasks.jsonl").open("w") as file:
        for _ in range(PROMPTS * steps):
            facts = ""
            while True:
                prompt = [{"role": "user", "content": f"{facts}How many are there in all? Explain each step."}]
                if len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids) > PROMPT_TOKENS - 6:
                    break
                fruit = numbers.choice(["apples", "pears", "plums", "figs"])
                facts += f"{numbers.randint(10, 99)} {fruit} are in box {numbers.randint(1, 9)}. "
            file.write(json.dumps({"prompt": prompt}) + "\n")

    config = {
        "run_dir": "unused",
        "steps": steps,
        "model": {"path": "model"},
        "tasks": {"path": "tasks.jsonl", "per_step": PROMPTS, "shuffle": False},
        "rewards": [f"{HERE / 'step_reward.py'}:spread"],
        "rollout": {"samples": SAMPLES, "max_new_tokens": NEW_TOKENS},
        "optimizer": {"lr": 1e-6},
        "checkpoint": {"every": steps, "keep": 1},
    }
    (folder / "config.yaml").write_text(json.dumps(config))


def measure(command: list[str], metrics: Path, environment: dict[str, str]) -> Round:
    """Time a side from outside, by when each step's line appears. The first step is warm-up."""
    stamps: list[float] = []
    peak, next_sample = 0, 0.0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=os.environ | environment)
        while process.poll() is None:
            lines = metrics.read_text().count("\n") if metrics.exists() else 0
            stamps += [time.perf_counter()] * (lines - len(stamps))
            if time.perf_counter() > next_sample:
                peak, next_sample = max(peak, resident_bytes(process)), time.perf_counter() + 0.5
            time.sleep(0.05)
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()[-4000:]}")
    recorded = [json.loads(line) for line in metrics.read_text().splitlines()]
    if any(line["rollout/length"] < 0.99 * NEW_TOKENS or line["rollout/no_signal"] for line in recorded):
        sys.exit(f"{' '.join(command)} did less work than the benchmark asks for: {recorded}")
    return Round([end - start for start, end in pairwise(stamps)], peak / 1e9, recorded[1:])


def run_round(side: str, folder: Path, options: list[str]) -> Round:
    with tempfile.TemporaryDirectory(dir=folder) as out:
        if side == "TRL":
            command = [sys.executable, str(HERE / "step_trl.py"), str(folder), out, *options]
            return measure(command, Path(out) / "metrics.jsonl", allocator_environment())
        command = [sys.executable, "-m", "tercet", "run", str(folder / "config.yaml"), f"run_dir={out}", *options]
        return measure(command, Path(out) / "metrics.jsonl", {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a round, after one of warm-up")
    parser.add_argument("--trl", action="append", default=[], metavar="KEY=JSON", help="change a GRPOConfig setting")
    parser.add_argument("--tercet", action="append", default=[], metavar="KEY=VALUE", help="override our config")
    parser.add_argument("--only", choices=["TRL", "Tercet"], help="run one side, to tune its settings")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    options = {"TRL": arguments.trl, "Tercet": arguments.tercet}
    rounds: dict[str, list[Round]] = {side: [] for side in options if arguments.only in (None, side)}
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), arguments.steps + 1)
        for number in range(1, arguments.rounds + 1):
            for side, results in rounds.items():
                results.append(result := run_round(side, Path(folder), options[side]))
                times = ", ".join(f"{seconds:.1f}" for seconds in result.step_seconds)
                print(f"round {number}, {side}: {times} s a step; peak {result.peak_gb:.1f} GB", flush=True)

    medians = {side: [statistics.median(each.step_seconds) for each in results] for side, results in rounds.items()}
    if ours := rounds.get("Tercet"):
        lines = [line for result in ours for line in result.lines]
        parts = (f"{key} {statistics.median(line[key] for line in lines):.1f} s" for key in lines[0] if "time/" in key)
        print(f"Tercet's step: {', '.join(parts)}")
    if not arguments.only:
        ratio = statistics.median(peer / own for peer, own in zip(medians["TRL"], medians["Tercet"], strict=True))
        peak = max(result.peak_gb for result in rounds["Tercet"])
        print(f"Tercet makes {ratio:.2f} times TRL's steps per second (target: {TARGET_RATIO:g}).")
        print(f"All its processes together peak at {peak:.1f} GB resident (target: under {TARGET_GB:g}).")
        sys.exit(ratio < TARGET_RATIO or peak >= TARGET_GB)


if __name__ == "__main__":
    main()

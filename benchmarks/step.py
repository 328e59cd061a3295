"""Whole GRPO steps of `tercet run`, against TRL, our own parts in one process, and the machine's matrix rate.

The sides alternate. All train the same model folder on the same prompts with the same reward and memory allocator.
The folder's end token is one that the model does not produce, so that every reply has all 64 tokens on every side.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

from running import resident_bytes
from tercet.cli.estimate import shape_of
from tercet.cli.machine import allocator_environment
from tercet.config import load_config
from tercet.models.loading import choose_device, choose_dtype

HERE = Path(__file__).resolve().parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 117, 64
TARGETS = [("TRL", "Tercet", 4, math.inf), ("Tercet", "limit", 0, 2), ("Tercet", "Direct", 0, 1.05)]
TARGET_GB = 8.0


@dataclass
class Round:
    step_seconds: list[float]
    peak_gb: float
    lines: list[dict[str, float]]


def prepare(folder: Path, steps: int, prompts: int = PROMPTS, prompt_tokens: int = PROMPT_TOKENS) -> None:
    transformers.logging.disable_progress_bar()
    tokenizer: Any = AutoTokenizer.from_pretrained(MODEL, eos_token="<empty_output>")
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
    tokenizer.save_pretrained(folder / "model")
    model.save_pretrained(folder / "model")

    numbers = random.Random(0)
    with (folder / "tasks.jsonl").open("w") as file:
        for _ in range(prompts * steps):
            facts = ""
            while True:
                prompt = [{"role": "user", "content": f"{facts}How many are there in all? Explain each step."}]
                if len(tokenizer.apply_chat_template(prompt, add_generation_prompt=True).input_ids) > prompt_tokens - 6:
                    break
                fruit = numbers.choice(["apples", "pears", "plums", "figs"])
                facts += f"{numbers.randint(10, 99)} {fruit} are in box {numbers.randint(1, 9)}. "
            file.write(json.dumps({"prompt": prompt}) + "\n")

    config = {
        "run_dir": "unused",
        "steps": steps,
        "model": {"path": "model"},
        "tasks": {"path": "tasks.jsonl", "per_step": prompts, "shuffle": False},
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
                peak, next_sample = max(peak, resident_bytes(process)), time.perf_counter() + 1
            time.sleep(0.05)
        stamps += [time.perf_counter()] * (metrics.exists() and metrics.read_text().count("\n") - len(stamps))
        if process.returncode:
            output.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{output.read()[-4000:]}")
    recorded = [json.loads(line) for line in metrics.read_text().splitlines()]
    if any(line["rollout/length"] < 0.97 * NEW_TOKENS or line["rollout/no_signal"] for line in recorded[1:]):
        sys.exit(f"{' '.join(command)} did less work than the benchmark asks for: {recorded}")
    return Round([end - start for start, end in pairwise(stamps)], peak / 1e9, recorded[1:])


def run_round(side: str, folder: Path, options: list[str]) -> Round:
    with tempfile.TemporaryDirectory(dir=folder) as out:
        arguments: dict[str, list[object]] = {
            "TRL": [HERE / "step_trl.py", folder, out],
            "Direct": [HERE / "direct.py", folder / "config.yaml", out],
            "Tercet": ["-m", "tercet", "run", folder / "config.yaml", f"run_dir={out}"],
        }
        command = [sys.executable, *map(str, arguments[side]), *options]
        return measure(command, Path(out) / "metrics.jsonl", {} if side == "Tercet" else allocator_environment())


def limit_seconds(folder: Path) -> float:
    """Sampling a token takes 2 operations for each parameter, and training on it 6."""
    config = load_config(folder / "config.yaml")
    device, size = choose_device(config), 2048 if choose_device(config).type == "cpu" else 8192
    matrix, rates = torch.randn(size, size, device=device, dtype=choose_dtype(config)), []
    for _ in range(30):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        rates.append(2 * size**3 / (time.perf_counter() - started))
    tokens = PROMPTS * (PROMPT_TOKENS + SAMPLES * NEW_TOKENS)
    return 8 * shape_of(config, config.model.path).parameters * tokens / statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in a round, after one of warm-up")
    parser.add_argument("--trl", action="append", default=[], metavar="KEY=JSON", help="change a GRPOConfig setting")
    parser.add_argument("--tercet", action="append", default=[], metavar="KEY=VALUE", help="override our config")
    parser.add_argument("--only", action="append", choices=["TRL", "Tercet", "Direct"], help="run these sides alone")
    arguments = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

    options = {"TRL": arguments.trl, "Tercet": arguments.tercet, "Direct": arguments.tercet}
    rounds: dict[str, list[Round]] = {side: [] for side in arguments.only or options}
    seconds: defaultdict[str, list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        prepare(Path(folder), arguments.steps + 1)
        for number in range(1, arguments.rounds + 1):
            for side, results in rounds.items():
                results.append(result := run_round(side, Path(folder), options[side]))
                seconds[side].append(statistics.median(result.step_seconds))
                print(
                    f"round {number}, {side}: {seconds[side][-1]:.1f} s a step; peak {result.peak_gb:.1f} GB",
                    flush=True,
                )
                if side == "Tercet":
                    seconds["limit"].append(limit_seconds(Path(folder)))
                    print(f"round {number}, the limit: {seconds['limit'][-1]:.1f} s", flush=True)
    if not (ours := rounds.get("Tercet")):
        return

    lines, peak = [line for result in ours for line in result.lines], max(result.peak_gb for result in ours)
    parts = (
        f"{key} {statistics.median(line[key] for line in lines):.2f} s"
        for key in lines[0]
        if "time/" in key and key != "time/end"
    )
    print(f"Tercet's step: {', '.join(parts)}. Peak {peak:.1f} GB resident (target: under {TARGET_GB:g}).")
    missed = peak >= TARGET_GB
    for slower, faster, low, high in TARGETS:
        if seconds[slower] and seconds[faster]:
            ratio = statistics.median(a / b for a, b in zip(seconds[slower], seconds[faster], strict=True))
            print(
                f"{slower} over {faster}: {ratio:.2f} (target: {f'at least {low:g}' if low else f'at most {high:g}'})"
            )
            missed |= not low <= ratio <= high
    sys.exit(missed)


if __name__ == "__main__":
    main()

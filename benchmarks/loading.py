"""The memory of each trainer rank while it loads a model, a reference, a teacher or a checkpoint, and publishes.

python benchmarks/loading.py [--ranks 4] [--model FOLDER]

It needs Linux, where a process can reset its own peak.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from tercet.config import load_config
from tercet.models.shape import shape_of
from tercet_trainer.learner import Learner
from tercet_trainer.parallel import ranks
from tercet_trainer.policy import load_base
from tercet_trainer.state import checkpoints

# 373 million parameters, stored in bfloat16 as most models are.
SHAPE: dict[str, Any] = {
    "vocab_size": 32_000,
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
}
# With this, glibc hands each freed tensor back at once, so a process's size is what it holds.
RETURN_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "131072"}
CASES = {
    "all weights, with a critic": ["algorithm={name: ppo, kl_loss: 0.1}"],
    "LoRA, with a teacher": ["model.lora={}", "algorithm={name: distill, teacher: model}"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--model", type=Path, help="a model's folder, in place of random weights")
    parser.add_argument("--as-rank", nargs=2, metavar=("FOLDER", "CASE"), help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        be_a_rank(Path(arguments.as_rank[0]), arguments.as_rank[1])
        return
    with tempfile.TemporaryDirectory() as name:
        write_project(folder := Path(name), arguments.model)
        config = load_config(folder / "config.yaml")
        whole = 4 * shape_of(config, config.model.path).parameters
        print(f"The whole model has {whole / 1e6:,.0f} MB in float32.")
        print(f"The most that one of {arguments.ranks} ranks adds to its memory:")
        for case in CASES:
            print(f"{case:<40} {'at its peak':>12} {'for good':>12}")
            measured = run_ranks(folder, case, arguments.ranks)
            for phase in measured[0]:
                peak, kept = (max(phases[phase][figure] for phases in measured) for figure in ("peak", "kept"))
                print(f"  {phase:<38} {peak / 1e6:9,.0f} MB {kept / 1e6:9,.0f} MB")


def write_project(folder: Path, model: Path | None, sizes: dict[str, Any] = SHAPE) -> None:
    if model:
        (folder / "model").symlink_to(model.absolute())
    else:
        transformers.logging.disable_progress_bar()
        shape = transformers.LlamaConfig(**sizes)
        transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder / "model")
    model_settings = {"path": "model", "device": "cpu", "dtype": "float32"}
    config = {"run_dir": "run", "mode": "train", "steps": 1, "model": model_settings}
    (folder / "config.yaml").write_text(json.dumps(config))


def run_ranks(folder: Path, case: str, count: int) -> list[dict[str, dict[str, int]]]:
    """What each rank has measured, by phase."""
    meeting = folder / f"meeting-{list(CASES).index(case)}"
    environment = os.environ | RETURN_FREED_MEMORY | {"WORLD_SIZE": str(count), ranks.RENDEZVOUS: meeting.as_uri()}
    command = [sys.executable, __file__, "--as-rank", str(folder), case]
    processes = [
        subprocess.Popen(command, env=environment | {"RANK": str(rank)}, stdout=subprocess.PIPE)
        for rank in range(count)
    ]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        sys.exit("A rank has failed.")
    return [json.loads(output) for output in outputs]


def be_a_rank(folder: Path, case: str) -> None:
    torch.set_num_threads(1)
    config = ranks.join(load_config(folder / "config.yaml", CASES[case]))
    shape_of(config, config.model.path)  # imports the model's code, which is not what is measured
    phases: dict[str, dict[str, int]] = {}
    with measuring(phases, "the model"):
        model = load_base(config)
    with measuring(phases, "the teacher and the adapter" if config.model.lora else "gradients and Adam's state"):
        policy = Learner(config, model).policy
    if config.algorithm.needs_reference:
        with measuring(phases, "the reference"), policy.reference():
            pass
    with measuring(phases, "publishing a version"):
        if ranks.rank() == 0:
            policy.saved.write(folder / f"{case} version")
        else:
            policy.saved.contribute()
    checkpoint = folder / case
    checkpoint.mkdir(exist_ok=True)
    checkpoints.Writer().start(policy, 1, checkpoint, in_background=False).result()
    with measuring(phases, "resuming from a checkpoint"):
        checkpoints.load(policy, checkpoint)
    print(json.dumps(phases))


@contextmanager
def measuring(phases: dict[str, dict[str, int]], name: str) -> Iterator[None]:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = status_bytes("VmRSS")
    yield
    phases[name] = {"peak": status_bytes("VmHWM") - before, "kept": status_bytes("VmRSS") - before}


def status_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


if __name__ == "__main__":
    main()

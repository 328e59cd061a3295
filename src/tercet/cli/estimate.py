"""What a run will need in memory and on disk, worked out from the model's shapes. No weights are loaded."""

import math
import shutil
from collections import Counter
from dataclasses import dataclass

import psutil
import torch

from tercet.config import Config
from tercet.errors import TO_SAVE_MEMORY
from tercet.models import memory
from tercet.models.loading import choose_device, choose_dtype
from tercet.models.shape import Shape, shape_of
from tercet_trainer.step.logits import KEPT_CHUNKS, chunk_logits

_PROCESS = 0.5e9  # torch and transformers, or a CUDA context
_BYTES_A_TOKEN = 9  # in the ledger


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    rank: float
    engine: float
    disk: float


def needs_of(config: Config, shape: Shape, prompt: int, steps: int) -> Needs:
    """A size that is `auto` grows into spare memory, so it counts as the least that it can be."""
    width, rollout, device = choose_dtype(config).itemsize, config.rollout, choose_device(config)
    length = prompt + (0 if config.algorithm.is_supervised else rollout.max_new_tokens)
    weights = memory.rank_weight_bytes(config, shape)
    micro_batch = config.optimizer.micro_batch_tokens
    if micro_batch == "auto":
        micro_batch = length if device.type == "cuda" else memory.micro_batch_tokens(config, shape, device)
    activations = max(micro_batch, length) * memory.activation_bytes(config, shape)
    logits = (KEPT_CHUNKS + 3) * chunk_logits(device) * width

    rows = config.tasks.per_step * rollout.samples
    rows = min(rows, rollout.samples if rollout.max_sequences == "auto" else rollout.max_sequences)
    copies = 2 if device.type == "cpu" else 1  # the second is laid out for oneDNN
    engine = (copies * shape.parameters + rows * length * shape.cached) * width

    version = shape.trained * (4 if config.model.lora else width)
    versions = 3 + math.ceil(config.sync.offset / config.sync.interval) + 4 * config.sync.delta
    checkpoints = min(
        config.checkpoint.keep + 1,
        steps if config.checkpoint.every == "auto" else math.ceil(steps / config.checkpoint.every),
    )
    groups = min(steps * config.tasks.per_step, config.buffer.retention or math.inf)
    ledger = groups * rollout.samples * length * _BYTES_A_TOKEN if config.train_sources else 0
    disk = config.trains * (12 * shape.trained * checkpoints + version * versions) + ledger
    return Needs(_PROCESS + weights + activations + logits, _PROCESS + engine, disk)


def describe(config: Config, prompt: int, steps: int) -> tuple[list[str], list[str]]:
    """Lines to show, and warnings. `prompt` is the longest one's length."""
    if config.model.device != "cpu":
        config = config.on_device("auto")  # the check may be run on another machine than the run
    shape = shape_of(config, config.model.path)
    needs = needs_of(config, shape, prompt, steps)
    lines = [
        f"\n{shape.parameters / 1e6:,.1f} million parameters, {shape.trained / 1e6:,.1f} of them trained. Roughly:",
        *([f"  each trainer rank needs {_gb(needs.rank)}"] if config.trains else []),
        f"  each engine needs {_gb(needs.engine)}",
        f"  the run folder needs {_gb(needs.disk)}",
    ]
    warnings = [
        f"{device} may need {_gb(needed)}, and has {_gb(there)}. {TO_SAVE_MEMORY}"
        for device, needed in _by_device(config, needs).items()
        if needed > (there := _memory_of(device))
    ]
    existing = next(each for each in (config.run_dir, *config.run_dir.parents) if each.exists())
    if existing != config.run_dir and needs.disk > (free := shutil.disk_usage(existing).free):
        warnings.append(f"{existing} has {_gb(free)} free. Lower `checkpoint.keep`, or set `buffer.retention`.")
    return lines, warnings


def _by_device(config: Config, needs: Needs) -> Counter[str]:
    on_gpus, rollout, needed = choose_device(config).type == "cuda", config.rollout, Counter[str]()

    def place(devices: list[str], index: int, default: int) -> str:
        name = devices[index % len(devices)] if devices else "auto"
        return "this machine" if not on_gpus or name == "cpu" else name if ":" in name else f"cuda:{default}"

    for rank in range(config.trainer.count * config.trains):
        needed[place(config.trainer.devices, rank, rank)] += int(needs.rank)
    if not (rollout.engine == "vllm" and (rollout.vllm.urls or rollout.vllm.devices)):
        for index in [*range(rollout.engine_count)] * rollout.explorers:
            needed[place(rollout.devices, index, 0)] += int(needs.engine)
    return needed


def _memory_of(device: str) -> float:
    if not device.startswith("cuda"):
        return psutil.virtual_memory().total
    index = int(device.partition(":")[2])
    return torch.cuda.get_device_properties(index).total_memory if index < torch.cuda.device_count() else 0


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"

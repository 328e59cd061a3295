"""What a run will need in memory and on disk, worked out from the model's shapes. No weights are loaded."""

import math
import shutil
from collections import Counter
from dataclasses import dataclass
from typing import Any

import psutil
import torch
import transformers

from tercet.config import Config
from tercet.errors import TO_SAVE_MEMORY, TercetError, first_line
from tercet.models import lora
from tercet.models.loading import choose_device, choose_dtype
from tercet_trainer.logprobs import CHUNK_LOGITS, KEPT_CHUNKS

_PROCESS = 0.5e9  # torch and transformers, or a CUDA context
_BYTES_A_TOKEN = 9  # in the ledger


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    layers: int
    kept_a_layer: int  # numbers that a token leaves for the backward pass
    hidden: int
    cached: int  # keys and values of one token


@dataclass(frozen=True)
class Needs:
    """In bytes."""

    rank: float
    engine: float
    disk: float


def shape_of(config: Config, path: str) -> Shape:
    trust = config.model.trust_remote_code
    try:
        with torch.device("meta"):
            settings = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
            model: Any = transformers.AutoModelForCausalLM.from_config(settings, trust_remote_code=trust)
    except (OSError, ValueError, ImportError) as error:
        raise TercetError(f"The model {path} cannot be loaded as a decoder: {first_line(error)}") from None
    parameters, text = sum(each.numel() for each in model.parameters()), settings.get_text_config()
    if config.model.lora and path == config.model.path:
        with torch.device("meta"):
            model = lora.add_adapter(model, config.model.lora)
    hidden, layers = model.get_input_embeddings().weight.shape[1], getattr(text, "num_hidden_layers", 1)
    heads, inner = getattr(text, "num_attention_heads", 0), getattr(text, "intermediate_size", None) or 4 * hidden
    head_size = getattr(text, "head_dim", None) or hidden // max(1, heads)
    cached = 2 * layers * (getattr(text, "num_key_value_heads", None) or heads) * head_size
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    return Shape(parameters, trained, layers, 16 * hidden + 4 * inner, hidden, cached)


def needs_of(config: Config, shape: Shape, prompt: int, steps: int) -> Needs:
    width, algorithm, rollout = choose_dtype(config).itemsize, config.algorithm, config.rollout
    length = prompt + (0 if algorithm.is_supervised else rollout.max_new_tokens)
    ranks, frozen = config.trainer.count, shape.parameters if config.model.lora else 0
    if not config.model.lora and (algorithm.kl_loss or algorithm.kl_penalty or algorithm.advantage == "preference"):
        frozen += shape.parameters
    frozen += shape_of(config, algorithm.teacher).parameters if algorithm.teacher else 0
    rounded_copy = 2 if width == 2 and ranks == 1 and not config.model.lora else 0
    weights = (shape.trained * (16 + rounded_copy) + frozen * width) / ranks  # weight, gradient and two moments
    kept = shape.layers * shape.kept_a_layer
    kept = shape.layers * shape.hidden + shape.kept_a_layer if config.optimizer.gradient_checkpointing else kept
    activations = max(config.optimizer.micro_batch_tokens, length) * kept * width
    logits = (KEPT_CHUNKS + 3) * CHUNK_LOGITS * width

    rows = min(rollout.max_sequences, config.tasks.per_step * rollout.samples)
    copies = 2 if choose_device(config).type == "cpu" else 1  # the second is laid out for oneDNN
    engine = (copies * shape.parameters + rows * length * shape.cached) * width

    version = shape.trained * (4 if config.model.lora else width)
    versions = 3 + math.ceil(config.sync.offset / config.sync.interval) + 4 * config.sync.delta
    checkpoints = min(config.checkpoint.keep + 1, math.ceil(steps / config.checkpoint.every))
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

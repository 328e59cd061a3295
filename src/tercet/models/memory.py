"""Share a device's memory between the trainer and the engines, which is what `auto` means in a config.

The services start at the same time, so neither can go by free memory alone. Each works out the same plan from the
config, and takes less if less is free.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from tercet.config import Config
from tercet.models import quantization
from tercet.models.loading import choose_dtype
from tercet.models.shape import Shape, shape_of

_USABLE = 0.92  # of a GPU's memory; the rest is lost between allocations
_CUDA_CONTEXT = 1e9  # for each process
_ENGINES_SHARE = 1 / 3  # of what the weights leave on a GPU that engines share with the trainer
_LEAST_SHARE = 0.1  # of the free memory, for a service that the plan leaves nothing
_HOST_SHARE = 0.1  # of the machine's memory, for all KV caches together

# Past these sizes, a device gains no more speed.
_GPU_ROWS, CPU_ROWS = 1024, 128
_GPU_PREFILL, CPU_PREFILL = 8192, 2048
_GPU_MICRO_BATCH, _CPU_MICRO_BATCH = 16384, 1024
_DETERMINISTIC_MICRO_BATCH = 1536  # the size decides the rounding, so this one never changes

_LEAST_ROWS = 8
_LEAST_TOKENS = 256  # in a micro-batch or a prefill
_LEAST_SLOTS = 2048
_MOST_SLOTS = 1 << 22
_MOST_ROWS = 4096  # whatever the config says, since tables are sized for all rows, in use or not
_BYTES_A_LOGIT = 40  # in a decoding pass that sorts them for `top_p`
_BYTES_A_TABLE_ENTRY = 4
_TRAINED_BYTES = 16  # a float32 weight, its gradient and Adam's two moments
UNLIMITED_CONTEXT = 1 << 30


@dataclass(frozen=True)
class EngineSizes:
    rows: int  # replies that are decoded at once
    slots: int  # tokens that the KV cache holds
    prefill: int  # prompt tokens in one pass
    longest: int  # tokens in one sequence: the model's context, if the KV cache has room for it


def engine_sizes(config: Config, shape: Shape, device: torch.device) -> EngineSizes:
    """Sizes for an engine whose weights are already on the device."""
    width = choose_dtype(config).itemsize
    on_gpu = device.type == "cuda"
    context = shape.context or UNLIMITED_CONTEXT
    token_bytes = max(1, shape.cached * width)
    row_bytes = shape.vocabulary * _BYTES_A_LOGIT
    prefill_bytes = shape.kept_a_layer * width
    budget = _gpu_budget_of_engine(config, device) if on_gpu else _host_budget_of_engine(config, context * token_bytes)

    rows = config.rollout.max_sequences
    if rows == "auto":
        rows = _between(_LEAST_ROWS, budget / 4 / row_bytes, _GPU_ROWS) if on_gpu else CPU_ROWS
    rows = min(rows, _MOST_ROWS)
    prefill = _between(_LEAST_TOKENS, budget / 10 / prefill_bytes, _GPU_PREFILL) if on_gpu else CPU_PREFILL
    if on_gpu:  # the KV cache gets what a pass and the table of slots leave, but at least half
        table_width = min(context, budget / token_bytes)
        table_bytes = rows * table_width * _BYTES_A_TABLE_ENTRY
        bytes_left = budget - rows * row_bytes - prefill * prefill_bytes - table_bytes
        budget = max(budget / 2, bytes_left)
    useful_slots = min(budget / token_bytes, rows * context)
    slots = _between(_LEAST_SLOTS, useful_slots, _MOST_SLOTS)
    return EngineSizes(rows, slots, prefill, longest=min(context, slots))


def micro_batch_tokens(config: Config, shape: Shape, device: torch.device, *, is_compiled: bool = False) -> int:
    """The micro-batch for a trainer whose weights and optimiser are already on the device."""
    if config.optimizer.micro_batch_tokens != "auto":
        return config.optimizer.micro_batch_tokens
    if config.deterministic:
        return _DETERMINISTIC_MICRO_BATCH
    token_bytes = activation_bytes(config, shape, is_compiled=is_compiled)
    if device.type != "cuda":
        return _between(_LEAST_TOKENS, free_bytes(device) / 2 / token_bytes, _CPU_MICRO_BATCH)
    token_bytes += shape.vocabulary * choose_dtype(config).itemsize  # a GPU keeps a micro-batch's logits
    return _between(_LEAST_TOKENS, _gpu_budget_of_rank(config, device) / token_bytes, _GPU_MICRO_BATCH)


def activation_bytes(config: Config, shape: Shape, *, is_compiled: bool = False) -> int:
    """What one token of a micro-batch keeps for the backward pass."""
    kept = shape.kept_when_compiled if is_compiled else shape.kept_a_layer
    numbers = shape.layers * kept
    if config.optimizer.gradient_checkpointing:
        numbers = shape.layers * shape.hidden + kept
    return numbers * choose_dtype(config).itemsize


def model_bytes(config: Config, shape: Shape) -> float:
    """The weights of a model that computes but is not trained."""
    unquantized = shape.parameters - shape.quantized
    return unquantized * choose_dtype(config).itemsize + shape.quantized * quantization.BYTES_A_WEIGHT


def rank_weight_bytes(config: Config, shape: Shape) -> float:
    """What one rank of the trainer holds on its device between steps: weights, optimiser and frozen models."""
    width, algorithm, ranks = choose_dtype(config).itemsize, config.algorithm, rank_count(config)
    sharded = shape.trained * _TRAINED_BYTES
    if config.model.lora:
        sharded += (shape.parameters - shape.quantized) * width
    elif algorithm.needs_reference:
        sharded += shape.parameters * width
    if algorithm.teacher:
        sharded += shape_of(config, algorithm.teacher).parameters * width
    whole = shape.quantized * quantization.BYTES_A_WEIGHT
    trained_width = 4 if config.model.lora else width
    if ranks == 1 and (trained_width < 4 or config.optimizer.offload):
        whole += shape.trained * trained_width  # the copy that computes
    return whole + sharded / ranks - offloaded_bytes(config, shape)


def offloaded_bytes(config: Config, shape: Shape) -> float:
    """What `optimizer.offload` moves from one rank's device to its host."""
    if not config.optimizer.offload:
        return 0
    moved, ranks = shape.trained * _TRAINED_BYTES, rank_count(config)
    if config.model.lora and ranks > 1:  # FSDP keeps all of a model's shards in one place
        moved += (shape.parameters - shape.quantized) * choose_dtype(config).itemsize
    return moved / ranks


def rank_count(config: Config) -> int:
    """The trainer's ranks on all hosts."""
    return int(os.environ.get("WORLD_SIZE", config.trainer.count))


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    return min(psutil.virtual_memory().available, host_bytes())


def release_cached(device: torch.device) -> None:
    """Hand the memory that torch keeps for reuse back to the device."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()


@dataclass(frozen=True)
class _Plan:
    """Who uses one GPU, and the bytes that their weights leave."""

    ranks: int
    engines: int
    spare: float


def _plan_for(config: Config, device: torch.device) -> _Plan:
    def count_here(names: list[str], processes: int) -> int:
        here = {f"cuda:{device.index or 0}", *(() if device.index else ("auto", "cuda"))}
        return sum(names[number % len(names)] in here for number in range(processes))

    rollout, count = config.rollout, config.trainer.count
    by_rank = [f"cuda:{rank}" for rank in range(count)] if count > 1 else [config.model.device]
    ranks = count_here(config.trainer.devices or by_rank, count) if config.trains else 0
    samples = config.samples_tasks or config.mode == "serve"
    engines = 0
    if samples and rollout.engine == "torch":
        engines = count_here(rollout.devices or [config.model.device], rollout.engines) * rollout.explorers

    shape = shape_of(config, config.model.path)
    total = torch.cuda.get_device_properties(device).total_memory
    spare = total * _USABLE - (ranks + engines) * _CUDA_CONTEXT
    spare -= engines * model_bytes(config, shape)
    if ranks:
        spare -= ranks * rank_weight_bytes(config, shape)
    if samples and rollout.engine == "vllm" and not (rollout.vllm.devices or rollout.vllm.sleep):
        spare -= total * rollout.vllm.fraction
    return _Plan(ranks, engines, spare)


def _gpu_budget_of_rank(config: Config, device: torch.device) -> float:
    """The bytes that one rank of the trainer may use for a micro-batch."""
    plan, free = _plan_for(config, device), free_bytes(device) * _USABLE
    trainers_share = 1 - _ENGINES_SHARE if plan.engines else 1
    planned = plan.spare * trainers_share / max(1, plan.ranks)
    return min(free, max(planned, free * _LEAST_SHARE))


def _gpu_budget_of_engine(config: Config, device: torch.device) -> float:
    """The bytes that one engine may use for its KV cache and its passes."""
    plan, free = _plan_for(config, device), free_bytes(device) * _USABLE
    share = (_ENGINES_SHARE if plan.ranks else 1) / max(1, plan.engines)
    # Another program on the card makes the plan too generous, and the other services still need their part.
    most = free if share == 1 else free / 2
    return min(most, max(plan.spare * share, free * _LEAST_SHARE))


def _host_budget_of_engine(config: Config, context_bytes: int) -> float:
    """A share of the memory, or more if one whole context needs it. A page costs nothing until it is used."""
    memory = host_bytes() / (config.rollout.engines * config.rollout.explorers)
    budget = max(memory * _HOST_SHARE, min(context_bytes, memory / 4))
    return budget if config.deterministic else min(budget, free_bytes(torch.device("cpu")) / 2)


def host_bytes() -> int:
    """The machine's memory, or the container's limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no such file, or "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _between(least: int, value: float, most: int) -> int:
    return max(least, min(int(value), most))

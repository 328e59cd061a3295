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
_HOST_SHARE_FOR_A_CONTEXT = 1 / 4  # what they may grow to, if one whole context needs it
# Divisors of an engine's budget on a GPU: the logits of a decoding pass may take a quarter, and a prefill a tenth.
_LOGITS_DIVISOR = 4
_PREFILL_DIVISOR = 10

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
_FLOAT32_BYTES = 4
_TRAINED_BYTES = 16  # a float32 weight, its gradient and Adam's two moments
UNLIMITED_CONTEXT = 1 << 30

# Recurrent states beyond one for each row, without which a prompt could not be admitted: the one that it goes on from,
# one where it leaves another prompt, and one at its end.
SPARE_STATES = 3
_STATES_SHARE = 0.6  # the most of a hybrid's cache that they take
_STATES_A_ROW = 1.25  # at least, so that some prefixes stay cached while all rows are in use


@dataclass(frozen=True)
class EngineSizes:
    """How much work one engine takes at a time."""

    rows: int  # replies that are decoded at once
    slots: int  # tokens that the KV cache holds
    prefill: int  # prompt tokens in one pass
    longest: int  # tokens in one sequence: the model's context, if the KV cache has room for it
    spare_states: int = SPARE_STATES  # recurrent states that keep prefixes, beside those of the rows

    @property
    def states(self) -> int:
        return self.rows + self.spare_states


def engine_sizes(config: Config, shape: Shape, device: torch.device) -> EngineSizes:
    """Sizes for an engine whose weights are already on the device."""
    width = choose_dtype(config).itemsize
    context = shape.context or UNLIMITED_CONTEXT
    token_bytes = max(1, shape.cached * width)  # in the KV cache

    if device.type == "cuda":
        budget = _gpu_budget_of_engine(config, device)
        row_bytes = shape.vocabulary * _BYTES_A_LOGIT
        prefill_bytes = shape.kept_a_layer * width
        rows = _rows(config, auto=_between(_LEAST_ROWS, budget / _LOGITS_DIVISOR / row_bytes, _GPU_ROWS))
        prefill = _between(_LEAST_TOKENS, budget / _PREFILL_DIVISOR / prefill_bytes, _GPU_PREFILL)
        # The KV cache gets what a pass and the table of slots leave, but at least half.
        table_width = min(context, budget / token_bytes)
        table_bytes = rows * table_width * _BYTES_A_TABLE_ENTRY
        bytes_left = budget - rows * row_bytes - prefill * prefill_bytes - table_bytes
        cache_bytes = max(budget / 2, bytes_left)
    else:
        rows = _rows(config, auto=CPU_ROWS)
        prefill = CPU_PREFILL
        cache_bytes = _host_budget_of_engine(config, context * token_bytes)

    spare_states = SPARE_STATES
    if shape.state_bytes:
        states = cache_bytes * _STATES_SHARE / shape.state_bytes
        rows = _between(1, states / _STATES_A_ROW, rows)
        spare_states += _between(0, states - rows, rows)
        cache_bytes -= (rows + spare_states) * shape.state_bytes

    useful_slots = min(cache_bytes / token_bytes, rows * context)
    slots = _between(_LEAST_SLOTS, useful_slots, _MOST_SLOTS)
    return EngineSizes(rows, slots, prefill, longest=min(context, slots), spare_states=spare_states)


def _rows(config: Config, auto: int) -> int:
    """`rollout.max_sequences` as a number, given what `auto` stands for."""
    wanted = config.rollout.max_sequences
    return min(auto if wanted == "auto" else wanted, _MOST_ROWS)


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
    """The bytes that one token of a micro-batch keeps for the backward pass."""
    kept = shape.kept_when_compiled if is_compiled else shape.kept_a_layer
    width = choose_dtype(config).itemsize
    layer_bytes = kept * width + shape.recurrent_bytes // shape.layers
    if config.optimizer.gradient_checkpointing:
        return shape.layers * shape.hidden * width + layer_bytes
    return shape.layers * layer_bytes


def model_bytes(config: Config, shape: Shape) -> float:
    """The bytes of the weights of a model that computes but is not trained."""
    unquantized = shape.parameters - shape.quantized
    return unquantized * choose_dtype(config).itemsize + shape.quantized * quantization.BYTES_A_WEIGHT


def rank_weight_bytes(config: Config, shape: Shape) -> float:
    """What one rank of the trainer holds on its device between steps: weights, optimiser and frozen models."""
    width = choose_dtype(config).itemsize
    algorithm = config.algorithm
    ranks = rank_count(config)
    sharded = shape.trained * _TRAINED_BYTES
    if config.model.lora:
        sharded += (shape.parameters - shape.quantized) * width
    elif algorithm.needs_reference:
        sharded += shape.parameters * width
    if algorithm.teacher:
        sharded += shape_of(config, algorithm.teacher).parameters * width
    whole = shape.quantized * quantization.BYTES_A_WEIGHT
    trained_width = _FLOAT32_BYTES if config.model.lora else width
    if ranks == 1 and (trained_width < _FLOAT32_BYTES or config.optimizer.offload):
        whole += shape.trained * trained_width  # the copy that computes
    return whole + sharded / ranks - offloaded_bytes(config, shape)


def offloaded_bytes(config: Config, shape: Shape) -> float:
    """What `optimizer.offload` moves from one rank's device to its host."""
    if not config.optimizer.offload:
        return 0
    moved = shape.trained * _TRAINED_BYTES
    ranks = rank_count(config)
    if config.model.lora and ranks > 1:  # FSDP keeps all of a model's shards in one place
        moved += (shape.parameters - shape.quantized) * choose_dtype(config).itemsize
    return moved / ranks


def rank_count(config: Config) -> int:
    """The trainer's ranks on all hosts."""
    return int(os.environ.get("WORLD_SIZE", config.trainer.count))


def free_bytes(device: torch.device) -> int:
    """The memory that is free now on a GPU, or else on the host."""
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
class _GpuPlan:
    """Who uses one GPU, and the bytes that their weights leave."""

    ranks: int
    engines: int
    spare: float


def _plan_for(config: Config, device: torch.device) -> _GpuPlan:
    rollout, trainer = config.rollout, config.trainer
    ranks = 0
    if config.trains:
        by_default = [f"cuda:{rank}" for rank in range(trainer.count)] if trainer.count > 1 else [config.model.device]
        ranks = _count_on(device, trainer.devices or by_default, trainer.count)
    engines = 0
    if config.has_engines and rollout.engine == "torch":
        engines = _count_on(device, rollout.devices or [config.model.device], rollout.engines) * rollout.explorers

    shape = shape_of(config, config.model.path)
    total = torch.cuda.get_device_properties(device).total_memory
    spare = total * _USABLE - (ranks + engines) * _CUDA_CONTEXT
    spare -= engines * model_bytes(config, shape)
    if ranks:
        spare -= ranks * rank_weight_bytes(config, shape)
    if config.has_engines and rollout.engine == "vllm" and not (rollout.vllm.devices or rollout.vllm.sleep):
        spare -= total * rollout.vllm.fraction
    return _GpuPlan(ranks, engines, spare)


def _count_on(gpu: torch.device, devices: list[str], users: int) -> int:
    """How many of some ranks or engines land on one GPU, when they take the `devices` in turn."""
    names = {f"cuda:{gpu.index}"} if gpu.index else {"cuda:0", "cuda", "auto"}
    return sum(devices[number % len(devices)] in names for number in range(users))


def _gpu_budget_of_rank(config: Config, device: torch.device) -> float:
    """The bytes that one rank of the trainer may use for a micro-batch."""
    plan = _plan_for(config, device)
    free = free_bytes(device) * _USABLE
    trainers_share = 1 - _ENGINES_SHARE if plan.engines else 1
    planned = plan.spare * trainers_share / max(1, plan.ranks)
    return min(free, max(planned, free * _LEAST_SHARE))


def _gpu_budget_of_engine(config: Config, device: torch.device) -> float:
    """The bytes that one engine may use for its KV cache and its passes."""
    plan = _plan_for(config, device)
    free = free_bytes(device) * _USABLE
    engines_share = _ENGINES_SHARE if plan.ranks else 1
    share = engines_share / max(1, plan.engines)
    # Another program on the card makes the plan too generous, and the other services still need their part.
    most = free if share == 1 else free / 2
    return min(most, max(plan.spare * share, free * _LEAST_SHARE))


def _host_budget_of_engine(config: Config, context_bytes: int) -> float:
    """The bytes of the host that one engine may use for its KV cache. A page costs nothing until it is used."""
    memory = host_bytes() / (config.rollout.engines * config.rollout.explorers)
    budget = max(memory * _HOST_SHARE, min(context_bytes, memory * _HOST_SHARE_FOR_A_CONTEXT))
    return budget if config.deterministic else min(budget, free_bytes(torch.device("cpu")) / 2)


def host_bytes() -> int:
    """The machine's memory, or the container's limit."""
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no such file, or "max"
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total


def _between(least: int, value: float, most: int) -> int:
    return max(least, min(int(value), most))

"""Tell the user what a run will need, and warn where this machine has less."""

import shutil
from collections import Counter
from dataclasses import dataclass

import torch

from tercet.config import Config
from tercet.models import memory
from tercet.models.loading import choose_device, choose_dtype
from tercet.models.shape import Shape, shape_of
from tercet.tools.needs import Needs, needs_of

_HOST = "this machine"


@dataclass(frozen=True)
class Peaks:
    """The most memory that is in use, in bytes. A process on a CPU counts the shared memory that it maps."""

    rank: float  # on its device
    engine: float  # on its device
    host: float  # for all processes together
    optional: float  # the part of `host` that the run can do without


def describe(config: Config, prompt: int, steps: int) -> tuple[list[str], list[str]]:
    """Lines to show, and warnings. `prompt` is the longest one's length."""
    if config.model.device != "cpu":
        config = config.on_device("auto")  # the check may be run on another machine than the run
    shape = shape_of(config, config.model.path)
    needs = needs_of(config, shape, prompt, steps)
    return _lines(config, shape, needs), _shortages(config, needs) + _futile_settings(config)


def peaks_of(config: Config, needs: Needs) -> Peaks:
    optional = needs.versions + _rank_count(config) * needs.checkpoint_copy
    host = _by_device(config, needs)[_HOST] + optional
    if choose_device(config).type == "cuda":
        return Peaks(needs.rank, needs.engine, host, optional)
    return Peaks(needs.rank + needs.checkpoint_copy + needs.versions, needs.engine + needs.versions, host, optional)


def _lines(config: Config, shape: Shape, needs: Needs) -> list[str]:
    peaks = peaks_of(config, needs)
    where = " on its GPU" if choose_device(config).type == "cuda" else ""
    lines = [f"\n{_count(shape.parameters)} parameters, {_trained_part(config, shape)}. Roughly:"]
    if config.trains:
        lines.append(f"  each trainer rank needs {_gb(peaks.rank)}{where}")
    if config.has_engines:
        lines.append(f"  each engine needs {_gb(peaks.engine)}{where}")
    lines.append(f"  the host needs {_gb(peaks.host)} of memory in all")
    if peaks.optional >= 0.05e9:
        lines.append(f"    {_gb(peaks.optional)} of that only speeds up versions and checkpoints, and is used if free")
    lines.append(f"  the run folder needs {_gb(needs.disk)}")
    lines.append(_path(config, shape))
    return lines


def _path(config: Config, shape: Shape) -> str:
    """How the model will be run, and what that costs."""
    if not shape.obstacle:
        return "The model takes the fast path, if a trial at the start agrees: a shared prompt is computed once."
    repeats = "for each reply" if config.algorithm.is_supervised else f"{config.rollout.samples} times"
    return (
        f"The model runs with its own attention, since {shape.obstacle}. That is exact but slower: a prompt is "
        f"computed {repeats}, not once, and only replies to the same prompt are decoded together. It takes no images."
    )


def _trained_part(config: Config, shape: Shape) -> str:
    if not config.trains:
        return "none of them trained"
    if config.model.lora:
        return f"frozen, and an adapter of {_count(shape.trained)}"
    return "all of them trained" if shape.trained == shape.parameters else f"{_count(shape.trained)} of them trained"


def _shortages(config: Config, needs: Needs) -> list[str]:
    warnings = []
    for device, needed in _by_device(config, needs).items():
        present = _memory_of(device)
        if needed > present:
            advice = "; ".join(_ways_to_save(config, device))
            warnings.append(f"{device} may need {_gb(needed)}, and has {_gb(present)}. Try: {advice}.")
    if not config.run_dir.exists():  # a run that has begun has already taken its share of the disk
        parent = next(folder for folder in config.run_dir.parents if folder.exists())
        free = shutil.disk_usage(parent).free
        if needs.disk > free:
            warnings.append(f"{parent} has {_gb(free)} free. Lower `checkpoint.keep`, or set `buffer.retention`.")
    return warnings


def _ways_to_save(config: Config, device: str) -> list[str]:
    """The changes to this config that would lower what it needs on a GPU, or on the host."""
    model, optimizer, trains = config.model, config.optimizer, config.trains
    is_gpu = device != _HOST
    computes_there = is_gpu or choose_device(config).type != "cuda"
    can_quantize = not model.quantize and config.rollout.engine == "torch"
    helps = {
        "`model.lora`": trains and not model.lora,
        "`model.quantize`, with an adapter": trains and can_quantize,
        "`optimizer.gradient_checkpointing`": trains and computes_there and not optimizer.gradient_checkpointing,
        "`optimizer.offload`": trains and is_gpu and not optimizer.offload,
        "no `optimizer.offload`": trains and not computes_there and optimizer.offload,
        "more `trainer.ranks`": trains and is_gpu,
        "a lower `optimizer.micro_batch_tokens`": trains and not is_gpu and computes_there,
        "a lower `rollout.max_sequences`": computes_there and config.has_engines,
        "a smaller model": True,
    }
    return [way for way, would_help in helps.items() if would_help]


def _futile_settings(config: Config) -> list[str]:
    warnings = []
    if config.trains and config.sync.delta and (config.model.lora or choose_dtype(config) == torch.float32):
        weights = "An adapter is float32" if config.model.lora else "This run's weights are float32"
        warnings.append(
            f"`sync.delta` is for bfloat16, where a step changes few weights. {weights}, where it changes "
            "nearly all, so a delta saves little."
        )
    if config.trains and config.optimizer.offload and choose_device(config).type != "cuda":
        warnings.append("`optimizer.offload` saves memory only on a GPU that has its own. This machine has none.")
    return warnings


def _by_device(config: Config, needs: Needs) -> Counter[str]:
    """The bytes that the run cannot do without, on each GPU and on the host."""
    on_gpus, rollout = choose_device(config).type == "cuda", config.rollout
    needed = Counter({_HOST: int(needs.other_services)})

    def place(devices: list[str], index: int, default: int) -> str:
        name = devices[index % len(devices)] if devices else "auto"
        if not on_gpus or name == "cpu":
            return _HOST
        return name if ":" in name else f"cuda:{default}"

    for rank in range(_rank_count(config)):
        needed[place(config.trainer.devices, rank, rank)] += int(needs.rank)
        needed[_HOST] += int(needs.rank_host)
    engines_are_elsewhere = rollout.engine == "vllm" and (rollout.vllm.urls or rollout.vllm.devices)
    if config.has_engines and not engines_are_elsewhere:
        for index in [*range(rollout.engine_count)] * rollout.explorers:
            needed[place(rollout.devices, index, 0)] += int(needs.engine)
            needed[_HOST] += int(needs.engine_host)
    return needed


def _rank_count(config: Config) -> int:
    """The trainer's ranks on this host."""
    return config.trainer.count if config.trains else 0


def _memory_of(device: str) -> float:
    if device == _HOST:
        return memory.host_bytes()
    index = int(device.partition(":")[2])
    return torch.cuda.get_device_properties(index).total_memory if index < torch.cuda.device_count() else 0


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"


def _count(number: int) -> str:
    return f"{number / 1e6:,.1f} million" if number >= 1e6 else f"{number:,}"

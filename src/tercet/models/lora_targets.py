"""Which of a model's weights get an adapter."""

import json
import re
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from tercet import run_folder
from tercet.errors import TercetError, did_you_mean
from tercet.models import CausalLM
from tercet.models.towers import frozen_towers

_ALL_LINEAR = "all-linear"
_NOTE = "lora_targets.json"
_NOTE_FORMAT = 1


def choose(model: CausalLM, names: list[str], *, freeze_vision: bool = True) -> dict[str, Any]:
    """peft's settings for `model.lora.targets`: the weights of these names, or all matrices, outside frozen towers."""
    modules = dict(model.named_modules())
    in_a_tower = None  # a pattern for the names of their modules
    if towers := frozen_towers(model, freeze_vision=freeze_vision):
        in_a_tower = rf"({'|'.join(map(re.escape, towers))})(\..*)?"
        modules = {name: module for name, module in modules.items() if not re.fullmatch(in_a_tower, name)}
    bare = _bare_weights(modules)
    target_modules: list[str] | str
    if names:
        target_modules, target_parameters = _named(model, names, modules, bare)
    else:
        target_modules = _ALL_LINEAR
        target_parameters = sorted({_last_two(name) for name, is_stack in bare.items() if is_stack})
    return {
        "target_modules": target_modules,
        "target_parameters": target_parameters or None,
        "exclude_modules": in_a_tower,
    }


def choose_as_peft_does(names: list[str]) -> dict[str, Any]:
    """peft's settings for `model.lora.targets` by its own rules, which adapt vision towers and few experts."""
    return {"target_modules": names or _ALL_LINEAR}


def note_rules(run_dir: Path) -> None:
    """Record that a run's adapter is made by `choose`, unless it already has one that is not."""
    if not (run_dir / _NOTE).exists() and not follows_peft(run_dir):
        run_dir.mkdir(parents=True, exist_ok=True)
        run_folder.replace_text(run_dir / _NOTE, json.dumps({"format": _NOTE_FORMAT}) + "\n")


def follows_peft(run_dir: Path) -> bool:
    """Whether a run stored an adapter before `note_rules`. It must keep peft's rules to fit its checkpoints."""
    stored = [
        *run_dir.glob(f"{run_folder.CHECKPOINTS}/*"),
        *run_dir.glob(f"{run_folder.VERSIONS}/*/adapter_config.json"),
    ]
    return bool(stored) and not (run_dir / _NOTE).exists()


def _bare_weights(modules: dict[str, Any]) -> dict[str, bool]:
    """The matrices that are in no layer which peft could wrap, each with whether it is a stack of experts."""
    weights = {}
    for module_name, module in modules.items():
        if _is_wrappable(module):
            continue
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim in (2, 3) and "bias" not in name:
                weights[f"{module_name}.{name}"] = weight.ndim == 3 and "expert" in module_name
    return weights


def _named(
    model: CausalLM, names: list[str], modules: dict[str, Any], bare: dict[str, bool]
) -> tuple[list[str], list[str]]:
    """Sort the names into peft's `target_modules` and `target_parameters`. Raises for one that would adapt nothing."""
    layers = [name for name, module in modules.items() if _is_wrappable(module)]
    target_modules, target_parameters = [], []
    for name in names:
        owned = [weight for weight in bare if _is_called(weight, name) or _is_called(weight.rpartition(".")[0], name)]
        if any(_is_called(layer, name) for layer in layers) or _is_fused_by_peft(model, name):
            target_modules.append(name)
        elif not owned:
            known = sorted({path.removesuffix(".weight").rpartition(".")[2] for path in (*layers, *bare)})
            raise TercetError(
                f"model.lora.targets: the language model has no linear layer, embedding or experts called '{name}'."
                f"{did_you_mean(name, known)} It has {', '.join(known)}."
            )
        target_parameters += owned
    return target_modules, target_parameters


def _is_fused_by_peft(model: CausalLM, name: str) -> bool:
    """Whether this is a layer's name in the model's files, which peft finds among the experts that it became."""
    from peft.utils import transformers_weight_conversion as conversion

    family = conversion._MODEL_TO_CONVERSION_PATTERN.get(model.config.model_type)
    return name.rpartition(".")[2] in conversion._MOE_TARGET_MODULE_MAPPING.get(family, ())


def _is_wrappable(module: Any) -> bool:
    return isinstance(module, nn.Linear | nn.Embedding | nn.Conv1d | Conv1D)


def _is_called(path: str, name: str) -> bool:
    """Whether a dotted path ends with a name, which is how peft matches its targets."""
    return path == name or path.endswith(f".{name}")


def _last_two(path: str) -> str:
    return ".".join(path.split(".")[-2:])

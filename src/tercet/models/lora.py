"""LoRA, through peft. It is imported on first use, which takes a second or two."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tercet.config import Config
from tercet.config.model import LoraConfig
from tercet.errors import TercetError, first_line
from tercet.models import CausalLM, lora_targets, quantization, shards
from tercet.models.source import adapter_weight_names, base_revision
from tercet.models.source import is_adapter as is_adapter

log = logging.getLogger(__name__)

_NAME = "default"  # peft's name for a model's only adapter
_START = "tercet_start"  # the attribute of a model that holds the wrapper of the adapter that it was loaded with
# peft warns of what merging does to tied embeddings, which `merge` unties first, and of towers without a target.
_NEEDLESS_WARNINGS = r".*(tie_word_embeddings|no modules were excluded|fan_in_fan_out|Unsupported layer type)"


def adapt(config: Config, model: CausalLM) -> CausalLM:
    """Give a model the adapter that the config's run trains, as `add_adapter` does."""
    assert config.model.lora
    as_peft_does = lora_targets.follows_peft(config.run_dir)
    wrapper = add_adapter(model, config.model.lora, as_peft_does=as_peft_does, freeze_vision=config.model.freeze_vision)
    # Saved with the adapter, so that whoever loads it gets the base model that it was trained on.
    wrapper.peft_config[_NAME].revision = base_revision(config.model, config.model.path)
    return wrapper


def add_adapter(
    model: CausalLM, settings: LoraConfig, *, as_peft_does: bool = False, freeze_vision: bool = True
) -> CausalLM:
    """Change the model's layers in place, and return peft's wrapper around it. The adapter is float32.

    If the model was loaded with an adapter, the new one takes its place, and begins by computing the same.
    """
    inherited = _take_off_start(model)
    if as_peft_does:
        targets = lora_targets.choose_as_peft_does(settings.targets)
    else:
        targets = lora_targets.choose(model, settings.targets, freeze_vision=freeze_vision)
    wrapper = _inject(model, settings.rank, settings.alpha, targets)
    layers = _layers(model)
    holds_inherited = all(name in layers and layers[name].r[_NAME] >= old.rank for name, old in inherited.items())
    if not holds_inherited:
        wrapper = _widen(wrapper, settings, inherited)
        layers = _layers(model)
    for name, old in inherited.items():
        _Factors.of(layers[name]).begin_with(old)
    return wrapper


def load_adapter(model: CausalLM, folder: Path) -> CausalLM:
    """Put a stored adapter on a model, in place of any that it was loaded with. Returns peft's wrapper."""
    _take_off_start(model)
    with _peft() as peft:
        return peft.PeftModel.from_pretrained(model, folder, torch_device=str(model.device)).eval()


def start_from(model: CausalLM, folder: Path, *, merged: bool) -> None:
    """Make a base model the one that an adapter's folder stands for, by merging the adapter or by attaching it."""
    try:
        wrapper = load_adapter(model, folder)
        layers = len(_layers(model))
        stored = len(adapter_weight_names(folder)) // 2  # a layer has two matrices
        if layers != stored:  # peft would leave out the rest in silence
            raise ValueError(f"it has weights for {stored} layers, and the model has {layers} of these names.")
    except (OSError, ValueError, RuntimeError) as error:
        raise TercetError(f"The adapter in {folder} does not fit {model.name_or_path}: {first_line(error)}") from None
    if merged:
        merge(wrapper).requires_grad_(True)
    else:
        model.__dict__[_START] = wrapper  # not by assignment, which would make the wrapper a part of the model


def replace_adapter(wrapper: CausalLM, folder: Path) -> None:
    """Copy a stored adapter's weights into the one that a model has, which must be of the same shape."""
    with _peft() as peft:
        peft.set_peft_model_state_dict(wrapper, peft.load_peft_weights(str(folder), device=str(wrapper.device)))


@torch.no_grad()
def merge(wrapper: CausalLM) -> CausalLM:
    """Fold an adapter into its model, and return that. A quantized model becomes a plain one."""
    model = wrapper.get_base_model()
    layers = _layers(model)
    wrapper.unload()
    quantization.dequantize(model)
    for name, layer in layers.items():
        if _is_for_bare_weight(layer):
            shards.add_to(model.get_parameter(name), layer.get_delta_weight(_NAME))
            continue
        module = model.get_submodule(name)
        _untie(model, module)
        change = layer.get_delta_weight(_NAME)
        is_transposed = type(module).__name__ == "Conv1D" and not layer.fan_in_fan_out  # it was quantized as linear
        shards.add_to(module.weight, change.T if is_transposed else change)
    return model


def save(wrapper: CausalLM, folder: Path) -> None:
    """Write an adapter alone. Left to itself, peft asks the Hub whether the embeddings should go with it."""
    wrapper.save_pretrained(folder, save_embedding_layers=False)


@contextmanager
def _peft() -> Iterator[Any]:
    """Import peft, and silence its needless warnings inside the block."""
    quantization.import_bitsandbytes()  # before peft does
    import peft

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _NEEDLESS_WARNINGS)
        yield peft


def _inject(model: CausalLM, rank: int, alpha: float, targets: dict[str, Any]) -> CausalLM:
    """Have peft add a new adapter to the layers that `targets` names, and return its wrapper."""
    with _peft() as peft:
        settings = peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=alpha, **targets)
        try:
            return peft.get_peft_model(model, settings).eval()
        except ValueError as error:
            raise TercetError(f"model.lora: {first_line(error)}") from None


def _layers(model: CausalLM) -> dict[str, Any]:
    """peft's layers, each under the name that the module or bare weight which it adapts has in the plain model."""
    layers = {}
    for path, layer in model.named_modules():
        if hasattr(layer, "lora_A"):
            name = path.replace(".base_layer", "")
            if _is_for_bare_weight(layer):
                name = f"{name}.{layer.parameter_name}"
            layers[name] = layer
    return layers


def _is_for_bare_weight(layer: Any) -> bool:
    """Whether one of peft's layers adapts a parameter, such as a stack of experts, rather than a module."""
    return hasattr(layer, "parameter_name")


def _untie(model: CausalLM, module: Any) -> None:
    """Give a module a weight of its own, if it shares one. An adapter changes only one use of a tied weight."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if module in (embedding, head) and embedding.weight is head.weight:
        module.weight = shards.copy_of(module.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


@dataclass(frozen=True)
class _Factors:
    """Views of one layer's two matrices. The layer's weight changes by `scale` times their product."""

    down: Tensor  # [experts or 1, rank, inputs]
    up: Tensor  # [outputs, rank, experts or 1]
    scale: float
    is_for_bare_weight: bool

    @classmethod
    def of(cls, layer: Any) -> "_Factors":
        if _NAME in layer.lora_embedding_A:
            down, up = layer.lora_embedding_A[_NAME], layer.lora_embedding_B[_NAME]
        else:
            down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
        rank, experts = layer.r[_NAME], getattr(layer, "num_experts", 1)
        return cls(
            down=down.detach().view(experts, rank, -1),
            up=up.detach().view(-1, rank, experts),
            scale=layer.scaling[_NAME],
            is_for_bare_weight=_is_for_bare_weight(layer),
        )

    @property
    def rank(self) -> int:
        return self.down.shape[1]

    def begin_with(self, old: "_Factors") -> None:
        """Take over another adapter's product. Any further ranks stay as they began, and so add nothing yet."""
        self.down[:, : old.rank] = old.down
        self.up[:, : old.rank] = old.up * (old.scale / self.scale)


def _take_off_start(model: CausalLM) -> dict[str, _Factors]:
    """Remove the adapter that a model was loaded with, and return those of its layers that have learned anything."""
    wrapper = model.__dict__.pop(_START, None)
    if wrapper is None:
        return {}
    factors = {name: _Factors.of(layer) for name, layer in _layers(model).items()}
    wrapper.unload()
    return {name: layer for name, layer in factors.items() if layer.down.any() and layer.up.any()}


def _widen(wrapper: CausalLM, settings: LoraConfig, inherited: dict[str, _Factors]) -> CausalLM:
    """Replace a new adapter by one with the rank and the layers to hold an inherited one too."""
    layers = {name: _Factors.of(layer) for name, layer in _layers(wrapper.get_base_model()).items()} | inherited
    rank = max(settings.rank, *(layer.rank for layer in inherited.values()))
    modules = [name for name, layer in layers.items() if not layer.is_for_bare_weight]
    weights = [name for name, layer in layers.items() if layer.is_for_bare_weight]
    log.warning(
        "`model.lora` is too small to hold the adapter in `model.path`. So as to lose none of it, the run trains an "
        "adapter of rank %d on the layers of both.",
        rank,
    )
    targets = {"target_modules": modules, "target_parameters": weights or None}
    alpha = settings.alpha * rank / settings.rank  # which keeps the scale, alpha / rank
    wrapper = _inject(wrapper.unload(), rank, alpha, targets)
    # peft has shortened the names, and would take some of the short ones for experts when it loads the adapter.
    wrapper.peft_config[_NAME].target_modules = set(modules)
    return wrapper

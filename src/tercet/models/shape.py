"""A model's sizes, worked out from its config. No weights are loaded."""

from dataclasses import dataclass
from typing import Any

import torch
import transformers

from tercet.config import Config
from tercet.errors import TercetError, first_line
from tercet.models import lora
from tercet.models.attention import attention_layers
from tercet.models.loading import layer_configs


@dataclass(frozen=True)
class Shape:
    parameters: int
    trained: int
    layers: int
    kept_a_layer: int  # numbers that a token leaves for the backward pass
    kept_when_compiled: int  # the same, where the compiler stores nothing that is cheap to work out again
    hidden: int
    cached: int  # keys and values of one token
    vocabulary: int
    context: int | None


def shape_of(config: Config, path: str) -> Shape:
    trust = config.model.trust_remote_code
    try:
        with torch.device("meta"):
            settings = transformers.AutoConfig.from_pretrained(path, trust_remote_code=trust)
            model: Any = transformers.AutoModelForCausalLM.from_config(settings, trust_remote_code=trust)
    except (OSError, ValueError, ImportError) as error:
        raise TercetError(f"The model {path} cannot be loaded as a decoder: {first_line(error)}") from None
    if config.model.lora and path == config.model.path:
        with torch.device("meta"):
            lora.add_adapter(model, config.model.lora)
    return measure(model)


def measure(model: Any) -> Shape:
    """The shape of a model that has been built, with or without weights."""
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    layers = layer_configs(model)
    widths = max(getattr(layer, "intermediate_size", None) or 4 * hidden for layer in layers)
    inner = max(widths) if isinstance(widths, list) else widths
    return Shape(
        parameters=sum(weight.numel() for name, weight in model.named_parameters() if "lora_" not in name),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        layers=len(layers),
        kept_a_layer=16 * hidden + 4 * inner,
        kept_when_compiled=8 * hidden + 3 * inner,
        hidden=hidden,
        cached=_cached_numbers(model, hidden),
        vocabulary=vocabulary,
        context=getattr(layers[0], "max_position_embeddings", None),
    )


def _cached_numbers(model: Any, hidden: int) -> int:
    """One token's keys and values: exactly on the fast path, and otherwise as the config has them."""
    if caches := {layer.cache: layer for layer in attention_layers(model)}:
        return sum(layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in caches.values())
    total = 0
    for layer in layer_configs(model):
        heads = getattr(layer, "num_attention_heads", 0)
        head_size = getattr(layer, "head_dim", None) or hidden // max(1, heads)
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_size
    return total

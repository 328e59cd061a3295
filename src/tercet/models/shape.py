"""A model's sizes, worked out from its config. No weights are loaded."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch

from tercet.config import Config
from tercet.errors import TercetError, first_line
from tercet.models import classes, lora, quantization, towers
from tercet.models.attention import attention_layers
from tercet.models.backends.delta_rule import CHUNK
from tercet.models.fast_path import foreseen_obstacle
from tercet.models.loading import blocks_of, is_text_only, layer_configs
from tercet.models.recurrent import recurrent_modules
from tercet.models.source import base_and_adapter, base_revision

_KEPT_A_CHANNEL = 8  # float32 numbers that the portable recurrence keeps for a token, as measured


@dataclass(frozen=True)
class Shape:
    """What a model's need for memory depends on. Sizes count numbers, not bytes, unless they say so."""

    parameters: int  # without those of an adapter
    trained: int  # those that get a gradient, an adapter's included
    quantized: int  # those of the parameters that take four bits
    linear: int  # those in linear layers that are not quantized
    largest_weight: int
    gathered: int  # the most that a rank has whole in a pass: two blocks, and all that is outside the blocks
    stored_width: int  # the bytes of a parameter in the model's files
    obstacle: str | None  # to the fast path, as far as can be seen without weights
    stored_scores: int  # attention scores that a layer stores for each pair of tokens on that path
    layers: int
    kept_a_layer: int  # numbers that a token leaves for the backward pass
    kept_when_compiled: int  # the same, where the compiler stores nothing that is cheap to work out again
    adapter_inputs: int  # numbers that a token gives to the adapter in one layer
    hidden: int
    cached: int  # keys and values of one token
    state_bytes: int  # of one sequence in all recurrent layers
    recurrent_bytes: int  # that a token leaves in those for the backward pass, on top of `kept_a_layer`
    vocabulary: int
    context: int | None

    @property
    def is_plain(self) -> bool:
        """Whether it is likely to take the plain path."""
        return self.obstacle is not None


def shape_of(config: Config, path: str) -> Shape:
    """The shape of the model at a path. For `model.path`, that is with the run's adapter and quantization."""
    _, adapter = base_and_adapter(path)
    model = without_weights(config, path)
    is_policy = path == config.model.path
    quantized = quantization.quantizable_count(model) if is_policy and config.model.quantize else 0
    if adapter:  # it must fit, and its values decide what a new adapter inherits
        _give_stand_ins(model)
        lora.start_from(model, adapter, merged=False)
        if is_policy and config.model.lora:
            lora.adapt(config, model)
        else:
            model = without_weights(config, path)
    elif is_policy and config.model.lora:
        with torch.device("meta"):
            lora.adapt(config, model)
    shape = measure(model)
    return dataclasses.replace(shape, quantized=quantized, linear=max(0, shape.linear - quantized))


def without_weights(config: Config, path: str) -> Any:
    """Build the whole model that a path stands for on the meta device, from its config alone."""
    base, _ = base_and_adapter(path)
    revision = base_revision(config.model, path)
    trust = config.model.trust_remote_code
    try:
        model = classes.on_meta_device(base, revision, trust_remote_code=trust, text_only=is_text_only(config, path))
    except (OSError, ValueError, ImportError) as error:
        raise TercetError(f"The model {base} cannot be loaded as a decoder: {first_line(error)}") from None
    if not classes.predates_towers(config.run_dir):
        towers.freeze(model, freeze_vision=config.model.freeze_vision)
    return model


def _give_stand_ins(model: Any) -> None:
    """Move a model from the meta device to the CPU, where all the numbers of a weight share one place."""
    for weight in model.parameters():
        stand_in = torch.zeros((), dtype=weight.dtype).expand(weight.shape)
        torch.utils.swap_tensors(weight, torch.nn.Parameter(stand_in, requires_grad=False))


def measure(model: Any) -> Shape:
    """The shape of a model that has been built, with or without weights."""
    vocabulary, hidden = model.get_input_embeddings().weight.shape
    layers = layer_configs(model)
    inner = _widest_mlp(layers, hidden)
    own = [weight for name, weight in model.named_parameters() if "lora_" not in name]
    parameters = sum(map(quantization.weight_count, own))
    blocks = [sum(map(quantization.weight_count, block.parameters())) for block in blocks_of(model)]
    linear = [layer for name, layer in model.named_modules() if type(layer) is torch.nn.Linear and "lora_" not in name]
    adapter_inputs = sum(weight.shape[1] for name, weight in model.named_parameters() if ".lora_A." in name)
    outside_blocks = max(0, parameters - sum(blocks))
    two_largest_blocks = sum(sorted(blocks)[-2:])
    is_eager = model.config._attn_implementation == "eager"
    state_bytes, recurrent_bytes = _recurrence(model)
    return Shape(
        parameters=parameters,
        quantized=sum(quantization.weight_count(weight) for weight in own if quantization.is_quantized(weight)),
        trained=sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        linear=sum(layer.weight.numel() for layer in linear),
        largest_weight=max(map(quantization.weight_count, own)),
        gathered=outside_blocks + two_largest_blocks,
        stored_width=model.dtype.itemsize,
        obstacle=foreseen_obstacle(model),
        stored_scores=getattr(layers[0], "num_attention_heads", 0) if is_eager else 0,
        layers=len(layers),
        kept_a_layer=16 * hidden + 4 * inner,
        kept_when_compiled=8 * hidden + 3 * inner,
        adapter_inputs=adapter_inputs // len(layers),
        hidden=hidden,
        cached=_cached_numbers(model, hidden),
        state_bytes=state_bytes,
        recurrent_bytes=recurrent_bytes,
        vocabulary=vocabulary,
        context=getattr(layers[0], "max_position_embeddings", None),
    )


def _widest_mlp(layers: list[Any], hidden: int) -> int:
    """The largest `intermediate_size` of these layers' configs. One that names none has the usual 4 * hidden."""
    widest: int | list[int] = max(getattr(layer, "intermediate_size", None) or 4 * hidden for layer in layers)
    return max(widest) if isinstance(widest, list) else widest  # some configs list a size for each layer


def _cached_numbers(model: Any, hidden: int) -> int:
    """One token's keys and values: exactly on the fast path, and otherwise as the config has them."""
    if caches := {layer.cache: layer for layer in attention_layers(model)}:
        return sum(layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in caches.values())
    total = 0
    layers = layer_configs(model)
    for layer in layers[len(recurrent_modules(model)) :] or layers:
        heads = getattr(layer, "num_attention_heads", 0)
        head_size = getattr(layer, "head_dim", None) or hidden // max(1, heads)
        total += 2 * (getattr(layer, "num_key_value_heads", None) or heads) * head_size
    return total


def _recurrence(model: Any) -> tuple[int, int]:
    """The bytes of one sequence's recurrent states, and those that one token leaves for their backward pass."""
    config, modules = layer_configs(model)[0], recurrent_modules(model)
    sizes = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    in_matrices = len(modules) * math.prod(getattr(config, name, None) or 0 for name in sizes)
    convolutions = [part for module in modules for part in module.children() if isinstance(part, torch.nn.Conv1d)]
    in_tails = sum(part.weight.numel() for part in convolutions)  # each keeps about as many inputs as it has weights
    kept = _KEPT_A_CHANNEL * sum(part.in_channels for part in convolutions) + in_matrices // CHUNK
    return (in_matrices + in_tails) * torch.float32.itemsize, kept * torch.float32.itemsize

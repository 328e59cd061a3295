"""The fast path's interface: a model's own layers, run over one unpadded row of tokens with attention of ours.

transformers lets a caller replace the attention function. Apart from recurrent layers, that is the only place where
tokens meet. So whoever controls it can pack sequences, share a prefix between them, or keep a KV cache, with no model
code of their own.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tercet.models import CausalLM
from tercet.models.recurrent import Recurrence

IMPLEMENTATION = "tercet"
_UNCOMPILED = "tercet_uncompiled"


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    """What one layer asks of attention. Back ends read this, and never the model's config."""

    cache: int  # numbers its keys and values; layers that share theirs have the same number
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads], a score that joins each softmax and has no value


# One pass's attention: (layer, query [tokens, heads, key dim], key [tokens, kv heads, key dim],
# value [tokens, kv heads, value dim]) -> [tokens, heads, value dim]
Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]


def hidden_states(
    model: CausalLM,
    tokens: Tensor,
    positions: Tensor,
    attend: Attend,
    recurrence: Recurrence | None = None,
    images: object = None,
) -> Tensor:
    """Run the model's layers over tokens at their positions, both [tokens]. Returns [tokens, hidden].

    `images` are as `Vision.inputs` gives them. With those, some models have positions of [axes, tokens].
    """

    def for_module(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        layer = module.tercet_layer
        if layer.sinks is not None:  # they are weights, which are trained, cast and sharded
            layer = dataclasses.replace(layer, sinks=sinks_in(options))
        return attend(layer, query, key, value)

    output = run_layers(model, tokens, positions, for_module, tercet_recurrence=recurrence, tercet_images=images)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def run_layers(model: CausalLM, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor], **extras: Any) -> Any:
    """Run the model's layers with an `attend` that needs no layer descriptions. Returns the model's own output.

    It is called with the attention module, the query, the key, the value, and the options that the module gave.
    `extras` are for the hooks of the models that have them.
    """
    given = {name: extra for name, extra in extras.items() if extra is not None}
    ids, positions = tokens[None], positions.unsqueeze(-2)  # a batch of one
    return model.base_model(input_ids=ids, position_ids=positions, use_cache=False, tercet_attend=attend, **given)


def sinks_in(options: dict[str, Any]) -> Tensor | None:
    """The attention sinks among the options that a module gives, if it has any."""
    return options.get("s_aux", options.get("sinks"))


def attention_layers(model: CausalLM) -> list[AttentionLayer]:
    """The layers that `use_fast_path` found in the model."""
    return [module.tercet_layer for module in model.modules() if hasattr(module, "tercet_layer")]


def distinct_layers(model: CausalLM) -> list[AttentionLayer]:
    """One layer of each kind, which is enough to try a back end on."""
    by_kind = {}
    for layer in attention_layers(model):
        sizes = (layer.heads, layer.kv_heads, layer.key_dim, layer.value_dim)
        by_kind[*sizes, layer.window, layer.cap, layer.sinks is None] = layer
    return list(by_kind.values())


def attention_of(model: CausalLM) -> str:
    """The name of the attention function that a model's language layers use."""
    name: str = model.config.get_text_config()._attn_implementation
    return name


def set_attention(model: CausalLM, name: str) -> None:
    """Give a model's language layers the attention function of this name. Its towers keep theirs."""
    if model.config.get_text_config() is model.config:
        model.set_attn_implementation(name)
    else:
        model.get_decoder().set_attn_implementation(name)
        model.config._attn_implementation_internal = name  # some models make the masks outside their decoder


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Pass one layer's attention on to the pass's `attend`. transformers calls it with [1, heads, tokens, dim]."""
    if attention_mask is not None:
        raise NotImplementedError("its attention uses a mask of its own")
    if "tercet_attend" not in options:
        raise NotImplementedError("its layers do not pass options on to their attention")
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    return options["tercet_attend"](module, *by_token, options)[None], None


def keep_attention_uncompiled(model: CausalLM) -> None:
    """Have `torch.compile` work around a model's attention, for a back end that is not an operator."""
    AttentionInterface.register(_UNCOMPILED, torch.compiler.disable(_attention))
    set_attention(model, _UNCOMPILED)


AttentionInterface.register(IMPLEMENTATION, _attention)

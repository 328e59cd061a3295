"""The fast path's interface: a model's own layers, run over one unpadded row of tokens with attention of ours.

transformers lets a caller replace the attention function. That is the only place where tokens meet, so whoever
controls it can pack sequences, share a prefix between them, or keep a KV cache, with no model code of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from tercet.models import CausalLM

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
    # No back end applies these two, so `use_fast_path` turns down a model that has them.
    cap: float | None = None  # scores become cap * tanh(score / cap)
    sinks: Tensor | None = None  # [heads], a score that joins each softmax and has no value


# One pass's attention: (layer, query [tokens, heads, key dim], key [tokens, kv heads, key dim],
# value [tokens, kv heads, value dim]) -> [tokens, heads, value dim]
Attend = Callable[[AttentionLayer, Tensor, Tensor, Tensor], Tensor]


def hidden_states(model: CausalLM, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    """Run the model's layers over tokens at their positions, both [tokens]. Returns [tokens, hidden]."""

    def for_module(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        return attend(module.tercet_layer, query, key, value)

    return run_layers(model, tokens, positions, for_module)


def run_layers(model: CausalLM, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
    """Run the model's layers as `hidden_states` does, with an `attend` that needs no layer descriptions.

    It is called with the attention module, the query, the key, the value, and the options that the module gave.
    """
    output = model.base_model(
        input_ids=tokens[None], position_ids=positions[None], use_cache=False, tercet_attend=attend
    )
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def attention_layers(model: CausalLM) -> list[AttentionLayer]:
    """The layers that `use_fast_path` found in the model."""
    return [module.tercet_layer for module in model.modules() if hasattr(module, "tercet_layer")]


def distinct_layers(model: CausalLM) -> list[AttentionLayer]:
    """One layer of each shape, which is enough to try a back end on."""
    by_shape = {
        (layer.heads, layer.kv_heads, layer.key_dim, layer.value_dim, layer.window): layer
        for layer in attention_layers(model)
    }
    return list(by_shape.values())


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    """Pass one layer's attention on to the pass's `attend`. transformers calls it with [1, heads, tokens, dim]."""
    if attention_mask is not None:
        raise NotImplementedError("its attention uses a mask of its own")
    by_token = [tensor[0].transpose(0, 1) for tensor in (query, key, value)]
    return options["tercet_attend"](module, *by_token, options)[None], None


def keep_attention_uncompiled(model: CausalLM) -> None:
    """Have `torch.compile` work around a model's attention, for a back end that is not an operator."""
    AttentionInterface.register(_UNCOMPILED, torch.compiler.disable(_attention))
    model.set_attn_implementation(_UNCOMPILED)


AttentionInterface.register(IMPLEMENTATION, _attention)

"""The fast path: a model's own layers, run over one unpadded row of tokens with attention of ours.

transformers lets a caller replace the attention function. That is the only place where tokens meet, so whoever
controls it can pack sequences, share a prompt between replies, or keep a cache, with no model code of their own.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from tercet.errors import first_line
from tercet.models.loading import Model, vocab_size

log = logging.getLogger(__name__)

IMPLEMENTATION = "tercet"
_UNSERVED_OPTIONS = ("sliding_window", "softcap", "s_aux", "position_bias", "sinks", "head_mask")

# (query [1, heads, tokens, dim], key and value [1, kv heads, tokens, dim], scale) -> [1, tokens, heads, dim].
# Called once for each layer, in order.
Attend = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


@dataclass(frozen=True)
class Segment:
    """A run of tokens that sees itself causally, and all of an earlier segment if it continues one."""

    tokens: Sequence[int]
    parent: int | None = None


class PackedAttention:
    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = segments
        self.lengths = [len(segment.tokens) for segment in segments]

    def run(self, model: Model, attend: Attend | None = None) -> Tensor:
        """The last hidden states of all the segments, end to end."""
        tokens: list[int] = []
        positions: list[int] = []
        for segment in self.segments:
            start = 0 if segment.parent is None else self.lengths[segment.parent]
            tokens += segment.tokens
            positions += range(start, start + len(segment.tokens))
        return hidden_states(model, tokens, positions, attend or self)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        queries, keys, values = (each.split(self.lengths, dim=2) for each in (query, key, value))
        outputs = []
        for segment, q, k, v in zip(self.segments, queries, keys, values, strict=True):
            if segment.parent is not None:
                k, v = torch.cat([keys[segment.parent], k], dim=2), torch.cat([values[segment.parent], v], dim=2)
            outputs.append(_causal(q, k, v, scale).transpose(1, 2))
        return torch.cat(outputs, dim=1)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The queries are the last of the keys' positions."""
    own, seen = query.shape[2], key.shape[2]
    if query.is_cuda:
        # CUDA's memory-efficient kernel, the only fused one in float32, needs a key head for each query head.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        return scaled_dot_product_attention(query, key, value, causal_lower_right(own, seen), scale=scale)
    mask = None if own == seen else torch.ones(own, seen, dtype=torch.bool, device=query.device).tril(seen - own)
    return scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=True)


def hidden_states(model: Model, tokens: Sequence[int], positions: Sequence[int], attend: Attend) -> Tensor:
    """[tokens, hidden]"""
    ids = torch.tensor([tokens, positions], device=model.device)
    output = model.base_model(input_ids=ids[:1], position_ids=ids[1:], use_cache=False, tercet_attend=attend)
    hidden: Tensor = output.last_hidden_state[0]
    return hidden


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    unserved = [name for name in _UNSERVED_OPTIONS if options.get(name) is not None]
    if unserved or attention_mask is not None:
        raise NotImplementedError(f"its attention uses {unserved[0] if unserved else 'a mask of its own'}")
    return options["tercet_attend"](query, key, value, options.get("scaling")), None


AttentionInterface.register(IMPLEMENTATION, _attention)


def use_fast_path(model: Model) -> bool:
    """Switch the model to our attention if that reproduces it exactly. Otherwise say why not, and leave it alone."""
    original = model.config._attn_implementation
    obstacle = _obstacle_in_config(model) or _obstacle_in_practice(model)
    if obstacle:
        model.set_attn_implementation(original)
        log.warning("%s takes the plain path, which is exact but slower: %s.", type(model).__name__, obstacle)
    return not obstacle


def _obstacle_in_config(model: Model) -> str | None:
    """What a short trial would not reveal."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := kinds - {"full_attention"}:
        return f"it has {min(other)} layers"
    if not kinds and (getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)):
        return "it has a sliding window"
    if getattr(config, "final_logit_softcapping", None):
        return "it caps its logits"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent layers"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the longest sequence in a batch"
    return None if model.is_backend_compatible() else "its attention cannot be replaced"


@torch.no_grad()
def _obstacle_in_practice(model: Model) -> str | None:
    """Score a reply behind a decoy, both ways. This finds scaled logits and tokens that mix outside attention."""
    ids = torch.randint(vocab_size(model), (12,), generator=torch.Generator().manual_seed(0)).tolist()
    prompt, decoy, reply = ids[:4], ids[4:8], ids[8:]
    expected = model(input_ids=torch.tensor([prompt + reply], device=model.device)).logits[0, 4:].float()
    try:
        model.set_attn_implementation(IMPLEMENTATION)
        hidden = PackedAttention([Segment(prompt), Segment(decoy, 0), Segment(reply, 0)]).run(model)
        error = (model.get_output_embeddings()(hidden[8:]).float() - expected).norm() / expected.norm()
    except Exception as problem:  # unknown model code can fail in any way, and the plain path still serves it
        return first_line(problem)
    return None if error < (1e-3 if model.dtype == torch.float32 else 0.05) else "packing changes its logits"

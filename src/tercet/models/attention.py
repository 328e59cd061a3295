"""The fast path: a model's own layers, run over one unpadded row of tokens with attention of ours.

transformers lets a caller replace the attention function. That is the only place where tokens meet, so whoever
controls it can pack sequences, share a prompt between replies, or keep a cache, with no model code of their own.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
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
_SHORT = 512  # the most positions for which all scores are kept, rather than made again in the backward pass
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
        self._runs: list[_Run] | None = None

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
        if self._runs is None:
            self._runs = self._plan(together=by_products_is_faster(query))
        sizes = [sum(run.lengths) for run in self._runs]
        queries, keys, values = (each[0].transpose(0, 1).split(sizes) for each in (query, key, value))
        outputs, places = [], {run.first: place for place, run in enumerate(self._runs)}
        for run, *own in zip(self._runs, queries, keys, values, strict=True):
            q, k, v = (run.as_rows(each).transpose(1, 2) for each in own)  # [rows, heads, tokens, dim]
            if run.parent is not None:
                before = (
                    each[places[run.parent]].transpose(0, 1).expand(len(q), -1, -1, -1) for each in (keys, values)
                )
                k, v = (torch.cat(pair, dim=2) for pair in zip(before, (k, v), strict=True))
            outputs.append(run.as_tokens(_causal(q, k, v, scale).transpose(1, 2)))
        return torch.cat(outputs)[None]

    def _plan(self, *, together: bool) -> list["_Run"]:
        runs: list[_Run] = []
        for index, (segment, length) in enumerate(zip(self.segments, self.lengths, strict=True)):
            if together and segment.parent is not None and runs[-1].parent == segment.parent:
                lengths = [*runs[-1].lengths, length]
                is_even = len(lengths) * max(lengths) <= 2 * sum(lengths)
                if is_even and self.lengths[segment.parent] + max(lengths) <= _SHORT:
                    runs[-1].lengths = lengths
                    continue
            runs.append(_Run(index, segment.parent, [length]))
        return runs


@dataclass
class _Run:
    """Segments in a row with one parent, which are padded to one length and attended in one call."""

    first: int
    parent: int | None
    lengths: list[int]

    @cached_property
    def _places(self) -> Tensor:
        """Of the tokens among the padding."""
        return (torch.arange(max(self.lengths)) < torch.tensor(self.lengths)[:, None]).flatten().nonzero()[:, 0]

    def as_rows(self, tokens: Tensor) -> Tensor:
        rows, longest = len(self.lengths), max(self.lengths)
        if rows * longest != len(tokens):
            tokens = tokens.new_zeros(rows * longest, *tokens.shape[1:]).index_copy(0, self._places, tokens)
        return tokens.view(rows, longest, *tokens.shape[1:])

    def as_tokens(self, rows: Tensor) -> Tensor:
        tokens = rows.flatten(0, 1)
        return tokens if len(tokens) == sum(self.lengths) else tokens.index_select(0, self._places)


def by_products_is_faster(query: Tensor) -> bool:
    """torch's fused attention does not use a CPU's bfloat16 instructions, as its matrix products do."""
    return query.is_cpu and query.dtype == torch.bfloat16


def by_products(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """[batch, queries, dim], [batch, dim, positions] and [batch, positions, dim], with a mask to add to the scores."""
    scale = scale or query.shape[2] ** -0.5
    # bfloat16 is too coarse for large scores. So they are made twice: the second time, each row's largest is taken
    # off before they are rounded, which leaves those that matter precise.
    with torch.no_grad():
        shift = mask - torch.baddbmm(mask, query, keys, alpha=scale).amax(dim=2, keepdim=True)
    return torch.baddbmm(shift, query, keys, alpha=scale).softmax(dim=2).bmm(values)


def _causal(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """The queries are the last of the keys' positions."""
    own, seen = query.shape[2], key.shape[2]
    if query.is_cuda:
        # CUDA's memory-efficient kernel, the only fused one in float32, needs a key head for each query head.
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for each in (key, value))
        return scaled_dot_product_attention(query, key, value, causal_lower_right(own, seen), scale=scale)
    if by_products_is_faster(query) and seen <= _SHORT:
        sharing = query.shape[1] // key.shape[1]  # these go in as one key head's queries
        hidden = query.new_full((own, seen), -torch.inf).triu(seen - own + 1).repeat(sharing, 1)
        grouped = query.reshape(-1, sharing * own, query.shape[3])
        output = by_products(grouped, key.flatten(0, 1).mT, value.flatten(0, 1), hidden, scale)
        return output.view(*query.shape[:3], -1)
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

"""Attention over a prefix tree with torch's ordinary calls, for any device and type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from tercet.models.attention import AttentionLayer
from tercet.models.transfers import upload
from tercet.models.trees import Ints, Segment

_SHORT = 512  # the most positions for which all scores are kept, rather than made again in the backward pass
_PART_QUERIES = 512  # where masks or scores are stored, a segment goes in parts, so that they grow only linearly
_PADDING = 1.3  # the most that padding may multiply a call's work by
_SCORES_A_CALL = 1 << 17  # for each head; few enough to stay in a CPU's cache
_SCORES_A_GPU_CALL = 1 << 22


@dataclass(frozen=True)
class _Part:
    """Queries that lie side by side, and the keys that they see."""

    queries: Ints
    keys: Ints
    positions: Ints  # where each query is among the keys
    last_seen: Ints  # the last key that each query sees, which outside a block is its own

    @property
    def is_causal(self) -> bool:
        """Whether its queries are all of its keys, and each sees those up to its own."""
        return len(self.keys) == len(self.queries) and np.array_equal(self.positions, self.last_seen)


class PortableAttention:
    """Pads segments of about one size to the same size, and attends over each such batch in one call."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._layouts: dict[tuple[int | None, bool], _PassLayout] = {}

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kind = (layer.window, needs_scores(layer))
        if kind not in self._layouts:
            self._layouts[kind] = _PassLayout(_parts(self._segments, layer), layer.window, self._device)
        layout = self._layouts[kind]
        query_counts = [batch.rows * batch.queries for batch in layout.batches]
        key_counts = [batch.rows * batch.keys for batch in layout.batches]
        queries = query.index_select(0, layout.queries).split(query_counts)
        keys = _gather(key, layout.keys).split(key_counts)
        values = _gather(value, layout.keys).split(key_counts)
        outputs = [
            batch.attend(layer, *tensors) for batch, *tensors in zip(layout.batches, queries, keys, values, strict=True)
        ]
        return torch.cat(outputs).index_select(0, layout.outputs)


def needs_scores(layer: AttentionLayer) -> bool:
    """Whether a layer does something to its scores that torch's fused attention cannot."""
    return layer.cap is not None or layer.sinks is not None


def by_scores(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    """Attention step by step, with the layer's cap and sinks. `mask` is added to the scores.

    The query is [rows, kv heads, sharing * queries, dim]: the heads that share a key head go in as its queries.
    The key and the value are [rows, kv heads, keys, dim].
    """
    scores = (query.float() * layer.scale) @ key.float().mT
    if layer.cap:
        scores = (scores / layer.cap).tanh() * layer.cap
    scores = scores + mask
    if layer.sinks is None:
        return scores.softmax(dim=3).to(value.dtype) @ value
    queries = query.shape[2] * layer.kv_heads // layer.heads
    sinks = layer.sinks.float().repeat_interleave(queries).view(1, layer.kv_heads, -1, 1)
    weights = torch.cat([scores, sinks.expand(len(scores), -1, -1, -1)], dim=3).softmax(dim=3)
    return weights[..., :-1].to(value.dtype) @ value


class _PassLayout:
    """The batches of a pass, and the indices that lead into and out of them."""

    def __init__(self, all_parts: Iterator[_Part], window: int | None, device: torch.device) -> None:
        most_scores = _SCORES_A_CALL if device.type == "cpu" else _SCORES_A_GPU_CALL
        self.batches: list[_PaddedBatch] = []
        queries: list[Ints] = []
        keys: list[Ints] = []
        for parts in _in_batches(all_parts, most_scores):
            batch = _PaddedBatch(parts, window, device)
            self.batches.append(batch)
            queries += [_padded(part.queries, batch.queries) for part in parts]
            keys += [_padded(part.keys, batch.keys) for part in parts]
        padded_queries = np.concatenate(queries)
        _, first_places = np.unique(padded_queries, return_index=True)
        self.queries = upload(padded_queries, device)  # for each padded query: its token
        self.keys = upload(np.concatenate(keys), device)  # for each padded key: its place
        self.outputs = upload(first_places, device)  # for each token: its first padded query


class _PaddedBatch:
    """Parts that are padded to one size."""

    def __init__(self, parts: Sequence[_Part], window: int | None, device: torch.device) -> None:
        self.rows = len(parts)
        self.queries = max(len(part.queries) for part in parts)
        self.keys = max(len(part.keys) for part in parts)
        self._window = window if window and window < self.keys else None
        self._is_causal = not self._window and all(part.is_causal for part in parts)
        positions = [_padded(part.positions, self.queries) for part in parts]
        last_seen = [_padded(part.last_seen, self.queries) for part in parts]
        self._bounds = upload(np.array([positions, last_seen]), device)  # [2, rows, queries], among the row's keys
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over all parts in one call. Takes and returns [rows * padded tokens, heads, dim]."""
        query, key, value = (tensor.unflatten(0, (self.rows, -1)).transpose(1, 2) for tensor in (query, key, value))
        kv_heads = key.shape[1]  # each tensor is now [rows, heads, padded tokens, dim]
        sharing = query.shape[1] // kv_heads  # query heads for each key head
        if needs_scores(layer):
            grouped = query.reshape(self.rows, kv_heads, sharing * self.queries, -1)
            inputs = (layer, grouped, key, value, self._mask(query.dtype, 1, sharing))
            is_kept = self.keys <= _SHORT or not query.requires_grad
            output = by_scores(*inputs) if is_kept else checkpoint(by_scores, *inputs, use_reentrant=False)
            output = output.view(*query.shape[:3], -1)
        # torch's fused attention does not use a CPU's bfloat16 instructions, as its matrix products do.
        elif query.is_cpu and query.dtype == torch.bfloat16 and self.keys <= _SHORT:
            grouped = query.reshape(self.rows * kv_heads, sharing * self.queries, -1)  # as one key head's queries
            mask = self._mask(query.dtype, kv_heads, sharing).flatten(0, 1)
            output = _by_products(grouped, key.flatten(0, 1).mT, value.flatten(0, 1), mask, layer.scale)
            output = output.view(*query.shape[:3], -1)
        else:
            if query.is_cuda:  # its only fused kernel for float32 needs a key head for each query head
                key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
            own_mask = None if self._is_causal else self._mask(query.dtype, 1, 1)
            output = scaled_dot_product_attention(
                query, key, value, own_mask, is_causal=self._is_causal, scale=layer.scale, enable_gqa=not query.is_cuda
            )
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(self, dtype: torch.dtype, heads: int, repeats: int) -> Tensor:
        """What to add to the scores: [rows, heads, repeats * queries, keys]. Layers share it."""
        if (heads, repeats) not in self._masks:
            positions, last_seen = self._bounds[:, :, None, :, None].repeat(1, 1, heads, repeats, 1)
            key_positions = torch.arange(self.keys, device=positions.device)
            is_hidden = key_positions > last_seen
            if self._window:
                is_hidden |= key_positions <= positions - self._window
            self._masks[heads, repeats] = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
        return self._masks[heads, repeats]


def _parts(segments: Sequence[Segment], layer: AttentionLayer) -> Iterator[_Part]:
    """Each segment whole, or in parts with only the keys that they can see."""
    start = 0
    for segment in segments:
        positions = np.arange(segment.first_position, len(segment.keys))
        last_seen = positions.copy()
        blocks = segment.blocks_in(layer.window)
        for block in blocks:
            last_seen[block.first - segment.first_position : block.end - segment.first_position] = block.end - 1
        stride = _PART_QUERIES if layer.window or needs_scores(layer) or blocks else segment.length
        for first in range(0, segment.length, stride):
            own = slice(first, first + stride)
            first_key = max(0, int(positions[first]) - layer.window + 1) if layer.window else 0
            keys = segment.keys[first_key : last_seen[own][-1] + 1]
            queries = start + positions[own] - segment.first_position
            yield _Part(queries, keys, positions[own] - first_key, last_seen[own] - first_key)
        start += segment.length


def _in_batches(parts: Iterator[_Part], most_scores: int) -> Iterator[list[_Part]]:
    """Group parts of about one size."""
    batch: list[_Part] = []
    queries = keys = scores = 0  # the batch's padded sizes, and the scores that it really needs
    for part in sorted(parts, key=lambda part: (not part.is_causal, len(part.queries), len(part.keys))):
        own_scores = len(part.queries) * len(part.keys)
        padded_scores = (len(batch) + 1) * max(queries, len(part.queries)) * max(keys, len(part.keys))
        if batch and padded_scores > min(most_scores, _PADDING * (scores + own_scores)):
            yield batch
            batch, queries, keys, scores = [], 0, 0, 0
        batch.append(part)
        queries, keys = max(queries, len(part.queries)), max(keys, len(part.keys))
        scores += own_scores
    yield batch


def _padded(indices: Ints, length: int) -> Ints:
    """Lengthen indices by repeating the last, so that padding holds finite numbers."""
    return indices[np.minimum(np.arange(length), len(indices) - 1)]


def _gather(tensor: Tensor, places: Tensor) -> Tensor:
    """The tensor's rows at the places. A shared key gets a gradient from each reader, so those add up in float32."""
    precise = tensor.float() if tensor.requires_grad else tensor
    return precise.index_select(0, places).to(tensor.dtype)


def _by_products(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Attention over [batch, queries, dim], [batch, dim, positions] and [batch, positions, dim]."""
    # bfloat16 is too coarse for large scores. So they are made twice: the second time, each row's largest is taken
    # off before they are rounded, which leaves those that matter precise.
    with torch.no_grad():
        shift = mask - torch.baddbmm(mask, query, keys, alpha=scale).amax(dim=2, keepdim=True)
    return torch.baddbmm(shift, query, keys, alpha=scale).softmax(dim=2).bmm(values)

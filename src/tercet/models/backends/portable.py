"""Attention over a prefix tree with torch's ordinary calls, for any device and type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tercet.models.attention import AttentionLayer
from tercet.models.transfers import upload
from tercet.models.trees import Ints, Segment

_SHORT = 512  # the most positions for which all scores are kept, rather than made again in the backward pass
_WINDOW_QUERIES = 512  # a windowed layer takes a segment in parts, so that its masks grow only linearly
_PADDING = 1.3  # the most that padding may multiply a call's work by
_SCORES_A_CALL = 1 << 17  # for each head; few enough to stay in a CPU's cache
_SCORES_A_GPU_CALL = 1 << 22


@dataclass(frozen=True)
class _Part:
    """Queries that lie side by side, and the keys that they see. The queries are the last of the keys' positions."""

    queries: Ints
    keys: Ints

    @property
    def has_ancestors(self) -> bool:
        return len(self.keys) > len(self.queries)

    @property
    def query_positions(self) -> Ints:
        """Where the queries are among the keys."""
        return np.arange(len(self.keys) - len(self.queries), len(self.keys))


class PortableAttention:
    """Pads segments of about one size to the same size, and attends over each such batch in one call."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self._segments, self._device = segments, device
        self._layouts: dict[int | None, _PassLayout] = {}  # by window

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.window not in self._layouts:
            self._layouts[layer.window] = _PassLayout(self._segments, layer.window, self._device)
        layout = self._layouts[layer.window]
        query_counts = [batch.rows * batch.queries for batch in layout.batches]
        key_counts = [batch.rows * batch.keys for batch in layout.batches]
        queries = query.index_select(0, layout.queries).split(query_counts)
        keys = _gather(key, layout.keys).split(key_counts)
        values = _gather(value, layout.keys).split(key_counts)
        outputs = [
            batch.attend(layer.scale, *tensors)
            for batch, *tensors in zip(layout.batches, queries, keys, values, strict=True)
        ]
        return torch.cat(outputs).index_select(0, layout.outputs)


class _PassLayout:
    """The batches of a pass, and the indices that lead into and out of them."""

    def __init__(self, segments: Sequence[Segment], window: int | None, device: torch.device) -> None:
        most_scores = _SCORES_A_CALL if device.type == "cpu" else _SCORES_A_GPU_CALL
        self.batches: list[_PaddedBatch] = []
        queries: list[Ints] = []
        keys: list[Ints] = []
        for parts in _in_batches(_parts(segments, window), most_scores):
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
        self._is_causal = not self._window and not any(part.has_ancestors for part in parts)
        positions = [_padded(part.query_positions, self.queries) for part in parts]
        self._positions = upload(np.stack(positions), device)  # [rows, queries], among the row's keys
        self._masks: dict[tuple[int, int], Tensor] = {}

    def attend(self, scale: float, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Attend over all parts in one call. Takes and returns [rows * padded tokens, heads, dim]."""
        query, key, value = (tensor.unflatten(0, (self.rows, -1)).transpose(1, 2) for tensor in (query, key, value))
        kv_heads = key.shape[1]  # each tensor is now [rows, heads, padded tokens, dim]
        sharing = query.shape[1] // kv_heads  # query heads for each key head
        # torch's fused attention does not use a CPU's bfloat16 instructions, as its matrix products do.
        if query.is_cpu and query.dtype == torch.bfloat16 and self.keys <= _SHORT:
            grouped = query.reshape(self.rows * kv_heads, sharing * self.queries, -1)  # as one key head's queries
            mask = self._mask(query.dtype, kv_heads, sharing).flatten(0, 1)
            output = _by_products(grouped, key.flatten(0, 1).mT, value.flatten(0, 1), mask, scale)
            output = output.view(*query.shape[:3], -1)
        else:
            if query.is_cuda:  # its only fused kernel for float32 needs a key head for each query head
                key, value = key.repeat_interleave(sharing, dim=1), value.repeat_interleave(sharing, dim=1)
            own_mask = None if self._is_causal else self._mask(query.dtype, 1, 1)
            output = scaled_dot_product_attention(
                query, key, value, own_mask, is_causal=self._is_causal, scale=scale, enable_gqa=not query.is_cuda
            )
        return output.transpose(1, 2).flatten(0, 1)

    def _mask(self, dtype: torch.dtype, heads: int, repeats: int) -> Tensor:
        """What to add to the scores: [rows, heads, repeats * queries, keys]. Layers share it."""
        if (heads, repeats) not in self._masks:
            positions = self._positions[:, None, :, None].repeat(1, heads, repeats, 1)
            key_positions = torch.arange(self.keys, device=positions.device)
            is_hidden = key_positions > positions
            if self._window:
                is_hidden |= key_positions <= positions - self._window
            self._masks[heads, repeats] = torch.zeros_like(is_hidden, dtype=dtype).masked_fill_(is_hidden, -torch.inf)
        return self._masks[heads, repeats]


def _parts(segments: Sequence[Segment], window: int | None) -> Iterator[_Part]:
    """Each segment whole or, under a window, in parts with only the keys that they can see."""
    start = 0
    for segment in segments:
        stride = _WINDOW_QUERIES if window else segment.length
        for first in range(0, segment.length, stride):
            end = min(first + stride, segment.length)
            first_key = max(0, segment.first_position + first - window + 1) if window else 0
            yield _Part(np.arange(start + first, start + end), segment.keys[first_key : segment.first_position + end])
        start += segment.length


def _in_batches(parts: Iterator[_Part], most_scores: int) -> Iterator[list[_Part]]:
    """Group parts of about one size."""
    batch: list[_Part] = []
    queries = keys = scores = 0  # the batch's padded sizes, and the scores that it really needs
    for part in sorted(parts, key=lambda part: (part.has_ancestors, len(part.queries), len(part.keys))):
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

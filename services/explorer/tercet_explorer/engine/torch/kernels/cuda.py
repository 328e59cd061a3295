"""Decoding attention in Triton. Nothing in a launch depends on the rows' lengths, so it can be part of a graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tercet.models.attention import AttentionLayer
from tercet_explorer.engine.torch.kernels.interface import LayerCache, Places

_BUSY_PROGRAMS = 256  # enough to fill a large GPU; with fewer rows, each row's positions are split between programs
_MOST_SPLITS = 32
_LEAST_TILE = 16  # what tl.dot needs on each side
_TILE_BYTES = 16384  # of keys in one step of the loop, to fit the shared memory of every GPU
_NO_WINDOW = 1 << 30


def attend(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, places: Places
) -> Tensor:
    """Store each row's new key and value, and attend over the row's slots."""
    query, key, value = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key, value))
    rows = len(query)
    splits = min(_MOST_SPLITS, triton.next_power_of_2(triton.cdiv(_BUSY_PROGRAMS, rows * layer.kv_heads)))
    output = query.new_empty(rows, layer.heads, layer.value_dim)
    log_totals = query.new_empty(rows, layer.heads, splits, dtype=torch.float32)
    parts = output if splits == 1 else log_totals.new_empty(rows, layer.heads, splits, layer.value_dim)
    sizes = constants(layer, query.dtype, splits)
    attend_part[rows, layer.kv_heads, splits](
        *(query, key, value, cache.keys, cache.values, places.table, places.rows, places.positions, parts, log_totals),
        query if layer.sinks is None else layer.sinks,  # not read without them
        *(*query.stride()[:2], *key.stride()[:2], *value.stride()[:2], places.table.stride(0)),
        layer.scale,
        layer.window or _NO_WINDOW,
        **sizes,
    )
    if splits > 1:
        join_parts[(rows * layer.heads,)](parts, log_totals, output, layer.value_dim, sizes["VALUE_TILE"], splits)
    return output


def constants(layer: AttentionLayer, dtype: torch.dtype, splits: int) -> dict[str, float]:
    """The sizes that `attend_part` is compiled for. A tile is a size rounded up to a power of two."""

    def tile(size: int) -> int:
        return max(_LEAST_TILE, int(triton.next_power_of_2(size)))

    sharing = layer.heads // layer.kv_heads
    widest = tile(max(layer.key_dim, layer.value_dim))
    return {
        "KV_HEADS": layer.kv_heads,
        "SHARING": sharing,
        "KEY_DIM": layer.key_dim,
        "VALUE_DIM": layer.value_dim,
        "HEAD_TILE": tile(sharing),
        "KEY_TILE": tile(layer.key_dim),
        "VALUE_TILE": tile(layer.value_dim),
        "BLOCK": min(64, tile(_TILE_BYTES // (widest * dtype.itemsize))),
        "SPLITS": splits,
        "CAP": float(layer.cap or 0),
        "HAS_SINKS": layer.sinks is not None,
    }


@triton.jit  # type: ignore[untyped-decorator]
def capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """CAP * tanh(scores / CAP)."""
    return CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)


@triton.jit  # type: ignore[untyped-decorator]
def attend_part(
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    rows: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    sinks: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    KV_HEADS: tl.constexpr,
    SHARING: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    HEAD_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    CAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    """One token, one key head with the query heads that share it, and one split of the row's earlier positions."""
    token, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    heads = kv_head * SHARING + tl.arange(0, HEAD_TILE)
    key_dims, value_dims = tl.arange(0, KEY_TILE), tl.arange(0, VALUE_TILE)
    is_head = tl.arange(0, HEAD_TILE) < SHARING
    is_key, is_value = key_dims < KEY_DIM, value_dims < VALUE_DIM
    own_table = table + tl.load(rows + token) * table_stride
    position = tl.load(positions + token).to(tl.int32)

    query_places = token * query_stride + heads[:, None] * query_head_stride + key_dims[None, :]
    query = tl.load(queries + query_places, mask=is_head[:, None] & is_key[None, :], other=0.0)
    new_key = tl.load(new_keys + token * key_stride + kv_head * key_head_stride + key_dims, mask=is_key, other=0.0)
    value_places = token * value_stride + kv_head * value_head_stride + value_dims
    new_value = tl.load(new_values + value_places, mask=is_value, other=0.0)

    # The first split stores the new token, and starts its softmax with it. No program reads that slot.
    is_first = split == 0
    if is_first:
        new_entry = tl.load(own_table + position).to(tl.int64) * KV_HEADS + kv_head
        tl.store(keys + new_entry * KEY_DIM + key_dims, new_key, mask=is_key)
        tl.store(values + new_entry * VALUE_DIM + value_dims, new_value, mask=is_value)
    own_scores = tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    if CAP > 0:
        own_scores = capped(own_scores, CAP)
    top = tl.where(is_first, own_scores, -1e30)  # [heads]: the largest score so far
    total = tl.zeros([HEAD_TILE], tl.float32) + tl.where(is_first, 1.0, 0.0)  # of exp(score - top)
    mixed = total[:, None] * new_value.to(tl.float32)[None, :]  # [heads, value dim]
    if HAS_SINKS:  # the first split takes them in too
        own_sinks = tl.load(sinks + heads, mask=is_head, other=0.0).to(tl.float32)
        with_sinks = tl.where(is_first, tl.maximum(top, own_sinks), top)
        faded = tl.exp(top - with_sinks)
        total = total * faded + tl.where(is_first, tl.exp(tl.minimum(own_sinks - with_sinks, 0.0)), 0.0)
        mixed, top = mixed * faded[:, None], with_sinks

    oldest = tl.maximum(position + 1 - window, 0)
    share = tl.cdiv(tl.cdiv(position - oldest, SPLITS), BLOCK) * BLOCK
    for start in range(oldest + split * share, tl.minimum(oldest + (split + 1) * share, position), BLOCK):
        seen = start + tl.arange(0, BLOCK)
        is_seen = seen < position
        entries = tl.load(own_table + seen, mask=is_seen, other=0).to(tl.int64)[:, None] * KV_HEADS + kv_head
        key_mask, value_mask = is_seen[:, None] & is_key[None, :], is_seen[:, None] & is_value[None, :]
        block_keys = tl.load(keys + entries * KEY_DIM + key_dims[None, :], mask=key_mask, other=0.0)
        block_values = tl.load(values + entries * VALUE_DIM + value_dims[None, :], mask=value_mask, other=0.0)
        scores = tl.dot(query, tl.trans(block_keys), input_precision="ieee") * scale
        if CAP > 0:
            scores = capped(scores, CAP)
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        mixed = mixed * fading[:, None] + tl.dot(weights.to(query.dtype), block_values, input_precision="ieee")
        top, total = new_top, total * fading + tl.sum(weights, 1)

    total = tl.maximum(total, 1e-30)  # a split can be empty
    part = (token * KV_HEADS * SHARING + heads) * SPLITS + split
    part_places = part[:, None] * VALUE_DIM + value_dims[None, :]
    tl.store(parts + part_places, mixed / total[:, None], mask=is_head[:, None] & is_value[None, :])
    tl.store(log_totals + part, top + tl.log(total), mask=is_head)


@triton.jit  # type: ignore[untyped-decorator]
def join_parts(
    parts: tl.tensor,
    log_totals: tl.tensor,
    output: tl.tensor,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Average one head's splits, each by its share of the softmax."""
    head, dims = tl.program_id(0), tl.arange(0, VALUE_TILE)
    own_parts = head * SPLITS + tl.arange(0, SPLITS)
    totals = tl.load(log_totals + own_parts)
    weights = tl.exp(totals - tl.max(totals, 0))
    mixed = tl.load(parts + own_parts[:, None] * VALUE_DIM + dims[None, :], mask=dims[None, :] < VALUE_DIM, other=0.0)
    average = tl.sum(mixed * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + head * VALUE_DIM + dims, average, mask=dims < VALUE_DIM)

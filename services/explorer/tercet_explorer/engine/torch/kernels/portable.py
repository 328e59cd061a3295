"""Decoding attention with torch's ordinary calls, for any device. It copies each row's keys out of the cache."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tercet.models.attention import AttentionLayer
from tercet.models.backends.portable import by_scores, needs_scores
from tercet_explorer.engine.torch.kernels.interface import LayerCache, Places

_KEYS_A_CALL = 1 << 16  # bounds the copy


def attend(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, places: Places
) -> Tensor:
    """Store each row's new key and value, and attend over the row's slots."""
    assert places.longest, "this kernel cannot be part of a graph"
    cache.store(places.slots, key, value)
    span = min(places.longest, layer.window or places.longest)
    seen = places.positions[:, None] - torch.arange(span, device=query.device)  # [rows, span], newest first
    slots = places.table[places.rows[:, None], seen.clamp(min=0)]
    # Heads that share a key head go in as its queries, so the keys are read once for all of them.
    grouped = query.unflatten(1, (layer.kv_heads, -1))
    outputs = []
    stride = max(1, _KEYS_A_CALL // span)
    for start in range(0, len(query), stride):
        part = slice(start, start + stride)
        keys, values = cache.keys[slots[part]].transpose(1, 2), cache.values[slots[part]].transpose(1, 2)
        is_visible = seen[part, None, None] >= 0
        if needs_scores(layer):
            outputs.append(by_scores(layer, grouped[part], keys, values, torch.where(is_visible, 0, -torch.inf)))
        else:
            outputs.append(scaled_dot_product_attention(grouped[part], keys, values, is_visible, scale=layer.scale))
    return torch.cat(outputs).flatten(1, 2)

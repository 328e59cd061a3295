"""Attention over a prefix tree in one call to torch's FlashAttention. It needs a 16-bit type, and sm_80 or newer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.models.attention import AttentionLayer
from tercet.models.transfers import upload
from tercet.models.trees import Segment


class FlashAttention:
    """Gathers each segment's keys behind its ancestors'. A causal mask aligns to the last key, so one call does all."""

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        query_counts = [segment.length for segment in segments]
        key_counts = [len(segment.keys) for segment in segments]
        self.keys = upload(np.concatenate([segment.keys for segment in segments]), device)
        query_starts = upload(np.cumsum([0, *query_counts]), device, np.int32)
        key_starts = upload(np.cumsum([0, *key_counts]), device, np.int32)
        # Told of single queries, the kernel takes a short cut that is meant for decoding.
        longest_query = max(2, *query_counts)
        self.bounds = (query_starts, key_starts, longest_query, max(longest_query, *key_counts))

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = _Flash.apply(query.contiguous(), key, value, self, layer)  # type: ignore[no-untyped-call]
        return output


class _Flash(torch.autograd.Function):
    """Gathers the keys again for the backward pass. Kept, a long prompt's would take its room once for each reply."""

    @staticmethod
    def forward(
        context: Any, query: Tensor, key: Tensor, value: Tensor, plan: FlashAttention, layer: AttentionLayer
    ) -> Tensor:
        keys, values = key.index_select(0, plan.keys), value.index_select(0, plan.keys)
        output, log_totals, *random_state, _ = torch.ops.aten._flash_attention_forward(
            query, keys, values, *plan.bounds, dropout_p=0.0, is_causal=True, return_debug_mask=False, **_options(layer)
        )
        context.save_for_backward(query, key, value, output, log_totals, *random_state)
        context.plan, context.layer = plan, layer
        return output  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, output, log_totals, *random_state = context.saved_tensors
        plan = context.plan
        keys, values = key.index_select(0, plan.keys), value.index_select(0, plan.keys)
        inputs = (gradients[0].contiguous(), query, keys, values, output, log_totals)
        dropout, is_causal = 0.0, True
        for_query, for_keys, for_values = torch.ops.aten._flash_attention_backward(
            *inputs, *plan.bounds, dropout, is_causal, *random_state, **_options(context.layer)
        )
        return for_query, _add_up(for_keys, plan.keys, key), _add_up(for_values, plan.keys, value), None, None


def _options(layer: AttentionLayer) -> dict[str, float]:
    if layer.window:
        return {"scale": layer.scale, "window_size_left": layer.window - 1, "window_size_right": 0}
    return {"scale": layer.scale}


def _add_up(gradients: Tensor, places: Tensor, source: Tensor) -> Tensor:
    """The gradient of `source`, from those of its gathered copies. They add up in float32."""
    total = source.new_zeros(source.shape, dtype=torch.float32)
    return total.index_add_(0, places, gradients.float()).to(source.dtype)

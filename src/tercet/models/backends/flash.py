"""Attention over a prefix tree in one call to torch's FlashAttention. It needs a 16-bit type, and sm_80 or newer.

Each direction is an operator of its own, so `torch.compile` makes one graph of a whole layer, attention included.
With a break at attention, a layer is four graphs, and the host cannot launch them as fast as a GPU runs them.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tercet.models.attention import AttentionLayer
from tercet.models.backends.portable import PortableAttention
from tercet.models.transfers import upload
from tercet.models.trees import Segment

_TENSOR_INPUTS = 6  # the forward operator's arguments are this many tensors, and then numbers
_WIDEST_HEAD = 256
_HEAD_MULTIPLE = 8


class FlashAttention:
    """One pass's attention over a prefix tree, with FlashAttention.

    It gathers each segment's keys behind its ancestors'. A causal mask aligns to the last key, so one call does all.
    A layer that the kernel cannot compute gets the portable calls.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        query_counts = [segment.length for segment in segments]
        key_counts = [len(segment.keys) for segment in segments]
        self.places = upload(np.concatenate([segment.keys for segment in segments]), device)
        self.starts = upload(np.cumsum([[0, *query_counts], [0, *key_counts]], axis=1), device, np.int32)
        # Told of single queries, the kernel takes a short cut that is meant for decoding.
        self.most_queries = max(2, *query_counts)
        self.most_keys = max(self.most_queries, *key_counts)
        self._portable = PortableAttention(segments, device)
        blocks = [block for segment in segments for block in segment.blocks]
        self._has_windowed_blocks = any(block.in_windowed_layers for block in blocks)
        self._has_other_blocks = any(not block.in_windowed_layers for block in blocks)

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        has_blocks = self._has_windowed_blocks if layer.window else self._has_other_blocks
        output: Tensor
        if has_blocks or not _fits_kernel(layer):
            output = self._by_portable_calls(layer, query, key, value)
        else:
            plan = (self.places, self.starts, self.most_queries, self.most_keys)
            output, _ = _forward(query.contiguous(), key, value, layer.sinks, *plan, layer.scale, layer.window or 0)
        return output

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _by_portable_calls(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return self._portable(layer, query, key, value)


def _fits_kernel(layer: AttentionLayer) -> bool:
    has_usual_heads = layer.key_dim == layer.value_dim <= _WIDEST_HEAD and layer.key_dim % _HEAD_MULTIPLE == 0
    return has_usual_heads and layer.cap is None


@torch.library.custom_op("tercet::tree_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    places: Tensor,
    starts: Tensor,
    most_queries: int,
    most_keys: int,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the logarithm of each softmax's total: [heads, tokens].

    `places` names each segment's keys in turn. `starts` is [2, segments + 1]: where its queries and its places start.
    """
    keys, values = key.index_select(0, places), value.index_select(0, places)
    bounds = (starts[0], starts[1], most_queries, most_keys)
    output, log_totals, *_ = torch.ops.aten._flash_attention_forward(
        query, keys, values, *bounds, dropout_p=0.0, is_causal=True, return_debug_mask=False, **_options(scale, window)
    )
    if sinks is not None:
        # A sink only adds to the total. Given the new total and output, the kernel's backward pass is right as it is.
        with_sinks = torch.logaddexp(log_totals, sinks.float()[:, None])
        output = (output * (log_totals - with_sinks).exp().T[:, :, None]).to(query.dtype)
        log_totals = with_sinks
    return output.contiguous(), log_totals


@torch.library.custom_op("tercet::tree_attention_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    output: Tensor,
    log_totals: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    places: Tensor,
    starts: Tensor,
    most_queries: int,
    most_keys: int,
    scale: float,
    window: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, the key and the value.

    It gathers the keys again. Kept, a long prompt's would take its room once for each reply.
    """
    keys, values = key.index_select(0, places), value.index_select(0, places)
    inputs = (gradient.contiguous(), query, keys, values, output, log_totals)
    bounds = (starts[0], starts[1], most_queries, most_keys)
    dropout, is_causal = 0.0, True
    unused_random_state = query.new_empty(2, dtype=torch.uint64), query.new_empty((), dtype=torch.uint64)
    for_query, for_keys, for_values = torch.ops.aten._flash_attention_backward(
        *inputs, *bounds, dropout, is_causal, *unused_random_state, **_options(scale, window)
    )
    return for_query.contiguous(), _add_up(for_keys, places, key), _add_up(for_values, places, value)


def _options(scale: float, window: int) -> dict[str, float]:
    """The kernel's keywords for a layer. A `window` of 0 stands for none."""
    if window:
        return {"scale": scale, "window_size_left": window - 1, "window_size_right": 0}
    return {"scale": scale}


def _add_up(gradients: Tensor, places: Tensor, source: Tensor) -> Tensor:
    """The gradient of `source`, from those of its gathered copies. They add up in float32."""
    total = source.new_zeros(source.shape, dtype=torch.float32)
    return total.index_add_(0, places, gradients.float()).to(source.dtype)


@_forward.register_fake
def _shapes_of_forward(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _dim = query.shape
    return query.new_empty(query.shape), query.new_empty((heads, tokens), dtype=torch.float32)


@_backward.register_fake
def _shapes_of_backward(
    gradient: Tensor, output: Tensor, log_totals: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any
) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in (query, key, value))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    attended, log_totals = output
    ctx.save_for_backward(attended, log_totals, *inputs[:_TENSOR_INPUTS])
    ctx.numbers = inputs[_TENSOR_INPUTS:]
    ctx.mark_non_differentiable(log_totals)


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """A gradient for each argument of the forward operator. Only the first four have one."""
    output, log_totals, query, key, value, sinks, *plan = ctx.saved_tensors
    for_query, for_key, for_value = _backward(gradient, output, log_totals, query, key, value, *plan, *ctx.numbers)
    for_sinks = None
    if sinks is not None:
        shares = (sinks.float()[:, None] - log_totals).exp()  # [heads, tokens]: what each sink takes of a softmax
        for_sinks = -(shares.T * (gradient.float() * output).sum(dim=2)).sum(dim=0).to(sinks.dtype)
    return for_query, for_key, for_value, for_sinks, None, None, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_keep_for_backward)

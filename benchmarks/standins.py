"""Stand-ins that let a CPU run the CUDA back end's code, and a counter of what would make a GPU slow."""

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tercet.models.attention import AttentionLayer
from tercet_explorer.engine.torch.kernels import cpu
from tercet_explorer.engine.torch.kernels.interface import LayerCache, Places

# Operators whose result, or whose result's shape, the host must wait for.
_WAITING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select", "is_nonzero", "equal", "_unique2")
_WAITING_METHODS = ("tolist", "numpy", "cpu", "__array__")


def _waits(operator: Any, arguments: Any) -> bool:
    name = operator.__name__.partition(".")[0]
    by_mask = name.startswith("index") and any(
        isinstance(index, Tensor) and index.dtype == torch.bool for index in tree_leaves(arguments[1:2])
    )
    return name in _WAITING_OPERATORS or by_mask


@dataclass
class Counts:
    operators: Counter[str] = field(default_factory=Counter)
    waits: int = 0


@contextmanager
def counting() -> Iterator[Counts]:
    """Count torch's operator calls, and the times that the host reads a tensor."""
    counts = Counts()

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts.operators[operator.__name__.partition(".")[0]] += 1
            counts.waits += _waits(operator, args)
            return operator(*args, **(kwargs or {}))

    class Methods(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts.waits += getattr(function, "__name__", "") in _WAITING_METHODS
            return function(*args, **(kwargs or {}))

    with Operators(), Methods():  # type: ignore[no-untyped-call]
        yield counts


class _Tape(TorchDispatchMode):
    """Notes each operator call with the very tensors that it read and wrote."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[tuple[Callable[[], Any], list[Any]]] = []

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _waits(operator, args) or operator is torch.ops.aten.lift_fresh.default:
            raise RuntimeError(f"a graph cannot hold {operator}, which needs the host")
        call = functools.partial(operator, *args, **(kwargs or {}))
        result = call()
        if not operator.is_view:
            self.calls.append((call, tree_leaves(result)))
        return result

    def play(self) -> None:
        for call, recorded in self.calls:
            for place, result in zip(recorded, tree_leaves(call()), strict=True):
                if isinstance(place, Tensor):
                    place.copy_(result)


def record_on_cpu(work: Callable[[], list[Tensor]]) -> tuple[Callable[[], None], list[Tensor]]:
    """In place of a CUDA graph: a replay runs no Python of the work's, only its operators on the same memory."""
    with _Tape() as tape, counting() as counts:
        outputs = work()
    if counts.waits:
        raise RuntimeError("a graph cannot wait for the device")
    return tape.play, outputs


@torch.library.custom_op("standin::decode", mutates_args=("keys", "values"))
def _decode(
    inputs: list[Tensor], keys: Tensor, values: Tensor, places: list[Tensor], scale: float, window: int, cap: float
) -> Tensor:
    query, key, value, *sinks = inputs
    sizes = (query.shape[1], key.shape[1], key.shape[2], value.shape[2])
    layer = AttentionLayer(0, *sizes, scale, window or None, cap or None, *sinks)
    table, rows, positions, slots = places
    return cpu.attend(layer, query, key, value, LayerCache(keys, values), Places(table, rows, positions, slots, None))


def kernel(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, places: Places
) -> Tensor:
    """In place of the Triton kernel: the C kernel as one operator, which a recording can hold."""
    tensors = [places.table, places.rows, places.positions, places.slots]
    inputs = [query, key, value] if layer.sinks is None else [query, key, value, layer.sinks]
    output: Tensor = _decode(inputs, cache.keys, cache.values, tensors, layer.scale, layer.window or 0, layer.cap or 0)
    return output


@functools.cache
def install_flash() -> torch.library.Library:
    """Give torch's two FlashAttention operators a CPU version, which follows their documented rules in float64."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    return library


def _sequences(query: Tensor, key: Tensor, bounds: Any, options: Any) -> Iterator[tuple[slice, slice, Tensor]]:
    """Each sequence's queries and keys, and its scores: [heads, queries, keys]."""
    query_starts, key_starts, most_queries, most_keys, dropout, is_causal = bounds[:6]
    assert query_starts.dtype == key_starts.dtype == torch.int32 and is_causal and not dropout
    spans = zip(itertools.pairwise(query_starts.tolist()), itertools.pairwise(key_starts.tolist()), strict=True)
    for query_span, key_span in spans:
        queries, keys = slice(*query_span), slice(*key_span)
        query_count, key_count = len(query[queries]), len(key[keys])
        assert query_count <= most_queries and key_count <= most_keys
        scores = torch.einsum("qhd,khd->hqk", query[queries].double(), _for_each_head(key[keys], query))
        behind = torch.arange(key_count - query_count, key_count)[:, None] - torch.arange(key_count)
        is_hidden = (behind < 0) | (behind > options.get("window_size_left", key_count))
        yield queries, keys, (scores * options["scale"]).masked_fill(is_hidden, -torch.inf)


def _for_each_head(tensor: Tensor, query: Tensor) -> Tensor:
    return tensor.double().repeat_interleave(query.shape[1] // tensor.shape[1], dim=1)


def _flash_forward(query: Tensor, key: Tensor, value: Tensor, *bounds: Any, **options: Any) -> tuple[Tensor, ...]:
    output = torch.empty_like(query)
    log_totals = torch.empty(query.shape[1], len(query))
    for queries, keys, scores in _sequences(query, key, bounds, options):
        output[queries] = torch.einsum("hqk,khd->qhd", scores.softmax(dim=2), _for_each_head(value[keys], query))
        log_totals[:, queries] = scores.logsumexp(dim=2)
    return output, log_totals, *(torch.empty(0) for _ in range(3))


def _flash_backward(
    gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any
) -> tuple[Tensor, ...]:
    def for_key_heads(tensor: Tensor) -> Tensor:
        return tensor.reshape(len(tensor), key.shape[1], -1, tensor.shape[2]).sum(dim=2)

    for_query, for_key, for_value = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
    output, log_totals, *bounds = others
    for queries, keys, scores in _sequences(query, key, bounds, options):
        # As the kernel does, it takes the softmax's total and the output from the forward pass.
        weights = (scores - log_totals[:, queries, None]).exp()
        own = gradient[queries].double()
        mean_slopes = (own * output[queries]).sum(dim=2).T[:, :, None]
        for_weights = torch.einsum("qhd,khd->hqk", own, _for_each_head(value[keys], query))
        for_scores = weights * (for_weights - mean_slopes) * options["scale"]
        for_query[queries] = torch.einsum("hqk,khd->qhd", for_scores, _for_each_head(key[keys], query))
        for_key[keys] = for_key_heads(torch.einsum("hqk,qhd->khd", for_scores, query[queries].double()))
        for_value[keys] = for_key_heads(torch.einsum("hqk,qhd->khd", weights, own))
    return for_query, for_key, for_value

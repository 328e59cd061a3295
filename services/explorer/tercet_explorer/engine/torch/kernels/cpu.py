"""Decoding attention in C, compiled for this CPU and this model when it is first needed.

With a few queries for each key, torch's own kernels spend most of their time getting started.
"""

import ctypes
import functools
import logging
import math
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from tercet.models.attention import AttentionLayer
from tercet_explorer.engine.torch.kernels import c_library
from tercet_explorer.engine.torch.kernels.interface import LayerCache, Places

log = logging.getLogger(__name__)

_NO_WINDOW = 1 << 30


def is_available(layers: Iterable[AttentionLayer], dtype: torch.dtype) -> bool:
    """Compile the kernel for these layers, and say whether that worked."""
    try:
        for layer in layers:
            _compiled(*_sizes(layer, dtype))
    except (OSError, subprocess.SubprocessError) as error:
        log.info("Sampling is slower without a C compiler that has OpenMP: %s", error)
        return False
    return True


def attend(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, places: Places
) -> Tensor:
    """Store each row's new key and value, and attend over the row's slots."""
    dtype = cache.keys.dtype
    inputs = [tensor.to(dtype).contiguous() for tensor in (query, key, value)]
    output = inputs[0].new_empty(len(query), layer.heads, layer.value_dim)
    tensors = (*inputs, output, cache.keys, cache.values, places.table, places.rows, places.positions)
    sinks = None if layer.sinks is None else layer.sinks.float()
    _compiled(*_sizes(layer, dtype))(
        *(tensor.data_ptr() for tensor in tensors),
        None if sinks is None else sinks.data_ptr(),
        places.table.shape[1],
        len(query),
        layer.window or _NO_WINDOW,
        layer.scale,
        layer.cap or 0,
        torch.get_num_threads(),
    )
    return output


def _sizes(layer: AttentionLayer, dtype: torch.dtype) -> tuple[bool, int, int, int, int]:
    return dtype == torch.bfloat16, layer.key_dim, layer.value_dim, layer.kv_heads, layer.heads // layer.kv_heads


@functools.cache
def _compiled(bfloat16: bool, key_dim: int, value_dim: int, kv_heads: int, sharing: int) -> Callable[..., None]:
    """The C function `attend`, built for these sizes."""
    register = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # numbers in a vector register
    sizes = {
        "BFLOAT16": int(bfloat16),
        "KEY_DIM": key_dim,
        "VALUE_DIM": value_dim,
        "KV_HEADS": kv_heads,
        "SHARING": sharing,
        "LANES": math.gcd(key_dim, value_dim, register),
    }
    library = c_library.build(Path(__file__).with_suffix(".c"), sizes)
    function = ctypes.CDLL(str(library)).attend
    # As cpu.c declares them: ten tensors, three sizes, the scale, the cap and the number of threads.
    function.argtypes = [*[ctypes.c_void_p] * 10, *[ctypes.c_int64] * 3, *[ctypes.c_float] * 2, ctypes.c_int64]
    return function

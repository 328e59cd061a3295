"""Decoding attention in C, compiled for this CPU and this model when it is first needed.

With a few queries for each key, torch's own kernels spend most of their time getting started.
"""

import ctypes
import functools
import logging
import math
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from tercet import scratch
from tercet.models.attention import AttentionLayer
from tercet_explorer.engine.torch.kernels.interface import LayerCache, Places

log = logging.getLogger(__name__)

_NO_WINDOW = 1 << 30
_COMPILE_TIMEOUT_S = 120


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
    _compiled(*_sizes(layer, dtype))(
        *(tensor.data_ptr() for tensor in tensors),
        places.table.shape[1],
        len(query),
        layer.window or _NO_WINDOW,
        layer.scale,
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
    library = _library([f"-D{name}={size}" for name, size in sizes.items()])
    function = ctypes.CDLL(str(library)).attend
    # As cpu.c declares them: nine tensors, three sizes, the scale and the number of threads.
    function.argtypes = [*[ctypes.c_void_p] * 9, *[ctypes.c_int64] * 3, ctypes.c_float, ctypes.c_int64]
    return function


def _library(sizes: list[str]) -> Path:
    """Build the kernel's shared library, unless the user's cache has one for this source, these flags and this CPU."""
    compiler, source = os.environ.get("CC", "cc").split(), Path(__file__).with_suffix(".c")
    flags = [*sizes, "-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-fPIC"]
    if platform.machine() == "x86_64":
        flags.append("-mprefer-vector-width=512")
    # Where torch is too old to describe the CPU, the host's name stands for it.
    cpu: object = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else platform.node()
    name = xxhash.xxh3_128_hexdigest(repr([source.read_text(), compiler, flags, cpu]).encode())
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tercet"
        if (cache / f"{name}.so").is_file():
            return cache / f"{name}.so"
        cache.mkdir(parents=True, exist_ok=True)
        building = tempfile.TemporaryDirectory(dir=cache)
    except (OSError, RuntimeError):  # no home, or one that cannot be written
        cache = scratch.folder()
        building = tempfile.TemporaryDirectory(dir=cache)
    with building as folder:
        # Linked without OpenMP's library, so that it finds torch's, and uses the same threads.
        for arguments in ([*flags, "-c", str(source), "-o", "kernel.o"], ["-shared", "kernel.o", "-o", "kernel.so"]):
            command = [*compiler, *arguments]
            subprocess.run(command, cwd=folder, check=True, capture_output=True, timeout=_COMPILE_TIMEOUT_S)
        return (Path(folder) / "kernel.so").replace(cache / f"{name}.so")

"""Decoding attention in C, compiled for this CPU and this model when it is first needed.

With a few queries for each key, torch's own kernels spend most of their time getting started.
"""

import ctypes
import functools
import logging
import os
import platform
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from tercet import scratch

log = logging.getLogger(__name__)

BLOCK = 64  # as in kernel.c

# (query, key, value, the table that kernel.c describes, own keys and values, prompts' keys and values, scale)
Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, list[Tensor], list[Tensor], float], Tensor]


def kernel_for(query: Tensor, key: Tensor, value: Tensor) -> Kernel | None:
    """For an attention layer with such inputs. None if torch has to do it."""
    if not query.is_cpu or key.shape != value.shape or not query.dtype == key.dtype == value.dtype:
        return None
    if query.dtype not in (torch.float32, torch.bfloat16):
        return None
    return _compile(query.dtype == torch.bfloat16, key.shape[3], key.shape[1], query.shape[1] // key.shape[1])


@functools.cache
def _compile(bfloat16: bool, dim: int, kv_heads: int, sharing: int) -> Kernel | None:
    sizes = [f"-DBFLOAT16={bfloat16:d}", f"-DDIM={dim}", f"-DKV_HEADS={kv_heads}", f"-DSHARING={sharing}"]
    try:
        attend = ctypes.CDLL(str(_library(sizes))).attend
    except (OSError, subprocess.SubprocessError) as error:
        log.info("Sampling is slower without a C compiler that has OpenMP: %s", error)
        return None
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    attend.argtypes = [*[pointer] * 7, number, pointer, pointer, number, number, ctypes.c_float, number]

    def call(
        query: Tensor, key: Tensor, value: Tensor, table: Tensor, own: list[Tensor], prompts: list[Tensor], scale: float
    ) -> Tensor:
        inputs = [each.transpose(1, 2).contiguous() for each in (query, key, value)]
        output = torch.empty_like(inputs[0])
        attend(
            *(each.data_ptr() for each in (*inputs, output, table)),
            *(
                part
                for keys, values in (own, prompts)
                for part in (keys.data_ptr(), values.data_ptr(), values.shape[2])
            ),
            *(len(table), scale, torch.get_num_threads()),
        )
        return output

    return call


def _library(sizes: list[str]) -> Path:
    """Kept in the user's cache, under a name that covers the source, the flags and the CPU."""
    compiler, source = os.environ.get("CC", "cc").split(), Path(__file__).with_suffix(".c")
    flags = [*sizes, "-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-fPIC"]
    flags += ["-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []
    cpu: object = getattr(torch.cpu, "get_capabilities", platform.node)()
    name = xxhash.xxh3_128_hexdigest(repr([source.read_text(), compiler, flags, cpu]).encode())
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tercet"
        if (cache / f"{name}.so").is_file():
            return cache / f"{name}.so"
        cache.mkdir(parents=True, exist_ok=True)
        building = tempfile.TemporaryDirectory(dir=cache)
    except (OSError, RuntimeError):  # no home, or one that cannot be written
        building = tempfile.TemporaryDirectory(dir=(cache := scratch.folder()))
    with building as folder:
        # Linked without OpenMP's library, so that it finds torch's, and uses the same threads.
        for arguments in ([*flags, "-c", str(source), "-o", "kernel.o"], ["-shared", "kernel.o", "-o", "kernel.so"]):
            subprocess.run([*compiler, *arguments], cwd=folder, check=True, capture_output=True, timeout=120)
        return (Path(folder) / "kernel.so").replace(cache / f"{name}.so")

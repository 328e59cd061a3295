"""Build a kernel's C source for this CPU, and keep the result in the user's cache."""

import os
import platform
import subprocess
import tempfile
from pathlib import Path

import torch
import xxhash

from tercet import scratch

_COMPILE_TIMEOUT_S = 120


def build(source: Path, sizes: dict[str, int]) -> Path:
    """Build a shared library with these sizes defined, unless the cache has one for them, the source and this CPU."""
    compiler = os.environ.get("CC", "cc").split()
    flags = [f"-D{name}={size}" for name, size in sizes.items()]
    flags += ["-O3", "-march=native", "-fno-trapping-math", "-fopenmp", "-fPIC"]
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

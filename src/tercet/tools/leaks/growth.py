"""Repeat a call, and find what keeps growing."""

import ctypes
import gc
import statistics
import sys
import sysconfig
import tracemalloc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import psutil

MemoryKind = Literal["python", "tensors", "cuda", "resident"]
Site = tuple[MemoryKind, str | None, int | None]  # with a file and a line

LOOKS = 4  # in each run of repetitions
LONGER = 4  # the confirming run's length, as a multiple of the first
_FRAMES = 8
# Less, for each call, is noise. Resident memory moves in pages, and as the allocator pleases.
_LEAST_BYTES: dict[MemoryKind, int] = {"python": 8, "tensors": 1, "cuda": 256, "resident": 64 << 10}
_LEAST_TOTAL = 400
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<")


@dataclass(frozen=True)
class Suspect:
    """Memory that grows with every call."""

    kind: MemoryKind
    file: str | None  # None for memory that no Python line can be blamed for
    line: int | None
    bytes_per_call: float


def find_suspects(call: Callable[[int], object], repeats: int) -> list[Suspect]:
    """Repeat a call, and return what keeps growing, largest first. `call` gets the repetition's number.

    A line is also blamed for what it has libraries allocate.
    """
    warm_up = range(max(4, repeats // 4))
    first_run = range(warm_up.stop, warm_up.stop + repeats)
    # A cache that is bounded fills up meanwhile, so only the end of the longer run counts.
    unwatched = range(first_run.stop, first_run.stop + (LONGER - 1) * repeats)
    last_run = range(unwatched.stop, unwatched.stop + repeats)
    for number in warm_up:
        call(number)
    with _tracing():
        first_slopes = _slopes(call, first_run)
        if not first_slopes:
            return []
        for number in unwatched:
            call(number)
        last_slopes = _slopes(call, last_run)

    suspects = [Suspect(*site, slope) for site, slope in last_slopes.items() if _goes_on(site, slope, first_slopes)]
    explained = sum(suspect.bytes_per_call for suspect in suspects if suspect.kind != "resident")
    # Resident memory counts only where the other suspects do not account for it.
    suspects = [suspect for suspect in suspects if suspect.kind != "resident" or suspect.bytes_per_call > 2 * explained]
    return sorted(suspects, key=lambda suspect: suspect.bytes_per_call, reverse=True)


@contextmanager
def _tracing() -> Iterator[None]:
    gc.collect()
    gc.freeze()  # so that each look goes over new objects only
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start(_FRAMES)
    try:
        yield
    finally:
        gc.unfreeze()
        if not was_tracing:
            tracemalloc.stop()


def _goes_on(site: Site, last_slope: float, first_slopes: dict[Site, float]) -> bool:
    """Whether growth that was seen at the end is more than the tail of what was seen at first."""
    if site in first_slopes:
        return last_slope > first_slopes[site] / 4
    # A list grows in leaps, which the first run may have missed. Resident memory is too restless for that benefit.
    kind, _, _ = site
    return kind != "resident"


def _slopes(call: Callable[[int], object], numbers: range) -> dict[Site, float]:
    """The bytes that each call adds, for the sites that grew between every two looks."""
    calls_done = [len(numbers) * look // LOOKS for look in range(LOOKS + 1)]
    looks = [_look()]
    for start, end in pairwise(calls_done):
        for number in numbers[start:end]:
            call(number)
        looks.append(_look())
    slopes = {}
    for site in looks[-1]:
        kind, _, _ = site
        sizes = [look[site] for look in looks]
        slope = statistics.linear_regression(calls_done, sizes).slope
        adds_up = kind == "tensors" or slope * len(numbers) >= _LEAST_TOTAL
        always_grew = all(before < after for before, after in pairwise(sizes))
        if slope >= _LEAST_BYTES[kind] and adds_up and always_grew:
            slopes[site] = slope
    return slopes


def _look() -> Counter[Site]:
    """The bytes that are in use now."""
    gc.collect()
    sys._clear_type_cache()  # it keeps the names of thousands of lookups alive
    sizes = Counter[Site]()
    sizes["resident", None, None] = psutil.Process().memory_info().rss - tracemalloc.get_tracemalloc_memory()
    if torch := sys.modules.get("torch"):
        by_storage = {
            value.untyped_storage().data_ptr(): value
            for value in gc.get_objects()
            if type(value) in (torch.Tensor, torch.nn.Parameter) and not value.is_sparse
        }
        for tensor in by_storage.values():
            file, line = _blame(_origin(tensor))
            sizes["tensors", file, line] += tensor.untyped_storage().nbytes()
        if torch.cuda.is_initialized():
            sizes["cuda", None, None] = torch.cuda.memory_allocated()
    for statistic in tracemalloc.take_snapshot().statistics("traceback"):
        file, line = _blame(statistic.traceback)
        if file != __file__:
            sizes["python", file, line] += statistic.size
    return sizes


def _origin(value: object) -> tracemalloc.Traceback | None:
    """Where an object was made."""
    if sys.version_info >= (3, 12):
        return tracemalloc.get_object_traceback(value)
    # Python 3.11 looks at the wrong address for instances of classes: their memory starts with a longer header.
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_uint, ctypes.c_size_t)
    start = id(value) - (sys.getsizeof(value) - value.__sizeof__())
    frames = signature(("_PyTraceMalloc_GetTraceback", ctypes.pythonapi))(0, start)
    return tracemalloc.Traceback(frames) if frames else None


def _blame(traceback: tracemalloc.Traceback | None) -> tuple[str | None, int | None]:
    """The innermost frame that is not a library's; or else the innermost."""
    frames = list(reversed(traceback or ()))
    if not frames:
        return None, None
    own_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    blamed = own_frames[0] if own_frames else frames[0]
    return blamed.filename, blamed.lineno

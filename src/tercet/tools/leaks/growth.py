"""Repeat a call, and find what keeps growing."""

import ctypes
import gc
import math
import statistics
import sys
import sysconfig
import tracemalloc
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import psutil

Kind = Literal["python", "tensors", "cuda", "resident"]
Place = tuple[Kind, str | None, int | None]

LOOKS = 4  # in each run of repetitions
LONGER = 4  # the confirming run's length, as a multiple of the first
_FRAMES = 8
# Less, for each call, is noise. Resident memory moves in pages, and as the allocator pleases.
_LEAST_BYTES: dict[Kind, int] = {"python": 8, "tensors": 1, "cuda": 256, "resident": 64 << 10}
_LEAST_TOTAL = 400
_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, "<")


@dataclass(frozen=True)
class Suspect:
    kind: Kind
    file: str | None  # None for memory that no Python line can be blamed for
    line: int | None
    bytes_per_call: float


def find_suspects(call: Callable[[int], object], repeats: int) -> list[Suspect]:
    """`call` gets the repetition's number. A line is also blamed for what it has libraries allocate."""
    for number in range(warm_up := max(4, repeats // 4)):
        call(number)
    gc.collect()
    gc.freeze()  # so that each look goes over new objects only
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start(_FRAMES)
    try:
        if not (first := _slopes(call, range(warm_up, end := warm_up + repeats))):
            return []
        # A cache that is bounded fills up meanwhile, so only the end of the longer run counts.
        for number in range(end, end := end + (LONGER - 1) * repeats):
            call(number)
        confirmed = _slopes(call, range(end, end + repeats))
    finally:
        gc.unfreeze()
        if not was_tracing:
            tracemalloc.stop()
    # A list grows in leaps, which the first run may have missed. Resident memory is too restless for that benefit.
    first = {place: 0.0 for place in confirmed if place[0] != "resident"} | first
    suspects = [Suspect(*place, slope) for place, slope in confirmed.items() if slope > first.get(place, math.inf) / 4]
    explained = sum(each.bytes_per_call for each in suspects if each.kind != "resident")
    suspects = [each for each in suspects if each.kind != "resident" or each.bytes_per_call > 2 * explained]
    return sorted(suspects, key=lambda each: -each.bytes_per_call)


def _slopes(call: Callable[[int], object], numbers: range) -> dict[Place, float]:
    """Bytes for each call, of the places that grew between every two looks."""
    done = [len(numbers) * look // LOOKS for look in range(LOOKS + 1)]
    looks = [_look()]
    for start, end in pairwise(done):
        for number in numbers[start:end]:
            call(number)
        looks.append(_look())
    slopes = {}
    for place in looks[-1]:
        sizes = [look[place] for look in looks]
        slope = statistics.linear_regression(done, sizes).slope
        is_enough = slope >= _LEAST_BYTES[place[0]] and (place[0] == "tensors" or slope * len(numbers) >= _LEAST_TOTAL)
        if is_enough and all(before < after for before, after in pairwise(sizes)):
            slopes[place] = slope
    return slopes


def _look() -> Counter[Place]:
    gc.collect()
    sys._clear_type_cache()  # it keeps the names of thousands of lookups alive
    sizes = Counter[Place]()
    sizes["resident", None, None] = psutil.Process().memory_info().rss - tracemalloc.get_tracemalloc_memory()
    if torch := sys.modules.get("torch"):
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        for tensor in {each.untyped_storage().data_ptr(): each for each in tensors if not each.is_sparse}.values():
            sizes["tensors", *_blame(_origin(tensor))] += tensor.untyped_storage().nbytes()
        if torch.cuda.is_initialized():
            sizes["cuda", None, None] = torch.cuda.memory_allocated()
    for each in tracemalloc.take_snapshot().statistics("traceback"):
        if (blamed := _blame(each.traceback))[0] != __file__:
            sizes["python", *blamed] += each.size
    return sizes


def _origin(value: object) -> tracemalloc.Traceback | None:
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
    own = (each for each in frames if not each.filename.startswith(_LIBRARIES))
    frame = next(own, frames[0] if frames else None)
    return (frame.filename, frame.lineno) if frame else (None, None)

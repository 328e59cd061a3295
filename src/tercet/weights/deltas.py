"""A folder of weights as its difference from another. It works on the files' bytes, so it is lossless for any model.

Each file becomes one zstd stream. For each block of 16-bit words, that has a bit for each word, set where the word
changed, and then what to add to the changed ones: the low bytes, then the high ones.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from tercet.errors import TercetError
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders

FORMAT = 1
DESCRIPTION = "delta.json"
_BLOCK_BYTES = 1 << 20


def is_possible(base: Path, target: Path) -> bool:
    """Whether a delta can lead from one folder to the other, which needs files of the same names and sizes."""
    try:
        return folders.sizes(base) == folders.sizes(target)
    except (OSError, folders.DamagedError):  # the base has been deleted
        return False


def write(base: Path, target: Path, out: Path, published_base: Snapshot) -> None:
    """Write the delta from `base` to `target` into `out`. Check `is_possible` first.

    `base` is the whole folder of the version `published_base`.
    """
    checksums = folders.checksums(target)
    for number, name in enumerate(checksums):
        with zstandard.ZstdCompressor(level=1).stream_writer((out / f"{number}.zst").open("wb")) as stream:
            for old, new in zip(_blocks(base / name), _blocks(target / name), strict=True):
                _write_changes(stream, old, new)
    origin = {"step": published_base.step, "folder": published_base.folder, "checksum": published_base.checksum}
    (out / DESCRIPTION).write_text(json.dumps({"format": FORMAT, "base": origin, "xxh3_128": checksums}, indent=1))


def base_of(delta: Path) -> Snapshot:
    """The version that a delta is to be applied to."""
    return Snapshot(**_description(delta)["base"])


def rebuild(base: Path, deltas: Sequence[Path], out: Path) -> None:
    """Apply deltas to `base`, oldest first and in one pass, and write the whole folder to `out`.

    `out` is scratch, so it is checksummed but not synced.
    """
    expected = _description(deltas[-1])["xxh3_128"]
    with folders.writing(out, durable=False) as folder:
        for number, name in enumerate(expected):
            with ExitStack() as stack:
                file = stack.enter_context((folder / folders.checked_name(name)).open("wb"))
                streams = [stack.enter_context(zstandard.open(delta / f"{number}.zst")) for delta in deltas]
                for words in _blocks(base / name):
                    for stream in streams:
                        _apply_changes(stream, words)
                    file.write(words.data)
                file.truncate((base / name).stat().st_size)  # without the padding of an odd length
    if folders.checksums(out) != expected:
        raise folders.DamagedError(f"{deltas[-1]} is damaged: the weights rebuilt from it have the wrong checksum")


def _write_changes(stream: Any, old: NDArray[np.uint16], new: NDArray[np.uint16]) -> None:
    """Encode one block."""
    changed = old != new
    places = np.flatnonzero(changed)
    differences = new[places] - old[places]  # they wrap around, and so does adding them back
    low_and_high = differences.view("u1").reshape(-1, 2).T  # [2, changed words]
    stream.write(np.packbits(changed).tobytes())
    stream.write(low_and_high.tobytes())


def _apply_changes(stream: Any, words: NDArray[np.uint16]) -> None:
    """Decode one block, and change `words` in place."""
    bits = _read(stream, math.ceil(len(words) / 8))
    changed = np.unpackbits(bits, count=len(words))
    places = np.flatnonzero(changed.view(bool))
    low, high = _read(stream, 2 * len(places)).reshape(2, -1)
    words[places] += low | (high.astype("<u2") << 8)


def _description(delta: Path) -> dict[str, Any]:
    description: dict[str, Any] = json.loads((delta / DESCRIPTION).read_text())
    if description["format"] != FORMAT:
        raise TercetError(f"{delta} has format {description['format']}, which needs a newer Tercet.")
    return description


def _blocks(path: Path) -> Iterator[NDArray[np.uint16]]:
    """Read a file as blocks of 16-bit words, each into the same memory. A last odd byte is padded with 0."""
    block = np.empty(_BLOCK_BYTES, "u1")
    with path.open("rb") as file:
        while size := file.readinto(block.data):
            block[size : size + 1] = 0
            yield block[: size + size % 2].view("<u2")


def _read(stream: Any, size: int) -> NDArray[np.uint8]:
    return np.frombuffer(stream.read(size), "u1")

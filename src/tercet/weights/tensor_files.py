"""Safetensors files that are filled a tensor at a time, or mapped once and used for many versions.

The safetensors library writes only a whole file from tensors that are all in memory, so the header is made here.
"""

import json
import logging
import math
import mmap
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

log = logging.getLogger(__name__)

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8  # a file starts with the length of its header
_ALIGNMENT = 64


@dataclass(frozen=True)
class TensorPlace:
    """Where a tensor lies in its file."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize


class Layout:
    """A file's header, and where it says that each tensor lies."""

    def __init__(self, header: bytes) -> None:
        self.header = header
        entries = json.loads(header[_LENGTH_BYTES:])
        entries.pop("__metadata__", None)
        self.places = {
            name: TensorPlace(_DTYPES[entry["dtype"]], tuple(entry["shape"]), len(header) + entry["data_offsets"][0])
            for name, entry in entries.items()
        }
        self.size = max(place.end for place in self.places.values())

    @classmethod
    def for_tensors(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        """Lay out tensors of these shapes and types. Wider types come first, which keeps every tensor aligned."""
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        start = 0
        for name in sorted(tensors, key=lambda name: (-tensors[name].dtype.itemsize, name)):
            tensor = tensors[name]
            offsets = [start, start + tensor.nbytes]
            entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
            start += tensor.nbytes
        text = json.dumps(entries, separators=(",", ":")).encode()
        padding = -(_LENGTH_BYTES + len(text)) % _ALIGNMENT
        text += b" " * padding
        return cls(len(text).to_bytes(_LENGTH_BYTES, "little") + text)

    @classmethod
    def of_file(cls, file: BinaryIO) -> "Layout":
        """Read the layout from the start of an open file."""
        length = file.read(_LENGTH_BYTES)
        return cls(length + file.read(int.from_bytes(length, "little")))

    def create(self, path: Path, *, reserve: bool = False) -> None:
        """Make the file, with zeros for its tensors.

        With `reserve`, a full file system raises here. Otherwise it would kill whoever writes to a mapping of the file.
        """
        with path.open("wb") as file:
            file.write(self.header)
            file.truncate(self.size)
            if reserve:
                os.posix_fallocate(file.fileno(), 0, self.size)

    def write(self, path: Path, name: str, tensor: Tensor) -> None:
        """Put one tensor in a file that `create` has made."""
        place = self.places[name]
        on_host = tensor.to("cpu", place.dtype).contiguous()
        with path.open("r+b") as file:
            file.seek(place.start)
            file.write(on_host.reshape(-1).view(torch.uint8).numpy().data)


class MappedFile:
    """A file's tensors, as views of its pages. For a GPU the pages are pinned, which makes copies six times faster."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self.path = path
        with path.open("r+b") as file:
            layout = Layout.of_file(file)
            self._status = os.fstat(file.fileno())
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)  # one call, in place of a fault for each page
            self._bytes = torch.frombuffer(mmap.mmap(file.fileno(), layout.size, flags), dtype=torch.uint8)
        self._is_pinned = device.type == "cuda" and _pin(self._bytes, device)
        self.tensors = {
            name: self._bytes[place.start : place.end].view(place.dtype).view(place.shape)
            for name, place in layout.places.items()
        }

    def is_current(self) -> bool:
        """Whether the path still names the file that was mapped, at its full size."""
        try:
            now = self.path.stat()
        except OSError:
            return False
        return os.path.samestat(now, self._status) and now.st_size == self._status.st_size

    def close(self) -> None:
        """Unpin the pages. The mapping goes with the last of its tensors."""
        if self._is_pinned:
            torch.cuda.cudart().cudaHostUnregister(self._bytes.data_ptr())
            self._is_pinned = False


class MappedFiles:
    """Maps each file once. A file that was deleted is let go, or its memory would stay in use."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._files: dict[Path, MappedFile] = {}

    def tensors_in(self, folder: Path) -> dict[str, Tensor]:
        """All tensors in a folder's safetensors files, as views of their mappings."""
        self.forget_deleted()
        tensors: dict[str, Tensor] = {}
        for path in folder.glob("*.safetensors"):
            if path not in self._files:
                self._files[path] = MappedFile(path, self._device)
            tensors |= self._files[path].tensors
        return tensors

    def forget_deleted(self) -> None:
        """Let go of the files that have been deleted, replaced or cut short."""
        for path, file in list(self._files.items()):
            if not file.is_current():
                self._files.pop(path).close()


def _pin(memory: Tensor, device: torch.device) -> bool:
    """Have CUDA pin some memory of the host. Returns whether it did."""
    error_code = int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    if error_code:
        log.warning("CUDA cannot pin shared memory (error %d), so weights move more slowly.", error_code)
        with suppress(RuntimeError):  # CUDA reports the error once more, at the next kernel
            torch.ones(1, device=device)
    return error_code == 0

"""Read published files for explorers on other hosts."""

import functools
import re
from pathlib import Path

from tercet import run_folder
from tercet.config import Config
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders, shared_memory
from tercet.weights.roads import SharedMemoryRoad, VersionGoneError

_PUBLISHED = re.compile(rf"{run_folder.TOKENIZER}|{run_folder.VERSIONS}/step-\d+\.epoch-\d+(\.\w+)?")


def read_published(config: Config, name: str, file: str, offset: int, size: int) -> bytes:
    """Read part of a file of a version or of the tokenizer. Raises LookupError for anything else."""
    try:
        if not _PUBLISHED.fullmatch(name):
            raise FileNotFoundError
        on_disk = config.run_dir / name
        root = shared_memory.root(config)
        if on_disk.is_dir() or not root:
            return _read_part(on_disk, file, offset, size)
        # No check is needed here: the explorer compares what it gets with the manifest.
        road = SharedMemoryRoad(root, config.run_dir, checks_first=False)
        with road.open(Snapshot(folder=name)) as slot_folder:
            if file == folders.MANIFEST:
                return _manifest_of_slot(slot_folder, name)[offset : offset + size]
            return _read_part(slot_folder, file, offset, size)
    except (OSError, ValueError, folders.DamagedError, VersionGoneError):
        raise LookupError(f"{name!r:.200} has no published file {file!r:.200}") from None


def _read_part(folder: Path, file: str, offset: int, size: int) -> bytes:
    """Read from a file that is in the folder or listed in its manifest. So a name cannot lead out of the folder."""
    in_folder = {path.name for path in folder.iterdir()}
    if file not in in_folder and file not in folders.checksums(folder):
        raise FileNotFoundError
    with (folder / file).open("rb") as source:
        source.seek(offset)
        return source.read(size)


@functools.lru_cache(maxsize=16)
def _manifest_of_slot(folder: Path, version: str) -> bytes:
    """The manifest of the version in a slot. `version` is only the cache's key: a slot holds many versions in turn."""
    return shared_memory.Slot(folder).manifest().encode()

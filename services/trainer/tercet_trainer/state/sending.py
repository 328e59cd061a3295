"""Read published files for explorers on other hosts."""

import functools
import re
from contextlib import nullcontext
from pathlib import Path

from tercet import run_folder
from tercet.config import Config
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import folders, shared_memory
from tercet.weights.roads import SharedMemoryRoad, VersionGoneError

_PUBLISHED = re.compile(rf"{run_folder.TOKENIZER}|{run_folder.VERSIONS}/step-\d+\.epoch-\d+(\.\w+)?")


def read_published(config: Config, name: str, file: str, offset: int, size: int) -> bytes:
    """Part of a file of a version or of the tokenizer. Raises LookupError for anything else."""
    root, version = shared_memory.root(config), Snapshot(folder=name)
    try:
        if not _PUBLISHED.fullmatch(name):
            raise FileNotFoundError
        on_disk = config.run_dir / name
        # The explorer compares what it gets with the manifest.
        in_memory = None if on_disk.is_dir() or not root else SharedMemoryRoad(root, config.run_dir, checks_first=False)
        with in_memory.open(version) if in_memory else nullcontext(on_disk) as folder:
            if in_memory and file == folders.MANIFEST:
                return _manifest_of_slot(folder, name)[offset : offset + size]
            if file not in {path.name for path in folder.iterdir()} and file not in folders.checksums(folder):
                raise FileNotFoundError
            with (folder / file).open("rb") as source:
                source.seek(offset)
                return source.read(size)
    except (OSError, ValueError, folders.DamagedError, VersionGoneError):
        raise LookupError(f"{name!r:.200} has no published file {file!r:.200}") from None


@functools.lru_cache(maxsize=16)
def _manifest_of_slot(folder: Path, version: str) -> bytes:
    """The version's name is only the cache's key: a slot holds many versions in turn."""
    return shared_memory.Slot(folder).manifest().encode()

"""Published versions as whole folders on this machine, rebuilt from deltas and fetched where that is needed."""

import shutil
import uuid
from collections.abc import Callable
from pathlib import Path

from tercet import deltas, folders, scratch
from tercet.v1.common_pb2 import Snapshot

_KEPT = 2  # an engine may still need the one before the newest

# Copies a folder of the trainer's, by its name in the run folder, to a local one.
Fetch = Callable[[str, Path], None]


class Versions:
    """Its calls block, and come from one thread."""

    def __init__(self, run_dir: Path, fetch: Fetch | None = None) -> None:
        self._run_dir, self._fetch = run_dir, fetch
        self._made: dict[str, Path] = {}

    def whole(self, version: Snapshot) -> Path:
        """Checked against its checksums."""
        chain: list[Path] = []
        base, fetched = version, list[Path]()
        try:
            while not (folder := self._made.get(base.folder)):
                folder = self._published(base, fetched)
                if not base.folder.endswith(folders.DELTA):
                    break
                chain.insert(0, folder)
                base = deltas.base_of(folder)
            if chain:
                fetched.append(rebuilt := _new_folder())
                deltas.rebuild(folder, chain, folder := rebuilt)
            if folder in fetched:
                self._made[version.folder] = fetched.pop()
        finally:
            for unneeded in (*fetched, *(self._made.pop(name) for name in list(self._made)[:-_KEPT])):
                shutil.rmtree(unneeded, ignore_errors=True)
        return folder

    def tokenizer(self, version: Snapshot) -> Path:
        """The one that goes with a version."""
        if self._is_here(version) or not self._fetch:
            return self._run_dir / folders.TOKENIZER
        self._fetch(folders.TOKENIZER, folder := _new_folder())
        folders.verify(folder)
        return folder

    def _published(self, version: Snapshot, fetched: list[Path]) -> Path:
        folder = self._run_dir / version.folder
        if self._fetch and not self._is_here(version):
            fetched.append(folder := _new_folder())
            self._fetch(version.folder, folder)
        folders.verify(folder, version.checksum)
        return folder

    def _is_here(self, version: Snapshot) -> bool:
        """Another host's folder of the same name may be left from another run."""
        return not version.checksum or folders.checksum_of(self._run_dir / version.folder) == version.checksum


def _new_folder() -> Path:
    return scratch.folder() / uuid.uuid4().hex

"""The three roads by which a published version reaches a reader: shared memory, the run folder and gRPC."""

import fcntl
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Protocol

from tercet import run_folder, scratch
from tercet.config import Config
from tercet.errors import TercetError
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import deltas, folders, shared_memory

_KEPT = 2  # fetched or rebuilt versions: an engine may still need the one before the newest
_DOWNLOAD = ".download"

# Copies a folder of the trainer's, by its name in the run folder, to a local one.
Fetch = Callable[[str, Path], None]


class VersionGoneError(TercetError):
    """No road has the whole of a version. If it is still needed, the trainer can rebuild it."""


class Road(Protocol):
    """One way for a reader to get a published version."""

    def has(self, version: Snapshot) -> bool:
        """Whether the version is to be had this way."""

    def open(self, version: Snapshot) -> AbstractContextManager[Path]:
        """A folder with the version as it was published, which does not change inside the block."""


class SharedMemoryRoad:
    """Opens a version in the trainer's own slot. A lock keeps the trainer out, and a stamp says what it holds.

    Only the first version that a reader takes is checked against its checksums, since it may have lain there for long.
    The later ones are handed over in the middle of a step, where reading them twice would cost too much.
    """

    def __init__(self, root: Path, run_dir: Path, *, checks_first: bool = True) -> None:
        self._root, self._run_dir = root, run_dir
        self._checks_next = checks_first

    def has(self, version: Snapshot) -> bool:
        return shared_memory.find(self._root, self._run_dir, version.folder) is not None

    @contextmanager
    def open(self, version: Snapshot) -> Iterator[Path]:
        gone = VersionGoneError(f"{version.folder} is no longer in shared memory")
        with ExitStack() as stack:
            slot = shared_memory.find(self._root, self._run_dir, version.folder)
            if not slot:
                raise gone
            try:
                stack.enter_context(shared_memory.locked(slot.folder, fcntl.LOCK_SH))
            except OSError:
                raise gone from None
            if slot.version() != version.folder:  # it was written again before it could be locked
                raise gone
            if self._checks_next and slot.is_damaged():
                raise VersionGoneError(f"{version.folder} is damaged in shared memory")
            self._checks_next = False
            yield slot.folder


class FolderRoad:
    """Opens a version in the run folder, after checking all of its files."""

    def __init__(self, run_dir: Path) -> None:
        self._run_dir = run_dir

    def has(self, version: Snapshot) -> bool:
        folder = self._run_dir / version.folder
        if version.checksum:  # on another host, a folder of the same name may be left from another run
            return folders.checksum_of(folder) == version.checksum
        return folder.is_dir()

    @contextmanager
    def open(self, version: Snapshot) -> Iterator[Path]:
        folders.verify(self._run_dir / version.folder, version.checksum)
        yield self._run_dir / version.folder


class GrpcRoad:
    """Downloads from the trainer, into a folder that lasts for the block."""

    def __init__(self, fetch: Fetch) -> None:
        self._fetch = fetch

    def has(self, version: Snapshot) -> bool:
        return True

    @contextmanager
    def open(self, version: Snapshot) -> Iterator[Path]:
        folder = _new_folder().with_suffix(_DOWNLOAD)
        try:
            self._fetch(version.folder, folder)
            folders.verify(folder, version.checksum)
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


class Versions:
    """Opens a version by the fastest road that has it, and makes a delta whole. Its calls block."""

    def __init__(self, config: Config, fetch: Fetch | None = None) -> None:
        self._run_dir = config.run_dir
        self._local: list[Road] = [FolderRoad(config.run_dir)]
        if root := shared_memory.root(config):
            self._local.insert(0, SharedMemoryRoad(root, config.run_dir))
        self._remote = GrpcRoad(fetch) if fetch else None
        self._made: dict[str, Path] = {}  # whole folders in scratch, by the version's name

    def is_here(self, version: Snapshot) -> bool:
        """Whether this host has the version, whole or not."""
        return any(road.has(version) for road in self._local)

    def is_whole(self, version: Snapshot) -> bool:
        """Whether the version and all of its bases can be opened."""
        try:
            with ExitStack() as stack:
                self._open_chain(version, stack)
        except VersionGoneError:
            return False
        return True

    @contextmanager
    def open(self, version: Snapshot) -> Iterator[Path]:
        """A Hugging Face folder with the version's weights. Raises VersionGoneError if it is missing or damaged."""
        with ExitStack() as stack:
            base, chain = self._open_chain(version, stack)
            if not chain and base.suffix != _DOWNLOAD:
                yield base
                return
            # What is rebuilt or downloaded is kept, as the base of the next delta.
            whole = _new_folder()
            if chain:
                with _as_gone():
                    deltas.rebuild(base, chain, whole)
            else:
                base.rename(whole)
        self._keep(version, whole)
        yield whole

    def open_published(self, version: Snapshot) -> AbstractContextManager[Path]:
        """Open the version's own files, which may be a delta, by the first road that has them."""
        road = next((road for road in self._local if road.has(version)), self._remote)
        if not road:
            raise VersionGoneError(f"{self._run_dir / version.folder} is gone")
        return road.open(version)

    def tokenizer(self, version: Snapshot) -> Path:
        """A folder with the run's tokenizer: the one here if the version is here too, and otherwise a download."""
        if self.is_here(version) or not self._remote:
            return self._run_dir / run_folder.TOKENIZER
        with self._remote.open(Snapshot(folder=run_folder.TOKENIZER)) as folder:
            return folder.rename(_new_folder())

    def _open_chain(self, version: Snapshot, stack: ExitStack) -> tuple[Path, list[Path]]:
        """A whole folder, and the deltas that lead from it to the version."""
        chain: list[Path] = []
        with _as_gone():
            while version.folder not in self._made:
                folder = stack.enter_context(self.open_published(version))
                if not version.folder.endswith(run_folder.DELTA):
                    return folder, chain
                chain.insert(0, folder)
                version = deltas.base_of(folder)
        return self._made[version.folder], chain

    def _keep(self, version: Snapshot, whole: Path) -> None:
        """Remember a version's whole folder, and delete the oldest that are remembered."""
        self._made[version.folder] = whole
        for name in list(self._made)[:-_KEPT]:
            shutil.rmtree(self._made.pop(name), ignore_errors=True)


@contextmanager
def _as_gone() -> Iterator[None]:
    """Turn the errors of a missing or damaged folder into VersionGoneError."""
    try:
        yield
    except (folders.DamagedError, FileNotFoundError) as error:
        raise VersionGoneError(str(error)) from None


def _new_folder() -> Path:
    return scratch.folder() / uuid.uuid4().hex

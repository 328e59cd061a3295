"""Versions in shared memory. Each trainer has an area there, with a few slots that it fills again and again.

    tercet-TOKEN/      locked for as long as its trainer lives
      run              the path of the run folder
      0/               a slot: a Hugging Face folder, locked by whoever reads or writes it
      0.stamp          which version the slot holds; absent while it is being written
      0.needed         present until the ledger no longer needs that version
      0.manifest       its checksums, added a moment after it is published

A version's name has its step, its epoch and the area's token, so no other run or trainer can have the same one.
"""

import fcntl
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tercet import run_folder
from tercet.config import Config
from tercet.weights import folders

log = logging.getLogger(__name__)

VARIABLE = "TERCET_SHARED_MEMORY"
STAMP_FORMAT = 1

_DEFAULT_ROOT = Path("/dev/shm")
_AREA_NAME = re.compile("tercet-[0-9a-f]{16}")
_own_areas: list["Area"] = []


def root(config: Config) -> Path | None:
    """The folder that areas are in, or None if this process should not use shared memory."""
    if VARIABLE in os.environ:
        named = os.environ[VARIABLE]
        return Path(named).absolute() if named else None
    if config.rollout.engine == "vllm" and config.rollout.vllm.urls:
        return None  # a server of the user's own is only known to see the run folder
    return _DEFAULT_ROOT if _DEFAULT_ROOT.is_dir() else None


class Slot:
    """A folder in an area that holds one version at a time, with the files beside it that describe it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stamp = folder.with_suffix(".stamp")
        self._needed = folder.with_suffix(".needed")
        self._manifest = folder.with_suffix(".manifest")

    def version(self) -> str | None:
        """The name of the version that it holds. None if it has no stamp, or a file is missing or cut short."""
        try:
            stamp = json.loads(self._stamp.read_bytes())
            is_whole = stamp["format"] == STAMP_FORMAT and stamp["sizes"] == self.sizes()
        except (OSError, ValueError, KeyError, TypeError):
            return None
        return str(stamp["version"]) if is_whole else None

    def sizes(self) -> dict[str, int]:
        """The size of each of its files, by name."""
        return {file.name: file.stat().st_size for file in self.folder.iterdir()}

    @property
    def is_needed(self) -> bool:
        return self._needed.exists()

    def stamp(self, version: str) -> None:
        """Declare that the slot now holds all of a version."""
        self._needed.touch()
        stamp = {"format": STAMP_FORMAT, "version": version, "sizes": self.sizes()}
        run_folder.replace_text(self._stamp, json.dumps(stamp))

    def clear_stamp(self) -> None:
        """Declare that the slot holds no version, before it is written again."""
        self._stamp.unlink(missing_ok=True)
        self._manifest.unlink(missing_ok=True)

    def add_checksums(self, version: str) -> None:
        """Record a version's checksums, so that later readers find damage. One that is no longer needed gets none."""
        # The lock fails if the slot is being written again or was deleted. Then the version is gone anyway.
        with suppress(OSError), locked(self.folder, fcntl.LOCK_SH):
            if self.version() == version and self.is_needed and not self._manifest.exists():
                run_folder.replace_text(self._manifest, folders.manifest_for(self.folder))

    def manifest(self) -> str:
        """The slot's checksums as it was published or, if the trainer has not added those yet, as it is now."""
        return self._manifest.read_text() if self._manifest.exists() else folders.manifest_for(self.folder)

    def is_damaged(self) -> bool:
        """Whether its bytes have changed since the trainer added their checksums. This reads all of them."""
        return self._manifest.exists() and self.manifest() != folders.manifest_for(self.folder)

    def release(self) -> None:
        """Let the slot be used for another version. Until it is, its present one can still be read."""
        self._needed.unlink(missing_ok=True)


def is_slot(folder: Path) -> bool:
    """Whether a version's folder is in shared memory."""
    return bool(_AREA_NAME.fullmatch(folder.parent.name))


@contextmanager
def locked(folder: Path, kind: int) -> Iterator[None]:
    """Lock an area or a slot. Raises OSError at once if it is gone, or if another lock is in the way."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class Area:
    """A trainer's own slots. Making one removes the areas of all trainers that have died."""

    def __init__(self, root: Path, run_dir: Path) -> None:
        sweep(root)
        self.token = secrets.token_hex(8)
        self.folder = root / f"tercet-{self.token}"
        self.folder.mkdir(mode=0o750, parents=True)  # a vLLM server may run as another user of the group
        self._lock = ExitStack()
        self._lock.enter_context(locked(self.folder, fcntl.LOCK_EX))
        _own_areas.append(self)
        (self.folder / "run").write_bytes(bytes(run_dir.resolve()))

    def exists(self) -> bool:
        return (self.folder / "run").exists()

    def slots(self) -> list[Slot]:
        return _slots_in(self.folder)

    def release_all_but(self, needed: Collection[str]) -> None:
        """Let every slot be used again whose version is not among the `needed`."""
        for slot in self.slots():
            if slot.version() not in needed:
                slot.release()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.close()


def find(root: Path, run_dir: Path, version: str) -> Slot | None:
    """The slot with a version of this run. Lock it, and ask again for its version, before you read it."""
    token = version.rpartition(".")[2]
    area = root / f"tercet-{token}"
    if not _belongs_to(area, run_dir):
        return None
    return next((slot for slot in _slots_in(area) if slot.version() == version), None)


def save_needed(area: Path, run_dir: Path) -> None:
    """Copy the versions that are still needed into the run folder, where they outlast the area."""
    for slot in _slots_in(area):
        version = slot.version()
        if version and slot.is_needed and not (run_dir / version).exists() and not slot.is_damaged():
            with folders.writing(run_dir / version, durable=False) as folder:
                folders.copy_files(slot.folder, folder)


def leave(root: Path, run_dir: Path) -> None:
    """Move a stopped run's versions to its folder, and free their memory. Replay rebuilds any that cannot be moved."""
    for area in _dead_areas(root):
        if _belongs_to(area, run_dir):
            try:
                with suppress(OSError):
                    save_needed(area, run_dir)
            finally:
                shutil.rmtree(area, ignore_errors=True)


def sweep(root: Path) -> None:
    """Remove what killed trainers have left, whichever run they belonged to."""
    for area in _dead_areas(root):
        shutil.rmtree(area, ignore_errors=True)


def remove_own() -> None:
    """Remove the areas that this process has made. Call it when the process ends."""
    while _own_areas:
        _own_areas.pop().remove()


def _dead_areas(root: Path) -> Iterator[Path]:
    """The areas whose trainers have died. Each is locked while it is yielded."""
    for area in root.glob("tercet-*"):
        with suppress(OSError), locked(area, fcntl.LOCK_EX):
            if _is_an_area_of_this_user(area):
                yield area


def _is_an_area_of_this_user(area: Path) -> bool:
    """Whether a folder is an area, and this user's. Anyone can write to /dev/shm, so no other is trusted."""
    return bool(_AREA_NAME.fullmatch(area.name)) and area.lstat().st_uid == os.geteuid()


def _belongs_to(area: Path, run_dir: Path) -> bool:
    """Whether this user's trainer made an area for this run folder."""
    try:
        return _is_an_area_of_this_user(area) and (area / "run").read_bytes() == bytes(run_dir.resolve())
    except OSError:
        return False


def _slots_in(area: Path) -> list[Slot]:
    return [Slot(folder) for folder in sorted(area.glob("*")) if folder.name.isdigit()]

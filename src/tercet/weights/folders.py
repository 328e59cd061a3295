"""Folders of weights that appear whole or not at all, each with a manifest of checksums."""

import errno
import json
import os
import shutil
import stat
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from tercet.errors import TercetError

MANIFEST = "manifest.json"
MANIFEST_FORMAT = 1
_BLOCK_BYTES = 1 << 20


class DamagedError(TercetError):
    """A folder does not hold what its manifest says."""


@contextmanager
def writing(folder: Path, *, durable: bool = True) -> Iterator[Path]:
    """Write a folder atomically. Yields a temporary one, which is checksummed, synced if `durable`, and renamed."""
    temporary = begin(folder)
    try:
        yield temporary
        finish(temporary, folder, durable=durable)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def begin(folder: Path) -> Path:
    """Make the temporary folder in which `folder` is written. This is the first half of `writing`."""
    temporary = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.tmp")
    temporary.mkdir(parents=True)
    return temporary


def finish(temporary: Path, folder: Path, *, durable: bool = True) -> None:
    """Add the manifest, sync if `durable`, and rename the temporary folder. This is the second half of `writing`."""
    (temporary / MANIFEST).write_text(manifest_for(temporary))
    _give_ordinary_modes(temporary)
    if durable:
        for path in (*temporary.rglob("*"), temporary):
            _sync(path)
    move(temporary, folder)


def manifest_for(folder: Path) -> str:
    """Checksum the files of a folder that has no manifest, and return the text of one."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    found = {str(path.relative_to(folder)): _checksum(path) for path in files}
    return json.dumps({"format": MANIFEST_FORMAT, "xxh3_128": found}, indent=1)


def move(source: Path, target: Path) -> None:
    """Put a folder in another's place. The other is untouched if the source has gone."""
    try:
        source.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        shutil.rmtree(target)
        source.rename(target)
    _sync(target.parent)


def copy_files(source: Path, target: Path) -> None:
    """Copy all but the manifest into a folder that is being written, which will get a manifest of its own."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns(MANIFEST), dirs_exist_ok=True)


def checksums(folder: Path) -> dict[str, str]:
    """The checksum of each of a folder's files, as its manifest has them."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if manifest["format"] != MANIFEST_FORMAT:
            raise TercetError(f"{folder} has format {manifest['format']}, which needs a newer Tercet.")
        return dict(manifest["xxh3_128"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedError(f"{folder} is damaged: {error}") from None


def checksum_of(folder: Path) -> str:
    """One checksum for a whole folder, which is that of its manifest. Empty if it has none."""
    return _checksum(folder / MANIFEST) if (folder / MANIFEST).is_file() else ""


def sizes(folder: Path) -> dict[str, int]:
    """The bytes of each file that a folder's manifest names."""
    return {name: (folder / name).stat().st_size for name in checksums(folder)}


def checked_name(name: str) -> str:
    """Return a file's name that came from another host. Raises if it leads outside its folder."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise DamagedError(f"A manifest names {name!r:.200}, which is outside its folder")
    return name


def verify(folder: Path, checksum: str = "") -> None:
    """Raise DamagedError unless every file matches the manifest, and the manifest matches any `checksum`."""
    if not folder.is_dir():
        raise DamagedError(f"{folder} is missing")
    try:
        changed = [name for name, expected in checksums(folder).items() if _checksum(folder / name) != expected]
    except OSError as error:
        raise DamagedError(f"{folder} is damaged: {error}") from None
    if checksum and checksum_of(folder) != checksum:
        changed.append(MANIFEST)
    if changed:
        raise DamagedError(f"{folder} is damaged: the checksum of {changed[0]} is wrong")


def prune(run_dir: Path, kind: str, keep: Collection[str], epoch: int) -> None:
    """Delete the versions or checkpoints that are not in `keep`, with what crashed writers left.

    Those of a trainer with a later `epoch` are left alone.
    """
    for folder in (run_dir / kind).glob("*step-*.epoch-*"):
        its_epoch = folder.name.partition(".epoch-")[2].partition(".")[0]
        is_ours_to_delete = its_epoch.isdigit() and int(its_epoch) <= epoch
        if is_ours_to_delete and f"{kind}/{folder.name}" not in keep:
            shutil.rmtree(folder, ignore_errors=True)


def _give_ordinary_modes(folder: Path) -> None:
    """Give every file the manifest's mode, which follows the umask. safetensors lets only the owner read its files."""
    mode = stat.S_IMODE((folder / MANIFEST).stat().st_mode)
    for path in folder.rglob("*"):
        if path.is_file() and not path.is_symlink() and stat.S_IMODE(path.stat().st_mode) != mode:
            path.chmod(mode)


def _checksum(path: Path) -> str:
    digest = xxhash.xxh3_128()
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

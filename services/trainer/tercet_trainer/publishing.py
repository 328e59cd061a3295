"""Write staged weights to the run folder, as a version or as `final/`, and read them back for other hosts."""

import re
import shutil
from pathlib import Path

from tercet import deltas, folders, scratch
from tercet.chat import Chat
from tercet.config import Config
from tercet.models.loading import Model
from tercet.v1.common_pb2 import Snapshot

_WORTH_REBUILDING = 0.9
_FETCHED = re.compile(rf"{folders.TOKENIZER}|{folders.VERSIONS}/step-\d+\.epoch-\d+({re.escape(folders.DELTA)})?")


class Publisher:
    """`staged` is a copy of the model that training does not touch, so this can run beside the next step."""

    def __init__(self, config: Config, epoch: int, staged: Model, chat: Chat) -> None:
        self._run_dir, self._sync, self._epoch = config.run_dir, config.sync, epoch
        self._staged, self._chat = staged, chat
        self._last: tuple[Snapshot, Path] | None = None  # and its whole folder
        self._deltas_in_a_row = 0

    def publish(self, version: int) -> tuple[Snapshot, dict[str, float]]:
        if version == 0:
            with folders.writing(self._run_dir / folders.TOKENIZER) as folder:
                self._chat.tokenizer.save_pretrained(folder)
        name = folders.snapshot_name(folders.VERSIONS, version, self._epoch)
        base = self._last if self._sync.delta and self._deltas_in_a_row + 1 < self._sync.full_every else None
        whole = scratch.folder() / str(version) if base else self._run_dir / name
        with folders.writing(whole, durable=not base) as folder:
            self._staged.save_pretrained(folder)
        if base:
            name = self._as_delta(name, whole, *base) or self._copy(name, whole)
        if self._last and self._last[1] != self._run_dir / self._last[0].folder:
            shutil.rmtree(self._last[1])
        published = Snapshot(step=version, folder=name, checksum=folders.checksum_of(self._run_dir / name))
        self._last = published, whole
        self._deltas_in_a_row = self._deltas_in_a_row + 1 if name.endswith(folders.DELTA) else 0
        return published, {"sync/bytes": _size(self._run_dir / name), "sync/full_bytes": _size(whole)}

    def write_final(self, step: int) -> Path:
        """Among this epoch's versions, where a successor's pruning removes it before it can become `final/`."""
        path = self._run_dir / f"{folders.snapshot_name(folders.VERSIONS, step, self._epoch)}.final"
        with folders.writing(path) as folder:
            self._staged.save_pretrained(folder)
            self._chat.tokenizer.save_pretrained(folder)
        return path

    def _as_delta(self, name: str, whole: Path, base: Snapshot, whole_base: Path) -> str | None:
        """None if it would hardly be smaller."""
        if not deltas.is_possible(whole_base, whole):
            return None
        with folders.writing(path := self._run_dir / (name + folders.DELTA)) as folder:
            deltas.write(whole_base, whole, folder, base)
        if _size(path) < _WORTH_REBUILDING * _size(whole):
            return name + folders.DELTA
        shutil.rmtree(path)
        return None

    def _copy(self, name: str, whole: Path) -> str:
        with folders.writing(self._run_dir / name) as folder:
            folders.copy_files(whole, folder)
        return name


def read_published(run_dir: Path, folder: str, file: str, offset: int, size: int) -> bytes:
    """Raises LookupError for anything but a file of a version or of the tokenizer."""
    try:
        if not _FETCHED.fullmatch(folder) or file not in (folders.MANIFEST, *folders.checksums(run_dir / folder)):
            raise FileNotFoundError
        with (run_dir / folder / file).open("rb") as source:
            source.seek(offset)
            return source.read(size)
    except (OSError, ValueError, folders.DamagedError):
        raise LookupError(f"{run_dir / folder} has no published file {file!r:.200}") from None


def _size(folder: Path) -> int:
    return sum(folders.sizes(folder).values())

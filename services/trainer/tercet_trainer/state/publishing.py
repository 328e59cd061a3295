"""Publish versions: in shared memory if they fit there, and otherwise in the run folder, whole or as deltas."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tercet import run_folder, scratch
from tercet.config import Config
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import deltas, folders, shared_memory
from tercet_trainer.leader import Leader
from tercet_trainer.state.slots import Slots

_WORTH_REBUILDING = 0.9


@dataclass(frozen=True)
class Staged:
    """A copy of the weights, which training no longer touches."""

    step: int
    name: str
    size: int
    unfinished: Path | None = None  # unless it is in shared memory: its folder, which has no checksums yet
    is_rebuilt: bool = False


class Publisher:
    """`stage` pauses training, and `publish` runs beside the next step. No two calls overlap."""

    def __init__(self, config: Config, leader: Leader) -> None:
        self._run_dir, self._sync, self._leader = config.run_dir, config.sync, leader
        root = shared_memory.root(config)
        if root:
            shared_memory.sweep(root)
        # Deltas are for other hosts, and are made from files.
        self._slots = Slots(root, config.run_dir, leader.device) if root and not config.sync.delta else None
        self._last: tuple[Snapshot, Path] | None = None  # what a delta would be made from, and its whole folder
        self._deltas_in_a_row = 0
        (config.run_dir / run_folder.VERSIONS).mkdir(parents=True, exist_ok=True)

    def stage(self, epoch: int, *, is_rebuilt: bool = False) -> Staged:
        """Copy the weights as they are now. Call it on the thread that trains."""
        step, size = self._leader.step, self._leader.weights.size
        name = run_folder.snapshot_name(run_folder.VERSIONS, step, epoch)
        if self._slots:
            with self._slots.filling(self._leader.weights, name) as slot:
                if slot:
                    name_in_memory, tensors = slot
                    self._leader.copy_weights(tensors)
                    return Staged(step, name_in_memory, size, is_rebuilt=is_rebuilt)
        if is_rebuilt or self._deltas_in_a_row + 1 >= self._sync.full_every:
            self.forget_base()
        unfinished = folders.begin(scratch.folder() / str(step) if self._last else self._run_dir / name)
        self._leader.write_weights(unfinished)
        return Staged(step, name, size, unfinished, is_rebuilt)

    def publish(self, staged: Staged) -> tuple[Snapshot, dict[str, float]]:
        """Make a staged version ready for readers. Returns it, and its metrics.

        Nothing is synced to the disk: a version that a power cut damages is rebuilt.
        """
        name = staged.name
        if not staged.unfinished:
            return Snapshot(step=staged.step, folder=name), {"sync/bytes": staged.size, "sync/full_bytes": staged.size}
        whole = scratch.folder() / str(staged.step) if self._last else self._run_dir / name
        folders.finish(staged.unfinished, whole, durable=False)
        if self._last:
            name = self._as_delta(name, whole, *self._last) or self._copy(name, whole)
        published = Snapshot(step=staged.step, folder=name, checksum=folders.checksum_of(self._run_dir / name))
        self.forget_base()
        if self._sync.delta and not staged.is_rebuilt:  # a delta's base is always the version before it
            self._last = published, whole
        self._deltas_in_a_row = self._deltas_in_a_row + 1 if name.endswith(run_folder.DELTA) else 0
        return published, {"sync/bytes": _size(self._run_dir / name), "sync/full_bytes": _size(whole)}

    def add_checksums(self, staged: Staged) -> None:
        """Checksum a version in shared memory. Call it after the explorers are told, so that they do not wait."""
        if self._slots and not staged.unfinished:
            self._slots.add_checksums(staged.name)

    def forget_base(self) -> None:
        """Have the next version published whole."""
        if self._last and self._last[1] != self._run_dir / self._last[0].folder:
            shutil.rmtree(self._last[1], ignore_errors=True)
        self._last = None

    def prune(self, keep: Collection[str], epoch: int) -> None:
        """Free the slots, and delete the folders, of the versions that are not in `keep`."""
        if self._slots:
            self._slots.release_all_but(keep)
        folders.prune(self._run_dir, run_folder.VERSIONS, keep, epoch)

    def save_needed(self) -> None:
        """Copy the versions that a longer run would need from shared memory to the run folder."""
        if self._slots:
            self._slots.save_needed()

    def _as_delta(self, name: str, whole: Path, base: Snapshot, whole_base: Path) -> str | None:
        """Store a version as a delta, and return its name. None if it would hardly be smaller, or its base is gone."""
        if not deltas.is_possible(whole_base, whole):
            return None
        path = self._run_dir / (name + run_folder.DELTA)
        with folders.writing(path, durable=False) as folder:
            deltas.write(whole_base, whole, folder, base)
        if _size(path) < _WORTH_REBUILDING * _size(whole):
            return name + run_folder.DELTA
        shutil.rmtree(path)
        return None

    def _copy(self, name: str, whole: Path) -> str:
        with folders.writing(self._run_dir / name, durable=False) as folder:
            folders.copy_files(whole, folder)
        return name


def _size(folder: Path) -> int:
    return sum(folders.sizes(folder).values())

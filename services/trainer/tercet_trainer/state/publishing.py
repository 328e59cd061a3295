"""Publish versions: in shared memory if they fit there, and otherwise in the run folder, whole or as deltas."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch

from tercet import run_folder, scratch
from tercet.config import Config
from tercet.v1.common_pb2 import Snapshot
from tercet.weights import deltas, folders, shared_memory
from tercet.weights.names import Tensors
from tercet_trainer.saved_weights import SavedWeights
from tercet_trainer.state.slots import VersionSlots

_WORTH_REBUILDING = 0.9  # a delta is kept only if it is smaller than this share of the whole version


class WeightSource(Protocol):
    """The weights that are being trained, gathered from all ranks. `Leader` is one."""

    step: int

    @property
    def weights(self) -> SavedWeights: ...

    @property
    def device(self) -> torch.device: ...

    def copy_weights(self, mapped: Tensors) -> None: ...

    def write_weights(self, folder: Path) -> None: ...


@dataclass(frozen=True)
class Staged:
    """A copy of the weights, which training no longer touches."""

    step: int
    name: str
    size: int
    unfinished: Path | None = None  # unless it is in shared memory: its folder, which has no checksums yet
    is_rebuilt: bool = False


@dataclass(frozen=True)
class _DeltaBase:
    """The version that the next delta is made from."""

    version: Snapshot
    whole: Path  # its weights in full: the published folder, or one in scratch space


class Publisher:
    """Publishes a version in two parts: `stage` pauses training, and `publish` runs beside the next step.

    No two calls may overlap.
    """

    def __init__(self, config: Config, source: WeightSource) -> None:
        self._run_dir = config.run_dir
        self._sync = config.sync
        self._source = source
        self._slots: VersionSlots | None = None
        if root := shared_memory.root(config):
            shared_memory.sweep(root)
            if not config.sync.delta:  # deltas are for other hosts, and are made from files
                self._slots = VersionSlots(root, config.run_dir, source.device)
        self._base: _DeltaBase | None = None
        self._deltas_in_a_row = 0
        (config.run_dir / run_folder.VERSIONS).mkdir(parents=True, exist_ok=True)

    def stage(self, epoch: int, *, is_rebuilt: bool = False) -> Staged:
        """Copy the weights as they are now. Call it on the thread that trains."""
        step = self._source.step
        size = self._source.weights.size
        name = run_folder.snapshot_name(run_folder.VERSIONS, step, epoch)
        if self._slots:
            with self._slots.filling(self._source.weights, name) as slot:
                if slot:
                    name_in_memory, tensors = slot
                    self._source.copy_weights(tensors)
                    return Staged(step, name_in_memory, size, is_rebuilt=is_rebuilt)
        if is_rebuilt or self._deltas_in_a_row + 1 >= self._sync.full_every:
            self.forget_base()
        unfinished = folders.begin(self._whole_folder(step, name))
        self._source.write_weights(unfinished)
        return Staged(step, name, size, unfinished, is_rebuilt)

    def publish(self, staged: Staged) -> tuple[Snapshot, dict[str, float]]:
        """Make a staged version ready for readers. Returns it, and its metrics.

        Nothing is synced to the disk: a version that a power cut damages is rebuilt.
        """
        name = staged.name
        if not staged.unfinished:
            return Snapshot(step=staged.step, folder=name), {"sync/bytes": staged.size, "sync/full_bytes": staged.size}
        whole = self._whole_folder(staged.step, name)
        folders.finish(staged.unfinished, whole, durable=False)
        is_delta = False
        if self._base:
            is_delta = self._store_as_delta(name + run_folder.DELTA, whole, self._base)
            if is_delta:
                name += run_folder.DELTA
            else:
                self._store_whole(name, whole)
        published = Snapshot(step=staged.step, folder=name, checksum=folders.checksum_of(self._run_dir / name))
        self.forget_base()
        if self._sync.delta and not staged.is_rebuilt:  # a delta's base is always the version before it
            self._base = _DeltaBase(published, whole)
        self._deltas_in_a_row = self._deltas_in_a_row + 1 if is_delta else 0
        return published, {"sync/bytes": _size(self._run_dir / name), "sync/full_bytes": _size(whole)}

    def forget_base(self) -> None:
        """Have the next version published whole."""
        if self._base:
            is_in_scratch = self._base.whole != self._run_dir / self._base.version.folder
            if is_in_scratch:
                shutil.rmtree(self._base.whole, ignore_errors=True)
        self._base = None

    def prune(self, keep: Collection[str], epoch: int) -> None:
        """Free the slots, and delete the folders, of the versions that are not in `keep`."""
        if self._slots:
            self._slots.release_all_but(keep)
        folders.prune(self._run_dir, run_folder.VERSIONS, keep, epoch)

    def save_needed(self) -> None:
        """Copy the versions that a longer run would need from shared memory to the run folder."""
        if self._slots:
            self._slots.save_needed()

    def _whole_folder(self, step: int, name: str) -> Path:
        """Where a version is written in full: in scratch space if it may be published as a delta."""
        return scratch.folder() / str(step) if self._base else self._run_dir / name

    def _store_as_delta(self, name: str, whole: Path, base: _DeltaBase) -> bool:
        """Put a version in the run folder as a delta. False if that would hardly be smaller, or its base is gone."""
        if not deltas.is_possible(base.whole, whole):
            return False
        path = self._run_dir / name
        with folders.writing(path, durable=False) as folder:
            deltas.write(base.whole, whole, folder, base.version)
        if _size(path) < _WORTH_REBUILDING * _size(whole):
            return True
        shutil.rmtree(path)
        return False

    def _store_whole(self, name: str, whole: Path) -> None:
        with folders.writing(self._run_dir / name, durable=False) as folder:
            folders.copy_files(whole, folder)


def _size(folder: Path) -> int:
    return sum(folders.sizes(folder).values())

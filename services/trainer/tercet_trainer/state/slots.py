"""The trainer's side of shared memory: find a free slot, and fill it."""

import errno
import fcntl
import logging
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from tercet import run_folder
from tercet.models.memory import free_bytes
from tercet.weights import shared_memory
from tercet.weights.names import Tensors
from tercet.weights.shared_memory import Area, Slot
from tercet.weights.tensor_files import MappedFiles
from tercet_trainer.saved_weights import SavedWeights

log = logging.getLogger(__name__)

MAX_SLOTS = 8  # a schedule that needs more versions at once gets the others through the run folder
_CHECKSUM_DELAY_S = 1.0  # the handover goes first, since both would read the slot on the same cores
_ROOM_TO_SPARE = 2  # times a version's size: the memory that must be free for a new slot


class VersionSlots:
    """The slots in shared memory that this trainer publishes versions in. Its calls block, and must not overlap."""

    def __init__(self, root: Path, run_dir: Path, device: torch.device) -> None:
        self._root = root
        self._run_dir = run_dir
        self._area: Area | None = None
        self._mapped = MappedFiles(device)
        self._sizes: dict[Path, dict[str, int]] = {}  # of each slot's files, as they were made
        self._has_warned = False

    @contextmanager
    def filling(self, weights: SavedWeights, name: str) -> Iterator[tuple[str, Tensors] | None]:
        """Lock a slot, and yield the version's name in shared memory and the tensors to fill. None without room.

        Readers find the version only once the block has ended well.
        """
        with ExitStack() as lock:
            try:
                area = self._own_area()
                slot = self._free_slot(area, lock) or self._new_slot(area, weights, lock)
                tensors = self._mapped.tensors_in(slot.folder) if slot else {}
            except OSError as error:
                self._warn(error, weights.size)
                slot = None
            if not slot:
                yield None
                return
            slot.clear_stamp()
            name_in_memory = f"{name}.{area.token}"
            yield name_in_memory, tensors
            try:
                slot.stamp(name_in_memory)
            except OSError as error:  # the version then counts as lost, and is published again
                self._warn(error, weights.size)
                self._remove(slot)
                return
            checksums = threading.Timer(_CHECKSUM_DELAY_S, slot.add_checksums, [name_in_memory])
            checksums.daemon = True
            checksums.start()

    def release_all_but(self, needed: Collection[str]) -> None:
        """Let the slots of all other versions be filled again."""
        if self._area:
            self._area.release_all_but(needed)

    def save_needed(self) -> None:
        """Copy the versions that are still needed to the run folder."""
        if self._area:
            shared_memory.save_needed(self._area.folder, self._run_dir)

    def _own_area(self) -> Area:
        """This trainer's folder in shared memory. It is made on first use, and again if it has vanished."""
        if self._area and not self._area.exists():  # systemd empties /dev/shm when its user logs out
            self._area.remove()
            self._area = None
            self._mapped.forget_deleted()
        if not self._area:
            self._area = Area(self._root, self._run_dir)
        return self._area

    def _free_slot(self, area: Area, lock: ExitStack) -> Slot | None:
        """Lock a slot that the ledger does not need and nobody is reading."""
        for slot in area.slots():
            if slot.sizes() != self._sizes.get(slot.folder):  # something else has changed its files
                self._remove(slot)
            elif not slot.is_needed:
                try:
                    lock.enter_context(shared_memory.locked(slot.folder, fcntl.LOCK_EX))
                except BlockingIOError:
                    continue
                return slot
        return None

    def _new_slot(self, area: Area, weights: SavedWeights, lock: ExitStack) -> Slot | None:
        """Make and lock another slot, or return None if the area has all it may. Raises OSError without room."""
        slots = [Slot(area.folder / str(number)) for number in range(MAX_SLOTS)]
        unmade = [slot for slot in slots if not slot.folder.exists()]
        if not unmade:
            return None
        # Shared memory is the machine's memory, and may be mounted as larger than what is left of that.
        fits_the_mount = shutil.disk_usage(area.folder).free >= weights.size
        fits_the_machine = free_bytes(torch.device("cpu")) >= _ROOM_TO_SPARE * weights.size
        if not (fits_the_mount and fits_the_machine):
            raise OSError(errno.ENOSPC, "too little is free")
        slot = unmade[0]
        slot.folder.mkdir()
        lock.enter_context(shared_memory.locked(slot.folder, fcntl.LOCK_EX))
        try:
            weights.create(slot.folder, reserve=True)
        except Exception as error:  # safetensors has an error of its own for a full file system
            self._remove(slot)
            raise OSError(errno.ENOSPC, str(error)) from error
        self._sizes[slot.folder] = slot.sizes()
        return slot

    def _remove(self, slot: Slot) -> None:
        slot.clear_stamp()
        slot.release()
        shutil.rmtree(slot.folder, ignore_errors=True)

    def _warn(self, error: OSError, size: int) -> None:
        """Say, once, that versions go through the run folder instead."""
        if self._has_warned:
            return
        self._has_warned = True
        advice = "Make it larger (in Docker: --shm-size), or set" if error.errno == errno.ENOSPC else "Set"
        log.warning(
            f"{self._root} cannot take a version of {size / 1e6:,.1f} MB: {error.strerror or error}. "
            f"Versions that it cannot take go through {self._run_dir / run_folder.VERSIONS}, which is slower. "
            f"{advice} {shared_memory.VARIABLE} to another folder in memory."
        )

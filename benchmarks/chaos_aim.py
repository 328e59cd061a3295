"""Kill a process inside a moment that lasts a millisecond, and take a run's versions away."""

import re
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from tercet import run_folder

PATIENCE_S = 3.0


def kill_while(victim: psutil.Process, is_inside: Callable[[], bool]) -> bool:
    """Kill it at a moment when `is_inside` holds. Returns False if no such moment came.

    The victim is frozen before the last look, so it cannot have left the moment when it dies.
    """
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        if not is_inside():
            continue
        victim.suspend()
        while not _is_still(victim):
            time.sleep(0.001)
        if is_inside():
            victim.kill()
            return True
        victim.resume()
    return False


def is_filling_a_slot(trainer: psutil.Process, memory: Path) -> bool:
    slots = [slot for slot in _slots(memory) if not slot.with_suffix(".stamp").exists()]
    return _has_locked(trainer, slots)


def is_reading_a_slot(explorer: psutil.Process, memory: Path) -> bool:
    return _has_locked(explorer, _slots(memory))


def is_writing_a_checkpoint(run_dir: Path) -> bool:
    return any((run_dir / run_folder.CHECKPOINTS).glob(".*.tmp"))


def delete_versions(run_dir: Path, memory: Path) -> None:
    """Delete every published version, in shared memory and in the run folder."""
    for folder in (*memory.glob("*"), *(run_dir / run_folder.VERSIONS).glob("step-*")):
        if folder.suffix != ".final":
            shutil.rmtree(folder, ignore_errors=True)


def _slots(memory: Path) -> list[Path]:
    with suppress(OSError):
        return list(memory.glob("*/[0-9]"))
    return []


def _has_locked(process: psutil.Process, slots: list[Path]) -> bool:
    locked = re.findall(rf"FLOCK +\w+ +\w+ +{process.pid} \w+:\w+:(\d+)", Path("/proc/locks").read_text())
    with suppress(OSError):
        return any(str(slot.stat().st_ino) in locked for slot in slots)
    return False


def _is_still(process: psutil.Process) -> bool:
    return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)

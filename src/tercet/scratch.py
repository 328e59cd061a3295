"""A folder for one process's large temporary files. Processes are killed, so others remove it once its lock is free."""

import atexit
import fcntl
import functools
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from tercet.errors import LocalError

VARIABLE = "TERCET_SCRATCH"
_PREFIX = ".tercet-scratch-"


@functools.cache
def folder() -> Path:
    """This process's scratch folder, which is made on first use."""
    root = Path(os.environ.get(VARIABLE) or tempfile.gettempdir()).absolute()
    sweep(root)
    try:
        root.mkdir(parents=True, exist_ok=True)
        made = Path(tempfile.mkdtemp(dir=root))
    except OSError as error:
        raise LocalError(f"{root} cannot be written: {error.strerror}. Set {VARIABLE} to another folder.") from None
    atexit.register(remove)
    made.chmod(0o750)  # a vLLM server that runs as another user of the group reads weights from it
    descriptor = os.open(made, os.O_RDONLY)  # never closed, so the lock lasts as long as the process
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return made.rename(root / f"{_PREFIX}{made.name}")  # only now can a sweep see it


def remove() -> None:
    """Delete this process's scratch folder, if it has made one."""
    was_made = folder.cache_info().currsize > 0
    if was_made:
        shutil.rmtree(folder(), ignore_errors=True)


def sweep(root: Path) -> None:
    """Delete the scratch folders in `root` whose processes have died."""
    for candidate in root.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(candidate, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(candidate)
            finally:
                os.close(descriptor)

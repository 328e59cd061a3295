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
    sweep(root := Path(os.environ.get(VARIABLE) or tempfile.gettempdir()).absolute())
    try:
        root.mkdir(parents=True, exist_ok=True)
        made = Path(tempfile.mkdtemp(dir=root))
    except OSError as error:
        raise LocalError(f"{root} cannot be written: {error.strerror}. Set {VARIABLE} to another folder.") from None
    atexit.register(remove)
    made.chmod(0o750)  # a vLLM server that runs as another user of the group reads weights from it
    fcntl.flock(os.open(made, os.O_RDONLY), fcntl.LOCK_EX)
    return made.rename(root / f"{_PREFIX}{made.name}")  # only now can a sweep see it


def remove() -> None:
    if folder.cache_info().currsize:
        shutil.rmtree(folder(), ignore_errors=True)


def sweep(root: Path) -> None:
    for each in root.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(each, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(each)
            finally:
                os.close(descriptor)

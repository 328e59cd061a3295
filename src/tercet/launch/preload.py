"""What the fork server does before its first fork. It imports this module, and no other process should."""

import ctypes
import gc
import importlib
import os
import signal
import sys

_MODULES = (
    "tercet.launch.services",
    "tercet_trainer.trainer",
    "tercet_explorer.explorer",
    "tercet_explorer.engine.torch.engine",
)
_PR_SET_PDEATHSIG = 1


def _leave_the_terminal() -> None:
    """Ctrl-C is for the launcher, and so is its output."""
    os.setsid()
    with open(os.devnull, "wb") as nothing:  # noqa: PTH123
        os.dup2(nothing.fileno(), sys.stdout.fileno())
        os.dup2(nothing.fileno(), sys.stderr.fileno())


def _end_with(launcher: int) -> None:
    """Have the kernel kill this process when the launcher ends, even in the middle of an import."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:  # it has ended already
        sys.exit()


def _import_services() -> None:
    gc.disable()  # imports make many objects and no garbage
    try:
        for name in _MODULES:
            importlib.import_module(name)
        gc.freeze()
    finally:
        gc.enable()


if launcher_pid := os.environ.pop("TERCET_LAUNCHER_PID", None):
    _leave_the_terminal()
    _end_with(int(launcher_pid))
    _import_services()

"""A process that imports torch once, and forks the trainer and explorers: at the start, and whenever one has died.

On a few cores, importing torch for each of them would be most of a run's start-up. It is only a short cut. Where
forking is not safe (macOS, or a GPU driver), or once this process has gone, services are started as commands.
"""

import ctypes
import functools
import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tercet.launch.machine import allocator_environment

_MODULES = (
    "tercet.launch.services",
    "tercet_trainer.trainer",
    "tercet_explorer.explorer",
    "tercet_explorer.engine.torch.engine",
)
_PR_SET_PDEATHSIG = 1
_MAX_MESSAGE = 1 << 20


class Zygote:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tercet.launch.zygote", str(os.getpid())],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | allocator_environment(),
                start_new_session=True,
            )

    def fork(
        self, arguments: Sequence[str], environment: Mapping[str, str], log: int, registry: int
    ) -> "Forked | None":
        """Run `tercet ARGUMENTS` in a session of its own, which it first writes to the file descriptor `registry`."""
        pid = self.ask(["fork", list(arguments), dict(environment)], [log, registry])
        return None if pid is None else Forked(self, pid)

    def ask(self, request: list[Any], descriptors: Sequence[int] = ()) -> int | None:
        with suppress(OSError, ValueError):
            socket.send_fds(self._socket, [json.dumps(request).encode()], descriptors)
            return int(self._socket.recv(100))
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


class Forked:
    """As much of a Popen as the launcher uses."""

    def __init__(self, zygote: Zygote, pid: int) -> None:
        self._zygote, self.pid = zygote, pid
        self._code: int | None = None

    def poll(self) -> int | None:
        with suppress(psutil.NoSuchProcess):
            if self._code is not None or psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE:
                return self._code
        code = self._zygote.ask(["wait", self.pid]) if self._code is None else self._code
        self._code = -signal.SIGKILL if code is None else code
        return self._code

    def wait(self) -> None:
        while self.poll() is None:
            time.sleep(0.01)


@functools.cache
def start() -> Zygote | None:
    """Call it early, from the main thread: its imports go on beside the launcher's own."""
    has_gpu = any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dxg"))
    return Zygote() if sys.platform == "linux" and not has_gpu else None


def _serve(launcher: int) -> None:
    """Returns only in a fork, which is then ready to be a service."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launcher:
        sys.exit()
    gc.disable()  # imports make many objects and no garbage
    for name in _MODULES:
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    requests = socket.socket(fileno=0)
    while True:
        message, descriptors, _, _ = socket.recv_fds(requests, _MAX_MESSAGE, 2)
        match json.loads(message):
            case ["wait", pid]:
                requests.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            case ["fork", arguments, environment] if not os.fork():
                _become(arguments, environment, requests, *descriptors)
                return
        for descriptor in descriptors:
            os.close(descriptor)


def _become(
    arguments: list[str], environment: dict[str, str], requests: socket.socket, log: int, registry: int
) -> None:
    os.setsid()
    os.write(registry, b"%d\n" % os.getpid())
    requests.send(b"%d" % os.getpid())
    requests.detach()
    for source, target in ((nothing := os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    for descriptor in (nothing, log, registry):
        os.close(descriptor)
    os.environ.update(environment)
    sys.argv[1:] = arguments


if __name__ == "__main__":
    from tercet.cli.main import main

    _serve(int(sys.argv[1]))
    main()

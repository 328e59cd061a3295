"""Start the trainer and the explorers from `multiprocessing`'s fork server, which imports torch once for them all.

On a few cores, importing torch for each of them would be most of a run's start-up, and of a restart. It is only a short
cut: where forking is not safe (macOS, or a GPU driver), services are started as commands.
"""

import multiprocessing.forkserver
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from tercet import scratch
from tercet.errors import LocalError
from tercet.launch import machine

_GPU_DRIVERS = ("nvidiactl", "kfd", "dxg")
_STDOUT, _STDERR = 1, 2
# At exit, finalizers of this priority run after multiprocessing's own, which still need its resource tracker.
_AFTER_MULTIPROCESSING = -1
_CODE_WITHOUT_SERVER = 255  # what multiprocessing reports for a fork, alive or not, once the server has died


class ForkedService:
    """A fork, with as much of `subprocess.Popen` as the launcher uses."""

    def __init__(self, process: BaseProcess) -> None:
        assert process.pid
        self._process, self.pid = process, process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> None:
        self._process.join()

    @property
    def has_lost_its_server(self) -> bool:
        return self._process.exitcode == _CODE_WITHOUT_SERVER


def start() -> bool:
    """Start the fork server unless it is running, and return whether there is one.

    Call it early, so that its imports go on beside the launcher's own. The server ends with the thread that started it.
    """
    if sys.platform != "linux" or any(Path("/dev", name).exists() for name in _GPU_DRIVERS):
        return False
    multiprocessing.forkserver.set_forkserver_preload(["tercet.launch.preload"])
    variables = machine.allocator_environment() | {"TERCET_LAUNCHER_PID": str(os.getpid())}
    earlier_children = psutil.Process().children()
    try:
        _keep_socket_in_scratch()
        with machine.starting_python(variables):
            multiprocessing.forkserver.ensure_running()
    except (OSError, LocalError):  # the scratch folder may be read-only, or its path too long for a socket
        return False
    finally:
        for helper in psutil.Process().children():  # the server, and multiprocessing's resource tracker
            if helper not in earlier_children:
                multiprocessing.util.Finalize(None, _kill, args=(helper,), exitpriority=_AFTER_MULTIPROCESSING)
    return True


def fork(service: Callable[[], None], environment: Mapping[str, str], log: Path, registry: int) -> ForkedService | None:
    """Run a service in a session of its own. Returns None if there is no fork server.

    The fork first writes its id to the file descriptor `registry`.
    """
    if not start():
        return None
    with Connection(os.dup(registry), readable=False) as sent_registry:
        arguments = (service, dict(environment), log, sent_registry)
        process = multiprocessing.get_context("forkserver").Process(target=_run_in_fork, args=arguments)
        try:
            process.start()
        except (OSError, EOFError):  # the server has died meanwhile
            return None
    return ForkedService(process)


def process() -> psutil.Process | None:
    """The fork server, if one has been started."""
    pid = multiprocessing.forkserver._forkserver._forkserver_pid  # type: ignore[attr-defined]
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid) if pid else None
    return None


def thaw() -> None:
    """Let the server go on if it is stopped. Only it can collect its forks, and say how they ended."""
    if server := process():
        with suppress(psutil.NoSuchProcess):
            server.resume()


def _keep_socket_in_scratch() -> None:
    """Have the server's socket made where the next start removes it, should this process be killed."""
    private = scratch.folder() / "mp"
    private.mkdir(mode=0o700, exist_ok=True)
    multiprocessing.current_process()._config["tempdir"] = str(private)  # type: ignore[attr-defined]


def _kill(helper: psutil.Process) -> None:
    """Kill a helper and wait until it is dead, so that it does not outlive the launcher even for a moment."""
    with suppress(psutil.NoSuchProcess, ChildProcessError):
        helper.kill()
        os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOWAIT)  # multiprocessing may still collect it


def _run_in_fork(service: Callable[[], None], environment: dict[str, str], log: Path, registry: Connection) -> None:
    os.setsid()
    with registry:
        os.write(registry.fileno(), b"%d\n" % os.getpid())
    with log.open("ab") as file:
        os.dup2(file.fileno(), _STDOUT)
        os.dup2(file.fileno(), _STDERR)
    os.environ.clear()
    os.environ.update(environment)
    service()

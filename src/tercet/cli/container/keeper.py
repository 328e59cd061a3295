"""Keep one service running in its container, as the launcher does on a host, and stop it when the run ends.

Docker can only restart a container that fails. So the keeper restarts the service itself while that may help. When it
cannot help, the keeper ends the run for every container, and exits with 0 so that Docker leaves it down.
"""

import fcntl
import itertools
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
import redis
import typer.main

from tercet import run_folder
from tercet.cli.container import notices, project
from tercet.cli.container.notices import News, Notices
from tercet.cli.main import DEFAULT_BUFFER, DEFAULT_REDIS, app
from tercet.cli.text import say
from tercet.config import BufferOnlyConfig, Config, load_buffer_config, load_config
from tercet.errors import TercetError
from tercet.launch.children import Child
from tercet.launch.processes import Processes
from tercet.net import rpc, streams
from tercet.net.service import lasting_cause, record_failure
from tercet.v1 import buffer_pb2
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.weights import shared_memory

POLL_S = 0.5
# Redis outlives the end by this long. Compose reports an error of its own if Redis goes before all others have started.
LINGER_S = 3

_POLLS_A_STATUS = 4  # on few cores, whatever a poll costs holds up the model
_STATUS_TIMEOUT_S = 2
_SCALED = ("explorer", "worker")  # a run needs only one of each
_EXIT_BY_SIGNAL = 128  # plus the signal's number, as a shell reports it


def keep_service(name: str, arguments: Sequence[str]) -> None:
    """Run `tercet NAME ARGUMENTS` until the run ends, or until this container is stopped."""
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda number, _: sys.exit(_EXIT_BY_SIGNAL + number))
    board = Notices()
    with board.join(notices.ANY_SERVICE):
        try:
            with board.join(name):
                _keep(name, arguments, board)
        except (TercetError, OSError) as error:
            cause = lasting_cause(error) or str(error)
            if name in _SCALED and board.is_anyone_at_work(name):
                board.post(News("warning", f"One {name} has stopped: {cause}"))
                say(f"error: {cause}")
                return
            if board.ending() is None:
                _tell_buffer(cause)
            board.end(cause)
        if (ending := board.ending()) is not None:
            time.sleep(LINGER_S)
            stop_redis()
            if ending:
                say(f"error: {ending}")


def buffer_address() -> str:
    return os.environ.get("TERCET_BUFFER", DEFAULT_BUFFER)


def ask_status(buffer: BufferServiceStub) -> buffer_pb2.GetStatusResponse | None:
    """The run's status, or None if the buffer does not answer."""
    try:
        status: buffer_pb2.GetStatusResponse = buffer.GetStatus(
            buffer_pb2.GetStatusRequest(), timeout=_STATUS_TIMEOUT_S
        )
    except grpc.RpcError:
        return None
    return status


def stop_redis() -> None:
    with suppress(redis.RedisError, TercetError):  # another container has been quicker, or the token is unusable
        streams.connect_blocking(os.environ.get("TERCET_REDIS", DEFAULT_REDIS)).shutdown(nosave=True)


def _tell_buffer(cause: str) -> None:
    # The token or the certificates may be what is wrong.
    with suppress(TercetError), rpc.blocking_channel(buffer_address()) as channel:
        record_failure(BufferServiceStub(channel), cause)


def _keep(name: str, arguments: Sequence[str], board: Notices) -> None:
    options = _options(name, arguments)
    load = load_buffer_config if name == "buffer" else load_config
    config = load(Path(options["config"]), options["overrides"] or ())
    if not _is_needed(name, config):
        say(f"This run needs no {name}.")
        return

    def before_installing(message: str) -> None:
        if cause := board.ending():  # it has just failed in another container
            raise TercetError(cause)
        board.post(News("event", message))
        say(message)

    project.prepare(before_installing)
    with ExitStack() as stack:
        log = stack.enter_context(_own_log(config.run_dir / run_folder.LOGS, name))
        output = stack.enter_context(closing(_LogEcho(log)))
        if name == "trainer" and isinstance(config, Config) and (memory := shared_memory.root(config)):
            stack.callback(shared_memory.leave, memory, config.run_dir)
        # Process ids mean nothing outside this container, so their list stays out of the run folder.
        private = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        lock = stack.enter_context(run_folder.lock(private, name))
        processes = stack.enter_context(closing(Processes(private, lock)))
        command = [sys.executable, "-P", "-m", "tercet", name, *arguments]
        address = (options.get("listen") or "").replace("0.0.0.0", "127.0.0.1") or None
        processes.start([Child(name, command, address, log, dict(os.environ))])
        channel = stack.enter_context(rpc.blocking_channel(buffer_address()))
        _supervise(processes, BufferServiceStub(channel), board, output)


def _supervise(processes: Processes, buffer: BufferServiceStub, board: Notices, output: "_LogEcho") -> None:
    """Replace the service when it dies, until the run has ended. Raises if it cannot be helped."""
    step = None
    for poll in itertools.count():
        output.echo()
        for warning in processes.new_warnings():
            board.post(News("warning", warning))
        # A service also exits when the run has ended, so the buffer is asked before a dead one is replaced.
        has_died = processes.any_dead()
        if (has_died or poll % _POLLS_A_STATUS == 0) and (status := ask_status(buffer)):
            if status.state == buffer_pb2.RUN_STATE_FAILED:
                board.end(status.detail)
            elif status.state == buffer_pb2.RUN_STATE_FINISHED:
                board.end()
            elif status.step != step:
                step = status.step
                processes.note_progress()
        if board.ending() is not None:
            return
        if has_died:
            for message in processes.revive():
                board.post(News("event", message))
                say(message)
        time.sleep(POLL_S)


def _options(name: str, arguments: Sequence[str]) -> dict[str, Any]:
    """The service's arguments and options by name, read as its command will read them."""
    command = typer.main.get_group(app).commands[name]
    try:
        return dict(command.make_context(name, list(arguments)).params)
    except typer.TyperException as error:
        raise TercetError(f"The command of the {name} is wrong: {error}") from None


def _is_needed(name: str, config: Config | BufferOnlyConfig) -> bool:
    if name == "buffer" or not isinstance(config, Config):
        return True
    if name == "trainer":
        return config.trains
    return config.samples_tasks or (name == "explorer" and config.is_serving)


@contextmanager
def _own_log(folder: Path, name: str) -> Iterator[Path]:
    """The first of worker.log, worker-2.log and so on that no other container is using."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        log = folder / (f"{name}.log" if number == 1 else f"{name}-{number}.log")
        with log.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield log
            return


class _LogEcho:
    """Copies what is added to a log to the container's output, for `docker compose logs`."""

    def __init__(self, log: Path) -> None:
        self._file = log.open("rb")
        self._file.seek(0, os.SEEK_END)

    def echo(self) -> None:
        sys.stdout.flush()
        shutil.copyfileobj(self._file, sys.stdout.buffer)
        sys.stdout.flush()

    def close(self) -> None:
        self.echo()
        self._file.close()

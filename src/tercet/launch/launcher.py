"""Run the whole system as local processes, until the run ends. Nothing here prints, exits or handles a signal."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass

import grpc

from tercet import run_folder
from tercet.config import Config, save_config
from tercet.errors import TercetError
from tercet.launch import freezes, machine, serve
from tercet.launch.children import Child, LocalRun
from tercet.launch.preflight import preflight
from tercet.launch.processes import Processes
from tercet.net import rpc
from tercet.net.service import lasting_cause, record_failure
from tercet.v1 import buffer_pb2
from tercet.v1.buffer_pb2 import GetStatusResponse
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.weights import shared_memory
from tercet_buffer.reports import LedgerReader
from tercet_buffer.run.tasksets import TaskSets

POLL_S = 1.0  # on few cores, whatever a poll costs holds up every thread of the model
BUFFER_SILENCE_S = 120
_DEATH_CHECKS_A_POLL = 10
_STATUS_TIMEOUT_S = 2
_LONGEST_POLL_S = 5  # any more time between two polls was spent asleep or stopped


@dataclass(frozen=True)
class Start:
    """Where a run stands once its processes have been started."""

    step: int
    steps: int
    buffer_address: str


@dataclass(frozen=True)
class Result:
    status: GetStatusResponse
    was_finished_before: bool = False


class Observer:
    """Is told what a run does. Override what you need."""

    def on_start(self, start: Start) -> None:
        """The processes have been started."""

    def on_endpoint(self, url: str) -> None:
        """In serve mode, the endpoint at this base URL has begun to answer."""

    def on_status(self, status: GetStatusResponse) -> None:
        """The buffer has reported, as it does about once a second."""

    def on_warning(self, message: str) -> None:
        """A service has logged a warning."""

    def on_restart(self, message: str) -> None:
        """A process has frozen, or has died and been replaced."""


def launch(config: Config, observer: Observer) -> Result:
    """Start or resume a run, and return when it has finished. Raises TercetError if it fails.

    However this call ends, the run's processes are dead by then.
    """
    try:
        return _launch(config, observer)
    except OSError as error:
        raise TercetError(lasting_cause(error) or str(error)) from None


def _launch(config: Config, observer: Observer) -> Result:
    tasks, redis_server = TaskSets(config), machine.find_redis()
    with (
        run_folder.lock(config.run_dir, "run") as lock,
        _leaving_shared_memory(config),
        closing(Processes(config.run_dir, lock)) as processes,
    ):
        run_folder.lock(config.run_dir, "buffer").close()  # services that were started by hand hold only this one
        status = _status_on_disk(config, tasks)
        if status.state == buffer_pb2.RUN_STATE_FINISHED and status.steps == tasks.steps:
            return Result(status, was_finished_before=True)
        if config.is_serving:
            config = serve.with_port(config)
        preflight(config, tasks, processes)
        save_config(config)
        local_run = LocalRun(config, redis_server)
        children = local_run.children()
        processes.start(children)
        observer.on_start(Start(status.step, tasks.steps, local_run.buffer_address))
        with rpc.blocking_channel(local_run.buffer_address) as channel:
            buffer = BufferServiceStub(channel)
            try:
                status = _supervise(processes, children, _BufferWatch(buffer, _buffer_patience_s(config)), observer)
            except TercetError as error:
                record_failure(buffer, str(error))
                raise
    if status.state == buffer_pb2.RUN_STATE_FAILED:
        raise TercetError(status.detail)
    return Result(status)


@contextmanager
def _leaving_shared_memory(config: Config) -> Iterator[None]:
    """Remove what killed runs left in shared memory. Once the services are dead, move what this one leaves to disk."""
    root = shared_memory.root(config)
    if root:
        shared_memory.sweep(root)
    try:
        yield
    finally:
        if root:
            shared_memory.leave(root, config.run_dir)


def _status_on_disk(config: Config, tasks: TaskSets) -> GetStatusResponse:
    """The status of the run to resume, which is empty if there is none. Raises if the config does not fit that run."""
    is_a_run = (config.run_dir / run_folder.RESOLVED_CONFIG).exists()
    if not is_a_run and (config.run_dir / run_folder.FINAL).exists():
        raise TercetError(f"{config.run_dir} holds a `final` that this run would overwrite. Choose another `run_dir`.")
    with LedgerReader(config) as ledger:
        return ledger.status_to_resume(config, tasks)


def _buffer_patience_s(config: Config) -> float:
    patience_s = BUFFER_SILENCE_S + freezes.limit_s()  # a frozen buffer's successor needs its own time to start
    if config.buffer.source:  # the buffer answers only once it has copied that, however large it is
        return max(patience_s, config.stall_timeout_s)
    return patience_s


class _BufferWatch:
    def __init__(self, buffer: BufferServiceStub, patience_s: float) -> None:
        self._buffer, self._patience_s = buffer, patience_s
        self._silent_s = 0.0
        self._asked_at = time.monotonic()

    def status(self) -> GetStatusResponse | None:
        """Ask for the run's status. None if the buffer does not answer; raises once it has not for too long."""
        now = time.monotonic()
        self._silent_s += min(now - self._asked_at, _LONGEST_POLL_S)
        self._asked_at = now
        try:
            status: GetStatusResponse = self._buffer.GetStatus(buffer_pb2.GetStatusRequest(), timeout=_STATUS_TIMEOUT_S)
        except grpc.RpcError:
            if self._silent_s > self._patience_s:
                raise TercetError(f"The buffer has not answered for {self._patience_s:g} s.") from None
            return None
        self._silent_s = 0.0
        return status


def _supervise(
    processes: Processes, children: Sequence[Child], buffer: _BufferWatch, observer: Observer
) -> GetStatusResponse:
    """Keep the processes alive until the ledger says that the run has ended, and return that status."""
    step = None
    starting_endpoint = next((child for child in children if child.url), None)
    while True:
        status = buffer.status()
        for warning in processes.new_warnings():
            observer.on_warning(warning)
        if status:
            observer.on_status(status)
            if status.state != buffer_pb2.RUN_STATE_RUNNING:
                return status
            if status.step != step:
                step = status.step
                processes.note_progress()
        if starting_endpoint and rpc.is_serving(starting_endpoint.address or "", timeout_s=1):
            observer.on_endpoint(f"{starting_endpoint.url}/v1")
            starting_endpoint = None
        for news in processes.revive():
            observer.on_restart(news)
        _wait_for_next_poll(processes)


def _wait_for_next_poll(processes: Processes) -> None:
    """Sleep for `POLL_S`, or until a process has died."""
    for _ in range(_DEATH_CHECKS_A_POLL):
        time.sleep(POLL_S / _DEATH_CHECKS_A_POLL)
        if processes.any_dead():
            return

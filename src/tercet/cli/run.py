"""`tercet run` and `tercet serve`: the whole system as local processes."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import grpc

from tercet import run_folder, scratch
from tercet.cli.progress import Progress
from tercet.config import Config, save_config
from tercet.errors import TercetError
from tercet.launch import machine, serve
from tercet.launch.preflight import preflight
from tercet.launch.processes import Child, Processes
from tercet.net import rpc
from tercet.net.service import lasting_cause
from tercet.v1 import buffer_pb2
from tercet.v1.buffer_pb2_grpc import BufferServiceStub
from tercet.weights import shared_memory
from tercet_buffer.db.store import Store
from tercet_buffer.run import resume
from tercet_buffer.run.status import read_status
from tercet_buffer.run.tasksets import TaskSets

POLL_S = 1.0  # on few cores, whatever a poll costs holds up every thread of the model
BUFFER_SILENCE_S = 120


def run_project(config: Config) -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        try:
            _run(config)
        except KeyboardInterrupt:
            if config.mode == "serve":
                serve.leave_final(config)
            raise
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        sys.exit(130)
    except OSError as error:
        raise TercetError(lasting_cause(error) or str(error)) from None


def _run(config: Config) -> None:
    tasks, redis_server = TaskSets(config), machine.find_redis()
    with (
        run_folder.lock(config.run_dir, "run") as lock,
        _leaving_shared_memory(config),
        closing(Processes(config.run_dir, lock)) as processes,
    ):
        run_folder.lock(config.run_dir, "buffer").close()  # services that were started by hand hold only this one
        status = _status_on_disk(config, tasks)
        if status.state == buffer_pb2.RUN_STATE_FINISHED and status.steps == tasks.steps:
            print(f"The run is already finished, at step {status.step}. Raise `steps` to train further.")
            Progress(config, status.steps, status.step).summarize(status)
            return
        if config.mode == "serve":
            config = serve.with_port(config)
        preflight(config, tasks, processes)
        save_config(config)
        buffer_address, children = _children(config, redis_server)
        processes.start(children)
        with Progress(config, tasks.steps, status.step) as progress:
            if config.mode == "train" and not config.buffer.source:
                progress.say(f"Writers can send groups to the buffer at {buffer_address}.")
            # The buffer answers only once it has copied its source, however large that is.
            silence_s = max(BUFFER_SILENCE_S, config.stall_timeout_s) if config.buffer.source else BUFFER_SILENCE_S
            status = _supervise(processes, buffer_address, progress, silence_s)
    if status.state == buffer_pb2.RUN_STATE_FAILED:
        raise TercetError(status.detail)
    progress.summarize(status)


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


def _status_on_disk(config: Config, tasks: TaskSets) -> buffer_pb2.GetStatusResponse:
    """Empty if there is nothing to resume. Refuses a config that would change the run's meaning."""
    if not (config.run_dir / run_folder.RESOLVED_CONFIG).exists() and (config.run_dir / run_folder.FINAL).exists():
        raise TercetError(f"{config.run_dir} holds a `final` that this run would overwrite. Choose another `run_dir`.")
    with closing(Store(config)) as store, store.reading() as db:
        store.check_belongs(db)
        return read_status(db) if resume.check_resumable(db, config, tasks) else buffer_pb2.GetStatusResponse()


def _children(config: Config, redis_server: str) -> tuple[str, list[Child]]:
    ports, logs = machine.free_ports(), config.run_dir / run_folder.LOGS
    redis_port, buffer = next(ports), f"127.0.0.1:{next(ports)}"
    redis = f"127.0.0.1:{redis_port}"
    plain = os.environ | {"TERCET_REDIS": f"redis://{redis}", "TERCET_BUFFER": buffer}
    plain.setdefault(scratch.VARIABLE, str(config.run_dir))
    for name in ("TERCET_ADVERTISE", "TERCET_METRICS"):  # these could only be right for one service
        plain[name] = ""
    is_serving = config.mode == "serve"
    for_torch = plain | machine.allocator_environment()

    def service(name: str, environment: dict[str, str], address: str | None, number: int = 0) -> Child:
        # -P: a file in the working folder, such as random.py, must not replace a module.
        arguments = [
            name,
            str(config.run_dir / run_folder.RESOLVED_CONFIG),
            *(["--listen", address] if address else []),
        ]
        command = [sys.executable, "-P", "-m", "tercet", *arguments]
        log = logs / (f"{name}-{number + 1}.log" if number else f"{name}.log")
        forked = arguments if environment is for_torch else ()
        if config.monitor.prometheus:
            environment = environment | {"TERCET_METRICS": f"127.0.0.1:{next(ports)}"}
        url = serve.base_url(config) if is_serving and name == "explorer" else None
        return Child(name, command, address, log, environment, url, forked)

    explorers, workers = (config.rollout.explorers, config.workers) if config.samples_tasks else (int(is_serving), 0)
    return buffer, [
        Child("redis", machine.redis_command(redis_server, redis_port, config.run_dir), redis, logs / "redis.log"),
        service("buffer", plain, buffer),
        *([service("trainer", for_torch, f"127.0.0.1:{next(ports)}")] if config.trains else []),
        *(service("explorer", for_torch, f"127.0.0.1:{next(ports)}", n) for n in range(explorers)),
        *(service("worker", plain, None, n) for n in range(workers)),
    ]


def _supervise(
    processes: Processes, buffer_address: str, progress: Progress, silence_s: float
) -> buffer_pb2.GetStatusResponse:
    """Returns when the ledger says that the run has ended."""
    with rpc.blocking_channel(buffer_address) as channel:
        buffer, last_answer, step = BufferServiceStub(channel), time.monotonic(), None
        starting = processes.http_server()
        while True:
            try:
                status = buffer.GetStatus(buffer_pb2.GetStatusRequest(), timeout=2)
                last_answer = time.monotonic()
            except grpc.RpcError:
                status = None
                if time.monotonic() - last_answer > silence_s:
                    raise TercetError(f"The buffer has not answered for {silence_s:g} s.") from None
            for warning in processes.new_warnings():
                progress.warn(warning)
            if status:
                progress.update(status)
                if status.state != buffer_pb2.RUN_STATE_RUNNING:
                    return status
                if status.step != step:
                    step = status.step
                    processes.note_progress()
            if starting and rpc.is_serving(starting.address or "", timeout_s=1):
                progress.say(f"Ready. The base URL for OpenAI clients is {starting.url}/v1", style="bold")
                starting = None
            for revival in processes.revive():
                progress.say(revival)
            for _ in range(10):
                time.sleep(POLL_S / 10)
                if processes.any_dead():
                    break

"""A run's real services, started one by one so that the trainer and the explorer can be given stand-ins."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from buffer_path import redis_server
from tercet import run_folder
from tercet.config import load_config
from tercet.launch.machine import allocator_environment, free_ports


@contextmanager
def services(project: Path, overrides: list[str], script: str, environment: Mapping[str, str] = {}) -> Iterator[Path]:
    """Yields the run folder. `script` is a file beside this one that takes the arguments of `tercet`."""
    with ExitStack() as stack:
        run_dir, ports = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_ports()
        buffer, redis = f"127.0.0.1:{next(ports)}", stack.enter_context(redis_server(run_dir))
        shared = {"TERCET_REDIS": redis, "TERCET_BUFFER": buffer, "TERCET_SCRATCH": str(run_dir)}
        overrides = [f"run_dir={run_dir}", *overrides]
        config = [str(project / "config.yaml"), *overrides]
        with_stand_ins, plain = [str(Path(__file__).with_name(script))], ["-m", "tercet"]
        commands = [[*plain, "buffer", *config, f"--listen={buffer}"]]
        for name in ("trainer", "explorer"):
            commands.append([*with_stand_ins, name, *config, f"--listen=127.0.0.1:{next(ports)}"])
        commands += [[*plain, "worker", *config]] * load_config(project / "config.yaml", overrides).workers
        log = stack.enter_context((run_dir / "services.log").open("a"))
        for command in commands:
            allocator = allocator_environment() if command[0] in with_stand_ins else {}  # as `tercet run` has it
            variables = {**os.environ, **allocator, **shared, **environment}
            process = stack.enter_context(subprocess.Popen([sys.executable, *command], env=variables, stderr=log))
            stack.callback(process.terminate)
        yield run_dir


def wait_for_lines(run_dir: Path, count: int) -> list[dict[str, float]]:
    """The first lines of the run's metrics."""
    metrics, deadline = run_dir / run_folder.METRICS, time.monotonic() + 120 + 10 * count
    while not metrics.exists() or metrics.read_text().count("\n") < count:
        if time.monotonic() > deadline:
            sys.exit(f"The run did not get there:\n{(run_dir / 'services.log').read_text()[-4000:]}")
        time.sleep(1)
    return [json.loads(line) for line in metrics.read_text().split("\n")[:count]]

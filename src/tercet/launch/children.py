"""Which processes a local run has, and how each is started."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tercet import run_folder, scratch
from tercet.config import Config
from tercet.launch import machine, serve, services
from tercet.net.service import Addresses

_WITH_TORCH = {"trainer": services.trainer, "explorer": services.explorer}


@dataclass(frozen=True)
class Child:
    """One process of a run."""

    name: str
    command: Sequence[str]
    address: str | None  # a worker has none
    log: Path
    environment: Mapping[str, str]
    url: str | None = None  # if it serves HTTP too
    function: Callable[[], None] | None = None  # does what the command does, in a fork of the fork server


class LocalRun:
    """Gives each of a run's processes a free port on loopback."""

    def __init__(self, config: Config, redis_server: str) -> None:
        self._config, self._redis_server = config, redis_server
        self._logs = config.run_dir / run_folder.LOGS
        self._ports = machine.free_ports()
        self._redis_port = next(self._ports)
        self._redis_url = f"redis://127.0.0.1:{self._redis_port}"
        self.buffer_address = self._free_address()

    def children(self) -> list[Child]:
        config = self._config
        children = [self._redis(), self._service("buffer", self.buffer_address)]
        if config.trains:
            children.append(self._service("trainer", self._free_address()))
        if config.samples_tasks:
            explorers = range(config.rollout.explorers)
            children += [self._service("explorer", self._free_address(), index) for index in explorers]
            children += [self._service("worker", None, index) for index in range(config.workers)]
        elif config.is_serving:
            children.append(self._service("explorer", self._free_address()))
        return children

    def _redis(self) -> Child:
        command = machine.redis_command(self._redis_server, self._redis_port, self._config.run_dir)
        return Child("redis", command, f"127.0.0.1:{self._redis_port}", self._logs / "redis.log", dict(os.environ))

    def _service(self, name: str, address: str | None, index: int = 0) -> Child:
        config_file = self._config.run_dir / run_folder.RESOLVED_CONFIG
        # -P: a file in the working folder, such as random.py, must not replace a module.
        command = [sys.executable, "-P", "-m", "tercet", name, str(config_file)]
        if address:
            command += ["--listen", address]
        environment, function = self._environment(), None
        if name in _WITH_TORCH:
            environment |= machine.allocator_environment()
            addresses = Addresses(self._redis_url, self.buffer_address, listen=address or "")
            function = partial(_WITH_TORCH[name], config_file, (), addresses)
        log = self._logs / (f"{name}-{index + 1}.log" if index else f"{name}.log")
        url = serve.base_url(self._config) if self._config.is_serving and name == "explorer" else None
        return Child(name, command, address, log, environment, url, function)

    def _environment(self) -> dict[str, str]:
        environment = os.environ | {"TERCET_REDIS": self._redis_url, "TERCET_BUFFER": self.buffer_address}
        environment.setdefault(scratch.VARIABLE, str(self._config.run_dir))
        # The user's own values of these two could only be right for one service.
        environment["TERCET_ADVERTISE"] = ""
        environment["TERCET_METRICS"] = self._free_address() if self._config.monitor.prometheus else ""
        return environment

    def _free_address(self) -> str:
        return f"127.0.0.1:{next(self._ports)}"

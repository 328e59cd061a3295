"""Start the run's processes, start again those that die, and leave none behind."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tercet import run_folder, scratch
from tercet.errors import DISK_FULL, EXIT_DISK_FULL, EXIT_ERROR, EXIT_REPLACED, TO_SAVE_MEMORY, TercetError
from tercet.launch import zygote
from tercet.launch.reaper import kill_sessions

# A process that dies this many times with no step trained in between ends the run. SIGKILL comes from outside
# and says less about the process, so it is tolerated for longer.
MAX_CRASHES = 5
MAX_KILLS = 10
# A server may train no step for days, so having lived this long also counts as progress.
SETTLED_S = 3600

# The child registers with the reaper itself, so there is no moment at which it runs unknown.
_REGISTER_THEN_RUN = 'echo $$ >&0 && exec "$@" </dev/null'
_WARNING = re.compile(r"^[\d:, -]+ (?:WARNING|ERROR) (.*(?:\n\t.*)*)", re.MULTILINE)


@dataclass(eq=False)
class Child:
    name: str
    command: Sequence[str]
    address: str | None
    log: Path
    environment: Mapping[str, str] | None = None
    url: str | None = None  # if it serves HTTP too
    torch_arguments: Sequence[str] = ()  # those of `tercet`, if it may be forked from a process that has torch
    process: subprocess.Popen[bytes] | zygote.Forked = field(init=False)
    deaths: int = 0
    started_at: float = 0
    started_at_byte: int = 0
    read_to_byte: int = 0

    def log_since(self, offset: int) -> bytes:
        with self.log.open("rb") as file:
            file.seek(offset)
            return file.read()


class Processes:
    def __init__(self, run_dir: Path, lock: IO[bytes]) -> None:
        self._services_file = run_dir / run_folder.SERVICES
        self._children: list[Child] = []
        # The reaper shares the lock, so the next run cannot start until this one's processes are dead.
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", "-m", "tercet.launch.reaper", str(self._services_file)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        )
        assert self._reaper.stdin
        self._registry = self._reaper.stdin

    def start(self, children: Sequence[Child]) -> None:
        for child in sorted(children, key=lambda each: bool(each.torch_arguments)):  # forks wait for the imports
            child.log.parent.mkdir(exist_ok=True)
            self._spawn(child)
            child.read_to_byte = child.started_at_byte
            self._children.append(child)
        self._children.sort(key=children.index)
        self._write_services()

    def adopt_this_fork(self) -> None:
        """Call in a fork of the launcher, so that it dies with the launcher too."""
        os.setsid()
        self._registry.write(f"{os.getpid()}\n".encode())
        self._registry.close()

    def forget(self, session: int) -> None:
        """Kill what is left of a session, whose id the system may then give to a stranger."""
        kill_sessions({session})
        self._registry.write(f"-{session}\n".encode())

    def close(self) -> None:
        kill_sessions({child.process.pid for child in self._children})
        for child in self._children:
            child.process.wait()
        if forks := zygote.start():
            forks.close()
        self._registry.close()
        self._reaper.wait()
        scratch.sweep(self._services_file.parent)

    def note_progress(self) -> None:
        for child in self._children:
            child.deaths = 0

    def http_server(self) -> Child | None:
        return next((child for child in self._children if child.url), None)

    def any_dead(self) -> bool:
        return any(child.process.poll() is not None for child in self._children)

    def revive(self) -> Iterator[str]:
        """Replace each process that has died, and say so. Raises if one cannot be helped."""
        for child in list(self._children):
            if (code := child.process.poll()) is None:
                continue
            self.forget(child.process.pid)
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            if code == EXIT_REPLACED:
                self._children.remove(child)
                news = f"The {child.name} has been replaced by one that was started elsewhere."
            else:
                _check_revivable(child, code, how)
                self._spawn(child)
                news = f"The {child.name} {how} and has been started again. Its log is {child.log}."
            self._write_services()
            yield news

    def new_warnings(self) -> Iterator[str]:
        for child in self._children:
            lines, newline, _ = child.log_since(child.read_to_byte).rpartition(b"\n")
            child.read_to_byte += len(lines + newline)
            for message in _WARNING.findall(lines.decode(errors="replace")):
                yield message.replace("\n\t", "\n")

    def _spawn(self, child: Child) -> None:
        with child.log.open("ab") as log:
            child.started_at, child.started_at_byte = time.monotonic(), log.tell()
            forks = zygote.start() if child.torch_arguments else None
            forked = forks and forks.fork(
                child.torch_arguments, child.environment or {}, log.fileno(), self._registry.fileno()
            )
            child.process = forked or subprocess.Popen(
                ["/bin/sh", "-c", _REGISTER_THEN_RUN, "sh", *child.command],
                stdin=self._registry,
                stdout=log,
                stderr=log,
                env=child.environment,
                start_new_session=True,
            )

    def _write_services(self) -> None:
        services = [{"name": each.name, "pid": each.process.pid, "address": each.address} for each in self._children]
        for service, child in zip(services, self._children, strict=True):
            if address := (child.environment or {}).get("TERCET_METRICS"):
                service["metrics"] = f"http://{address}/metrics"
        if server := self.http_server():
            services.append({"name": "http", "pid": server.process.pid, "address": server.url})
        run_folder.replace_text(self._services_file, json.dumps(services, indent=1) + "\n")


def _check_revivable(child: Child, code: int, how: str) -> None:
    output = child.log_since(child.started_at_byte).decode(errors="replace")
    if code == EXIT_DISK_FULL or (code > 0 and shutil.disk_usage(child.log).free < 1 << 16):
        raise TercetError(DISK_FULL)
    if code == EXIT_ERROR and (stated := re.split(r"(?m)^error: ", output)[1:]):
        raise TercetError(stated[-1].strip())
    child.deaths = child.deaths + 1 if time.monotonic() - child.started_at < SETTLED_S else 1
    if child.deaths >= (MAX_KILLS if code == -signal.SIGKILL else MAX_CRASHES):
        hint = f" The machine may be out of memory. {TO_SAVE_MEMORY}" if code == -signal.SIGKILL else ""
        ending = "\n".join(output.strip().splitlines()[-15:])
        raise TercetError(f"The {child.name} {how}, {child.deaths} times in a row.{hint} {child.log} ends:\n{ending}")

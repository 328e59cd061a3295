"""Start the run's processes, start again those that die or freeze, and leave none behind."""

import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import psutil

from tercet import run_folder, scratch
from tercet.errors import DISK_FULL, EXIT_DISK_FULL, EXIT_ERROR, EXIT_REPLACED, TO_SAVE_MEMORY, TercetError
from tercet.launch import alerts, fork_server, freezes, lineage
from tercet.launch.children import Child

# A process that dies this many times with no step trained in between ends the run. SIGKILL comes from outside
# and says less about the process, so it is tolerated for longer.
MAX_CRASHES = 5
MAX_KILLS = 10
# A server may train no step for days, so having lived this long also counts as progress.
SETTLED_S = 3600

# The child registers with the reaper itself, so there is no moment at which it runs unknown.
_REGISTER_THEN_RUN = 'echo $$ >&0 && exec "$@" </dev/null'
_FULL_DISK_BYTES = 1 << 16  # with less than this free, a crash is put down to the disk
_SHOWN_LOG_LINES = 15


class _Supervised:
    """A child's current process, and what is known of those before it."""

    def __init__(self, child: Child, registry: IO[bytes], mark: int) -> None:
        self.child, self._registry, self._mark = child, registry, mark
        self.watched: freezes.Watched | None = None
        self.deaths = 0
        child.log.parent.mkdir(exist_ok=True)
        self._alerts = alerts.AlertReader(child.log.with_name(f".{child.log.stem}.alerts"))
        self._warnings: list[str] = []
        self.start()

    def start(self) -> None:
        child = self.child
        environment = {**child.environment, alerts.VARIABLE: str(self._alerts.path)}
        self._cause: str | None = None
        self._started_at = time.monotonic()
        with child.log.open("ab") as log:
            self._log_start = log.tell()
            forked = None
            if child.function:
                forked = fork_server.fork(child.function, environment, child.log, self._registry.fileno())
            self.process = forked or subprocess.Popen(
                ["/bin/sh", "-c", _REGISTER_THEN_RUN, "sh", *child.command],
                stdin=self._registry,
                stdout=log,
                stderr=log,
                env=environment,
                start_new_session=True,
            )
        lineage.put_mark(self.process.pid, self._mark)  # long before it has got as far as any code of the user's
        with suppress(psutil.NoSuchProcess):
            self.watched = freezes.Watched(child.name, psutil.Process(self.process.pid), child.address)

    def take_warnings(self) -> list[str]:
        self._read_alerts()
        warnings, self._warnings = self._warnings, []
        return warnings

    def count_death(self, code: int) -> None:
        """Count a death. Raises if starting the process again would not help."""
        is_disk_full = code > 0 and shutil.disk_usage(self.child.log).free < _FULL_DISK_BYTES
        if code == EXIT_DISK_FULL or is_disk_full:
            raise TercetError(DISK_FULL)
        self._read_alerts()
        if code == EXIT_ERROR and self._cause:
            raise TercetError(self._cause)
        if time.monotonic() - self._started_at >= SETTLED_S:
            self.deaths = 0
        self.deaths += 1
        was_killed = code == -signal.SIGKILL
        if self.deaths >= (MAX_KILLS if was_killed else MAX_CRASHES):
            hint = f" The machine may be out of memory. {TO_SAVE_MEMORY}" if was_killed else ""
            raise TercetError(
                f"The {self.child.name} {self.how_it_ended(code)}, {self.deaths} times in a row.{hint} "
                f"{self.child.log} ends:\n{self._end_of_log()}"
            )

    def how_it_ended(self, code: int) -> str:
        if isinstance(self.process, fork_server.ForkedService) and self.process.has_lost_its_server:
            return "was stopped because the fork server died"
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"

    def close(self) -> None:
        """Collect the process, which has been killed, and remove its alerts."""
        self.process.wait()
        self._alerts.path.unlink(missing_ok=True)

    def _read_alerts(self) -> None:
        for alert in self._alerts.read_new():
            if alert.kind == "cause":
                self._cause = alert.message
            else:
                self._warnings.append(alert.message)

    def _end_of_log(self) -> str:
        with self.child.log.open("rb") as log:
            log.seek(self._log_start)
            lines = log.read().decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-_SHOWN_LOG_LINES:])


class Processes:
    """A run's processes. Each leads a session, which a reaper process kills if the launcher dies."""

    def __init__(self, run_dir: Path, lock: IO[bytes]) -> None:
        self._services_file = run_dir / run_folder.SERVICES
        self._supervised: list[_Supervised] = []
        self._mark = lineage.new_mark()
        self._freeze_news: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._freezes = freezes.FreezeWatch(self._list_watched, self._freeze_news.put)
        # The reaper shares the lock, so the next run cannot start until this one's processes are dead.
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", "-m", "tercet.launch.reaper", str(self._services_file), str(self._mark)],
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
        self._freezes.start()  # first, since a fork would wait for ever for a frozen fork server
        # Forks go last, since they wait for the fork server's imports.
        for child in sorted(children, key=lambda child: child.function is not None):
            self._supervised.append(_Supervised(child, self._registry, self._mark))
        self._supervised = sorted(self._supervised, key=lambda supervised: children.index(supervised.child))
        self._write_services()

    def adopt_this_fork(self) -> None:
        """Have the calling process, a fork of the launcher, die with the launcher too."""
        os.setsid()
        lineage.put_mark(os.getpid(), self._mark)
        self._registry.write(f"{os.getpid()}\n".encode())
        self._registry.close()

    def forget(self, session: int) -> None:
        """Kill what is left of a session, and withdraw its id, which the system may now give to a stranger.

        A daemon that has left the session lives until the run ends, since other processes may be using it.
        """
        lineage.kill_all({session})
        self._registry.write(f"-{session}\n".encode())

    def close(self) -> None:
        self._freezes.close()
        try:
            lineage.kill_all({supervised.process.pid for supervised in self._supervised}, self._mark)
            fork_server.thaw()
            for supervised in self._supervised:
                supervised.close()
        finally:  # even after a Ctrl-C in the lines above, the reaper finishes their work and frees the lock
            self._registry.close()
            self._reaper.send_signal(signal.SIGCONT)
            self._reaper.wait()
        scratch.sweep(self._services_file.parent)

    def note_progress(self) -> None:
        for supervised in self._supervised:
            supervised.deaths = 0

    def any_dead(self) -> bool:
        return any(supervised.process.poll() is not None for supervised in self._supervised)

    def revive(self) -> Iterator[str]:
        """Replace each process that has died, and yield a sentence about it. Raises if one cannot be helped."""
        while not self._freeze_news.empty():
            yield self._freeze_news.get()
        for supervised in list(self._supervised):
            code, child = supervised.process.poll(), supervised.child
            if code is None:
                continue
            self.forget(supervised.process.pid)
            if code == EXIT_REPLACED:
                supervised.close()
                self._supervised.remove(supervised)
                news = f"The {child.name} has been replaced by one that was started elsewhere."
            else:
                supervised.count_death(code)
                how = supervised.how_it_ended(code)
                supervised.start()
                news = f"The {child.name} {how} and has been started again. Its log is {child.log}."
            self._write_services()
            yield news

    def new_warnings(self) -> list[str]:
        return [warning for supervised in self._supervised for warning in supervised.take_warnings()]

    def _list_watched(self) -> Iterator[freezes.Watched]:
        for supervised in list(self._supervised):
            if supervised.watched:
                yield from freezes.with_helpers(supervised.watched)
        if server := fork_server.process():
            yield freezes.Watched("fork server", server)

    def _write_services(self) -> None:
        services: list[dict[str, Any]] = []
        endpoints = []
        for supervised in self._supervised:
            child, pid = supervised.child, supervised.process.pid
            services.append({"name": child.name, "pid": pid, "address": child.address})
            if child.name != "redis" and (metrics_address := child.environment.get("TERCET_METRICS")):
                services[-1]["metrics"] = f"http://{metrics_address}/metrics"
            if child.url:
                endpoints.append({"name": "http", "pid": pid, "address": child.url})
        run_folder.replace_text(self._services_file, json.dumps(services + endpoints, indent=1) + "\n")

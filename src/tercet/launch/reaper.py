"""Kills the launcher's children, and theirs, when the launcher is gone, however it went.

Each child leads a session and writes its id to this process's standard input. A negative id withdraws one.
The input ends when the launcher does.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Collection
from pathlib import Path

import psutil

_PATIENCE_S = 5


def kill_sessions(sessions: Collection[int]) -> None:
    """Kill every process in these sessions. Process groups would not do: a worker gives each job one of its own."""
    deadline = time.monotonic() + _PATIENCE_S
    while time.monotonic() < deadline:
        found = False
        for pid in reversed(psutil.pids()):  # newest first, so that nothing sees Redis go and complains
            with contextlib.suppress(OSError, psutil.Error):
                if pid and os.getsid(pid) in sessions and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    os.kill(pid, signal.SIGKILL)
                    found = True
        if not found:
            return
        time.sleep(0.01)


def main(services_file: Path) -> None:
    sessions: set[int] = set()
    for line in sys.stdin:
        session = int(line)
        if session > 0:
            sessions.add(session)
        else:
            sessions.discard(-session)
    kill_sessions(sessions)
    services_file.unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Start a `tercet` command for a benchmark, and watch its memory."""

import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tercet import run_folder
from tercet.net import rpc


class Running:
    def __init__(self, process: psutil.Popen) -> None:
        self.process, self.peak_bytes = process, 0

    def wait_until(self, condition: Callable[[], object], timeout_s: float = 120) -> None:
        deadline = time.monotonic() + timeout_s
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{' '.join(self.process.args)} ended, or took too long")
            time.sleep(0.05)

    def address(self, run_dir: Path, name: str) -> str:
        """Of a service, once the run's explorer answers."""
        self.wait_until((run_dir / run_folder.SERVICES).exists)
        addresses = {
            service["name"]: service["address"] for service in json.loads((run_dir / run_folder.SERVICES).read_text())
        }
        self.wait_until(lambda: rpc.is_serving(addresses.get("explorer", addresses["buffer"]), 1))
        return str(addresses[name])

    def watch(self) -> None:
        while self.process.poll() is None:
            self.peak_bytes = max(self.peak_bytes, resident_bytes(self.process))
            time.sleep(0.5)


def resident_bytes(process: psutil.Process) -> int:
    try:
        return sum(member.memory_info().rss for member in (process, *process.children(recursive=True)))
    except psutil.Error:  # one of them has just exited
        return 0


@contextmanager
def tercet(*arguments: object) -> Iterator[Running]:
    with tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-m", "tercet", *map(str, arguments)]
        running = Running(psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT))
        threading.Thread(target=running.watch, daemon=True).start()
        try:
            yield running
        except Exception:
            output.seek(0)
            print(output.read()[-4000:], file=sys.stderr)
            raise
        finally:
            with suppress(psutil.NoSuchProcess):
                running.process.send_signal(signal.SIGINT)
            running.process.wait(60)

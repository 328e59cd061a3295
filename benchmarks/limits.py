"""What a request at each limit costs a served run, and how soon one past it is refused. It needs Linux.

The explorer and the buffer each get a cap on their memory. `/health` is called throughout.
"""

import argparse
import json
import os
import re
import signal
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import grpc
import psutil

from limits_cases import Case, cases
from running import tercet
from tercet import run_folder
from tercet.net import rpc, streams
from tiny_project import write_project

HEADROOM_BYTES = 2 << 30  # the cap, above what a service has once it is ready
TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }}</s>{% endfor %}assistant "
# Each service loads this. At a signal it gives back its free memory, so that no case hides in what another left.
SITE_CUSTOMIZE = """
import ctypes, gc, os, pathlib, signal
def clean(*_):
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    pathlib.Path(__file__).with_name(f"cleaned-{os.getpid()}").touch()
signal.signal(signal.SIGUSR2, clean)
"""
SMALL_REQUEST = b'{"messages": [{"role": "user", "content": "hello"}]}'
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Services:
    """Sends requests to a served run, and watches the memory of its explorer and its buffer."""

    def __init__(self, run_dir: Path) -> None:
        listed = {service["name"]: service for service in json.loads((run_dir / run_folder.SERVICES).read_text())}
        self._folder = run_dir.parent
        self._addresses = {name: service["address"] for name, service in listed.items()}
        self._processes = [psutil.Process(listed[name]["pid"]) for name in ("explorer", "buffer")]
        for process in self._processes:
            cap = process.memory_info().vms + HEADROOM_BYTES
            process.rlimit(psutil.RLIMIT_AS, (cap, cap))

    def send(self, route: str, data: bytes) -> str:
        """Send a body to an HTTP route, a message to a call, or a field to the stream. Returns the outcome."""
        if route.startswith("/"):
            return self.over_http(route, data)
        if "/" not in route:
            return self._over_redis(route, data)
        address = self._addresses["explorer" if route.startswith("Explorer") else "buffer"]
        with rpc.blocking_channel(address) as channel:
            call: Any = channel.unary_unary(f"/tercet.v1.{route}")
            try:
                call(data, timeout=120)
            except grpc.RpcError as error:
                return f"{error.code().name} {error.details()}"
        return "OK"

    def over_http(self, route: str, body: bytes | None = None) -> str:
        try:
            with _DIRECT.open(self._addresses["http"] + route, body, timeout=120) as response:
                return str(response.status)
        except urllib.error.HTTPError as error:
            return f"{error.code} {json.load(error)['error']['message']}"
        except urllib.error.URLError:  # the server has answered and hung up while the body was still being sent
            return "closed"

    def _over_redis(self, field: str, data: bytes) -> str:
        client = streams.connect_blocking(f"redis://{self._addresses['redis']}")
        client.xadd(streams.EXPERIENCES, {field: data})
        while client.xlen(streams.EXPERIENCES):
            time.sleep(0.01)
        return "acknowledged"

    def reset_peaks(self) -> int:
        """Have the peaks start again from the memory in use now. Returns that."""
        self.over_http("/v1/chat/completions", SMALL_REQUEST)  # what is left of the last request goes with it
        for process in self._processes:
            process.send_signal(signal.SIGUSR2)
            cleaned = self._folder / f"cleaned-{process.pid}"
            while not cleaned.exists():
                self.over_http("/metrics")  # it wakes both event loops
            cleaned.unlink()
        for process in self._processes:
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
        return self.peak_bytes()

    def cpu_seconds(self) -> float:
        times = [process.cpu_times() for process in self._processes]
        return float(sum(spent.user + spent.system for spent in times))

    def peak_bytes(self) -> int:
        statuses = [Path(f"/proc/{process.pid}/status").read_text() for process in self._processes]
        return sum(1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) for status in statuses)


@contextmanager
def calling_health(services: Services) -> Iterator[list[tuple[float, str]]]:
    """Call `/health` again and again inside the block. Yields each call's seconds and outcome."""
    calls: list[tuple[float, str]] = []
    has_ended = threading.Event()

    def call() -> None:
        while not (calls and has_ended.wait(0.1)):
            start = time.monotonic()
            outcome = services.over_http("/health")
            calls.append((time.monotonic() - start, outcome))

    thread = threading.Thread(target=call)
    thread.start()
    try:
        yield calls
    finally:
        has_ended.set()
        thread.join()


def measure(services: Services, case: Case) -> str:
    data = case.make()
    before, cpu_before = services.reset_peaks(), services.cpu_seconds()
    with calling_health(services) as calls:
        start = time.monotonic()
        outcome = services.send(case.route, data)
        seconds = time.monotonic() - start
    grown = max(0, services.peak_bytes() - before)
    failed = sum(status != "200" for _, status in calls)
    return (
        f"{case.name:<46} {len(data) / 1e6:6.2f} MB {grown / 1e6:6.1f} MB {grown / len(data):5.1f} x {seconds:6.2f} s "
        f"{services.cpu_seconds() - cpu_before:6.2f} s {max(calls)[0]:6.2f} s {failed:3}  {outcome:.90}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="measure the cases whose names have this text")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_project(folder)
        (folder / "sitecustomize.py").write_text(SITE_CUSTOMIZE)
        os.environ["PYTHONPATH"] = os.pathsep.join([name, *sys.path])
        os.environ["MALLOC_ARENA_MAX"] = "1"  # the other threads' heaps would keep their free memory
        os.environ["MALLOC_CONF"] = "dirty_decay_ms:0,muzzy_decay_ms:0"  # and so would jemalloc, where it is used
        (folder / "model/chat_template.jinja").write_text(TEMPLATE)
        overrides = [f"run_dir={folder / 'run'}", "eval=null", "serve.max_body_bytes=67108864"]
        with tercet("serve", folder / "config.yaml", *overrides) as running:
            running.address(folder / "run", "http")
            services = Services(folder / "run")
            print(
                "case, size, added peak memory, ratio, time, CPU time, slowest /health, failed /health calls, outcome"
            )
            for case in cases():
                if only in case.name:
                    print(measure(services, case), flush=True)


if __name__ == "__main__":
    main()

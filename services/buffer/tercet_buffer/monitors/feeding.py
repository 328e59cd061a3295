"""Copy metrics.jsonl to each monitor, on a thread of its own: one that is slow or broken never holds the run up."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable

from tercet.config import Config
from tercet.errors import first_line
from tercet.records.metrics_file import read_lines
from tercet_buffer.monitors.backends import BACKENDS, Backend, Prometheus

log = logging.getLogger(__name__)

FINISH_TIMEOUT_S = 60
_POLL_S, _RETRY_S = 1.0, 60.0


class Monitors:
    def __init__(self, config: Config, names: Iterable[str]) -> None:
        """Start feeding the back ends with these names, and Prometheus."""
        self._config = config
        self._ended = threading.Event()
        self._failed = False
        self._finishing: asyncio.Future[list[None]] | None = None
        backends = {name: BACKENDS[name] for name in names} | {"prometheus": Prometheus}
        self._threads = [
            threading.Thread(target=self._feed, args=(name, open_backend), daemon=True)
            for name, open_backend in backends.items()
        ]
        for thread in self._threads:
            thread.start()

    async def finish(self, *, failed: bool) -> None:
        """Wait until each monitor has every step, or has had its time. It can be called again."""
        self._failed = failed
        self._ended.set()
        if self._finishing is None:
            joins = [asyncio.to_thread(thread.join, FINISH_TIMEOUT_S) for thread in self._threads]
            self._finishing = asyncio.gather(*joins)
        await asyncio.shield(self._finishing)

    def _feed(self, name: str, open_backend: Callable[[Config], Backend]) -> None:
        while True:
            is_last_try = self._ended.is_set()
            try:
                self._copy(open_backend(self._config))
                return
            except Exception as error:  # from a service, its network or its library
                log.warning("The %s monitor failed, and the run goes on without it: %s", name, first_line(error))
            if is_last_try:
                return
            self._ended.wait(_RETRY_S)

    def _copy(self, backend: Backend) -> None:
        offset, is_last = 0, False
        while not is_last:
            is_last = self._ended.wait(_POLL_S)
            lines, offset = read_lines(self._config.run_dir, offset)
            for line in lines:
                step = int(line.pop("step"))
                if step >= backend.next_step:
                    backend.write(step, line)
        backend.close(self._failed)

"""Who loads a page, and which clients are kept out of training."""

import itertools

from pydantic import Field

from pagepush.manifest import Record, Resource

BANDWIDTHS_KBPS = (1500, 3000, 6000, 12_000, 24_000, 48_000, 96_000)
LATENCIES_MS = (10, 20, 40, 80, 160)
CPU_SLOWDOWNS = (1, 2, 4)
CACHE_AGES_S = (None, 3600)
HELD_OUT_ONE_IN = 5


class Client(Record):
    """A browser's network, CPU and cache."""

    bandwidth_kbps: float = Field(ge=1, le=1e8)
    latency_ms: float = Field(ge=0, le=60_000)  # one round trip
    cpu_slowdown: float = Field(1, gt=0, le=1000)
    cache_age_s: float | None = Field(None, ge=0)  # since the last visit, if there was one

    def has_cached(self, resource: Resource) -> bool:
        return self.cache_age_s is not None and resource.cache_s > self.cache_age_s


def clients(*, held_out: bool) -> list[Client]:
    """The clients to train on, or those to evaluate on.

    A fifth of the combinations of bandwidth, latency and CPU are held out, on diagonals through the grid.
    """
    grid = itertools.product(enumerate(BANDWIDTHS_KBPS), enumerate(LATENCIES_MS), enumerate(CPU_SLOWDOWNS))
    chosen = []
    for (i, bandwidth), (j, latency), (k, slowdown) in grid:
        is_held_out = (i + j + 2 * k) % HELD_OUT_ONE_IN == 0
        if is_held_out == held_out:
            chosen += [
                Client(bandwidth_kbps=bandwidth, latency_ms=latency, cpu_slowdown=slowdown, cache_age_s=age)
                for age in CACHE_AGES_S
            ]
    return chosen

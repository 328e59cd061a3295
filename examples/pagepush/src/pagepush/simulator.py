"""How long a page takes to load.

Each domain has one connection, with slow start. Responses that are flowing share the bandwidth equally. One thread
processes what has arrived, in turn, and only then does the browser learn of a resource's children.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from pagepush.clients import Client
from pagepush.manifest import Manifest
from pagepush.policies import Action, Policy

Objective = Literal["page", "above-fold"]

HANDSHAKE_TRIPS = 2  # TCP, then TLS 1.3
FIRST_WINDOW = 14_600  # bytes: ten segments
_NOTHING = 1e-3  # bytes that are only rounding


def load_ms(page: Manifest, client: Client, policy: Policy = (), objective: Objective = "page") -> float:
    """The time until the whole page, or all that is above its fold, has been processed."""
    done = _Load(page, client, policy).run()
    counted = page.resources
    if objective == "above-fold":
        counted = [resource for resource in counted if resource.above_fold or resource.id == 0]
    return max(done[resource.id] for resource in counted)


def gain(with_policy_ms: float, without_ms: float) -> float:
    """The share of the load time that is saved."""
    return (without_ms - with_policy_ms) / max(without_ms, 1)


@dataclass
class _Connection:
    ready_at: float
    window: float = FIRST_WINDOW
    credit: float = FIRST_WINDOW  # what is left of the window
    window_began: float | None = None
    unsent: dict[int, float] = field(default_factory=dict)  # bytes, by resource

    def bytes_to_next_end(self) -> float:
        """What each response can send before one of them ends, or the window does."""
        return min(*self.unsent.values(), self.credit / len(self.unsent))

    def double_window(self) -> None:
        self.window *= 2
        self.credit = self.window
        self.window_began = None


class _Load:
    """A simulation of one page load, driven by timers and by the flow of bytes."""

    def __init__(self, page: Manifest, client: Client, policy: Policy) -> None:
        self._page, self._client = page, client
        self._actions: dict[int, list[Action]] = defaultdict(list)
        for action in policy:
            self._actions[action.source].append(action)
        self._now = self._cpu_free_at = 0.0
        self._timers: list[tuple[float, int, Callable[[], None]]] = []  # a heap of (time, order, what to do)
        self._order = itertools.count()
        self._connections: dict[str, _Connection] = {}
        self._needed: set[int] = set()
        self._begun: set[int] = set()
        self._arrived: set[int] = set()
        self._done: dict[int, float] = {}

    def run(self) -> dict[int, float]:
        """Load the page. Returns the time at which each resource had been processed."""
        self._need(0)
        while len(self._done) < len(self._page.resources):
            next_timer_at = self._timers[0][0] if self._timers else math.inf
            if next_timer_at <= self._now:
                _, _, action = heapq.heappop(self._timers)
                action()
            else:
                self._flow(until=next_timer_at)
        return self._done

    def _at(self, time: float, then: Callable[[], None]) -> None:
        heapq.heappush(self._timers, (time, next(self._order), then))

    # The browser

    def _need(self, id: int) -> None:
        self._needed.add(id)
        if id in self._arrived:
            self._process(id)
        else:
            self._fetch(id)

    def _fetch(self, id: int) -> None:
        if id in self._begun:
            return
        self._begun.add(id)
        resource = self._page.resources[id]
        if self._client.has_cached(resource):
            self._arrive(id)
            self._act(id, from_server=False)
        else:
            sent_at = max(self._now, self._connection(id).ready_at)
            self._at(sent_at + self._client.latency_ms + resource.server_ms, partial(self._respond, id))

    def _arrive(self, id: int) -> None:
        if id not in self._arrived:
            self._arrived.add(id)
            if id in self._needed:
                self._process(id)

    def _process(self, id: int) -> None:
        work_ms = self._page.resources[id].cpu_ms * self._client.cpu_slowdown
        done_at = self._now
        if work_ms:  # only then does it wait for the thread
            done_at = max(self._now, self._cpu_free_at) + work_ms
            self._cpu_free_at = done_at
        self._at(done_at, partial(self._finish, id))

    def _finish(self, id: int) -> None:
        self._done[id] = self._now
        for child in self._page.children[id]:
            self._need(child)

    # The servers

    def _respond(self, id: int) -> None:
        self._send(id)
        self._act(id, from_server=True)

    def _act(self, source: int, *, from_server: bool) -> None:
        """Take a source's actions. A cached response still has its preload headers, but no server is there to push."""
        for kind, _, target in self._actions[source]:
            resource = self._page.resources[target]
            if kind == "preload":
                self._at(self._now, partial(self._fetch, target))
            elif from_server and self._client.has_cached(resource):  # the server cannot know, so the bytes are wasted
                self._at(self._now + resource.server_ms, partial(self._send, target))
            elif from_server and target not in self._begun:
                self._begun.add(target)
                self._at(self._now + resource.server_ms, partial(self._respond, target))

    def _send(self, id: int) -> None:
        self._connection(id).unsent[id] = self._page.resources[id].size

    # The network

    def _connection(self, id: int) -> _Connection:
        domain = self._page.group_of[id].domain
        if domain not in self._connections:
            self._connections[domain] = _Connection(self._now + HANDSHAKE_TRIPS * self._client.latency_ms)
        return self._connections[domain]

    def _flow(self, until: float) -> None:
        """Send bytes and move time on, but only as far as the end of a response or of a window."""
        sending = [connection for connection in self._connections.values() if connection.unsent and connection.credit]
        if not sending:
            self._now = until
            return
        responses = sum(len(connection.unsent) for connection in sending)
        rate = self._client.bandwidth_kbps / 8 / responses  # bytes a millisecond, for each response
        to_next_end = min(connection.bytes_to_next_end() for connection in sending)
        began = self._now
        sent = min(to_next_end, (until - began) * rate)
        self._now = min(until, began + to_next_end / rate)
        for connection in sending:
            self._account(connection, sent, began)

    def _account(self, connection: _Connection, sent: float, began: float) -> None:
        """Record that each of a connection's responses has sent some bytes since the time `began`."""
        if connection.window_began is None:
            connection.window_began = began
        connection.credit -= sent * len(connection.unsent)
        if connection.credit < _NOTHING:
            connection.credit = 0
            self._at(connection.window_began + self._client.latency_ms, connection.double_window)
        for id in list(connection.unsent):
            connection.unsent[id] -= sent
            if connection.unsent[id] < _NOTHING:
                del connection.unsent[id]
                if not self._client.has_cached(self._page.resources[id]):
                    self._arrive(id)

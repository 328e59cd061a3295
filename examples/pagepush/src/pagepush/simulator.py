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
    done = _Load(page, client, policy).run()
    return max(done[each.id] for each in page.resources if objective == "page" or each.above_fold or not each.id)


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


class _Load:
    def __init__(self, page: Manifest, client: Client, policy: Policy) -> None:
        self._page, self._client = page, client
        self._actions: dict[int, list[Action]] = defaultdict(list)
        for action in policy:
            self._actions[action.source].append(action)
        self._now = self._cpu_free_at = 0.0
        self._timers: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._connections: dict[str, _Connection] = {}
        self._needed: set[int] = set()
        self._begun: set[int] = set()
        self._arrived: set[int] = set()
        self._done: dict[int, float] = {}

    def run(self) -> dict[int, float]:
        """When each resource had been processed."""
        self._need(0)
        while len(self._done) < len(self._page.resources):
            if self._timers and self._timers[0][0] <= self._now:
                heapq.heappop(self._timers)[2]()
            else:
                self._flow(until=self._timers[0][0] if self._timers else math.inf)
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
        if work_ms := self._page.resources[id].cpu_ms * self._client.cpu_slowdown:
            self._cpu_free_at = max(self._now, self._cpu_free_at) + work_ms
        self._at(self._cpu_free_at if work_ms else self._now, partial(self._finish, id))

    def _finish(self, id: int) -> None:
        self._done[id] = self._now
        for child in self._page.children[id]:
            self._need(child)

    # The servers

    def _respond(self, id: int) -> None:
        self._send(id)
        self._act(id, from_server=True)

    def _act(self, source: int, *, from_server: bool) -> None:
        """A cached response still has its preload headers, but no server is there to push."""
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
        """Move time on, but only as far as the end of a response or of a window."""
        sending = [each for each in self._connections.values() if each.unsent and each.credit]
        if not sending:
            self._now = until
            return
        rate = self._client.bandwidth_kbps / 8 / sum(len(each.unsent) for each in sending)  # bytes a millisecond
        most = min(min(*each.unsent.values(), each.credit / len(each.unsent)) for each in sending)
        began, sent = self._now, min(most, (until - self._now) * rate)
        self._now = min(until, began + most / rate)
        for each in sending:
            each.window_began = began if each.window_began is None else each.window_began
            each.credit -= sent * len(each.unsent)
            if each.credit < _NOTHING:
                each.credit = 0
                self._at(each.window_began + self._client.latency_ms, partial(self._double_window, each))
            for id in list(each.unsent):
                each.unsent[id] -= sent
                if each.unsent[id] < _NOTHING:
                    del each.unsent[id]
                    if not self._client.has_cached(self._page.resources[id]):
                        self._arrive(id)

    @staticmethod
    def _double_window(connection: _Connection) -> None:
        connection.window *= 2
        connection.credit, connection.window_began = connection.window, None

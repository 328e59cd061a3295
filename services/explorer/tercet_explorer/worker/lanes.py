"""Inside a job's fork: hand the calls of plain functions to lanes, which the worker forks on request.

A lane is a process, and not a thread, so that its one call has the main thread and all of the user's globals to itself.
"""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tercet import plain_code
from tercet_explorer.worker.lane_supply import LaneOrders
from tercet_explorer.worker.pacing import Pacer

T = TypeVar("T")

_TICK_S = 0.02
_LOOKING_SHARE = 0.2  # the most of a job's time that the pacer's looks may take
_IDLE_S = 0.5  # after which a lane is given back, for other jobs to have
_REFUSED_S = 0.2  # how long not to ask again


@dataclass(eq=False)
class _Lane:
    pid: int
    connection: Connection
    call: "_Call | None" = None
    since: float = field(default_factory=time.monotonic)  # when its call began, or its last one ended
    pins: set["_Pin"] = field(default_factory=set)


@dataclass(eq=False)
class _Pin:
    """The tie of one episode's calls to a lane, which is chosen at the first."""

    task: int
    lane: _Lane | None = None
    is_in_place: bool = False


@dataclass(eq=False)
class _Call:
    task: int  # its assignment's place in the job
    request: bytes
    pin: _Pin | None
    answer: asyncio.Future[bytes]


class Lanes:
    """A job's lanes, and the calls that wait for one."""

    def __init__(self, orders: LaneOrders, *, spreads: bool, on_loss: Callable[[int, str | None], None]) -> None:
        """With `spreads`, each episode gets a lane of its own while there are any, so that it waits for no other.

        `on_loss` gets a task whose lane has gone, and how that died if it did so in one of the task's calls.
        """
        self._orders, self._spreads, self._on_loss = orders, spreads, on_loss
        self.pacer = Pacer()
        self._lanes: list[_Lane] = []
        self._queue: list[_Call] = []
        self._refused_at = -_REFUSED_S
        # For each task. The clocks' thread reads them.
        self.queued: Counter[int] = Counter()
        self.running: Counter[int] = Counter()

    def host(self, task: int) -> plain_code.Host:
        return _Host(self, task, None)

    async def submit(self, task: int, request: bytes, pin: _Pin | None) -> bytes:
        """Have a lane answer a request. If the caller is cancelled, a call that has begun is left to end."""
        if pin and pin.lane and pin.lane not in self._lanes:
            raise ConnectionError("the process that held this episode's objects has gone")
        call = _Call(task, request, pin, asyncio.get_running_loop().create_future())
        self._queue.append(call)
        self.queued[task] += 1
        self._dispatch()
        return await call.answer

    def kill_calls_of(self, task: int) -> None:
        """End the lanes that are in a call of this task's."""
        for lane in list(self._lanes):
            if lane.call and lane.call.task == task:
                self._lose(lane)

    async def tend(self) -> None:
        """Let more calls run while those under way only wait, and give back idle lanes. Runs until cancelled."""
        looks_s = deque([0.0], maxlen=2)  # one slow look, as the first is, must not put off the next
        while True:
            started = time.monotonic()
            if self._queue:
                self.pacer.look({lane.pid: lane.since for lane in self._lanes if lane.call})
            looks_s.append(time.monotonic() - started)
            self._dispatch()
            for lane in self._lanes[1:]:
                if not (lane.call or lane.pins) and started - lane.since > _IDLE_S:
                    self._end(lane)
            await asyncio.sleep(max(_TICK_S, min(looks_s) / _LOOKING_SHARE))

    def _dispatch(self) -> None:
        """Start as many of the queued calls as are allowed and have a lane.

        The oldest go first, but episodes that are under way go on before others begin.
        """
        room = self.pacer.allowed - self.running.total()
        has_free_lanes = True
        for call in sorted(self._queue, key=lambda call: not (call.pin and call.pin.lane)):
            if room <= 0:
                return
            lane = call.pin.lane if call.pin else None
            if call.answer.cancelled() or (lane and lane not in self._lanes):
                call.answer.cancel()
                self._unqueue(call)
                continue
            if not lane and has_free_lanes:
                lane = self._free_lane()
                has_free_lanes = lane is not None
            if lane and not lane.call:
                self._start(call, lane)
                room -= 1

    def _free_lane(self) -> _Lane | None:
        """The idle lane that the fewest episodes are tied to, or a new one."""
        idle = min((lane for lane in self._lanes if not lane.call), key=lambda lane: len(lane.pins), default=None)
        if idle and not (idle.pins and self._spreads):
            return idle
        if self._lanes and time.monotonic() - self._refused_at < _REFUSED_S:
            return idle
        supplied = self._orders.start()
        if not supplied:
            self._refused_at = time.monotonic()
            return idle
        lane = _Lane(*supplied)
        self._lanes.append(lane)
        asyncio.get_running_loop().add_reader(lane.connection, self._receive, lane)
        return lane

    def _start(self, call: _Call, lane: _Lane) -> None:
        self.running[call.task] += 1
        self._unqueue(call)
        lane.call, lane.since = call, time.monotonic()
        if call.pin:
            call.pin.lane = lane
            lane.pins.add(call.pin)
        with suppress(ConnectionError):  # `_receive` will find that it has died
            lane.connection.send_bytes(call.request)

    def _unqueue(self, call: _Call) -> None:
        self._queue.remove(call)
        self.queued[call.task] -= 1

    def _receive(self, lane: _Lane) -> None:
        if not lane.connection.poll():  # a loop that a SystemExit has interrupted reports an event twice
            return
        try:
            answer, cpu_s = lane.connection.recv()
        except (EOFError, OSError):
            self._lose(lane)
        else:
            call, started = lane.call, lane.since
            assert call
            lane.call, lane.since = None, time.monotonic()
            self.running[call.task] -= 1
            self.pacer.note_end(lane.since - started, cpu_s)
            if not call.answer.cancelled():
                call.answer.set_result(answer)
        self._dispatch()

    def _lose(self, lane: _Lane) -> None:
        """End a lane that has died or must, and report the tasks that cannot go on without it."""
        death = self._end(lane)
        if call := lane.call:
            self.running[call.task] -= 1
            self._on_loss(call.task, death)
            call.answer.cancel()
        for pin in list(lane.pins):
            self._on_loss(pin.task, None)

    def _end(self, lane: _Lane) -> str:
        self._lanes.remove(lane)
        asyncio.get_running_loop().remove_reader(lane.connection)
        death = self._orders.end(lane.pid)
        lane.connection.close()
        return death


class _Host:
    """The lanes as one task sees them."""

    def __init__(self, lanes: Lanes, task: int, pin: _Pin | None) -> None:
        self._lanes, self._task, self._pin = lanes, task, pin

    async def run(self, function: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        pin = self._pin
        request = None if pin and pin.is_in_place else plain_code.pack_request(function, arguments)
        if request is None:  # such as for a row to which `tasks.map` has added a lambda
            if pin:
                pin.is_in_place = True
            return await function(*arguments)
        result: T = plain_code.unpack_answer(await self._lanes.submit(self._task, request, pin))
        return result

    @asynccontextmanager
    async def pinned(self) -> AsyncIterator[plain_code.Host]:
        pin = _Pin(self._task)
        try:
            yield _Host(self._lanes, self._task, pin)
        finally:
            if pin.lane:
                pin.lane.pins.remove(pin)

"""How outcomes leave a job's fork: over a socket to the worker, which keeps its connection to Redis."""

import asyncio
import multiprocessing.connection
import socket
import time

import msgpack

from tercet.net.streams import Fields
from tercet.records import wire

_READ_BYTES = 1 << 18


class OutcomeWriter:
    """The fork's end of the socket. What it has written survives a kill of the fork."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection, self._writing = connection, asyncio.Lock()

    async def write(self, index: int, outcome: Fields) -> None:
        async with self._writing:
            await asyncio.get_running_loop().sock_sendall(self._connection, msgpack.packb([index, outcome]))

    async def flush(self) -> None:
        """Wait for the writes that have begun."""
        async with self._writing:
            pass


class OutcomeReader:
    """The worker's end of the socket. It never waits for the rest of a message, since the fork may be stuck."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._messages = msgpack.Unpacker(max_buffer_size=2 * wire.MAX_GROUP_BYTES)
        self.awaited: set[int] = set()  # the places in the job of the assignments that have no outcome yet
        self.unsent: list[Fields] = []
        self.has_ended = False

    def read(self, patience_s: float) -> None:
        """Add the next outcomes to `unsent`. It waits this long for any to come, and takes all that have."""
        deadline = time.monotonic() + patience_s
        while multiprocessing.connection.wait([self.connection], deadline - time.monotonic()):
            data = self.connection.recv(_READ_BYTES)
            self._messages.feed(data)
            for index, outcome in self._messages:
                self.awaited.remove(index)
                self.unsent.append(outcome)
            self.has_ended = not data
            if self.has_ended or not self.awaited:
                return
            deadline = 0

    def close(self) -> None:
        """Read what a dead fork has left, and close the socket."""
        self.read(0)
        self.connection.close()

"""Redis as transport: its keys, and bounded streams that make writers wait rather than trim."""

import asyncio
import itertools
import os
import time
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

import redis
import redis.asyncio
from redis.backoff import NoBackoff

from tercet.errors import TercetError
from tercet.net import security
from tercet.records.counts import Limits
from tercet.records.wire import MalformedError, check_limits, pack, unpack

EXPERIENCES = "tercet:experiences"
RUN_ENDED = "tercet:ended"  # how workers, which have no channel to the buffer, learn of the end
CONSUMER_GROUP = "readers"
EXPERIENCE_WINDOW = 1024
FULL_STREAM_TIMEOUT_S = 600.0
SETBACK = Limits(size=1 << 20, values=256, objects=16)
_MAX_SETBACK_CHARS = 1 << 15  # of each of its texts, which keeps it within that size

# redis-py's default of 5 s would end calls to a server that is merely busy.
_SOCKET_TIMEOUT_S = 30
_READ_WAIT_MS = 1000
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.002, 0.25  # between tries at a full stream
_ADD_IF_ROOM = """
if redis.call('XLEN', KEYS[1]) >= tonumber(ARGV[1]) then return 0 end
redis.call('XADD', KEYS[1], '*', unpack(ARGV, 2))
return 1
"""
_READ_BYTES = 8 << 20  # a read ends with the entry that passes this
# XREADGROUP has no limit on bytes, so this takes one entry at a time.
_READ_WHAT_FITS = """
local group, consumer, start, count, room = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4]), tonumber(ARGV[5])
local entries = {}
while #entries < count and room > 0 do
    local answer = redis.call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', 1, 'STREAMS', KEYS[1], start)
    local entry = answer and answer[1][2][1]
    if not entry then break end
    local id, fields = entry[1], entry[2] or {}
    table.insert(entries, {id, fields})
    for _, text in ipairs(fields) do room = room - #text end
    if start ~= '>' then start = id end
end
return entries
"""
_CONSUMER = "reader"

Fields = dict[bytes, bytes]
# Whose fault a setback is. failed: the user's code. lost: ours. bystander: a neighbour's. refused: the task's.
Kind = Literal["failed", "lost", "bystander", "refused"]


@dataclass(frozen=True)
class Setback:
    """Sent in place of a group: why a lease ended without one."""

    lease: str
    kind: Kind
    reason: str
    detail: str = ""

    def fields(self) -> Fields:
        """Its stream entry. A detail may quote the user's data, so it is shortened and made valid text."""
        return {b"setback": pack({name: _storable(text) for name, text in asdict(self).items()})}

    @classmethod
    def decode(cls, payload: bytes) -> "Setback":
        check_limits(payload, SETBACK)
        message = unpack(payload)
        values: list[Any] = [message.get(name, "") for name in ("lease", "kind", "reason", "detail")]
        is_text = all(isinstance(value, str) and "\0" not in value for value in values)
        if not is_text or message.get("kind") not in get_args(Kind):
            raise MalformedError("a setback needs a lease, a known kind and a reason, all as text")
        return cls(*values)


def _storable(text: str) -> str:
    """The start of a text, with its NULs and lone surrogates escaped."""
    if len(text) > _MAX_SETBACK_CHARS:
        text = f"{text[:_MAX_SETBACK_CHARS]}... ({len(text):,} characters in all)"
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()


def check_url(url: str) -> None:
    """Raise if a Redis URL is malformed, or names another machine and has no password."""
    try:
        settings = connect_blocking(url).get_connection_kwargs()
    except ValueError as error:
        raise TercetError(f"The address of Redis should be like redis://127.0.0.1:6379: {error}") from None
    host = settings.get("host", "localhost")
    if not security.is_loopback(host) and not settings.get("password"):
        raise TercetError(f"Redis on {host} needs a password. Set {security.TOKEN} to it, or put it in the URL.")


def connect(url: str) -> redis.asyncio.Redis:
    """A client that never retries by itself: after a lost answer, only the caller knows what is safe."""
    return redis.asyncio.from_url(url, **_options(url, redis.asyncio.retry.Retry))


def connect_blocking(url: str) -> redis.Redis:
    return redis.from_url(url, **_options(url, redis.retry.Retry))


def _options(url: str, retry: Any) -> dict[str, Any]:
    """A client's settings. What the URL itself says overrides them."""
    options = {"socket_timeout": _SOCKET_TIMEOUT_S, "retry": retry(NoBackoff(), 0), "protocol": 2}
    if token := security.token():
        options |= {"username": "default", "password": token}  # with a name, a server with no password accepts it too
    trusted = os.environ.get(security.TLS_CA)
    if trusted and url.startswith("rediss:"):
        options["ssl_ca_certs"] = trusted
    return options


async def add(client: redis.asyncio.Redis, stream: str, fields: Fields, window: int, timeout_s: float) -> None:
    """Append an entry, waiting while the stream holds `window` entries that are not yet acknowledged."""
    deadline = time.monotonic() + timeout_s
    arguments = list(itertools.chain(*fields.items()))
    pause = _FIRST_PAUSE_S
    while not await client.eval(_ADD_IF_ROOM, 1, stream, window, *arguments):
        if time.monotonic() > deadline:
            raise TercetError(f"Waited {timeout_s:g} s for the reader of {stream} to make room.")
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def add_what_fits(client: redis.Redis, stream: str, entries: list[Fields], window: int) -> list[Fields]:
    """Append entries until the stream holds `window`. Returns those that are left."""
    if not entries or client.xlen(stream) >= window:
        return entries
    pipeline = client.pipeline()
    for fields in entries:
        pipeline.eval(_ADD_IF_ROOM, 1, stream, window, *itertools.chain(*fields.items()))
    return [fields for fields, was_added in zip(entries, pipeline.execute(), strict=True) if not was_added]


async def ensure_group(client: redis.asyncio.Redis, stream: str) -> None:
    """Create a stream and its consumer group, unless they exist."""
    try:
        await client.xgroup_create(stream, CONSUMER_GROUP, id="0", mkstream=True)
    except redis.ResponseError as error:
        if "BUSYGROUP" not in str(error):
            raise


async def read(client: redis.asyncio.Redis, stream: str, count: int, *, pending: bool = False) -> dict[bytes, Fields]:
    """Read new entries, by id, waiting up to a second. With `pending`, read those that were never acknowledged.

    It reads up to `count`, and fewer if they are large.
    """
    if pending:
        return await _read_what_fits(client, stream, "0", count, _READ_BYTES)
    answer: Any = await client.xreadgroup(CONSUMER_GROUP, _CONSUMER, {stream: ">"}, 1, _READ_WAIT_MS)
    if not answer:
        return {}
    _, [(first_id, fields)] = answer[0]
    room = _READ_BYTES - sum(len(name) + len(value) for name, value in fields.items())
    return {first_id: fields} | await _read_what_fits(client, stream, ">", count - 1, room)


async def _read_what_fits(
    client: redis.asyncio.Redis, stream: str, start: str, count: int, room: int
) -> dict[bytes, Fields]:
    """Read up to `count` entries without waiting, until they fill `room` bytes."""
    entries: Any = await client.eval(_READ_WHAT_FITS, 1, stream, CONSUMER_GROUP, _CONSUMER, start, count, room)
    return {entry_id: dict(zip(texts[::2], texts[1::2], strict=True)) for entry_id, texts in entries}


async def acknowledge(client: redis.asyncio.Redis, stream: str, ids: list[bytes]) -> None:
    """Acknowledge entries and delete them, so that a stream's length is its backlog."""
    pipeline = client.pipeline()
    pipeline.xack(stream, CONSUMER_GROUP, *ids)
    pipeline.xdel(stream, *ids)
    await pipeline.execute()

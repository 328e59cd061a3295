"""Requests at each limit and past it, for limits.py. Each is as small as its counts allow."""

import json
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import msgpack

from tercet.data.shards import MAX_ROW_CHARS
from tercet.net import rpc_limits
from tercet.records import counts, wire
from tercet.v1.episodes_pb2 import FeedbackRequest
from tercet.v1.explorer_pb2 import ConverseRequest, GenerateRequest
from tercet.v1.tables_pb2 import WriteRequest
from tercet_explorer.apis import bodies, openai

SPARE = 1000  # of a limit, for the rest of a request
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
WRITE, GENERATE, CONVERSE = "TableService/Write", "ExplorerService/Generate", "ExplorerService/Converse"
SAMPLING: Any = {"samples": 1, "max_new_tokens": 1}
MESSAGE = {"role": "user", "content": "a"}
EXPERIENCE = {"tokens": bytes(8), "mask": b"\0\1"}  # the shortest that can be trained on
DENSEST_JSON = {"a": "bcdefghijklmnop"}  # with its comma, it has the bytes that an object needs
DENSEST_MSGPACK = {"a": "bcdefghijklm"}


class Case(NamedTuple):
    name: str
    route: str  # an HTTP path, SERVICE/CALL, or a field of a stream entry
    make: Callable[[], bytes]


def body(**fields: Any) -> bytes:
    return json.dumps(fields, separators=(",", ":")).encode()


def with_schema(items: list[Any]) -> bytes:
    return body(messages=[MESSAGE], tools=[{"function": {"name": "a", "parameters": {"enum": items}}}])


def with_arguments(items: list[Any]) -> bytes:
    call = {"function": {"name": "a", "arguments": body(a=items).decode()}}
    return body(messages=[MESSAGE, {"role": "assistant", "tool_calls": [call]}, MESSAGE])


def group(experiences: list[dict[str, Any]]) -> bytes:
    return wire.pack({"table": "limits", "id": uuid.uuid4().hex, "experiences": experiences})


def with_info(item: Any, count: int) -> bytes:
    lists = [[item] * min(wire.MAX_LIST_ITEMS, count - start) for start in range(0, count, wire.MAX_LIST_ITEMS)]
    return group([EXPERIENCE | {"info": {"a": lists}}])


def of_tokens(size: int) -> bytes:
    return group([{"tokens": bytes(size // 5 * 4), "mask": bytes(size // 5)}])


def write(make: Callable[[], bytes], groups: int = 1) -> bytes:
    return WriteRequest(groups=[make() for _ in range(groups)]).SerializeToString()


def generate(**prompt: Any) -> bytes:
    return GenerateRequest(sampling=SAMPLING, **prompt).SerializeToString()


def converse(earlier: int) -> bytes:
    turns: Any = [{"id": "a" * 12}] * earlier
    request = ConverseRequest(body_json=body(messages=[MESSAGE]).decode(), earlier=turns, sampling=SAMPLING)
    return request.SerializeToString()


def feedback(ids: int) -> bytes:
    return FeedbackRequest(reward=1, msg_ids=[""] * ids).SerializeToString()


def cases() -> Iterator[Case]:
    json_limits, free = bodies.BODY, counts.FREE_OBJECTS - SPARE
    yield Case("at: body bytes", CHAT, lambda: body(messages=[MESSAGE | {"content": "a" * (json_limits.size - SPARE)}]))
    yield Case("at: body values, as token ids", TEXT, lambda: body(prompt=[300] * (json_limits.values - SPARE)))
    yield Case("at: body values, in a schema", CHAT, lambda: with_schema([0] * (json_limits.values - SPARE)))
    yield Case("at: body objects", CHAT, lambda: with_schema([DENSEST_JSON] * (json_limits.objects - SPARE)))
    yield Case(
        "at: body objects, in arguments", CHAT, lambda: with_arguments([DENSEST_JSON] * (json_limits.objects - SPARE))
    )
    yield Case("at: body objects, only the free ones", CHAT, lambda: with_schema([{}] * free))
    yield Case("at: messages", CHAT, lambda: body(messages=[MESSAGE] * openai.MAX_MESSAGES))
    yield Case("at: Generate bytes", GENERATE, lambda: generate(text="a" * (MAX_ROW_CHARS - SPARE)))
    yield Case("at: call values", "ExplorerService/Feedback", lambda: feedback(rpc_limits.REQUEST.values - SPARE))
    yield Case("at: call objects", CONVERSE, lambda: converse(rpc_limits.REQUEST.objects - SPARE))
    largest = partial(of_tokens, wire.GROUP.size - SPARE)
    yield Case("at: group bytes", "group", largest)
    yield Case("at: group values", "group", lambda: with_info(1, wire.GROUP.values - SPARE))
    yield Case("at: group objects", "group", lambda: with_info(DENSEST_MSGPACK, wire.GROUP.objects - SPARE))
    yield Case("at: group objects, only the free ones", "group", lambda: with_info({}, free))
    yield Case("at: group objects, the dearest free ones", "group", lambda: with_info({"": 0}, free))
    yield Case("at: write bytes", WRITE, lambda: write(largest, 2))
    yield Case("at: write groups", WRITE, lambda: write(lambda: group([EXPERIENCE] * 16), 10_000))
    yield Case("at: write objects", WRITE, lambda: write(lambda: with_info({}, free), 32))

    yield Case("past: body bytes", CHAT, lambda: bytes(json_limits.size + 1))
    yield Case("past: body values", TEXT, lambda: body(prompt=[0] * (json_limits.values + 1)))
    yield Case("past: body objects", CHAT, lambda: body(messages=[{}] * 2_000_000))
    yield Case("past: body objects, in arguments", CHAT, lambda: with_arguments([{}] * 2_000_000))
    yield Case("past: body depth", CHAT, lambda: b"[" * 4_000_000)
    yield Case("past: a million wrong token ids", TEXT, lambda: body(prompt=[None] * 1_000_000))
    yield Case("past: a million msg_ids", "/feedback", lambda: body(reward=1, msg_ids=[123] * 1_000_000))
    yield Case("past: call values", "ExplorerService/Feedback", lambda: feedback(4_000_000))
    yield Case("past: call objects", CONVERSE, lambda: b"\x12\x00" * 12_000_000)
    yield Case("past: a prompt of 4 MB", GENERATE, lambda: generate(text="a " * 2_000_000))
    yield Case("past: group values", "group", lambda: with_info(1, wire.GROUP.values + 1))
    yield Case("past: group objects", "group", lambda: with_info({}, 24_000_000))
    yield Case("past: group objects, in a write", WRITE, lambda: write(lambda: with_info({}, 24_000_000)))
    yield Case("past: write objects", WRITE, lambda: write(lambda: with_info({}, free), 500))
    yield Case("past: setback objects", "setback", lambda: msgpack.packb({"format": 1, "a": [{}] * 1_000_000}))

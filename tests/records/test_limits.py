"""The limits on stream entries and gRPC requests, and fuzzing of what reads them."""

import json
import tracemalloc
from contextlib import suppress

import msgpack
import pytest
from google.protobuf.message import DecodeError
from hypothesis import given
from hypothesis import strategies as st

from support.fuzzing import BRIEF, JSON_VALUES, places_in, with_faults, with_wrong_bytes
from support.groups import group_of
from tercet.net import rpc_limits
from tercet.net.streams import Setback
from tercet.records import counts, wire
from tercet.v1 import explorer_pb2

GROUP = wire.encode_group(group_of([1.0, None], info={"steps": [{"a": 1}]}))
SETBACK = Setback("lease", "failed", "reason", "detail").fields()[b"setback"]
MSGPACK_VALUES = JSON_VALUES | st.binary(max_size=16) | st.just(msgpack.ExtType(1, b"")) | st.just({b"key": 1})
CONVERSE = explorer_pb2.DESCRIPTOR.services_by_name["ExplorerService"].methods_by_name["Converse"]
TURN = {"prompt_tokens": [1, 300], "temperature": 1.0, "choices": [{"tokens": [2], "logprobs": [-1.0]}]}
REQUEST = explorer_pb2.ConverseRequest(body_json="é", earlier=[TURN, TURN], sampling={"seed": 1 << 63})


def true_counts(value):
    parts = [value, *(outer[key] for outer, key in places_in(value))]
    keys = sum(len(part) for part in parts if isinstance(part, dict))
    return counts.Counts(len(parts) + keys, sum(isinstance(part, dict | list) for part in parts))


def with_info(info):
    return wire.encode_group(group_of([1.0], info=info))


def arrives(payload):
    wire.check_limits(payload)
    return wire.decode_group(payload, vocab_size=10)


def peak_bytes(function, *arguments):
    tracemalloc.start()
    try:
        with suppress(wire.MalformedError):
            function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@BRIEF
@given(JSON_VALUES)
def test_counting_agrees_with_parsing(value):
    found = true_counts(value)
    assert counts.count_msgpack(msgpack.packb(value), wire.GROUP) == found

    text = json.dumps(value).encode()
    counts.check_json(text, counts.Limits(len(text), found.values + found.objects, found.objects), max_depth=100)
    if found.objects:
        for values, objects in [(found.values - 1, 1000), (1000, found.objects - 1)]:
            with pytest.raises(counts.TooLargeError):
                counts.check_json(text, counts.Limits(len(text), values, objects), max_depth=100)


def test_marks_in_a_long_string_do_not_count():
    text = json.dumps(['[{",\\' * 200_000, "]"]).encode()
    counts.check_json(text, counts.Limits(len(text), values=3, objects=1), max_depth=1)
    with pytest.raises(counts.TooLargeError, match="nested more than 1 deep"):
        counts.check_json(text[:-1] + b", []]", wire.GROUP, max_depth=1)


@BRIEF
@given(with_faults(msgpack.unpackb(GROUP), MSGPACK_VALUES).map(msgpack.packb) | with_wrong_bytes(GROUP))
def test_a_faulty_group_is_refused_or_can_be_stored_and_shown(payload):
    with suppress(wire.MalformedError):
        group = arrives(payload)
        json.dumps([experience.info for experience in group.experiences], allow_nan=False)
        assert wire.encode_group(group).startswith(msgpack.packb({"format": 1})[1:], 1)


@BRIEF
@given(with_faults(msgpack.unpackb(SETBACK), MSGPACK_VALUES).map(msgpack.packb) | with_wrong_bytes(SETBACK))
def test_a_faulty_setback_is_refused_or_all_text(payload):
    with suppress(wire.MalformedError):
        assert all(isinstance(text, str) for text in vars(Setback.decode(payload)).values())


@BRIEF
@given(with_wrong_bytes(REQUEST.SerializeToString()))
def test_a_faulty_request_is_refused_or_read_as_protobuf_reads_it(data):
    assert rpc_limits.read_request(REQUEST.SerializeToString(), CONVERSE) == REQUEST
    with suppress(DecodeError):
        read = rpc_limits.read_request(data, CONVERSE)
        assert read.SerializeToString() == explorer_pb2.ConverseRequest.FromString(data).SerializeToString()


@pytest.mark.parametrize(
    ("info", "reason"),
    [
        ({"a": [[{}] * 1_000_000] * 3}, "maps and lists"),
        ({"a": [None] * 5_000_000}, "4,194,304 values"),
        ({"a": [float("nan")] * 50_000}, "finite"),
        ({"a": [b""] * 50_000}, "only text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusing_a_group_costs_little_memory(info, reason):
    payload = with_info(info)
    with pytest.raises(wire.MalformedError, match=reason):
        arrives(payload)
    assert peak_bytes(arrives, payload) < 30 * len(payload)


def test_lists_that_only_claim_to_be_long_are_never_allocated():
    payload = b"\xdd\x00\x10\x00\x00" * 1000 + bytes(1 << 20)
    assert peak_bytes(arrives, payload) < 30 * len(payload)


def test_a_large_group_of_a_usual_kind_is_within_the_limits():
    info = {"steps": [{"tool": "search", "arguments": {"page": step}} for step in range(500)], "entropy": [0.5] * 4000}
    assert len(arrives(wire.encode_group(group_of([1.0] * 64, info=info))).experiences) == 64


def test_a_stored_group_opens_though_it_would_not_be_taken_now():
    payload = with_info({"a": [{}] * 100_000})
    with pytest.raises(wire.MalformedError, match="too large"):
        wire.check_limits(payload)
    assert len(wire.decode_group(payload).experiences[0].info["a"]) == 100_000


def test_a_setback_is_bounded_and_ours_always_fit():
    with pytest.raises(wire.MalformedError, match="too large"):
        Setback.decode(wire.pack({"lease": "a", "kind": "lost", "reason": "a", "extra": [{}] * 1000}))
    (payload,) = Setback("lease", "refused", "bad_task", "\0\ud800" * 1_000_000).fields().values()
    detail = Setback.decode(payload).detail
    assert detail.startswith("\\0\\ud800") and detail.endswith("(2,000,000 characters in all)")

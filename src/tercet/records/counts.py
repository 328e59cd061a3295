"""Count what a message holds without building it, so that one with too much is refused before it costs anything.

A limit on bytes is not enough: an empty map is one byte of msgpack, and 72 bytes once Python has read it.
"""

import io
from dataclasses import dataclass
from typing import NamedTuple

import msgpack
import numpy as np

from tercet.errors import TercetError

FREE_OBJECTS = 1 << 16  # that a message may have however small it is

# The first bytes by which msgpack marks a map, and a list.
_MSGPACK_MAPS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_MSGPACK_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_ALL_BUT_JSON_MARKS = bytes(byte for byte in range(256) if byte not in b'"[]{},:')
_JSON_BLOCK_BYTES = 1 << 18


class TooLargeError(TercetError):
    """A message is past one of its limits."""


class Counts(NamedTuple):
    values: int  # every text, number, key, map and list
    objects: int  # the maps and lists among them


@dataclass(frozen=True)
class Limits:
    """The most that one kind of message may hold. docs/security.md lists them all."""

    size: int  # in bytes
    values: int
    objects: int
    bytes_an_object: int = 16  # of the message, that each object beyond the free ones needs

    def check_size(self, size: int) -> None:
        if size > self.size:
            raise TooLargeError(f"it has {size:,} bytes; the limit is {self.size:,}")

    def check_counts(self, counts: Counts, size: int) -> None:
        """Raise if a message of `size` bytes may not hold this much."""
        if counts.values > self.values:
            raise TooLargeError(f"it holds more than {self.values:,} values, which is the limit")
        most_objects = self.objects_for(size)
        if counts.objects > most_objects:
            raise TooLargeError(f"it holds more than {most_objects:,} maps and lists, the limit for {size:,} bytes")

    def objects_for(self, size: int) -> int:
        """The most maps and lists in a message of `size` bytes."""
        return min(self.objects, FREE_OBJECTS + size // self.bytes_an_object)


def count_msgpack(payload: bytes, limits: Limits) -> Counts:
    """Count a msgpack value. Raises TooLargeError as soon as it is past a limit, and ValueError if it is broken."""
    size = len(payload)
    limits.check_size(size)
    most_values, most_objects = limits.values, limits.objects_for(size)
    reader = msgpack.Unpacker(io.BytesIO(payload), max_buffer_size=size)
    values, objects, passed = 1, 0, 0
    try:
        while passed < values:
            passed += 1
            mark = payload[reader.tell()]
            if mark in _MSGPACK_MAPS:
                values += 2 * reader.read_map_header()
            elif mark in _MSGPACK_LISTS:
                values += reader.read_array_header()
            else:
                reader.skip()
                continue
            objects += 1
            if values > most_values or objects > most_objects:
                break
    except (IndexError, msgpack.OutOfData, msgpack.BufferFull):
        raise ValueError("it is cut off") from None
    counts = Counts(values, objects)
    limits.check_counts(counts, size)
    return counts


def check_json(text: bytes, limits: Limits, max_depth: int) -> None:
    """Raise TooLargeError if a JSON text is past a limit. Whether it is valid is left to its parser."""
    limits.check_size(len(text))
    # Without the escaped backslashes and quotes, every quote opens or closes a string.
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    all_marks = np.frombuffer(unescaped.translate(None, delete=_ALL_BUT_JSON_MARKS), np.uint8)
    values, objects, depth, is_in_string = 1, 0, 0, False
    for start in range(0, len(all_marks), _JSON_BLOCK_BYTES):
        block = all_marks[start : start + _JSON_BLOCK_BYTES]
        in_string = np.logical_xor.accumulate(block == ord('"')) ^ is_in_string
        is_in_string = bool(in_string[-1])
        marks = block[~in_string]
        opens = (marks == ord("[")) | (marks == ord("{"))
        closes = (marks == ord("]")) | (marks == ord("}"))
        separators = (marks == ord(",")) | (marks == ord(":"))

        changes = opens.astype(np.int32) - closes
        if depth + changes.cumsum().max(initial=0) > max_depth:
            raise TooLargeError(f"it is nested more than {max_depth} deep, which is the limit on recursion")
        depth += int(changes.sum())
        objects += int(opens.sum())
        values += int(opens.sum() + separators.sum())  # a value follows each, unless it opens an empty map or list
        limits.check_counts(Counts(values, objects), len(text))


def count_json_marks(text: bytes) -> Counts:
    """At least the counts of a JSON text, together with those of any JSON that its strings hold."""
    # A string may spell any mark by its code.
    objects = sum(map(text.count, (b"[", b"{", b"u005b", b"u005B", b"u007b", b"u007B")))
    return Counts(objects + text.count(b",") + text.count(b":"), objects)

"""The ways in which models write tool calls, and a parser that finds them in a reply as it arrives."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

ToolSchemas = Sequence[dict[str, Any]]  # each {"type": "function", "function": {...}}, as chat templates take them

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class Call:
    """A tool call that a reply makes."""

    name: str
    arguments: dict[str, Any]
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)


@dataclass(frozen=True)
class Format:
    """How one family of models writes a call."""

    start: str  # empty: the call is the whole reply
    end: str  # empty: the call runs to the next one, or to the end of the reply
    read: Callable[[str, ToolSchemas], Call]  # raises ValueError if the text between them is malformed
    inner_markers: tuple[str, ...] = ()  # special tokens that `read` has to see


def load_json(text: str) -> Any:
    """Parse JSON strictly, and to a bounded depth. Raises ValueError."""
    return from_json(text, allow_inf_nan=False)


def _call(name: object, arguments: object) -> Call:
    arguments = load_json(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and re.fullmatch(r"[\w.:/-]+", name) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name and an object of arguments")
    return Call(name, arguments)


def _read_json(text: str, tools: ToolSchemas) -> Call:
    call = load_json(text)
    if not isinstance(call, dict):
        raise ValueError("not an object")
    return _call(call.get("name"), call.get("arguments", call.get("parameters", {})))


def _read_unmarked_json(text: str, tools: ToolSchemas) -> Call:
    call = _read_json(text, tools)
    if call.name not in [tool["function"]["name"] for tool in tools]:
        raise ValueError("a reply that happens to be JSON")
    return call


def _read_name_and_json(text: str, tools: ToolSchemas) -> Call:
    name, _, arguments = text.partition("[ARGS]")
    return _call(name.strip(), arguments)


def _tagged(whole: str, pair: str) -> Callable[[str, ToolSchemas], Call]:
    """A reader for a format that writes each argument as bare text between tags.

    The pattern `whole` captures a call's name and its arguments, and `pair` one argument's key and value.
    """

    def read(text: str, tools: ToolSchemas) -> Call:
        if not (match := re.fullmatch(whole, text.strip(), re.DOTALL)):
            raise ValueError("no name")
        name, rest, arguments = match[1], match[2].strip(), {}
        while rest:
            if not (found := re.match(pair, rest, re.DOTALL)):
                raise ValueError("a broken argument")
            key, value = found.groups()
            arguments[key] = _typed(value, name, key, tools)
            rest = rest[found.end() :].lstrip()
        return _call(name, arguments)

    return read


def _typed(value: str, name: str, key: str, tools: ToolSchemas) -> Any:
    """An argument's value, from its bare text. Only the tool's schema can tell the number 7 from the text "7"."""
    schema: Any = next((tool["function"] for tool in tools if tool["function"]["name"] == name), None)
    for step in ("parameters", "properties", key):
        schema = schema.get(step) if isinstance(schema, dict) else None
    kinds = str([schema.get("type"), schema.get("anyOf")]) if isinstance(schema, dict) else ""
    try:
        parsed = load_json(_PYTHON_WORDS.get(value, value))
    except ValueError:
        return value
    may_be_other = "'array'" in kinds or "'object'" in kinds or (parsed is None and "'null'" in kinds)
    return value if "'string'" in kinds and not may_be_other else parsed


HERMES = Format("<tool_call>", "</tool_call>", _read_json)
FORMATS = (
    HERMES,
    Format(  # Qwen3-Coder
        "<tool_call>",
        "</tool_call>",
        _tagged(r"<function=([^>\s]+)>(.*)</function>", r"<parameter=([^>\s]+)>\n?(.*?)\n?</parameter>"),
    ),
    Format(  # GLM
        "<tool_call>",
        "</tool_call>",
        _tagged(r"([^<\s]+)(.*)", r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
        ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    ),
    Format("[TOOL_CALLS]", "", _read_name_and_json, ("[ARGS]",)),  # Mistral
    Format("", "", _read_unmarked_json),  # Llama 3
)


def unfinished_marker(text: str, markers: Iterable[str]) -> int:
    """Where the end of the text could be the start of a marker; its length if nowhere."""
    earliest = len(text)
    for marker in markers:
        for start in range(max(0, len(text) - len(marker) + 1), len(text)):
            if marker.startswith(text[start:]):
                earliest = min(earliest, start)
    return earliest


class CallParser:
    """Splits one reply into text and calls. A call comes once it is whole, because a malformed one comes as text."""

    def __init__(self, format: Format, tools: ToolSchemas, *, thinking: bool = False) -> None:
        self._format, self._tools = format, tools
        self._said = "<think>" if thinking else ""  # the text that has been given out
        self._held = ""  # what may yet be a call, or white space beside one
        self._after_call = False

    def feed(self, text: str, *, last: bool = False) -> Iterator[str | Call]:
        """Take the reply's next text, and yield the parts that are now certain. With `last`, all of them are."""
        self._held += text
        start, end = self._format.start, self._format.end
        while (begins := self._find_start()) >= 0:
            before = self._held[:begins].rstrip()
            if before:
                yield self._say(len(before))
                continue
            inside = begins + len(start)
            closes = self._held.find(end or start, inside) if start else -1
            is_closed = closes >= 0
            if not is_closed and not last:
                return
            through = closes + len(end) if is_closed else len(self._held)
            is_thinking = self._said.rfind("<think>") > self._said.rfind("</think>")
            lacks_end = bool(end) and not is_closed
            call = None if is_thinking or lacks_end else self._read(self._held[inside : through - len(end)])
            if call:
                self._held, self._after_call = self._held[through:], True
                yield call
            else:
                yield self._say(through)
        # White space around a call belongs to the format, so it waits until it is known what follows.
        certain = self._held[: unfinished_marker(self._held, [start])].rstrip()
        if last:
            certain = self._held.rstrip() if self._after_call else self._held
        if certain:
            yield self._say(len(certain))

    def _find_start(self) -> int:
        """Where a call starts in the held text, or -1."""
        if self._format.start:
            return self._held.find(self._format.start)
        opens_with_json = not self._said and self._held.lstrip().startswith("{")
        return self._held.find("{") if opens_with_json else -1

    def _read(self, text: str) -> Call | None:
        try:
            return self._format.read(text, self._tools)
        except ValueError:
            return None

    def _say(self, length: int) -> str:
        """Give out the start of the held text."""
        text, self._held = self._held[:length], self._held[length:]
        self._after_call = False
        self._said += text
        return text

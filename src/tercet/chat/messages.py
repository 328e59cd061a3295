"""The one form that messages and tools are brought to, however a file or a client has spelled them."""

import json
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic_core import from_json

from tercet.chat.thinking import CLOSE, split_thinking
from tercet.data.media import holds_images
from tercet.data.schemas import PARAMETER_FIELDS, Tools, without_padding
from tercet.errors import TercetError
from tercet.images import sources
from tercet.images.pictures import ImageError, Picture, check_count

IMAGE = "\ufdd1"  # stands for an image in a message's content. Unicode keeps it for a program's own use.

_ROLES = {"developer": "system", "function": "tool"}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_READ_FIELDS = {
    "role",
    "content",
    "refusal",
    "name",
    "tool_calls",
    "tool_call_id",
    "weight",
    "finish_reason",
    *REASONING_FIELDS,
}
_ARGUMENT_FIELDS = ("arguments", "parameters", "input", "args")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass(frozen=True)
class Call:
    """A tool call."""

    name: str
    arguments: dict[str, Any] | str  # text only if it was given as text that is no JSON object
    id: str = field(default_factory=new_call_id, compare=False)

    def as_openai(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": json.dumps(self.arguments, ensure_ascii=False)}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class ChatMessage:
    """A message whose text, reasoning and calls are apart."""

    role: str
    content: str = ""
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    tagged: str = ""  # the content as it came, if the reasoning was in it between <think> tags
    name: str | None = None
    call_id: str | None = None  # of the call that a tool's message answers
    is_learned: bool = True  # false for an assistant's message with `weight: 0`
    is_cut_short: bool = False  # true for a logged reply with `finish_reason: length`
    extras: Mapping[str, Any] = field(default_factory=dict)  # other fields, which go to the template as they are
    images: tuple[Picture, ...] = ()  # one for each IMAGE in the content


def load_json(text: str) -> Any:
    """Parse JSON strictly, and to a bounded depth. Raises ValueError."""
    return from_json(text, allow_inf_nan=False)


def read_messages(messages: Sequence[Any]) -> list[ChatMessage]:
    """Read messages in OpenAI's or Anthropic's layout. Raises TercetError, which says which one is wrong."""
    read, images = [], 0
    for number, message in enumerate(messages, start=1):
        try:
            added = _read_message(message)
            images += sum(len(message.images) for message in added)
            check_count(images)
            read += added
        except (ValueError, ImageError) as error:
            raise TercetError(f"message {number}: {error}.") from None
    return read


def check_arguments(messages: Sequence[ChatMessage]) -> None:
    """Raise if a call's arguments are no JSON object. An agent may send such a call back, but none is to be taught."""
    for message in messages:
        for call in message.calls:
            if isinstance(call.arguments, str):
                raise TercetError(f"the arguments of '{call.name:.80}' are no JSON object: {call.arguments:.80}")


def read_reply(content: str, calls: Sequence[Call] = ()) -> ChatMessage:
    """An assistant's message, from a text that may start with reasoning between <think> tags."""
    reasoning, answer = split_thinking(content)
    tagged = "" if answer == content else content
    return ChatMessage("assistant", answer, reasoning, tuple(calls), tagged)


def read_tools(tools: Any) -> Tools:
    """Each tool as {"type": "function", "function": {...}}, without the nulls that mean nothing in a schema."""
    tools = _parsed(tools) or []
    if not isinstance(tools, list):
        raise TercetError(f"`tools` should be a list of functions' schemas, not {tools!r:.80}.")
    return [_read_tool(without_padding(_parsed(tool))) for tool in tools]


def _read_tool(tool: Any) -> dict[str, Any]:
    function = _parsed(tool.get("function", tool)) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise TercetError(f"each of `tools` should be a function's schema with a `name`, not {tool!r:.80}.")
    # Templates print the keys in the order given, so it is kept.
    described = {}
    for key, value in function.items():
        if key in PARAMETER_FIELDS:
            described["parameters"] = _parsed(value)
        elif key != "type":
            described[key] = value
    wrapper = tool if "function" in tool else {"type": "function"}
    return wrapper | {"function": described}


def _read_message(message: Any) -> list[ChatMessage]:
    """One message, after any tool results that Anthropic's layout puts inside it."""
    if not (isinstance(message, dict) and isinstance(message.get("role"), str)):
        raise ValueError(f"it should be an object with a `role`, not {message!r:.80}")
    fields = {key: value for key, value in message.items() if value is not None}
    if holds_images("images", fields.get("images")):  # Ollama's layout, which only a row's reader makes parts of
        raise ValueError("its `images` field is not read here. Put each image in `content`, as an `image_url` part")
    role = _ROLES.get(fields["role"], fields["role"])
    content = fields["refusal"] if fields.get("refusal") and not fields.get("content") else fields.get("content", "")
    parts = _Parts(content, is_result=role == "tool")
    if parts.results and not parts.text:
        return parts.results

    listed_calls = _parsed(fields.get("tool_calls") or [])
    if not isinstance(listed_calls, list):
        listed_calls = [listed_calls]
    calls = [*parts.calls, *map(_read_call, listed_calls)]
    reasoning = next((fields[key] for key in REASONING_FIELDS if fields.get(key)), parts.reasoning)
    if role == "assistant" and parts.images:
        raise ValueError("the assistant's messages cannot have images")
    if role == "assistant":
        read = _with_reasoning(read_reply(parts.text, calls), _Parts(reasoning).text)
    elif calls or reasoning:
        raise ValueError(f"only the assistant can have tool calls or reasoning, and its role is '{role}'")
    else:
        read = ChatMessage(role, parts.text, images=tuple(parts.images))
    read = replace(
        read,
        name=fields.get("name") or None,
        call_id=fields.get("tool_call_id") or None,
        is_learned=_is_learned(fields.get("weight", 1)),
        is_cut_short=fields.get("finish_reason") == "length",
        extras={key: value for key, value in fields.items() if key not in _READ_FIELDS},
    )
    return [*parts.results, read]


def _is_learned(weight: Any) -> bool:
    if weight not in (0, 1, "0", "1"):
        raise ValueError(f"its `weight` should be 0 or 1, not {weight!r:.40}")
    return weight in (1, "1")


def _with_reasoning(message: ChatMessage, reasoning: str) -> ChatMessage:
    """Give a message the reasoning from its own field. A client may send it in the content as well, as it got it."""
    reasoning = reasoning.strip()
    if not reasoning or reasoning == message.reasoning:
        return message
    content = message.tagged or message.content
    if content.strip() == reasoning:  # thinking that the prompt opened, and that never closed
        return replace(message, content="", reasoning=reasoning)
    if reasoning in content.rpartition(CLOSE)[0]:
        return message
    return replace(message, content=content, reasoning=reasoning, tagged="")


class _Parts:
    """A message's content, sorted by the kinds of its parts."""

    def __init__(self, content: Any, *, is_result: bool = False) -> None:
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self.calls: list[Call] = []
        self.results: list[ChatMessage] = []
        self.images: list[Picture] = []
        if is_result and not _looks_like_parts(content):  # a tool may return any JSON value
            content = json.dumps(content, ensure_ascii=False)
        for part in content if isinstance(content, list) else [content]:
            self._add(part)
        self.text, self.reasoning = "".join(self._texts), "".join(self._thoughts)

    def _add(self, part: Any) -> None:
        if isinstance(part, str | int | float):
            self._add_text(str(part))
            return
        if sources.is_part(part):
            check_count(len(self.images) + 1)
            self.images.append(sources.read(part))
            self._texts.append(IMAGE)
            return
        kind = part.get("type") or "text" if isinstance(part, dict) else None
        if kind in _TEXT_PARTS and isinstance(text := part.get("text", part.get("refusal")), str):
            self._add_text(text)
        elif kind in ("thinking", "reasoning"):
            self._thoughts.append(_Parts(part.get("thinking") or part.get("text") or "").text)
        elif kind == "tool_use":
            self.calls.append(_read_call(part))
        elif kind == "tool_result":
            result, call_id = _Parts(part.get("content") or "", is_result=True), part.get("tool_use_id")
            self.results.append(ChatMessage("tool", result.text, call_id=call_id, images=tuple(result.images)))
        else:
            raise ValueError(f"only text and image parts are supported, not audio or files, and it has {part!r:.60}")

    def _add_text(self, text: str) -> None:
        self._texts.append(text.replace(IMAGE, "\ufffd"))


def _looks_like_parts(content: Any) -> bool:
    """Whether a tool's result is text or a list of content parts, rather than data."""
    if not isinstance(content, list):
        return isinstance(content, str)
    kinds = (*_TEXT_PARTS, "image", "image_url", "input_image", "input_audio", "file")
    return bool(content) and all(isinstance(part, dict) and part.get("type") in kinds for part in content)


def _read_call(call: Any) -> Call:
    call = _parsed(call)
    function = _parsed(call.get("function") or call) if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f"a tool call needs a `name`, and it has {call!r:.80}")
    given: Any = next((function[key] for key in _ARGUMENT_FIELDS if function.get(key)), {})
    if not given and (unknown := [key for key, value in function.items() if value and isinstance(value, dict)]):
        raise ValueError(f"a tool call has `{unknown[0]:.40}` in place of `arguments`")
    arguments = _parsed(_parsed(given))  # some logs have encoded them twice
    if not isinstance(arguments, dict):
        arguments = given if isinstance(given, str) else json.dumps(given)
    return Call(function["name"], arguments, str(call.get("id") or ""))


def _parsed(value: Any) -> Any:
    """The value that a JSON text holds. Anything else is returned as it is."""
    try:
        return load_json(value) if isinstance(value, str) else value
    except ValueError:
        return value

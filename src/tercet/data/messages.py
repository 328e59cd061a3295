"""Bring messages to OpenAI's layout, from the layouts that data sets store them in.

What the chat renderer reads is left as it is: text parts, arguments as JSON text, reasoning, and any unknown field.
"""

import re
from typing import Any

from tercet.data import media
from tercet.data.cells import is_empty, parsed, parsed_list, without_nulls
from tercet.errors import TercetError

Message = dict[str, Any]  # in OpenAI's form
Messages = list[Message]
Prompt = str | Messages

_CALLER = "function_call"  # ShareGPT's speaker for a turn that is nothing but calls
_SPEAKERS = {
    "system": ("system",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "tool_result"),
    _CALLER: (_CALLER, "tool_call", "tool_calls"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_SUBSTANCE = ("content", "tool_calls", "reasoning_content", "reasoning", "thinking", "refusal")  # a message needs one
_THINKING = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>\s*(\{.*?\})\s*</tool_call>(?=\s*(?:<tool_call>|$))", re.DOTALL)
_TAGGED_RESULT = re.compile(r"<tool_response>\s*(.*?)\s*</tool_response>\s*(?=<tool_response>|$)", re.DOTALL)


def as_messages(prompt: Prompt, system: str | None = None) -> Messages:
    """A prompt as a new list of messages. `system` goes first, unless the prompt has a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    has_system = messages and isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
    if system and not has_system:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def text_of(content: Any) -> str:
    """The text in a message's content, which may be a list of parts."""
    if isinstance(content, list):
        return "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    return "" if content is None else str(content)


def stored_messages(value: Any) -> list[dict[str, Any]] | None:
    """The messages in a cell, still in their own layout. None if it holds something else."""
    is_text = isinstance(value, str)
    value = parsed(value)
    if isinstance(value, dict):
        value = _transposed(value)
    items = parsed_list(value)
    if not items or not all(isinstance(item, dict) and _speaker(item) for item in items):
        return None
    # A reply may well be JSON about something else that has a `role` or a `from`.
    return items if not is_text or all(map(_is_surely_a_message, items)) else None


def is_sharegpt(stored: list[dict[str, Any]]) -> bool:
    return not stored[0].get("role")


def lists_its_tools(stored: list[dict[str, Any]]) -> bool:
    """Whether a ShareGPT conversation's system message lists the tools and says how to call them, as Hermes's do."""
    first = stored[0]
    return is_sharegpt(stored) and _speaker(first) == "system" and "<tools>" in text_of(first.get("value"))


def convert(stored: list[dict[str, Any]]) -> Messages:
    """Stored messages in OpenAI's layout. Raises at one that cannot be read, and says which."""
    has_tags = is_sharegpt(stored)
    keeps_tags = lists_its_tools(stored)
    messages: Messages = []
    for number, item in enumerate(stored, start=1):
        try:
            message = _converted(item)
        except TercetError as error:
            raise TercetError(f"message {number}: {error}") from None
        if message["role"] == _CALLER:
            _add_calls(messages, message)
        elif keeps_tags:
            messages.append(_as_text(message))
        elif has_tags:
            messages += _without_tags(message)
        else:
            messages.append(message)
    return messages


def split_off_reply(messages: Messages) -> tuple[Messages, Messages]:
    """A conversation up to the user's last message, and the finished reply to it, with any calls and their results."""
    if messages[-1]["role"] != "assistant":
        return messages, []
    end = len(messages)
    while end and _is_part_of_a_reply(messages[end - 1]):
        end -= 1
    return messages[:end], messages[end:]


def _is_part_of_a_reply(message: Message) -> bool:
    content = message.get("content")
    if message["role"] == "user" and isinstance(content, list):  # Anthropic's layout gives results to the user
        return all(isinstance(part, dict) and part.get("type") == "tool_result" for part in content)
    if message["role"] == "user":
        return text_of(content).lstrip().startswith("<tool_response>")
    return message["role"] in ("assistant", "tool", "ipython")


def _speaker(item: dict[str, Any]) -> str:
    """Who a stored message is from. Empty if it does not say."""
    speaker = item.get("role") or item.get("from")
    return speaker.strip() if isinstance(speaker, str) else ""


def _is_surely_a_message(item: dict[str, Any]) -> bool:
    if item.get("role") and (item.get("content") is not None or item.get("tool_calls")):
        return True
    return _speaker(item).lower() in _ROLES and bool(item.keys() & {"value", "function_call", *_SUBSTANCE})


def _transposed(fields: dict[str, Any]) -> list[Any] | None:
    """The messages of {"from": [...], "value": [...]}, which is how older `datasets` stores a list of objects."""
    if not isinstance(fields.get("role") or fields.get("from"), list):
        return None
    columns = list(fields.values())
    if not all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return None
    return [dict(zip(fields, values, strict=True)) for values in zip(*columns, strict=True)]


def _converted(item: dict[str, Any]) -> Message:
    """One message with OpenAI's fields. Its role may still be that of ShareGPT's caller."""
    message = without_nulls(item)
    speaker = _speaker(item)
    if not message.get("role"):
        del message["from"]
        if speaker.lower() not in _ROLES:
            raise TercetError(f"it is from '{speaker:.40}'. Have `tasks.map` make that human, gpt, system or tool.")
    message["role"] = _ROLES.get(speaker.lower(), speaker)
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    media.refuse_in_message(message)

    content = message.get("content")
    if message["role"] == _CALLER:
        message |= _read_caller(content)
    elif isinstance(content, list):
        message["content"] = [without_nulls(part) if isinstance(part, dict) else part for part in content]
    elif content is None and message["role"] == "tool":
        message["content"] = ""

    calls = _calls(message.pop("tool_calls", None), "tool_calls")
    for function in _calls(message.pop("function_call", None), "function_call"):  # OpenAI's older field
        calls.append({"type": "function", "function": function})
    if calls:
        message["tool_calls"] = calls
    if not any(field in message for field in _SUBSTANCE):
        raise TercetError(f"it has no `content` and no `tool_calls`. Its fields are: {', '.join(message)}.")
    return message


def _calls(value: Any, field: str) -> list[dict[str, Any]]:
    """The calls in a message's field, without null fields. Nulls among their arguments may be meant, and stay."""
    if is_empty(value):
        return []
    items = parsed_list(value)
    if items is None or not all(isinstance(item, dict) for item in items):
        raise TercetError(f"its `{field}` should be calls, as objects or in JSON, not {value!r:.80}.")
    calls = [without_nulls(item) for item in items]
    for call in calls:
        if isinstance(function := parsed(call.get("function")), dict):
            call["function"] = without_nulls(function)
    return calls


def _read_caller(value: Any) -> Message:
    """The content and calls of ShareGPT's `function_call` turn: one call or a list, perhaps after some thinking."""
    thinking = ""
    if isinstance(value, str):
        if found := _THINKING.match(value):
            thinking, value = found[0].strip(), value[found.end() :]
        value = _TAGGED_CALL.findall(value) or value
    calls = _calls(value, "value")
    if not calls:
        raise TercetError("it is a function call, and names no function.")
    return {"content": thinking, "tool_calls": [_nested(call) for call in calls]}


def _nested(call: dict[str, Any]) -> dict[str, Any]:
    return call if "function" in call else {"type": "function", "function": call}


def _add_calls(messages: Messages, caller: Message) -> None:
    """Add a caller's turn. Right after the assistant's words or other calls, it is a part of the same turn."""
    last = messages[-1] if messages else {}
    has_only_calls = not caller["content"] and caller.keys() == {"role", "content", "tool_calls"}
    if last.get("role") == "assistant" and has_only_calls:
        last["tool_calls"] = [*last.get("tool_calls", []), *caller["tool_calls"]]
    else:
        messages.append(caller | {"role": "assistant"})


def _as_text(message: Message) -> Message:
    """A result that is in its tags already goes to the user, or the chat template would put it in tags again."""
    is_tagged = message["role"] == "tool" and text_of(message["content"]).lstrip().startswith("<tool_response>")
    return message | {"role": "user"} if is_tagged else message


def _without_tags(message: Message) -> Messages:
    """Turn <tool_call> and <tool_response> tags into calls and results, which each template writes in its own way."""
    text = message.get("content")
    if not isinstance(text, str):
        return [message]
    if message["role"] == "tool" and text.lstrip().startswith("<tool_response>"):
        return [message | {"content": result} for result in _TAGGED_RESULT.findall(text)] or [message]
    if message["role"] == "assistant" and "tool_calls" not in message and text.rstrip().endswith("</tool_call>"):
        calls = [parsed(call) for call in _TAGGED_CALL.findall(text)]
        if calls and all(isinstance(call, dict) and "name" in call for call in calls):
            words = _TAGGED_CALL.sub("", text).strip()
            return [message | {"content": words, "tool_calls": [_nested(call) for call in calls]}]
    return [message]

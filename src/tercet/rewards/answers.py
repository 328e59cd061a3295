"""Find the answer in a reply. Every built-in reward goes by these definitions."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

# Where a gold answer that is a record holds the answer itself.
ANSWER_FIELDS = ("answer", "answers", "target", "ground_truth", "value", "text")

_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)  # an escaped brace is matched whole, so that it is not counted


def content_of(message: Mapping[str, Any]) -> str:
    """A message's text, whether its content is text, a list of parts or None."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content)
    return str(content)


def last_reply(completion: Any) -> Mapping[str, Any]:
    """The model's last message in one item of `completions`. What a tool or a user said after it is not the model's."""
    if isinstance(completion, str):
        return {"role": "assistant", "content": completion}
    replies = [message for message in completion if message.get("role", "assistant") == "assistant"]
    return replies[-1] if replies else {"role": "assistant", "content": ""}


def text_of(completion: Any) -> str:
    """All the text of the model's last message, with its thinking."""
    return content_of(last_reply(completion))


def without_thinking(text: str) -> str:
    """What follows the last `</think>`. Empty if the model is still thinking."""
    rest = text.rpartition("</think>")[2]
    return "" if "<think>" in rest else rest


def messages_without_thinking(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Copies of some messages, in which the model's have lost their thinking."""
    copies = [dict(message) for message in messages]
    for message in copies:
        if message.get("role") == "assistant":
            text = content_of(message)
            message["content"] = without_thinking(text).lstrip() if "think>" in text else text
            for field in ("reasoning_content", "reasoning", "thinking"):
                message.pop(field, None)
    return copies


def conclusion(completion: Any) -> str:
    """What the model said last, after its thinking. Empty if it ended on a tool call."""
    reply = last_reply(completion)
    return "" if reply.get("tool_calls") else without_thinking(content_of(reply))


def final_answer(completion: Any) -> str:
    """What the last <answer> tags of the conclusion hold, or else the whole conclusion."""
    text = conclusion(completion)
    if tagged := _TAGGED.findall(text):
        return str(tagged[-1]).strip()
    return text.rpartition("<answer>")[2].strip()  # `rollout.stop` may have taken the closing tag


def boxes(text: str) -> list[tuple[int, int, str]]:
    """The start, end and content of each outermost \\boxed{}, up to any that is never closed."""
    found, position = [], 0
    while opening := _BOX.search(text, position):
        depth = 1
        for brace in _BRACE.finditer(text, opening.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if depth == 0:
                position = brace.end()
                found.append((opening.start(), position, text[opening.end() : brace.start()]))
                break
        else:
            break
    return found

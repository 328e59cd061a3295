"""Recognise a conversation that goes on, and build its prompt from the ids that were sampled."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import grpc

from tercet.net.rpc import RefusedError
from tercet.v1.episodes_pb2 import Completion
from tercet_explorer.serve.requests import ChatRequest, Message
from tercet_explorer.serve.templates import BREAK, Template, arguments_of
from tercet_explorer.serve.tool_calls import Call, CallParser

# A client that has rewritten more of its latest turns than this is rendered afresh.
_TURNS_LOOKED_UP = 16


def digest(*values: Any) -> str:
    text = json.dumps(_plain(values), sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _plain(value: Any) -> Any:
    """JavaScript writes 1.0 back as 1."""
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Conversation:
    def __init__(self, template: Template, request: ChatRequest) -> None:
        self._template, self._messages, self._tools = template, request.messages, request.callable_tools
        if self._tools and not template.format:
            problem = "This model's chat template writes tool calls in a format that Tercet cannot parse."
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, problem, "tools")
        self.text = template.render(self._messages, self._tools)
        self._key = digest(self._tools)
        replies = {}
        for index, message in enumerate(self._messages):
            self._key = _key_after(self._key, message)
            if message.role == "assistant" and index:
                replies[self._key] = index
        self._replies = dict(list(replies.items())[-_TURNS_LOOKED_UP:])

    @property
    def turn_keys(self) -> list[str]:
        return list(self._replies)

    def key_with_reply(self, content: str, calls: Sequence[Call]) -> str:
        return _reply_key(self._key, content, [(call.id, call.name, call.arguments) for call in calls])

    def parser(self) -> CallParser | None:
        if not (self._tools and self._template.format):
            return None
        return CallParser(self._template.format, self._tools, thinking=self.text.rstrip().endswith("<think>"))

    def prompt_tokens(self, earlier: Completion | None) -> list[int]:
        """`earlier` is the latest of this conversation's turns that was sampled here."""
        return (earlier and self._continue(earlier)) or self._template.encode(self.text)

    def _continue(self, earlier: Completion) -> list[int] | None:
        """None if the template now writes the earlier turns in another way."""
        template, (choice,) = self._template, earlier.choices
        before = template.render(self._messages[: self._replies[choice.turn_key]], self._tools)
        if not self.text.startswith(before):
            return None
        rest, sampled = self.text[len(before) :], list(choice.tokens)
        if ends := [(rest.index(mark), mark) for mark in template.end_marks if mark in rest]:
            place, mark = min(ends)
            if self._meaning(template.encode(rest[:place])) == self._meaning(sampled):
                # Encoded behind its end token, as it is in the whole. A reply that was cut short needs that token.
                following = template.encode(rest[place:])
                ended = len(template.encode(mark)) if sampled[-1] in template.end_tokens else 0
                return [*earlier.prompt_tokens, *sampled, *following[ended:]]
        # The template does not say all that was sampled: a stop string was cut off, or it leaves thinking out.
        kept = self._longest_start(sampled, rest)
        tokens = [*sampled[:kept], *template.encode(rest[len(template.decode(sampled[:kept])) :])]
        return [*earlier.prompt_tokens, *tokens] if template.decode(tokens) == rest.replace(BREAK, "") else None

    def _meaning(self, tokens: Sequence[int]) -> tuple[str, list[Call]]:
        """A reply, apart from its white space and how its calls are spelled."""
        text = self._template.decode([token for token in tokens if token not in self._template.hidden])
        parts = list(parser.feed(text, last=True)) if (parser := self.parser()) else [text]
        said = "".join(part for part in parts if isinstance(part, str))
        return "".join(said.split()), [part for part in parts if isinstance(part, Call)]

    def _longest_start(self, sampled: Sequence[int], text: str) -> int:
        low, high = 0, len(sampled)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (
                (middle, high) if text.startswith(self._template.decode(sampled[:middle])) else (low, middle - 1)
            )
        return low


def _key_after(key: str, message: Message) -> str:
    if message.role != "assistant":
        return digest(key, message.role, message.content, message.name, message.tool_call_id)
    calls = [(call.id, call.function.name, arguments_of(call)) for call in message.tool_calls]
    return _reply_key(key, message.content, calls)


def _reply_key(key: str, content: str, calls: Sequence[tuple[str, str, Any]]) -> str:
    return digest(key, content.strip(), calls)

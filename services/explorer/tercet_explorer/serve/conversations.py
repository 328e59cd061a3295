"""Recognise a conversation that goes on, and build its prompt from the ids that were sampled."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import grpc

from tercet.net.rpc import RefusedError
from tercet.v1.episodes_pb2 import Completion
from tercet_explorer.serve.queries import Message, PastCall
from tercet_explorer.serve.templates import BREAK, Template
from tercet_explorer.serve.tool_calls import Call, CallParser, ToolSchemas

# A client that has rewritten more of its latest turns than this is rendered afresh.
_TURNS_LOOKED_UP = 16


def digest(*values: Any) -> str:
    """A key for some JSON values, which is the same however a client spells them."""
    text = json.dumps(_plain(values), sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _plain(value: Any) -> Any:
    """The value with its whole floats as integers, since JavaScript writes 1.0 back as 1."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Conversation:
    """A query's messages, rendered. Each of its turns has a key: a digest of the conversation up to and with it."""

    def __init__(self, template: Template, messages: Sequence[Message], tools: ToolSchemas) -> None:
        self._template, self._messages, self._tools = template, messages, tools
        if tools and not template.format:
            problem = "This model's chat template writes tool calls in a format that Tercet cannot parse."
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, problem, "tools")
        self.text = template.render(messages, tools)
        self._key = digest(tools)
        places = {}
        for index, message in enumerate(messages):
            self._key = _key_after(self._key, message)
            if message.role == "assistant" and index:
                places[self._key] = index
        self._place_of_turn = dict(list(places.items())[-_TURNS_LOOKED_UP:])

    @property
    def turn_keys(self) -> list[str]:
        """The keys of its latest turns, oldest first."""
        return list(self._place_of_turn)

    def key_with_reply(self, content: str, calls: Sequence[Call]) -> str:
        """The key that a reply will have as the next turn."""
        return _turn_key(self._key, content, calls)

    def parser(self) -> CallParser | None:
        """A new parser for a reply's tool calls, or None if no tools are offered."""
        if not (self._tools and self._template.format):
            return None
        return CallParser(self._template.format, self._tools, thinking=self.text.rstrip().endswith("<think>"))

    def prompt_tokens(self, earlier: Completion | None) -> list[int]:
        """The prompt's ids. They continue those of `earlier`, its latest turn that was sampled here, if they can."""
        continued = self._continue(earlier) if earlier else None
        return continued or self._template.encode(self.text)

    def _continue(self, earlier: Completion) -> list[int] | None:
        """An earlier turn's ids and then the rest, or None if the template now writes that turn in another way."""
        (reply,) = earlier.choices
        before = self._template.render(self._messages[: self._place_of_turn[reply.turn_key]], self._tools)
        if not self.text.startswith(before):
            return None
        rest, sampled = self.text[len(before) :], list(reply.tokens)
        tokens = self._keep_whole_reply(sampled, rest)
        if tokens is None:
            tokens = self._keep_start_of_reply(sampled, rest)
        return None if tokens is None else [*earlier.prompt_tokens, *tokens]

    def _keep_whole_reply(self, sampled: list[int], rest: str) -> list[int] | None:
        """Ids for `rest` that begin with all the sampled ones, if its first turn says what they say."""
        template = self._template
        ends = [(rest.index(mark), mark) for mark in template.end_marks if mark in rest]
        if not ends:
            return None
        place, mark = min(ends)
        if self._gist(template.encode(rest[:place])) != self._gist(sampled):
            return None
        # Encoded behind its end token, as it is in the whole. A reply that was cut short needs that token.
        following = template.encode(rest[place:])
        repeated = len(template.encode(mark)) if sampled[-1] in template.end_tokens else 0
        return [*sampled, *following[repeated:]]

    def _keep_start_of_reply(self, sampled: list[int], rest: str) -> list[int] | None:
        """Ids for `rest` that begin with as many sampled ones as it spells.

        It does not spell them all if a stop string was cut off, or if the template leaves thinking out.
        """
        template = self._template
        kept = sampled[: self._longest_start(sampled, rest)]
        tokens = [*kept, *template.encode(rest[len(template.decode(kept)) :])]
        return tokens if template.decode(tokens) == rest.replace(BREAK, "") else None

    def _gist(self, tokens: Sequence[int]) -> tuple[str, list[Call]]:
        """A reply, apart from its white space and how its calls are spelled."""
        text = self._template.decode([token for token in tokens if token not in self._template.hidden])
        parser = self.parser()
        parts = list(parser.feed(text, last=True)) if parser else [text]
        said = "".join(part for part in parts if isinstance(part, str))
        return "".join(said.split()), [part for part in parts if isinstance(part, Call)]

    def _longest_start(self, sampled: Sequence[int], text: str) -> int:
        """How many of the tokens the text starts with, by bisection."""
        low, high = 0, len(sampled)
        while low < high:
            middle = (low + high + 1) // 2
            if text.startswith(self._template.decode(sampled[:middle])):
                low = middle
            else:
                high = middle - 1
        return low


def _key_after(key: str, message: Message) -> str:
    if message.role == "assistant":
        return _turn_key(key, message.content, message.calls)
    return digest(key, message.role, message.content, message.name, message.call_id)


def _turn_key(key: str, content: str, calls: Sequence[Call | PastCall]) -> str:
    return digest(key, content.strip(), [(call.id, call.name, call.arguments) for call in calls])

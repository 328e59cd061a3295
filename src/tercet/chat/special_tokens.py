"""A tokenizer's special tokens, and how a message that spells one is kept as text."""

import re
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from tercet.chat.messages import ChatMessage
from tercet.chat.thinking import INDENT, QUOTED_CLOSE

# Put inside a special token that a message spells out, which is then encoded in two pieces, as the text that it is.
BREAK = "\ufdd0"

_NOTHING = "(?!)"  # a pattern that never matches


class SpecialTokens:
    """The tokens that were added to a tokenizer's vocabulary, by their spelling."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        self.eos: str = tokenizer.eos_token or ""
        self.named: set[str] = {token for token in tokenizer.special_tokens_map.values() if isinstance(token, str)}
        self.special: dict[str, int] = dict(zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True))
        self.special |= {about.content: token for token, about in added.items() if about.special}
        # With those that are not marked as special, such as Qwen's <tool_call>. Gemma also adds runs of white space.
        self.added: dict[str, int] = {about.content: token for token, about in added.items() if about.content.strip()}
        self.added |= self.special

    def special_in(self, text: str) -> set[str]:
        return {spelling for spelling in self.special if spelling in text}

    def added_at_start(self, text: str) -> str:
        """The added token that a text starts with, after any white space. Empty if there is none."""
        return max(filter(text.lstrip().startswith, self.added), key=len, default="")

    def added_at_end(self, text: str) -> str:
        """The added token that a text ends with, before any white space. Empty if there is none."""
        return max(filter(text.rstrip().endswith, self.added), key=len, default="")


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of the texts that is at a place."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or _NOTHING)


class Escaper:
    """Puts a `BREAK` in the special tokens that messages spell, so that no text ends a turn or poses as a role."""

    def __init__(self, special: Collection[str], in_replies: Collection[str], meant: Iterable[str]) -> None:
        """In the assistant's own words, only `in_replies` are broken. No token in one of the `meant` texts is."""
        breakable = {spelling for spelling in special if len(spelling) > 1}
        self._meant = {text for text in meant if any(spelling in text for spelling in breakable)}
        self._in_data = any_of(breakable)
        self._in_prompts = any_of(breakable | self._meant)
        self._in_replies = any_of(breakable.intersection(in_replies))

    def message(self, message: ChatMessage) -> ChatMessage:
        is_reply = message.role == "assistant"

        def escaped(text: str) -> str:
            return self._in_replies.sub(_broken, text) if is_reply else self._in_prompts.sub(self._unless_meant, text)

        calls = [
            replace(call, name=self.data(call.name), arguments=self.data(call.arguments)) for call in message.calls
        ]
        return replace(
            message,
            role=self.data(message.role),
            content=_kept_whole(escaped(message.content)) if is_reply else escaped(message.content),
            reasoning=escaped(message.reasoning),
            tagged=escaped(message.tagged),
            calls=tuple(replace(call, id=self.data(call.id)) for call in calls),
            name=self.data(message.name),
            call_id=self.data(message.call_id),
            extras=self.data(message.extras),
        )

    def data(self, value: Any) -> Any:
        """A copy of a JSON value, with every special token in it broken."""
        if isinstance(value, str):
            return self._in_data.sub(_broken, value)
        if isinstance(value, dict):
            return {self.data(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.data(item) for item in value]
        return value

    def _unless_meant(self, match: re.Match[str]) -> str:
        return match.group() if match.group() in self._meant else _broken(match)


def _kept_whole(answer: str) -> str:
    """An answer that no template will cut at a tag that it quotes, or strip of its first indent."""
    answer = QUOTED_CLOSE.sub(_broken, answer)
    return BREAK + answer if INDENT.match(answer) and answer.strip() else answer


def _broken(match: re.Match[str]) -> str:
    spelling = match.group()
    return spelling[0] + BREAK + spelling[1:]

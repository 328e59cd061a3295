"""From a reply's token ids to what its client sees, one token at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tercet_explorer.engine.base import Reply
from tercet_explorer.serve.templates import Template
from tercet_explorer.serve.tool_calls import Call, CallParser, unfinished_marker


@dataclass
class Progress:
    """What a choice has gained."""

    positions: range  # of its tokens
    text: str = ""
    calls: list[tuple[int, Call]] = field(default_factory=list)  # each with its index


class Choice:
    """Follows a reply that the engine is extending. It ends at an exact token, however far the engine has run on."""

    def __init__(
        self,
        reply: Reply,
        template: Template,
        stops: Sequence[str],
        parser: CallParser | None = None,
        *,
        one_call: bool = False,
        after: Sequence[int] = (),
    ) -> None:
        """`after` is the end of a prompt that the text continues, on which its first space may depend."""
        self.reply, self._template, self._parser, self._one_call = reply, template, parser, one_call
        self._stops = [stop for stop in stops if stop]
        self._window, self._decoded = list(after), len(after)
        self._held = ""
        self.length, self.text, self.calls = 0, "", list[Call]()
        self.finish_reason: str | None = None

    def whole(self) -> Progress:
        return Progress(range(self.length), self.text, list(enumerate(self.calls)))

    def advance(self) -> Progress:
        length, said, called = self.length, len(self.text), len(self.calls)
        ended, available = self.reply.finish_reason, len(self.reply.tokens)  # in this order: the engine is a thread
        while not self.finish_reason and self.length < available:
            self.length += 1
            self._take(self.reply.tokens[self.length - 1], ended if self.length == available else None)
        if ended and not self.finish_reason:
            self._take(None, ended)
        return Progress(range(length, self.length), self.text[said:], list(enumerate(self.calls))[called:])

    def _take(self, token: int | None, ending: str | None) -> None:
        self._held += self._decode(token, last=bool(ending))
        if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
            self._held, ending = self._held[: min(found)], "stop"
        certain = len(self._held) if ending else unfinished_marker(self._held, self._stops)
        text, self._held = self._held[:certain], self._held[certain:]
        for part in self._parser.feed(text, last=bool(ending)) if self._parser else [text]:
            if isinstance(part, str):
                self.text += part
                continue
            self.calls.append(part)
            if self._one_call:
                ending = "stop"
                break
        if ending:
            self.finish_reason = "tool_calls" if self.calls and ending == "stop" else ending

    def _decode(self, token: int | None, *, last: bool) -> str:
        """A token's text can depend on the one before, and a character can take several."""
        if token is not None and token not in self._template.hidden:
            self._window.append(token)
        text = self._template.decode(self._window)
        if len(self._window) == self._decoded or (text.endswith("\ufffd") and not last):
            return ""
        known = self._template.decode(self._window[: self._decoded])
        self._window = self._window[self._decoded :]
        self._decoded = len(self._window)
        return text[len(known) :]

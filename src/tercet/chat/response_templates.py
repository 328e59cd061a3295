"""Read replies with transformers' parser, for a tokenizer that has a `response_template`."""

import copy
from collections.abc import Callable, Collection
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from tercet.chat.argument_types import typed
from tercet.chat.call_formats import checked_call
from tercet.chat.messages import REASONING_FIELDS
from tercet.chat.parser import MarkerParser, ParsedReply
from tercet.data.tasks import Tools

_CALLS_FIELD = "tool_calls"
_MALFORMED = (ValueError, LookupError, TypeError, RecursionError)  # how a reply that does not fit the template fails


class ResponseTemplate:
    """A tokenizer's `response_template`, changed so that it loses nothing of a reply."""

    def __init__(self, declared: dict[str, Any]) -> None:
        self.spec = copy.deepcopy(declared)
        fields = self.spec["fields"]
        for name in fields.keys() & REASONING_FIELDS:
            if "close_pattern" in fields[name]:  # a format reward may look at the white space after thinking
                fields[name]["close_pattern"] = fields[name]["close_pattern"].removesuffix(r"\s*")
        # Arguments written as bare text are left as text, for `typed`, which follows a schema's references.
        calls = fields.get(_CALLS_FIELD, {})
        options = calls.get("content_args", {})
        self.has_bare_arguments = (
            calls.get("content") in ("xml-inline", "kv-lines") and "value_parser_by" not in options
        )
        if self.has_bare_arguments:
            options.pop("value_parser", None)
        self.reads_calls = True  # false leaves them to the markers


class TemplateParser:
    """Reads a reply by a response template.

    transformers raises at a malformed call, and drops text that fits no field. A model in training writes both, so such
    a reply is read again by its markers.
    """

    hidden: Collection[int] = ()  # the template may match any special token

    def __init__(
        self,
        template: ResponseTemplate,
        prompt: str,
        tools: Tools,
        by_markers: Callable[[], MarkerParser],
        visible: Callable[[str], str],
    ) -> None:
        """`by_markers` makes the other parser, and `visible` takes out of a text the tokens which that one hides."""
        self._template, self._tools, self._by_markers, self._visible = template, tools, by_markers, visible
        self._parser = ResponseParser(template.spec, prefix=prompt)
        self._fallback: MarkerParser | None = None
        self._text = ""
        self.reply: ParsedReply = by_markers().reply
        for event in self._parser.initial_events:
            if event["field"] in REASONING_FIELDS:
                self.reply.is_thinking = event["type"] != "region_close"
                self.reply.reasoning = "" if self.reply.is_thinking else None

    @property
    def has_given_up(self) -> bool:
        return self._fallback is not None

    def feed(self, text: str, *, last: bool = False) -> None:
        if self._fallback:
            self._fallback.feed(self._visible(text), last=last)
            return
        self._text += text
        try:
            for event in self._parser.feed(text):
                self._note(event)
            if last:
                self._finish()
        except _MALFORMED:
            self._read_again(last)

    def _finish(self) -> None:
        for event in self._parser.finalize()[1]:
            closes_thinking = event["type"] == "region_close" and event["field"] in REASONING_FIELDS
            if not closes_thinking:  # the model did not: the reply was cut short
                self._note(event)
        if not (self.reply.answer or self.reply.calls or self.reply.is_thinking):
            raise ValueError("the reply fits none of the template's fields")
        self.reply.finish()

    def _note(self, event: dict[str, Any]) -> None:
        kind, field = event["type"], event["field"]
        if field == _CALLS_FIELD:
            if not (self._tools and self._template.reads_calls):
                raise ValueError("this call is text, or is for the markers to read")
            if kind == "region_close":
                self._add_calls(event["value"])
        elif kind == "region_chunk":
            self.reply.add_text(self._visible(event["text"]))
        elif field in REASONING_FIELDS:
            self.reply.set_thinking(kind == "region_open")

    def _add_calls(self, value: Any) -> None:
        for entry in value if isinstance(value, list) else [value]:
            function = entry.get("function", entry) if isinstance(entry, dict) else None
            if not isinstance(function, dict):
                raise ValueError("not a call")
            name, arguments = function["name"], function.get("arguments", {})
            if self._template.has_bare_arguments:
                arguments = {key: typed(text, name, key, self._tools) for key, text in arguments.items()}
            self.reply.add_call(checked_call(name, arguments))

    def _read_again(self, last: bool) -> None:
        sent = self.reply.calls  # a client may have their ids already
        self._fallback = self._by_markers()
        self._fallback.feed(self._visible(self._text), last=last)
        self.reply = self._fallback.reply
        self.reply.calls[: len(sent)] = sent

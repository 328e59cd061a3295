"""Render an agent's conversation with the model's chat template, whatever that template knows about tools."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tercet.chat.renderer import Chat
from tercet.errors import TercetError
from tercet_explorer.serve.queries import Message
from tercet_explorer.serve.tool_calls import FORMATS, HERMES, Call, CallParser, Format, ToolSchemas

_Entry = dict[str, Any]  # a message as chat templates take it

INCOMPLETE = "\ufffd"  # what a part of a character is decoded as

# Put inside a special token that a message spells out, which is then encoded in two pieces, as the text that it is.
BREAK = "\ufdd0"

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_TOOLS_PROMPT = (
    "You can call these functions, each described by a line of JSON:\n{}\n"
    'To call one, write <tool_call>{{"name": NAME, "arguments": OBJECT}}</tool_call> and end your turn.'
)
_PROBE_CALL = Call("probe_name", {"probe_key": "probe_value"})
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE_CALL.name,
        "description": "A probe.",
        "parameters": {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A key."}}},
    },
}


_NOTHING = "(?!)"  # a pattern that never matches


class Template:
    """A model's chat template and tokenizer, for conversations with tools.

    What the template supports is found by trying it. What it lacks is written into the messages' text.
    """

    def __init__(self, chat: Chat, end_tokens: Collection[int]) -> None:
        self.chat, self.end_tokens = chat, end_tokens
        added = chat.tokenizer.added_tokens_decoder
        special = {*chat.tokenizer.all_special_ids, *(token for token, about in added.items() if about.special)}
        spellings = {token: self.decode([token]) for token in (*special, *end_tokens)}
        self.end_marks = [spellings[token] for token in end_tokens if spellings[token]]
        breakable = {spellings[token] for token in special if len(spellings[token]) > 1}
        longest_first = sorted(breakable, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or _NOTHING)
        self.longest_token = max(map(len, chat.tokenizer.get_vocab()))  # in characters

        question: _Entry = {"role": "user", "content": "probe_question"}
        function = {"name": _PROBE_CALL.name, "arguments": _PROBE_CALL.arguments}
        call = {"id": "probe_id0", "type": "function", "function": function}
        called: _Entry = {"role": "assistant", "content": "", "tool_calls": [call]}
        result: _Entry = {"role": "tool", "content": "probe_result", "tool_call_id": call["id"]}
        self._shows_tools = _PROBE_CALL.name in self._try([question])
        self._shows_system = "probe_rule" in self._try([{"role": "system", "content": "probe_rule"}, question])
        whole = self._try([question, called, result])
        self._shows_results = "probe_result" in whole
        after_question = whole.rpartition("probe_question")[2]
        self._shows_calls = "probe_value" in after_question
        self.format = self._find_format(after_question) if self._shows_calls else HERMES
        markers = (self.format.start, self.format.end, *self.format.inner_markers) if self.format else ()
        self.hidden = {token for token, text in spellings.items() if text not in markers}  # left out of a reply's text

    def render(self, messages: Sequence[Message], tools: ToolSchemas) -> str:
        """The conversation's text, up to where the reply starts."""
        entries: list[_Entry] = []
        previous_role = None
        for message in messages:
            entry = self._as_entry(message)
            if message.role == previous_role == "tool" and not self._shows_results:
                entries[-1]["content"] += f"\n{entry['content']}"  # some templates want the roles to alternate
            else:
                entries.append(entry)
            previous_role = message.role
        if tools and not self._shows_tools:
            lines = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
            listing = _TOOLS_PROMPT.format("\n".join(lines))
            if self._shows_system and entries[0]["role"] != "system":
                entries.insert(0, {"role": "system", "content": listing})
            else:
                entries[0]["content"] += f"\n\n{listing}"
        return self._render(self._broken(entries), self._broken(list(tools)) if self._shows_tools else ())

    def encode(self, text: str) -> list[int]:
        """The ids of a rendered text, in which no token spans a `BREAK`."""
        pieces = self.chat.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False).input_ids
        return [token for piece in pieces for token in piece]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def bytes_of(self, token: int, text: str) -> bytes:
        """A token's bytes. `text` is the token decoded, which does not show them if they are part of a character."""
        if INCOMPLETE not in text:
            return text.encode()
        spelling = self.chat.tokenizer.convert_ids_to_tokens(token)
        if byte_token := re.fullmatch(r"<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte_token[1])
        if set(spelling) <= _BYTES.keys():
            return bytes(_BYTES[character] for character in spelling)
        return text.encode()

    def _render(self, entries: list[_Entry], tools: ToolSchemas) -> str:
        return self.chat.render(entries, tools=tools or None, add_generation_prompt=True, continue_final_message=False)

    def _try(self, entries: list[_Entry]) -> str:
        """Render with the probe's tool. The text is empty if the template refuses."""
        try:
            return self._render(entries, [_PROBE_TOOL])
        except TercetError:
            return ""

    def _find_format(self, written: str) -> Format | None:
        """The format that reads the probe's call back from the template's own rendering of it."""
        for mark in self.end_marks:
            written = written.replace(mark, BREAK)
        turn = next(piece for piece in written.split(BREAK) if "probe_value" in piece)
        for format in FORMATS:
            text = turn if format.start else turn[max(0, turn.find("{")) :]
            if _PROBE_CALL in CallParser(format, [_PROBE_TOOL]).feed(text.replace("<think>", ""), last=True):
                return format
        return None

    def _as_entry(self, message: Message) -> _Entry:
        if message.role == "tool" and not self._shows_results:
            return {"role": "user", "content": f"<tool_response>{message.content}</tool_response>"}
        fields = {"role": message.role, "content": message.content, "name": message.name}
        fields["tool_call_id"] = message.call_id
        entry: _Entry = {key: value for key, value in fields.items() if value is not None}
        functions = [{"name": call.name, "arguments": call.arguments} for call in message.calls]
        if message.role == "developer":
            entry["role"] = "system"
        elif functions and self._shows_calls:
            pairs = zip(message.calls, functions, strict=True)
            entry["tool_calls"] = [
                {"id": call.id, "type": "function", "function": function} for call, function in pairs
            ]
        elif functions:
            lines = [message.content] if message.content else []
            for function in functions:
                lines.append(f"{HERMES.start}{json.dumps(function, ensure_ascii=False)}{HERMES.end}")
            entry["content"] = "\n".join(lines)
        return entry

    def _broken(self, value: Any) -> Any:
        """Put a `BREAK` in each special token that a value spells, so that no text ends a turn or poses as a role."""
        if isinstance(value, str):
            return self._special.sub(_with_break, value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._broken(item) for item in value]
        return value


def _with_break(match: re.Match[str]) -> str:
    spelling = match.group()
    return spelling[0] + BREAK + spelling[1:]

"""Render an agent's conversation with the model's chat template, whatever that template knows about tools."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from tercet.chat.renderer import Chat
from tercet.errors import TercetError
from tercet_explorer.serve.requests import Message, ToolCall
from tercet_explorer.serve.tool_calls import FORMATS, HERMES, Call, CallParser, Format, ToolSchemas, load_json

Turn = dict[str, Any]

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


class Template:
    """What the template supports is found by trying it. What it lacks is written into the messages' text."""

    def __init__(self, chat: Chat, end_tokens: Collection[int]) -> None:
        self.chat, self.end_tokens = chat, end_tokens
        added = chat.tokenizer.added_tokens_decoder
        special = {*chat.tokenizer.all_special_ids, *(token for token, about in added.items() if about.special)}
        spellings = {token: self.decode([token]) for token in (*special, *end_tokens)}
        self.end_marks = [spellings[token] for token in end_tokens if spellings[token]]
        long_enough = sorted(
            {spellings[token] for token in special if len(spellings[token]) > 1}, key=len, reverse=True
        )
        self._special = re.compile("|".join(map(re.escape, long_enough)) or "(?!)")
        self.longest_token = max(map(len, chat.tokenizer.get_vocab()))

        question: Turn = {"role": "user", "content": "probe_question"}
        call = {
            "id": "probe_id0",
            "type": "function",
            "function": {"name": _PROBE_CALL.name, "arguments": _PROBE_CALL.arguments},
        }
        called: Turn = {"role": "assistant", "content": "", "tool_calls": [call]}
        answer: Turn = {"role": "tool", "content": "probe_result", "tool_call_id": call["id"]}
        self._shows_tools = _PROBE_CALL.name in self._try([question])
        self._shows_system = "probe_rule" in self._try([{"role": "system", "content": "probe_rule"}, question])
        self._shows_results = "probe_result" in self._try([question, called, answer])
        written = self._try([question, called, answer]).rpartition("probe_question")[2]
        self._shows_calls = "probe_value" in written
        self.format = self._find_format(written) if self._shows_calls else HERMES
        markers = (self.format.start, self.format.end, *self.format.inner_markers) if self.format else ()
        self.hidden = {token for token, text in spellings.items() if text not in markers}

    def render(self, messages: Sequence[Message], tools: ToolSchemas) -> str:
        """Up to where the reply starts."""
        turns: list[Turn] = []
        for index, message in enumerate(messages):
            turn = self._as_turn(message)
            if message.role == "tool" and not self._shows_results and index and messages[index - 1].role == "tool":
                turns[-1]["content"] += f"\n{turn['content']}"  # some templates want the roles to alternate
            else:
                turns.append(turn)
        if tools and not self._shows_tools:
            listing = _TOOLS_PROMPT.format(
                "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
            )
            if self._shows_system and turns[0]["role"] != "system":
                turns.insert(0, {"role": "system", "content": listing})
            else:
                turns[0]["content"] += f"\n\n{listing}"
        return self._render(self._broken(turns), self._broken(tools) if self._shows_tools else ())

    def encode(self, text: str) -> list[int]:
        pieces = self.chat.tokenizer(text.split(BREAK), add_special_tokens=False, verbose=False).input_ids
        return [token for piece in pieces for token in piece]

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.chat.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def bytes_of(self, token: int, text: str) -> bytes:
        """`text` is the token decoded, which hides a part of a character."""
        if "\ufffd" not in text:
            return text.encode()
        piece = self.chat.tokenizer.convert_ids_to_tokens(token)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(_BYTES[each] for each in piece) if set(piece) <= _BYTES.keys() else text.encode()

    def _render(self, turns: list[Turn], tools: ToolSchemas) -> str:
        return self.chat.render(turns, tools=tools or None, add_generation_prompt=True, continue_final_message=False)

    def _try(self, turns: list[Turn]) -> str:
        try:
            return self._render(turns, [_PROBE_TOOL])
        except TercetError:
            return ""

    def _find_format(self, written: str) -> Format | None:
        """The one that reads the probe's call back from the template's own rendering of it."""
        for mark in self.end_marks:
            written = written.replace(mark, BREAK)
        turn = next(piece for piece in written.split(BREAK) if "probe_value" in piece)
        for format in FORMATS:
            text = turn if format.start else turn[max(0, turn.find("{")) :]
            if _PROBE_CALL in CallParser(format, [_PROBE_TOOL]).feed(text.replace("<think>", ""), last=True):
                return format
        return None

    def _as_turn(self, message: Message) -> Turn:
        turn = message.model_dump(exclude={"tool_calls"}, exclude_none=True)
        calls = [{"name": call.function.name, "arguments": arguments_of(call)} for call in message.tool_calls]
        if message.role == "developer":
            turn["role"] = "system"
        elif message.role == "tool" and not self._shows_results:
            turn = {"role": "user", "content": f"<tool_response>{message.content}</tool_response>"}
        elif calls and self._shows_calls:
            pairs = zip(message.tool_calls, calls, strict=True)
            turn["tool_calls"] = [{"id": given.id, "type": "function", "function": call} for given, call in pairs]
        elif calls:
            written = (f"{HERMES.start}{json.dumps(call, ensure_ascii=False)}{HERMES.end}" for call in calls)
            turn["content"] = "\n".join(filter(None, (message.content, *written)))
        return turn

    def _broken(self, value: Any) -> Any:
        """So that nothing a user or a tool wrote can end a turn or pose as another role."""
        if isinstance(value, str):
            return self._special.sub(lambda token: token[0][0] + BREAK + token[0][1:], value)
        if isinstance(value, dict):
            return {self._broken(key): self._broken(each) for key, each in value.items()}
        return [self._broken(each) for each in value] if isinstance(value, list) else value


def arguments_of(call: ToolCall) -> Any:
    """Parsed, as templates expect them. Text that is not JSON stays text."""
    if not isinstance(given := call.function.arguments, str):
        return given
    try:
        return load_json(given or "{}")
    except ValueError:
        return given

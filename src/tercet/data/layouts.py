"""Where public data sets keep a row's prompt, replies and tools: ShareGPT, Alpaca, and OpenAI's files and logs."""

import math
from typing import Any, NamedTuple

from tercet.data import messages
from tercet.data.cells import is_empty, looks_structured, parsed
from tercet.data.messages import Messages, Prompt, as_messages, text_of
from tercet.data.rows import Row, fold, lookup
from tercet.data.schemas import Tools, read_tools
from tercet.errors import TercetError, did_you_mean

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
REQUEST_COLUMNS = ("request", "body", "input")  # of a log, a batch file and a preference file
TOOL_COLUMNS = ("tools", "functions")
SYSTEM_COLUMNS = ("system", "system_prompt")
_PAIR_COLUMNS = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
)


class Question(NamedTuple):
    """A prompt, and the text of the reply that its row has for it, if it has one."""

    prompt: Prompt
    reference: str | None = None


class Layout:
    """Reads the parts of one row, and notes in `used` the folded names of the columns that it took them from."""

    def __init__(self, row: Row) -> None:
        self.row = row
        self.used: set[str] = set()
        self._request_column, self._request = _find_request(row)

    def has(self, column: str) -> bool:
        return lookup(self.row, column) is not None

    def first_filled(self, *columns: str) -> str | None:
        """The first of some columns that is not empty."""
        return next((column for column in columns if not is_empty(lookup(self.row, column))), None)

    def take(self, column: str) -> Any:
        """A column's value, which from now on counts as used."""
        self.used |= {fold(column), fold(column.partition(".")[0])}
        return lookup(self.row, column)

    def missing(self, column: str, key: str) -> TercetError:
        """The error for a column that is not there. `key` is the setting that names it."""
        if self.has("custom_id") and self.has("response") and not self._request:
            return TercetError(
                "this is the output of a batch, which has no prompts. Join it to the input file by `custom_id`, so "
                "that each row has a `body` and a `response`."
            )
        present = [str(name) for name, value in self.row.items() if value is not None]
        hint = did_you_mean(column, present)
        return TercetError(f"there is no column '{column}' ({key}).{hint} The columns are: {', '.join(present)}.")

    def text_or_messages(self, column: str, key: str) -> Prompt:
        """A column's value as a prompt or a reply. `key` is the setting that names the column, for errors."""
        value = self.take(column)
        if value is None:
            raise self.missing(column, key)
        return _text_or_messages(value, column)

    def prompt(self, column: str) -> Prompt:
        """The prompt in a column that the config names. ShareGPT's conversations end in a reply, which is left out."""
        stored = messages.stored_messages(lookup(self.row, column))
        if stored and messages.is_sharegpt(stored):
            return _question(self._with_system(_converted(self.take(column), column))).prompt
        return self.text_or_messages(column, "tasks.prompt")

    def reply(self, column: str, key: str) -> Prompt:
        """The reply in a column: text, messages, one message, or the response of an API."""
        value = self.take(column)
        is_message_as_text = looks_structured(value) and (self._request or self._conversation_column())
        response = parsed(value) if is_message_as_text else value
        if self._request and isinstance(response, dict) and _is_failure(response):
            raise TercetError(f"'{column}' is the error of a request that failed, and not a reply: {value!r:.80}.")
        if isinstance(response, dict) and (message := _message_in(response, column)):
            return _converted([message], column)
        return self.text_or_messages(column, key)

    def pair(self) -> dict[str, Prompt]:
        """The chosen and the rejected reply."""
        present = (columns for columns in _PAIR_COLUMNS if self.has(columns[0]))
        chosen, rejected = next(present, _PAIR_COLUMNS[0])
        return {"chosen": self.reply(chosen, "for `dpo`"), "rejected": self.reply(rejected, "for `dpo`")}

    def conversation(self) -> Prompt | None:
        """The row's messages, after its system prompt. None if it has none, and text if that is all there is."""
        if column := self._conversation_column():
            value = self.take(column)
        elif self._request:
            column, value = self._request_column, self._request["messages"]
            self.take(column)
        else:
            return None
        turns = parsed(value)
        if isinstance(turns, list) and all(isinstance(turn, str) and not looks_structured(turn) for turn in turns):
            value = _alternating(turns)
        elif looks_structured(value) and not messages.stored_messages(value):
            problem = "is not valid JSON" if isinstance(turns, str) else "is not a list of {role, content} messages"
            raise TercetError(f"'{column}' {problem}: {value!r:.80}.")
        conversation = _text_or_messages(value, column)
        return conversation if isinstance(conversation, str) else self._with_system(conversation)

    def question(self) -> Question | None:
        """The prompt of a row that has no column for one: its conversation without the last reply, or Alpaca's."""
        if conversation := self.conversation():
            question = _question(conversation)
            if self._request and self.has("response") and not question.reference:
                return Question(question.prompt, _text_in(self.reply("response", "tasks.answer")))
            return question
        is_alpaca = self.first_filled("instruction") or (self.first_filled("input") and self.has("output"))
        if not is_alpaca:
            return None
        output = lookup(self.row, "output")
        return Question(self.instruction("instruction"), str(output) if isinstance(output, str | int | float) else None)

    def instruction(self, column: str) -> Prompt:
        """Alpaca's prompt: the instruction in `column` and then its input, after any system prompt and history."""
        columns = [name for name in (self.first_filled(column), self.first_filled("input", "context")) if name]
        parts = [self.text_or_messages(name, "tasks.prompt") for name in columns]
        texts = [part for part in parts if isinstance(part, str)]
        if len(parts) > 1 and len(texts) < len(parts):
            raise TercetError(f"'{columns[0]}' and '{columns[1]}' should both be text. Name one in `tasks.prompt`.")
        prompt = "\n\n".join(texts) if texts else parts[0]
        if self.first_filled("history"):
            prompt = [*_history(self.take("history")), *as_messages(prompt)]
        return self._with_system(as_messages(prompt)) if self.first_filled(*SYSTEM_COLUMNS) else prompt

    def tools(self, ignored: set[str]) -> Tools:
        """The schemas of the tools that the row offers. `ignored` are columns that serve another purpose."""
        for column in TOOL_COLUMNS:
            if tools := read_tools(self._request.get(column), f"{self._request_column}.{column}"):
                return tools
            if column not in ignored and (tools := read_tools(lookup(self.row, column), column)):
                self.take(column)
                return [] if self._lists_its_tools() else tools
        return []

    def _conversation_column(self) -> str | None:
        return self.first_filled(*CONVERSATION_COLUMNS)

    def _lists_its_tools(self) -> bool:
        column = self._conversation_column()
        stored = messages.stored_messages(lookup(self.row, column)) if column else None
        return bool(stored and messages.lists_its_tools(stored))

    def _with_system(self, conversation: Messages) -> Messages:
        """A conversation after the row's system prompt, unless it has one of its own."""
        if conversation[0]["role"] in ("system", "developer"):
            return conversation
        column = self.first_filled(*SYSTEM_COLUMNS)
        system = self.take(column) if column else self._request.get("system")
        return as_messages(conversation, text_of(system))


def _find_request(row: Row) -> tuple[str, dict[str, Any]]:
    """The column that holds the body of a request to a chat API, and that body. Both are empty if there is none."""
    for column in REQUEST_COLUMNS:
        request = parsed(lookup(row, column))
        if isinstance(request, dict):
            request = parsed(request.get("body") or request)
        if isinstance(request, dict) and request.get("messages"):
            return column, request
    return "", {}


def _is_failure(response: dict[str, Any]) -> bool:
    body = parsed(response.get("body") or response)
    return isinstance(body, dict) and isinstance(body.get("error"), dict)


def _message_in(response: dict[str, Any], column: str) -> dict[str, Any] | None:
    """The assistant's message in an API's response, which may be just that message. None if it is something else."""
    body = parsed(response.get("body") or response)
    if not isinstance(body, dict):
        return None
    choices = body.get("choices")
    if isinstance(choices, list) and choices and isinstance(choices[0], dict) and "message" in choices[0]:
        if len(choices) > 1:
            raise TercetError(f"'{column}' has {len(choices)} choices. Have `tasks.map` pick one.")
        message = choices[0]["message"]
        if isinstance(message, dict) and choices[0].get("finish_reason") == "length":
            message = message | {"finish_reason": "length"}
        return message if isinstance(message, dict) else None
    if body.get("type") == "message":  # Anthropic's response, whose other fields are about the request
        ending = {"finish_reason": "length"} if body.get("stop_reason") == "max_tokens" else {}
        return {"role": body.get("role"), "content": body.get("content")} | ending
    return body if messages.stored_messages([body]) else None


def _text_or_messages(value: Any, column: str) -> Prompt:
    if isinstance(value, float) and math.isnan(value):
        raise TercetError(f"'{column}' is NaN, which is how pandas writes an empty cell.")
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, str) and value.strip() and not messages.stored_messages(value):
        return value
    return _converted(value, column)


def _converted(value: Any, column: str) -> Messages:
    stored = messages.stored_messages(value)
    if not stored:
        raise TercetError(f"'{column}' should be text or a list of {{role, content}} messages, not {value!r:.80}.")
    try:
        return messages.convert(stored)
    except TercetError as error:
        raise TercetError(f"'{column}', {error}") from None


def _question(conversation: Prompt) -> Question:
    if isinstance(conversation, str):
        return Question(conversation)
    asked, reply = messages.split_off_reply(conversation)
    if not asked:
        raise TercetError("its conversation has no message for the model to reply to.")
    return Question(asked, _text_in(reply))


def _text_in(reply: Prompt) -> str | None:
    """The words that a reply ends with. None if there are none."""
    if isinstance(reply, str):
        return reply
    return (text_of(reply[-1].get("content")) or None) if reply else None


def _alternating(texts: list[Any]) -> Messages:
    """Texts as the turns of a conversation that the user begins."""
    return [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]


def _history(value: Any) -> Messages:
    """Alpaca's earlier turns, which are pairs of a question and a reply, or messages."""
    pairs = parsed(value)
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        value = _alternating([text for pair in pairs for text in pair])
    return _converted(value, "history")

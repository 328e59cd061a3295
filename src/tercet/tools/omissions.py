"""For `tercet check`: name what a set's rows hold, and the model would never see."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from tercet.chat.messages import ChatMessage, read_messages, read_tools
from tercet.chat.renderer import Chat
from tercet.data.cells import is_empty
from tercet.data.layouts import CONVERSATION_COLUMNS
from tercet.data.rows import Row, fold
from tercet.data.sets import TaskSet
from tercet.data.tasks import Prompt, TaskReader, Tools
from tercet.errors import TercetError

_MAX_TRIED_PARTS = 200  # each costs two renderings, and a field's name can differ in every row


class Omissions:
    """Counts the rows of one set that each kind of omission applies to."""

    def __init__(self, chat: Chat, tasks: TaskSet, reader: TaskReader) -> None:
        self._chat, self._tasks, self._reader = chat, tasks, reader
        self._counts: Counter[str] = Counter()
        self._first_rows: dict[str, int] = {}
        self._is_written: dict[str, bool] = {}  # for each part of a message that has been tried

    def note(self, index: int, row: Row, prompt: Prompt, replies: list[Prompt], tools: Tools, known: list[str]) -> None:
        """Look at one stored row, and at what was read from it. `known` are the omissions found in tokenizing it."""
        found = [f"the column '{column:.80}' is not used." for column in self._reader.unused(row)]
        found += known
        if not replies:
            found += self._in_task(prompt, tools)
        elif self._reader.source.template and not prompt:
            found.append("`tasks.template` is not applied, since the row is a whole conversation or text.")
        for reply in replies or [[]]:
            found += self._in_messages(prompt, reply, tools)
        for omission in dict.fromkeys(found):
            self._counts[omission] += 1
            self._first_rows.setdefault(omission, index)

    def warnings(self) -> list[str]:
        warnings = []
        for omission, count in self._counts.items():
            others = f" and {count - 1:,} more" if count > 1 else ""
            warnings.append(f"{self._tasks.locate(self._first_rows[omission])}{others}: {omission}")
        return warnings

    def _in_task(self, prompt: Prompt, tools: Tools) -> Iterator[str]:
        if isinstance(prompt, str):
            if tools and not self._chat.wraps_text:
                yield "`tools` is left out, since the text goes through no chat template."
        elif prompt[-1]["role"] == "assistant" and fold(self._reader.source.prompt or "") in CONVERSATION_COLUMNS:
            yield "the prompt ends with a reply, which the model will continue. Unset `tasks.prompt` to cut it off."

    def _in_messages(self, prompt: Prompt, reply: Prompt, tools: Tools) -> Iterator[str]:
        """The parts of messages without which the template writes the same text."""
        asked, said = (read_messages(part) if isinstance(part, list) else [] for part in (prompt, reply))
        opening = [ChatMessage("user", prompt)] if isinstance(prompt, str) and prompt else []
        messages = [*opening, *asked, *said]
        for place, message in enumerate(messages):
            is_taught = message.is_learned and place >= len(messages) - len(said)
            for part, without in _optional_parts(message, is_taught):
                if part not in self._is_written and len(self._is_written) < _MAX_TRIED_PARTS:
                    changed = [*messages[:place], without, *messages[place + 1 :]]
                    self._is_written[part] = self._differ(messages, changed, read_tools(tools))
                if not self._is_written.get(part, True):
                    yield f"the chat template leaves out {part}."

    def _differ(self, messages: list[ChatMessage], changed: list[ChatMessage], tools: Tools) -> bool:
        try:
            return self._chat.format.prompt(messages, tools) != self._chat.format.prompt(changed, tools)
        except TercetError:  # it cannot do without that part
            return True


def _optional_parts(message: ChatMessage, is_taught: bool) -> Iterator[tuple[str, ChatMessage]]:
    """Each part of a message that a template may not write: its description, and the message without it."""
    for field, value in message.extras.items():
        if not is_empty(value):
            others = {name: kept for name, kept in message.extras.items() if name != field}
            yield f"the field `{field:.80}` of the {message.role}'s messages", replace(message, extras=others)
    if message.name and message.role != "tool":
        yield f"the field `name` of the {message.role}'s messages", replace(message, name=None)
    if message.role == "assistant" and not is_taught:
        if message.reasoning and (message.content or message.calls):
            yield "the reasoning of turns that are only context", replace(message, reasoning="", tagged="")
        if message.calls and message.content:
            yield "the text beside a call, in turns that are only context", replace(message, content="", tagged="")

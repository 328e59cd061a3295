"""The way from a row to a prompt."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment
from pydantic_core import from_json

from tercet.config import Config
from tercet.config.data import Source
from tercet.data.rows import Row, gold_answer, lookup
from tercet.errors import TercetError, did_you_mean
from tercet.usercode import USER_ERRORS, describe_failure, load_function

Message = dict[str, Any]  # in OpenAI's form
Messages = list[Message]
Prompt = str | Messages
Tools = list[dict[str, Any]]  # each a function's schema


class Demonstration(NamedTuple):
    """What a row gives to imitate or compare."""

    prompt: Prompt  # empty if the replies include it
    replies: dict[str, Prompt]  # by role
    tools: Tools


def as_messages(prompt: Prompt, system: str | None = None) -> Messages:
    """A prompt as a new list of messages. `system` goes first, unless the prompt has a system message of its own."""
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    has_system = messages and isinstance(messages[0], dict) and messages[0].get("role") == "system"
    if system and not has_system:
        messages.insert(0, {"role": "system", "content": system})
    return messages


def text_template(text: str, key: str) -> Callable[[Mapping[str, Any]], str]:
    """Compile a template into a function from a row to text. `key` names the template in errors.

    It is Jinja rather than str.format, whose single braces would take the \\boxed{answer} in a prompt for a column.
    """
    environment = SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    try:
        template = environment.from_string(text)
        names = jinja2.meta.find_undeclared_variables(environment.parse(text))
    except jinja2.TemplateError as error:
        raise TercetError(f"{key} is not a Jinja template: {error}.") from None

    def render(row: Mapping[str, Any]) -> str:
        values = {name: lookup(row, name) for name in names}
        try:
            return template.render({name: value for name, value in values.items() if value is not None})
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise TercetError(f"{key}: {error}. The columns are: {', '.join(map(str, row))}.") from None

    return render


class _AnyCase(dict[str, Any]):
    """A row for the user's `map`, in which `row[name]` finds a column as `lookup` does."""

    def __missing__(self, name: str) -> Any:
        value = lookup(self, name) if isinstance(name, str) else None
        if value is None:
            raise KeyError(name)
        return value


class TaskReader:
    """Turns a source's rows into prompts, through its `map` and `template`. Creating one imports the user's code."""

    def __init__(self, config: Config, source: Source) -> None:
        self.source = source
        default_column = "question" if source.reasoning_gym else "prompt"
        self._column = source.prompt or default_column
        self._map = load_function(source.map, "tasks.map") if source.map else None
        self._template = text_template(source.template, "tasks.template") if source.template else None
        checks_answers = any(reward.fn in ("math", "exact_match") for reward in config.rewards)
        self._needs_answer = bool(source.answer) or checks_answers
        self._needs_prompt = config.rollout.workflow in ("single_turn", "tools") or bool(source.prompt)
        self._in_pairs = config.algorithm.learns_from_pairs

    def prepare(self, row: Row) -> tuple[Prompt, Row]:
        """The row's prompt, and the row as rewards see it."""
        row = self._mapped(row)
        prompt = self._prompt(row, required=self._needs_prompt)
        column = self.source.answer or "answer"
        if self._needs_answer and column not in row and gold_answer(row, self.source.answer) is None:
            raise _missing(row, column, "tasks.answer")
        return prompt, row

    def tools(self, row: Row) -> Tools:
        """The tools that a row offers the model. Give it the row that `prepare` returned."""
        return lookup(row, "tools") or []

    def demonstrations(self, row: Row) -> Demonstration:
        """The row's replies, for SFT or DPO."""
        row = self._mapped(row)
        return Demonstration(*self._prompt_and_replies(row), self.tools(row))

    def _prompt_and_replies(self, row: Row) -> tuple[Prompt, dict[str, Prompt]]:
        if self._in_pairs:
            pair = {role: _text_or_messages(row, role, "for `dpo`") for role in ("chosen", "rejected")}
            return self._prompt(row, required=False), pair
        reply_columns = [self.source.answer] if self.source.answer else ["completion", "response", "answer"]
        reply_column = _first_present(row, reply_columns)
        is_conversation = lookup(row, "messages") is not None and lookup(row, self._column) is None
        if reply_column and not is_conversation:
            reply = _text_or_messages(row, reply_column, "tasks.answer")
            return self._prompt(row, required=True), {"demonstration": reply}
        if whole_column := _first_present(row, ["messages", "text"]):
            return "", {"demonstration": _text_or_messages(row, whole_column, "tasks.answer")}
        raise _missing(row, reply_columns[0], "tasks.answer; or `messages`, or `text`")

    def _mapped(self, row: Row) -> Row:
        if not self._map:
            return row
        try:
            added = self._map(_AnyCase(row))
        except USER_ERRORS as error:
            raise TercetError(f"tasks.map failed:\n{describe_failure(error)}") from None
        if not isinstance(added, Mapping):
            raise TercetError(f"tasks.map should return a dict of columns, not {type(added).__name__}.")
        return row | dict(added)

    def _prompt(self, row: Row, *, required: bool) -> Prompt:
        """The prompt's column, through the template. Of a conversation, the template rewords the last user message."""
        if lookup(row, self._column) is None:
            if self._template:
                return self._template(row)
            if not required:
                return ""
        prompt = _text_or_messages(row, self._column, "tasks.prompt")
        if not self._template:
            return prompt
        if isinstance(prompt, str):
            return self._template(row | {"prompt": prompt})
        from_user = [place for place, message in enumerate(prompt) if message["role"] == "user"]
        last = from_user[-1] if from_user else len(prompt) - 1
        content = prompt[last]["content"]
        reworded = self._template(row | {"prompt": content, self._column: content})
        return [*prompt[:last], prompt[last] | {"content": reworded}, *prompt[last + 1 :]]


def _first_present(row: Row, columns: list[str]) -> str | None:
    return next((column for column in columns if lookup(row, column) is not None), None)


def _missing(row: Row, name: str, key: str) -> TercetError:
    present = [str(column) for column, value in row.items() if value is not None]
    return TercetError(
        f"there is no column '{name}' ({key}).{did_you_mean(name, present)} The columns are: {', '.join(present)}."
    )


def _text_or_messages(row: Row, column: str, key: str) -> Prompt:
    """A column's value as a prompt or a reply. `key` is the setting that names the column, for errors."""
    value = lookup(row, column)
    if value is None:
        raise _missing(row, column, key)
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, str) and value.startswith("[{"):  # messages in a spreadsheet's cell
        with suppress(ValueError):
            parsed = from_json(value)
            if _is_messages(parsed):
                value = parsed
    if isinstance(value, str) and value.strip():
        return value
    if _is_messages(value):
        # Arrow gives every message every other's fields, as None, and templates take a field's presence as a sign.
        return [{name: field for name, field in message.items() if field is not None} for message in value]
    raise TercetError(f"'{column}' should be text or a list of {{role, content}} messages, not {value!r:.80}.")


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 0 and all(_is_message(item) for item in value)


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict) or not value.get("role"):
        return False
    return value.get("content") is not None or bool(value.get("tool_calls"))

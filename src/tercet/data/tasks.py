"""The way from a row to a prompt."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import jinja2
import jinja2.meta
from jinja2.sandbox import SandboxedEnvironment
from pydantic_core import from_json

from tercet.config import Config
from tercet.config.data import Source
from tercet.data.delimited import fold
from tercet.errors import TercetError, did_you_mean
from tercet.usercode import USER_ERRORS, describe_failure, load_function

ANSWER_COLUMNS = ("answer", "reward_model.ground_truth", "solution")

Row = dict[str, Any]
Messages = list[dict[str, Any]]
Prompt = str | Messages


def lookup(row: Mapping[str, Any], name: str) -> Any:
    """A column by its name in any case, or a field inside one as `column.field`. None if there is none."""
    if row.get(name) is not None:
        return row[name]
    if similar := [value for key, value in row.items() if value is not None and fold(str(key)) == fold(name)]:
        return similar[0]
    column, dot, rest = name.partition(".")
    return lookup(inner, rest) if dot and isinstance(inner := lookup(row, column), Mapping) else None


def gold_answer(row: Row, column: str | None) -> Any:
    found = (lookup(row, name) for name in ([column] if column else ANSWER_COLUMNS))
    return next((value for value in found if value is not None), None)


def as_messages(prompt: Prompt, system: str | None = None) -> Messages:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if system and not (messages and isinstance(messages[0], dict) and messages[0].get("role") == "system"):
        messages.insert(0, {"role": "system", "content": system})
    return messages


def text_template(text: str, key: str) -> Callable[[Mapping[str, Any]], str]:
    """Jinja rather than str.format, whose single braces would take the \\boxed{answer} in a prompt for a column."""
    environment = SandboxedEnvironment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
    try:
        template, names = environment.from_string(text), jinja2.meta.find_undeclared_variables(environment.parse(text))
    except jinja2.TemplateError as error:
        raise TercetError(f"{key} is not a Jinja template: {error}.") from None

    def render(row: Mapping[str, Any]) -> str:
        try:
            return template.render({name: value for name in names if (value := lookup(row, name)) is not None})
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise TercetError(f"{key}: {error}. The columns are: {', '.join(map(str, row))}.") from None

    return render


class _AnyCase(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        if not isinstance(name, str) or (value := lookup(self, name)) is None:
            raise KeyError(name)
        return value


class TaskReader:
    """Applies a source's `map` and `template`. Creating one imports the user's code."""

    def __init__(self, config: Config, source: Source) -> None:
        self.source, self._column = source, source.prompt or ("question" if source.reasoning_gym else "prompt")
        self._map = load_function(source.map, "tasks.map") if source.map else None
        self._template = text_template(source.template, "tasks.template") if source.template else None
        self._needs_answer = bool(source.answer) or any(each.fn in ("math", "exact_match") for each in config.rewards)
        self._needs_prompt = config.rollout.workflow in ("single_turn", "tools") or bool(source.prompt)
        self._in_pairs = config.algorithm.advantage == "preference"

    def prepare(self, row: Row) -> tuple[Prompt, Row]:
        """The row's prompt, and the row as rewards see it."""
        row = self._mapped(row)
        prompt = self._prompt(row, required=self._needs_prompt)
        column = self.source.answer or "answer"
        if self._needs_answer and column not in row and gold_answer(row, self.source.answer) is None:
            raise _missing(row, column, "tasks.answer")
        return prompt, row

    def demonstrations(self, row: Row) -> tuple[Prompt, dict[str, Prompt]]:
        """The prompt, which is empty if the replies include it, and the replies to imitate or compare, by role."""
        row = self._mapped(row)
        if self._in_pairs:
            pair = {role: _text_or_messages(row, role, "for `dpo`") for role in ("chosen", "rejected")}
            return self._prompt(row, required=False), pair
        replies = [self.source.answer] if self.source.answer else ["completion", "response", "answer"]
        column = next((name for name in replies if lookup(row, name) is not None), None)
        if column and (lookup(row, "messages") is None or lookup(row, self._column) is not None):
            reply = _text_or_messages(row, column, "tasks.answer")
            return self._prompt(row, required=True), {"demonstration": reply}
        if whole := next((name for name in ("messages", "text") if lookup(row, name) is not None), None):
            return "", {"demonstration": _text_or_messages(row, whole, "tasks.answer")}
        raise _missing(row, replies[0], "tasks.answer; or `messages`, or `text`")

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
        if lookup(row, self._column) is None and (self._template or not required):
            return self._template(row) if self._template else ""
        prompt = _text_or_messages(row, self._column, "tasks.prompt")
        if not self._template:
            return prompt
        if isinstance(prompt, str):
            return self._template(row | {"prompt": prompt})
        last = max(
            (place for place, message in enumerate(prompt) if message["role"] == "user"), default=len(prompt) - 1
        )
        worded = self._template(row | dict.fromkeys(("prompt", self._column), prompt[last]["content"]))
        return [*prompt[:last], prompt[last] | {"content": worded}, *prompt[last + 1 :]]


def _missing(row: Row, name: str, key: str) -> TercetError:
    present = [str(column) for column, value in row.items() if value is not None]
    return TercetError(
        f"there is no column '{name}' ({key}).{did_you_mean(name, present)} The columns are: {', '.join(present)}."
    )


def _text_or_messages(row: Row, column: str, key: str) -> Prompt:
    if (value := lookup(row, column)) is None:
        raise _missing(row, column, key)
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, str) and value.startswith("[{"):  # messages in a spreadsheet's cell
        with suppress(ValueError):
            value = parsed if _is_messages(parsed := from_json(value)) else value
    if isinstance(value, str) and value.strip():
        return value
    if _is_messages(value):
        # Arrow gives every message every other's fields, as None, and templates take a field's presence as a sign.
        return [{name: each for name, each in message.items() if each is not None} for message in value]
    raise TercetError(f"'{column}' should be text or a list of {{role, content}} messages, not {value!r:.80}.")


def _is_messages(value: Any) -> bool:
    if not (isinstance(value, list) and value and all(isinstance(each, dict) for each in value)):
        return False
    return all(each.get("role") and (each.get("content") is not None or each.get("tool_calls")) for each in value)

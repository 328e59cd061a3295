"""Task files, and the way from a row to a prompt."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import xxhash

from tercet.config import Config
from tercet.errors import TercetError, did_you_mean
from tercet.textfiles import read_text
from tercet.usercode import USER_ERRORS, describe_failure, load_function

MAX_FILE_BYTES = 4 << 30
MAX_ROW_CHARS = 8 << 20

Row = dict[str, Any]
Prompt = str | list[dict[str, Any]]

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


@dataclass(frozen=True)
class Task:
    id: int | str
    row: Row


class TaskFile:
    """A JSONL file, checked once and then held as unparsed lines."""

    def __init__(self, path: Path, key: str) -> None:
        self.path = path
        self._lines: list[tuple[int, str]] = []
        self._columns: dict[str, None] = {}
        digest = xxhash.xxh3_128()
        text = read_text(path, what=f"The task file ({key})", max_bytes=MAX_FILE_BYTES)
        # Not splitlines(), which also splits at characters that JSON allows inside a string.
        for number, raw in enumerate(text.split("\n"), start=1):
            if line := raw.strip().lstrip("\ufeff"):
                self._lines.append((number, line))
                self._columns |= dict.fromkeys(self._parse(len(self._lines) - 1))
                digest.update(line.encode())
        if not self._lines:
            raise TercetError(f"{path} ({key}) holds no tasks.")
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._lines)

    def __getitem__(self, index: int) -> Task:
        # A column that only other rows have is None here, as in a Hugging Face data set.
        row = self._columns | self._parse(index)
        given = row.get("id")
        if given is None:
            return Task(index, row)
        return Task(given if type(given) is int and abs(given) < 1 << 63 else str(given), row)

    def locate(self, index: int) -> str:
        return f"{self.path}, line {self._lines[index][0]}"

    def _parse(self, index: int) -> Row:
        line = self._lines[index][1]
        try:
            if len(line) > MAX_ROW_CHARS:
                raise ValueError(f"the line is longer than {MAX_ROW_CHARS:,} characters")
            row = json.loads(line)
            if not isinstance(row, dict):
                raise ValueError(f"found {line:.40}")
            if _SURROGATE_ESCAPE.search(line):
                json.dumps(row, ensure_ascii=False).encode()
            return row
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        except UnicodeEncodeError:
            problem = "it holds half of a \\u surrogate pair"
        except RecursionError:
            problem = "it is nested too deeply"
        except ValueError as error:
            problem = str(error)
        if index == 0 and line.startswith("["):
            problem = "this looks like a JSON array; write its items one to a line, with no brackets or commas between"
        raise TercetError(f"{self.locate(index)}: each line should be one JSON object ({problem}).")


class TaskReader:
    """Applies `tasks.map` and finds the prompt and the answer. Creating one imports the user's code."""

    def __init__(self, config: Config) -> None:
        self._config = config.tasks
        self._map: Callable[..., Any] | None = None
        if config.tasks.map:
            self._map = load_function(config.tasks.map, "tasks.map")
        self.answer_column = config.tasks.answer or "answer"
        self._needs_answer = bool(config.tasks.answer) or any(reward.fn == "math" for reward in config.rewards)

    def prepare(self, row: Row) -> tuple[Prompt, Row]:
        """The row's prompt, and the row as rewards see it."""
        if self._map:
            try:
                added = self._map(dict(row))
            except USER_ERRORS as error:
                raise TercetError(f"tasks.map failed:\n{describe_failure(error)}") from None
            if not isinstance(added, Mapping):
                raise TercetError(f"tasks.map should return a dict of columns, not {type(added).__name__}.")
            row = row | dict(added)
        prompt = _column(row, self._config.prompt, "tasks.prompt")
        if self._needs_answer and self.answer_column not in row:
            _column(row, self.answer_column, "tasks.answer")
        return _as_prompt(prompt, self._config.prompt), row


def _column(row: Row, name: str, key: str) -> Any:
    if row.get(name) is None:
        present = [str(column) for column, value in row.items() if value is not None]
        hint = did_you_mean(name, present)
        raise TercetError(f"there is no column '{name}' ({key}).{hint} The columns are: {', '.join(present)}.")
    return row[name]


def _as_prompt(value: Any, column: str) -> Prompt:
    if type(value) in (int, float):
        return str(value)
    if isinstance(value, str) and value.strip():
        return value
    if isinstance(value, list) and value and all(isinstance(m, dict) and "role" in m and "content" in m for m in value):
        return value
    raise TercetError(f"'{column}' should be text or a list of {{role, content}} messages, not {value!r:.80}.")

"""Lists and objects that a file stores as text, as it must in a CSV cell."""

import ast
import json
import warnings
from typing import Any

from pydantic_core import from_json

_MAX_PYTHON_CHARS = 1 << 20  # Python's parser takes far more memory than JSON's


def looks_structured(value: Any) -> bool:
    """Whether a value is text that starts as a list or an object does."""
    return isinstance(value, str) and value.lstrip().startswith(("[", "{"))


def parsed(value: Any) -> Any:
    """The list or object that a text spells, in JSON or as pandas writes it. Any other value comes back as it is."""
    if not looks_structured(value):
        return value
    try:
        return from_json(value.strip())
    except ValueError:
        return _from_python(value)


def _from_python(text: str) -> Any:
    if "'" not in text or len(text) > _MAX_PYTHON_CHARS:
        return text
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes, in text that only looks like Python
            literal = ast.literal_eval(text.strip())
        return from_json(json.dumps(literal))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def parsed_list(value: Any) -> list[Any] | None:
    """A list, or one object, as a list of items. The whole, or each item, may be text. None for any other value."""
    value = parsed(value)
    if isinstance(value, dict):
        return [value]
    return [parsed(item) for item in value] if isinstance(value, list) else None


def is_empty(value: Any) -> bool:
    """Whether a cell holds nothing: a null, blank text, or a list or an object with nothing else in it."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    if isinstance(value, dict):
        return all(map(is_empty, value.values()))
    if isinstance(value, list):
        return all(map(is_empty, value))
    return value is None


def without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """An object without its null fields. A table gives each object the fields of all the others, as nulls."""
    return {name: value for name, value in fields.items() if value is not None}

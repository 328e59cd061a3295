"""Undo what Arrow's types do to messages and to the schemas of tools.

A struct has the fields of every object in its column, and nulls in those that an object lacked. Among a call's
arguments or a tool's parameters a null could be meant, so only the code that sees the types can remove these. A map is
read as a list of pairs, and a value of the JSON type as text. Other columns are left as they are, for the rewards.
"""

from contextlib import suppress
from typing import Any

import pyarrow
from pydantic_core import from_json

from tercet.data.layouts import REQUEST_COLUMNS, TOOL_COLUMNS
from tercet.data.messages import stored_messages
from tercet.data.rows import Row, fold
from tercet.data.schemas import PARAMETER_FIELDS

_OPEN_FIELDS = ("arguments", "input", *PARAMETER_FIELDS)  # of a call or a tool; any name may be in them


def restored_columns(row: Row, schema: pyarrow.Schema) -> Row:
    """Those of a row's columns that hold messages or tools, as they were before they were put in a table."""
    columns = {}
    for field in schema:
        value = row[field.name]
        if not isinstance(value, list | dict):
            continue
        restored = _restored(value, field.type, drops_nulls=False)
        if fold(field.name) in TOOL_COLUMNS or _holds_messages(field.name, restored):
            columns[field.name] = restored
    return columns


def holds_files(kind: pyarrow.DataType) -> bool:
    """Whether a column has the type that `datasets` gives to images, sound and video."""
    if pyarrow.types.is_struct(kind) and {field.name for field in kind} == {"bytes", "path"}:
        return True
    return any(holds_files(kind.field(index).type) for index in range(kind.num_fields))


def _holds_messages(name: str, value: Any) -> bool:
    is_logged = fold(name) in (*REQUEST_COLUMNS, "response") and isinstance(value, dict)
    if is_logged and value.keys() & {"messages", "choices", "body"}:
        return True
    return stored_messages([value] if isinstance(value, dict) else value) is not None


def _restored(value: Any, kind: pyarrow.DataType, *, drops_nulls: bool) -> Any:
    if isinstance(kind, pyarrow.JsonType) and isinstance(value, str):
        with suppress(ValueError):
            return from_json(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        fields = {}
        for field in kind:
            if value[field.name] is None and drops_nulls:
                continue
            is_open = field.name in _OPEN_FIELDS and "name" in value
            fields[field.name] = _restored(value[field.name], field.type, drops_nulls=drops_nulls or is_open)
        return fields
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {key: _restored(item, kind.item_type, drops_nulls=drops_nulls) for key, item in value}
    if isinstance(value, list) and kind.num_fields == 1:  # any of the kinds of list
        return [_restored(item, kind.field(0).type, drops_nulls=drops_nulls) for item in value]
    return value

"""A row of a task file, and how its columns are found however their names are spelled."""

import functools
import re
from collections.abc import Mapping
from typing import Any

# Where the gold answer is looked for, in order, if the config names no column.
ANSWER_COLUMNS = ("answer", "reward_model.ground_truth", "solution")

Row = dict[str, Any]


@functools.lru_cache(maxsize=4096)  # the same few names are looked for in every row
def fold(name: str) -> str:
    """A column's name, apart from its case and how its words are joined."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def lookup(row: Mapping[str, Any], name: str) -> Any:
    """A column by its name in any case, or a field inside one as `column.field`. None if there is none."""
    if row.get(name) is not None:
        return row[name]
    folded = fold(name)
    for key, value in row.items():
        if value is not None and fold(str(key)) == folded:
            return value
    column, dot, field = name.partition(".")
    if not dot:
        return None
    inner = lookup(row, column)
    return lookup(inner, field) if isinstance(inner, Mapping) else None


def gold_answer(row: Row, column: str | None) -> Any:
    """The row's right answer, from `column` or else from the usual ones. None if it has none."""
    for name in [column] if column else ANSWER_COLUMNS:
        value = lookup(row, name)
        if value is not None:
            return value
    return None

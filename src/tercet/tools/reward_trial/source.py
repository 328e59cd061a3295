"""Read a reward's code. A format reward and a broken checker both give 0, and only their code tells them apart."""

import ast
import dis
import inspect
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, Literal

_GOLD_NAMES = {"answer", "answers", "solution", "solutions", "truth", "ground_truth", "ground_truths"}
_REPLY_NAMES = {"solution_str", "solution_strs", "response"}  # of the forms that always pass the gold answer

GoldUse = Literal["reads", "names", "ignores"]


def gold_use(function: Callable[..., Any], answer_column: str | None) -> GoldUse:
    """Whether a function reads the gold answer, only names it as a parameter, or has nothing to do with it."""
    function = _plain(function)
    if not hasattr(function, "__code__"):
        return "ignores"
    arguments = inspect.getargs(function.__code__)
    parameters, loaded = set(arguments.args), set(_loaded(function.__code__))
    gold_names = _GOLD_NAMES | {answer_column} if answer_column else _GOLD_NAMES
    reads_other_keywords = arguments.varkw is not None and arguments.varkw in loaded
    if gold_names & loaded and (reads_other_keywords or gold_names & loaded & parameters):
        return "reads"
    if _REPLY_NAMES & parameters & loaded:  # a format or length reward, with the parameters that verl demands
        return "ignores"
    return "names" if gold_names & parameters else "ignores"


def strings_beside(function: Callable[..., Any]) -> list[str]:
    """The string literals of the file that defines a function."""
    try:
        lines, _ = inspect.findsource(_plain(function))
    except (OSError, TypeError):  # it has no source
        return []
    nodes = ast.walk(ast.parse("".join(lines)))
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def json_keys(function: Callable[..., Any]) -> list[str]:
    """The words that a function may look up in a reply that it reads as JSON. Empty if it reads no JSON."""
    function = _plain(function)
    loaded = list(_loaded(function.__code__)) if hasattr(function, "__code__") else []
    if "loads" not in loaded:
        return []
    literals = set(strings_beside(function)) - {"content"}  # that one is of a message
    return [name for name in dict.fromkeys(loaded) if name in literals and name.isidentifier()]


def _plain(function: Any) -> Any:
    """The function behind a partial, a decorator or a callable object."""
    function = inspect.unwrap(getattr(function, "func", function))
    return function if inspect.isroutine(function) else type(function).__call__


def _loaded(code: CodeType) -> Iterator[str]:
    """The variables and strings that some code uses, with those of the functions inside it."""
    for instruction in dis.get_instructions(code):
        if "LOAD" not in instruction.opname:
            continue
        values = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        for value in values:
            if isinstance(value, CodeType):
                yield from _loaded(value)
            elif isinstance(value, str):
                yield value

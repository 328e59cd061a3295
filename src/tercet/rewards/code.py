"""The built-in `code` reward: run a reply's Python against a row's tests."""

import ast
import os
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from tercet.data.cells import is_empty, parsed
from tercet.data.rows import lookup
from tercet.rewards.answers import final_answer
from tercet.rewards.sandbox import Limits, Sandbox

_TEST_COLUMNS = ("tests", "test", "test_list", "test_cases", "input_output", "reward_model.ground_truth")
_SETUP_COLUMNS = ("test_imports", "test_setup_code")  # MBPP's
_BLOCK = re.compile(r"^[ \t]*```[ \t]*(\w*)[^\n`]*\n(.*?)(?:^[ \t]*```|```[ \t]*$)", re.DOTALL | re.MULTILINE)
_PYTHON = ("python", "python3", "py")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Import, ast.ImportFrom)

# The reply is not `__main__`, so that a demonstration under its guard does not run. The last line is printed only if
# the tests ran to their end, which an exit in the reply would otherwise pass for.
_HARNESS = """
import sys, types
module = sys.modules["solution"] = types.ModuleType("solution")
exec({code!r}, vars(module))
exec({test!r}, vars(module))
print("\\n" + {token!r}, file=sys.__stdout__)
"""
_RUN_TEST_CASES = """
import unittest as _unittest
for _name, _value in list(globals().items()):
    if isinstance(_value, type) and issubclass(_value, _unittest.TestCase):
        assert _unittest.defaultTestLoader.loadTestsFromTestCase(_value).run(_unittest.TestResult()).wasSuccessful()
"""


class _Test(NamedTuple):
    """Python that must run without an error, or else an input and the output that it must give."""

    python: str | None = None
    given: str = ""
    expected: str = ""


class CodeReward:
    """1 for a reply whose code passes all of its row's tests, else 0. With `partial`, the share that it passes."""

    blocks = True  # so it is called as the user's plain functions are

    def __init__(
        self,
        tests: str | None = None,
        partial: bool = False,
        timeout_s: int = 5,
        memory_mb: int = 1024,
        max_output_mb: int = 8,
        sandbox: bool = True,
    ) -> None:
        if not all(type(limit) is int and limit > 0 for limit in (timeout_s, memory_mb, max_output_mb)):
            raise ValueError("timeout_s, memory_mb and max_output_mb should be whole numbers from 1 up")
        self._columns = [tests] if tests else _TEST_COLUMNS
        self._is_partial = partial
        self._sandbox = Sandbox(Limits(timeout_s, memory_mb << 20, max_output_mb << 20), is_isolated=sandbox)

    def __call__(self, completions: Sequence[Any], row: Mapping[str, Any]) -> list[float]:
        tests = _tests_of(row, self._columns)
        programs = [_code_in(final_answer(completion)) for completion in completions]
        distinct = list(dict.fromkeys(programs))
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            scores = dict(zip(distinct, threads.map(lambda code: self._score(code, tests), distinct), strict=True))
        return [scores[program] for program in programs]

    def _score(self, code: str, tests: list[_Test]) -> float:
        if not code.strip():
            return 0.0
        results = (self._passes(code, test) for test in tests)
        return sum(results) / len(tests) if self._is_partial else float(all(results))

    def _passes(self, code: str, test: _Test) -> bool:
        if test.python is None:
            printed = self._sandbox.run(code, test.given)
            return printed is not None and _lines(printed) == _lines(test.expected)
        token = secrets.token_hex(16)
        printed = self._sandbox.run(_HARNESS.format(code=code, test=test.python, token=token))
        return printed is not None and token in printed


def _code_in(answer: str) -> str:
    """The last block of Python, or else the last one with no language, or else the whole answer."""
    blocks = _BLOCK.findall(answer)
    named = [code for language, code in blocks if language.lower() in _PYTHON]
    unnamed = [code for language, code in blocks if not language]
    return str((named or unnamed or [answer])[-1])


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.rstrip().splitlines()]


def _tests_of(row: Mapping[str, Any], columns: Sequence[str]) -> list[_Test]:
    """A row's tests, as HumanEval, MBPP, APPS and their like store them. Raises ValueError if it has none."""
    column = next((name for name in columns if not is_empty(lookup(row, name))), None)
    if not column:
        raise ValueError(f"the row has no tests in {', '.join(columns)}; name their column in `args: {{tests: ...}}`")
    listed = parsed(lookup(row, column))
    function = listed.get("fn_name") if isinstance(listed, dict) else None
    if isinstance(listed, dict) and "inputs" in listed:
        listed = [
            {"input": given, "output": out} for given, out in zip(listed["inputs"], listed["outputs"], strict=True)
        ]
    tests = []
    for test in listed if isinstance(listed, list) else [listed]:
        if isinstance(test, str):
            tests.append(_Test(_as_program(test, row)))
        elif not (isinstance(test, dict) and {"input", "output"} <= test.keys()):
            raise ValueError(f"a test in '{column}' should be Python or {{input, output}}, not {test!r:.80}")
        elif function:
            tests.append(_Test(_as_call(function, test["input"], test["output"])))
        else:
            tests.append(_Test(None, _as_text(test["input"]), _as_text(test["output"])))
    if not tests:
        raise ValueError(f"'{column}' has no tests")
    return tests


def _as_program(test: str, row: Mapping[str, Any]) -> str:
    """Python that runs a test, which may only define it."""
    setup = "\n".join(_as_text(lookup(row, name) or "") for name in _SETUP_COLUMNS)
    program = f"{setup}\n{test}\n"
    try:
        statements = ast.parse(test).body
    except SyntaxError:
        raise ValueError(f"a test should be Python, not {test!r:.80}") from None
    calls = "".join(_calls_of_tests(statements))
    if calls or "TestCase" in test:
        return program + _RUN_TEST_CASES + calls
    if re.search(r"^def check\(", test, re.MULTILINE) and not re.search(r"^check\(", test, re.MULTILINE):
        if not (entry_point := lookup(row, "entry_point")):
            raise ValueError("its test defines `check` and never calls it, and the row has no `entry_point`")
        return f"{program}check({entry_point})\n"
    if not re.search(r"\bassert|\braise\b", test):
        raise ValueError(f"a test with no `assert` would pass any code: {test!r:.80}")
    if all(isinstance(statement, _DEFINITIONS) for statement in statements):
        raise ValueError(f"a test that only defines things, or needs fixtures, would pass any code: {test!r:.80}")
    return f"__name__ = '__main__'\n{program}"  # its asserts may be under that guard


def _calls_of_tests(statements: list[ast.stmt], owner: str = "") -> Iterator[str]:
    """A line that calls each function or method that is a test by pytest's naming, and takes no arguments."""
    for statement in statements:
        if isinstance(statement, ast.ClassDef) and statement.name.startswith("Test") and not statement.bases:
            yield from _calls_of_tests(statement.body, f"{owner}{statement.name}().")
        elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            needs_fixtures = any(argument.arg != "self" for argument in statement.args.args)
            if statement.name.startswith("test") and not needs_fixtures:
                call = f"{owner}{statement.name}()"
                is_async = isinstance(statement, ast.AsyncFunctionDef)
                yield f"import asyncio; asyncio.run({call})\n" if is_async else f"{call}\n"


def _as_call(function: str, arguments: Any, expected: Any) -> str:
    """Python that checks one call. APPS has some functions in a class, and some results in a list of one."""
    callee = f"(getattr(Solution(), {function!r}) if 'Solution' in globals() else globals()[{function!r}])"
    return f"result = {callee}(*{arguments!r})\nassert {expected!r} in (result, [result])"


def _as_text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)

"""The `code` reward, in the real sandbox."""

import json
import socket

import pytest

from tercet.rewards.code import CodeReward

RIGHT, WRONG = "def add(a, b):\n    return a + b", "def add(a, b):\n    return a * b"
ASSERTS = {"tests": ["assert add(2, 2) == 4", "assert add(1, 2) == 3"]}


@pytest.fixture(scope="module")
def reward():
    return CodeReward(timeout_s=1, memory_mb=200, max_output_mb=1)


@pytest.mark.parametrize(
    "row",
    [
        ASSERTS,
        {"test_list": json.dumps(["assert math.isclose(add(1, 2), 3)"]), "test_imports": ["import math"]},
        {"test": "def check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"},
        {"test": "from solution import add\ndef test_add():\n    assert add(1, 2) == 3"},
        {"test": "import unittest\nclass T(unittest.TestCase):\n def test(self): self.assertEqual(add(1, 2), 3)"},
        {"input_output": json.dumps({"fn_name": "add", "inputs": [[1, 2]], "outputs": [[3]]})},
        {"test": "class TestAdd:\n def test_it(self): assert add(1, 2) == 3"},
        {"test": "async def test_add(): assert add(1, 2) == 3"},
        {"test": "if __name__ == '__main__':\n assert add(1, 2) == 3"},
    ],
    ids=["asserts", "MBPP", "HumanEval", "pytest", "unittest", "APPS", "a pytest class", "async", "a script"],
)
def test_right_code_passes_and_wrong_code_fails(reward, row):
    replies = [f"<think>```python\n{WRONG}\n```</think>So:\n```python\n{RIGHT}\n```\nIt prints\n```\n3\n```", WRONG, ""]
    assert reward(replies, row) == [1, 0, 0]


def test_a_program_is_compared_by_what_it_prints(reward):
    row = {"tests": [{"input": "1 2\n", "output": "3"}, {"input": "2 2", "output": "4 \n\n"}]}
    reads = "if __name__ == '__main__':\n    a, b = map(int, input().split())\n    print(a {} b)"
    assert reward([reads.format("+"), reads.format("*")], row) == [1, 0]
    assert CodeReward(partial=True)([reads.format("*")], row) == [0.5]


@pytest.mark.parametrize(
    "extra",
    [
        "import os; os._exit(0)",
        "raise SystemExit",
        "while True: pass",
        "import time; time.sleep(600)",
        "x = bytearray(400 << 20)",
        "print('x' * (2 << 20))",
        "import os, time\nfor _ in range(40):\n    os.fork() or time.sleep(600)\ntime.sleep(2)",
    ],
    ids=["exits", "raises an exit", "spins", "sleeps", "memory", "output", "processes"],
)
def test_code_that_leaves_early_or_passes_a_limit_fails(reward, extra):
    assert reward([f"{RIGHT}\n{extra}"], ASSERTS) == [0]


def test_the_sandbox_has_no_network_files_or_secrets_of_the_machines(reward, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SECRET", "1")
    (tmp_path / "gold").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        reaches = [
            f"import socket; socket.create_connection({server.getsockname()}, 1)",
            f"open({str(tmp_path / 'gold')!r})",
            f"open({str(tmp_path / 'mine')!r}, 'w')",
        ]
        replies = [f"{RIGHT}\n{reach}" for reach in (*reaches, "import os; os.environ['MY_SECRET']", "open('a', 'w')")]
        assert reward(replies, ASSERTS) == [0, 0, 0, 0, 1]
        assert CodeReward(sandbox=False)(replies, ASSERTS) == [1, 1, 1, 0, 1]


def test_without_bubblewrap_it_refuses_unless_told(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match="`sandbox: false`"):
        CodeReward()
    assert CodeReward(sandbox=False)([RIGHT], ASSERTS) == [1]


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ({}, "no tests"),
        ({"tests": "42"}, "would pass any code"),
        ({"test": "def check(f): assert 0"}, "entry_point"),
        ({"test": "def test_add(a, b): assert add(a, b) == 3"}, "would pass any code"),
    ],
)
def test_tests_that_test_nothing_are_an_error(reward, row, problem):
    with pytest.raises(ValueError, match=problem):
        reward([RIGHT], row)

"""Built-in rewards, filters and shaping that need nothing but the replies."""

import ast
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from tercet.data.rows import lookup
from tercet.rewards.answers import conclusion, final_answer, text_of

_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_MAX_EXPRESSION_CHARS = 200
_PARTS = {"reply": text_of, "conclusion": conclusion, "answer": final_answer}

Rewards = Sequence[float | None]


def exact_match(
    completions: Sequence[Any], answer: Sequence[Any], ignore_case: bool = False, pattern: str | None = None
) -> list[float | None]:
    """1 for a reply whose answer is the gold one, or one of a list of them, else 0; None where there is no gold one."""

    def normalized(value: Any) -> str:
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = " ".join(str(value).split())
        return text.casefold() if ignore_case else text

    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        candidates = _matches(pattern, completion) if pattern else [final_answer(completion)]
        golds = gold if isinstance(gold, list) else [gold]
        accepted = {normalized(value) for value in golds if value not in (None, "")}
        is_right = bool(candidates) and normalized(candidates[-1]) in accepted
        scores.append(float(is_right) if accepted else None)
    return scores


def _matches(pattern: str, completion: Any) -> list[str]:
    """Of each match after the thinking: its first group, or all of it if the pattern has no group."""
    text = conclusion(completion)
    if text and "think>" in pattern:  # it finds its own way past the thinking
        text = text_of(completion)
    compiled = re.compile(pattern)
    group = 1 if compiled.groups else 0
    return [match[group] for match in compiled.finditer(text)]


def regex(pattern: str, whole: bool = False, part: str = "reply") -> Callable[..., list[float]]:
    """Make a reward that is 1 for a reply in which the pattern is found, else 0. With `whole`, it must match all.

    `part` is where to look: in all of the `reply`, in its `conclusion` after any thinking, or in its final `answer`.
    """
    if part not in _PARTS:
        raise ValueError(f"part should be one of {', '.join(_PARTS)}, not {part!r}")
    compiled, read = re.compile(pattern, re.DOTALL), _PARTS[part]
    find = compiled.fullmatch if whole else compiled.search

    def reward(completions: Sequence[Any]) -> list[float]:
        return [1.0 if find(read(completion).strip()) else 0.0 for completion in completions]

    return reward


def countdown(
    completions: Sequence[Any], answer: Sequence[Any], row: Mapping[str, Any], format_score: float = 0.0
) -> list[float]:
    """1 for arithmetic that reaches the target with each number once, `format_score` for other arithmetic, else 0."""
    target, numbers = _countdown_puzzle([row, answer[0], lookup(row, "metadata")])
    scores = []
    for completion in completions:
        last_line = final_answer(completion).rpartition("\n")[2]
        expression = last_line.partition("=")[0].strip()
        used: list[int] = []
        try:
            if len(expression) > _MAX_EXPRESSION_CHARS:
                raise ValueError
            value = _evaluate(ast.parse(expression, mode="eval").body, used)
        except (SyntaxError, ValueError, ZeroDivisionError):
            scores.append(0.0)
        else:
            is_solved = Counter(used) == numbers and value == Fraction(target)
            scores.append(1.0 if is_solved else format_score)
    return scores


def _countdown_puzzle(places: list[Any]) -> tuple[Any, Counter[int]]:
    """The target and the numbers, from the first of the places that has a target."""
    for place in places:
        if isinstance(place, Mapping) and lookup(place, "target") is not None:
            numbers = lookup(place, "numbers") or lookup(place, "nums")
            if isinstance(numbers, str):
                numbers = re.findall(r"\d+", numbers)
            return lookup(place, "target"), Counter(int(number) for number in numbers)
    raise ValueError("countdown needs the columns `target` and `numbers` (or `nums`)")


def _evaluate(node: ast.expr, used: list[int]) -> Fraction:
    """The exact value of an expression of whole numbers and + - * /. Its numbers are added to `used`."""
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left, used), _evaluate(node.right, used))
    raise ValueError("not arithmetic")


def length_penalty(max_tokens: float, free_tokens: float = 0) -> Callable[..., list[float]]:
    """Make a reward that is 0 up to `free_tokens`, and falls linearly to -1 at `max_tokens`."""
    if not 0 <= free_tokens < max_tokens:
        raise ValueError("free_tokens should be from 0 to less than max_tokens")
    span = max_tokens - free_tokens

    def reward(completion_ids: Sequence[Sequence[int]]) -> list[float]:
        return [min(0.0, max(-1.0, (free_tokens - len(ids)) / span)) for ids in completion_ids]

    return reward


def reasoning_gym(completions: Sequence[Any], row: Mapping[str, Any]) -> list[float]:
    """Score each reply with the checker of the reasoning-gym generator that made the task."""
    import reasoning_gym as gym

    score = gym.get_score_answer_fn(row["metadata"]["source_dataset"])
    return [score(final_answer(completion), row) for completion in completions]


def has_signal(rewards: Rewards) -> bool:
    """A filter that keeps a group only if its rewards differ."""
    return len(set(rewards) - {None}) > 1


def finished(finish_reasons: Sequence[str]) -> list[bool]:
    """A filter that keeps the replies which were not cut off at the token limit."""
    return [reason != "length" for reason in finish_reasons]


def clip(rewards: Rewards, low: float = -1.0, high: float = 1.0) -> Rewards:
    """Shaping that holds each reward between `low` and `high`."""
    return [None if reward is None else min(high, max(low, reward)) for reward in rewards]

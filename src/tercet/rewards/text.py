"""Built-in rewards, filters and shaping that need nothing but the replies."""

import ast
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from tercet.data.tasks import lookup

_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_MAX_EXPRESSION_CHARS = 200

Rewards = Sequence[float | None]


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else str(completion[-1].get("content") or "")


def final_answer(text: str) -> str:
    """What the last <answer> tags hold, or else all that follows any thinking."""
    tagged = re.findall(r"<answer>((?:(?!<answer>).)*?)</answer>", text, re.DOTALL)
    return str(tagged[-1] if tagged else text.rpartition("</think>")[2]).strip()


def exact_match(
    completions: Sequence[Any], answer: Sequence[Any], ignore_case: bool = False, pattern: str | None = None
) -> list[float | None]:
    def normal(value: Any) -> str:
        text = " ".join(str(int(value) if isinstance(value, float) and value.is_integer() else value).split())
        return text.casefold() if ignore_case else text

    scores: list[float | None] = []
    for text, gold in zip(map(text_of, completions), answer, strict=True):
        found = (
            [match[match.re.groups and 1] for match in re.finditer(pattern, text)] if pattern else [final_answer(text)]
        )
        accepted = {normal(each) for each in (gold if isinstance(gold, list) else [gold]) if each not in (None, "")}
        scores.append(float(bool(found) and normal(found[-1]) in accepted) if accepted else None)
    return scores


def regex(pattern: str, whole: bool = False) -> Callable[..., list[float]]:
    compiled = re.compile(pattern, re.DOTALL)
    matches = compiled.fullmatch if whole else compiled.search
    return lambda completions: [float(bool(matches(text_of(each).strip()))) for each in completions]


def countdown(
    completions: Sequence[Any], answer: Sequence[Any], row: Mapping[str, Any], format_score: float = 0.0
) -> list[float]:
    places = [each for each in (row, answer[0], lookup(row, "metadata")) if isinstance(each, Mapping)]
    if not (task := next((each for each in places if lookup(each, "target") is not None), None)):
        raise ValueError("countdown needs the columns `target` and `numbers` (or `nums`)")
    given = lookup(task, "numbers") or lookup(task, "nums")
    numbers = Counter(int(each) for each in (re.findall(r"\d+", given) if isinstance(given, str) else given))
    scores = []
    for completion in completions:
        expression = final_answer(text_of(completion)).rpartition("\n")[2].partition("=")[0].strip()
        used: list[int] = []
        try:
            if len(expression) > _MAX_EXPRESSION_CHARS:
                raise ValueError
            value = _evaluate(ast.parse(expression, mode="eval").body, used)
        except (SyntaxError, ValueError, ZeroDivisionError):
            scores.append(0.0)
        else:
            scores.append(
                1.0 if Counter(used) == numbers and value == Fraction(lookup(task, "target")) else format_score
            )
    return scores


def _evaluate(node: ast.expr, used: list[int]) -> Fraction:
    if isinstance(node, ast.Constant) and type(node.value) is int:
        used.append(node.value)
        return Fraction(node.value)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](_evaluate(node.left, used), _evaluate(node.right, used))
    raise ValueError("not arithmetic")


def length_penalty(max_tokens: float, free_tokens: float = 0) -> Callable[..., list[float]]:
    if not 0 <= free_tokens < max_tokens:
        raise ValueError("free_tokens should be from 0 to less than max_tokens")
    span = max_tokens - free_tokens
    return lambda completion_ids: [min(0.0, max(-1.0, (free_tokens - len(ids)) / span)) for ids in completion_ids]


def reasoning_gym(completions: Sequence[Any], row: Mapping[str, Any]) -> list[float]:
    import reasoning_gym as gym

    score = gym.get_score_answer_fn(row["metadata"]["source_dataset"])
    return [score(final_answer(text_of(completion)), row) for completion in completions]


def has_signal(rewards: Rewards) -> bool:
    return len(set(rewards) - {None}) > 1


def finished(finish_reasons: Sequence[str]) -> list[bool]:
    return [reason != "length" for reason in finish_reasons]


def clip(rewards: Rewards, low: float = -1.0, high: float = 1.0) -> Rewards:
    return [None if reward is None else min(high, max(low, reward)) for reward in rewards]

"""Score replies against a gold answer, in whichever way a data set stores it."""

import ast
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from tercet.rewards.answers import ANSWER_FIELDS, final_answer
from tercet.rewards.math.comparing import are_equal
from tercet.rewards.math.finding import find_result

_QUOTED_LIST = re.compile(r"""\[(['"]).*\1\]""")


def math_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 for a reply whose final answer equals the gold one, else 0; None where the gold one cannot be read."""
    verdicts: dict[tuple[str, str], bool] = {}  # a group's replies often agree
    scores: list[float | None] = []
    for completion, gold in zip(completions, answer, strict=True):
        accepted = _accepted_results(gold)
        result = find_result(final_answer(completion))
        for expected in accepted:
            if (expected, result) not in verdicts:
                verdicts[expected, result] = bool(result) and are_equal(expected, result)
        is_right = any(verdicts[expected, result] for expected in accepted)
        scores.append(float(is_right) if accepted else None)
    return scores


def _accepted_results(gold: Any) -> list[str]:
    """The results that a gold answer accepts: its own, or that of each item of a list."""
    if gold is None or (isinstance(gold, float) and math.isnan(gold)):
        return []
    if isinstance(gold, Mapping):
        return next((_accepted_results(gold[name]) for name in ANSWER_FIELDS if gold.get(name) is not None), [])
    if isinstance(gold, list | tuple):
        results = [result for item in gold for result in _accepted_results(item)]
        could_be_one_answer = len(gold) > 1 and all(isinstance(item, int | float) for item in gold)
        return [*results, str(gold)] if could_be_one_answer else results
    if isinstance(gold, float):
        return [r"\infty" if gold == math.inf else f"{Decimal(repr(gold)):f}"]
    text = str(gold).strip()
    if _QUOTED_LIST.fullmatch(text):  # as a spreadsheet holds a list
        try:
            return _accepted_results(ast.literal_eval(re.sub(r"\\+(?=[A-Za-z])", r"\\\\", text)))
        except (SyntaxError, ValueError):
            return []
    result = find_result(final_answer(text))
    return [result] if result else []

"""The built-in `math` reward."""

import re
from collections.abc import Sequence
from typing import Any

from math_verify import parse, verify

# Applied by math-verify to each parse and comparison, so a reply such as 5^{5^{5^{5^5}}} costs seconds.
_TIMEOUT_S = 2
# GSM8K ends with "#### 72". A Markdown heading such as "#### Step 1" or "#### 1. Add" is not an answer.
_MARKED_ANSWER = re.compile(r"####[ \t]*(\$?-?[\d.,/]*\d)\.?[ \t]*$", re.MULTILINE)
_DELIMITER = re.compile(r"\$|\\[(\[]|\\boxed")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def math_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 for a reply whose final answer equals the gold one, else 0; None where the gold one cannot be read."""
    golds = {text: _parse_answer(text) for text in {str(each) for each in answer if each is not None}}
    scores: list[float | None] = []
    for completion, expected in zip(completions, answer, strict=True):
        gold = golds.get(str(expected))
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        scores.append(float(verify(gold, _parse_reply(text), timeout_seconds=_TIMEOUT_S)) if gold else None)
    return scores


def _parse_answer(text: str) -> Any:
    if marked := _MARKED_ANSWER.findall(text):
        text = marked[-1].lstrip("$")
    text = text.strip()
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    # A bare answer such as \frac{1}{2} is LaTeX without its delimiters; a worked solution is prose.
    prose = _DELIMITER.search(text) or re.search(r"[A-Za-z]{2} +\w", re.sub(r"\\\w+(\{.*?\})?", "", text))
    return parse(text if prose else f"${text}$", parsing_timeout=_TIMEOUT_S)


def _parse_reply(text: str) -> Any:
    bare_latex = "\\" in text and "\n" not in text
    return _parse_answer(text) if bare_latex or _MARKED_ANSWER.search(text) else parse(text, parsing_timeout=_TIMEOUT_S)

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
_LATEX_COMMAND = re.compile(r"\\\w+(\{.*?\})?")
_TWO_WORDS = re.compile(r"[A-Za-z]{2} +\w")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+(\.\d+)?")


def math_reward(completions: Sequence[Any], answer: Sequence[Any], **_: Any) -> list[float | None]:
    """1 for a reply whose final answer equals the gold one, else 0; None where the gold one cannot be read."""
    gold_texts = {str(expected) for expected in answer if expected is not None}
    golds = {text: _parse_answer(text) for text in gold_texts}
    scores: list[float | None] = []
    for completion, expected in zip(completions, answer, strict=True):
        gold = golds.get(str(expected))
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        if gold:
            is_right = verify(gold, _parse_reply(text), timeout_seconds=_TIMEOUT_S)
            scores.append(float(is_right))
        else:
            scores.append(None)
    return scores


def _parse_answer(text: str) -> Any:
    """Parse an answer that is bare, marked as in GSM8K, or inside a worked solution."""
    if marked := _MARKED_ANSWER.findall(text):
        text = marked[-1].lstrip("$")
    text = text.strip()
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    # A bare answer such as \frac{1}{2} is LaTeX without its delimiters; a worked solution is prose.
    is_prose = _DELIMITER.search(text) or _TWO_WORDS.search(_LATEX_COMMAND.sub("", text))
    return parse(text if is_prose else f"${text}$", parsing_timeout=_TIMEOUT_S)


def _parse_reply(text: str) -> Any:
    is_bare_latex = "\\" in text and "\n" not in text
    if is_bare_latex or _MARKED_ANSWER.search(text):
        return _parse_answer(text)
    return parse(text, parsing_timeout=_TIMEOUT_S)

"""Gold answers that match themselves, and still match nothing that a model would write."""

import re
from typing import Any

# What `exact_match` would demand to the letter, and why no model writes that.
_UNLIKELY = (
    (r"-?\d+\.0*", "a whole number with a decimal point, so a reply without one gets 0"),
    (r"-?\d+(\.\d+)?[eE][-+]\d+", "a number with an exponent, so a reply with its digits gets 0"),
    (r"-?\d{1,3}(,\d{3})+(\.\d+)?", "a number with separators, so a reply without them gets 0"),
    (r"(\\?\$|[€£])-?[\d,.]+", "a number with a currency sign, so a reply without it gets 0"),
    (r"\$.+\$", "LaTeX between dollar signs, so a reply without them gets 0"),
    (r"(?s).*(####|\\boxed|<answer>).+", "a marked or worked solution, so a reply with only its result gets 0"),
    (r"""\[(['"]).*\1\]""", "a list that is stored as text, so a reply with one of its items gets 0"),
    (r"nan|NaN|<NA>", "the mark of an empty cell"),
)


def why_no_reply_matches(gold: Any) -> str | None:
    """Why a right reply would not be this gold answer to the letter, or None if it may well be."""
    reasons = [_reason(value) for value in (gold if isinstance(gold, list) else [gold])]
    return reasons[0] if reasons and all(reasons) else None


def _reason(gold: Any) -> str | None:
    if isinstance(gold, dict):
        return "a record, not an answer"
    if not isinstance(gold, str):
        return None
    return next((reason for pattern, reason in _UNLIKELY if re.fullmatch(pattern, gold.strip())), None)

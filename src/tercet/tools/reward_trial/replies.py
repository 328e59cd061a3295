"""Make up replies to a task: its gold answer, and a wrong one, in the forms that rewards ask for."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from tercet.data.rows import Row, lookup
from tercet.rewards.answers import ANSWER_FIELDS, boxes, final_answer

# A form is the text of a reply, with this where the answer goes.
SLOT = "\0"
_THINKING = "Let me work it out."
_ENDINGS = (
    SLOT,
    f"\\boxed{{{SLOT}}}",
    f"#### {SLOT}",
    f"Answer: {SLOT}",
    f"<answer>{SLOT}</answer>",
    f"The final answer is {SLOT}",
)
USUAL_FORMS = (
    *_ENDINGS,
    *(f"<think>{_THINKING}</think>{ending}" for ending in _ENDINGS),
    f"<think>\n{_THINKING}\n</think>\n<answer>\n{SLOT}\n</answer>",
    f"<think>{_THINKING}</think> <answer>\\boxed{{{SLOT}}}</answer>",
    f"Answer: \\boxed{{{SLOT}}}",
    f'{{"answer": "{SLOT}"}}',
)
_MAX_OWN_FORMS = 12
_MAX_SHORT_CHARS = 200

_GROUP = r"\((?!\?[:=!<aiLmsux])(?:\\.|[^()\\])*\)"  # a capturing group with no other inside it
_WILDCARD = r"(?<!\\)(?:\.|\[(?:\\.|[^\]\\])*\])[*+]\??"


def gold_texts(gold: Any, row: Row) -> list[str]:
    """The ways to say the gold answer: first as it is stored, then what a worked solution comes to.

    Empty if the gold answer is nothing that a model would say, such as test cases or a puzzle's target.
    """
    if _is_puzzle(row) or _is_puzzle(gold):
        return []
    if isinstance(gold, Mapping):
        return next((gold_texts(gold[name], row) for name in ANSWER_FIELDS if gold.get(name) is not None), [])
    if isinstance(gold, list):  # any of them would do, or else numbers are one answer together
        if not gold or isinstance(gold[0], Mapping):
            return []
        together = [] if isinstance(gold[0], str) else [json.dumps(gold)]
        return gold_texts(gold[0], row) + together
    if gold is None:
        return []
    text = str(gold)
    if isinstance(gold, float) and gold.is_integer():
        return [str(int(gold)), text]
    return list(dict.fromkeys([text, _result_of(text)]))


def is_short_answer(text: str) -> bool:
    """Whether a text is an answer that any checker should accept, rather than code, test cases or an essay."""
    is_code = text.startswith(("assert ", "{'", '{"', "[{"))
    return 0 < len(text.strip()) <= _MAX_SHORT_CHARS and "\n" not in text.strip() and not is_code


def wrong_answer(right: str) -> str:
    """An answer of the same kind that is far from the right one, and does not contain it."""
    candidates = ("86429", "57031") if re.search(r"\d", right) else ("zebra", "mount")
    return candidates[1] if right.casefold() in candidates[0] else candidates[0]


def own_forms(strings: Iterable[str]) -> list[str]:
    """Guess the forms that a reward asks for from the strings in its code: its patterns, tags and labels."""
    patterns, markers = [], []
    for string in strings:
        if len(string) > _MAX_SHORT_CHARS:
            continue
        if groups := list(re.finditer(_GROUP, string)):
            before, after = string[: groups[-1].start()], string[groups[-1].end() :]
            patterns.append(_text_that_matches(before) + SLOT + _text_that_matches(after))
        elif tag := re.fullmatch(r"<([\w-]+)>", string.strip()):
            markers.append(f"<{tag[1]}>{SLOT}</{tag[1]}>")
        elif re.fullmatch(r"[^\n]{0,30}([:=>#]| is) ?", string):
            markers.append(f"{string.rstrip()} {SLOT}")
    return list(dict.fromkeys(patterns + markers))[:_MAX_OWN_FORMS]


def json_forms(keys: list[str]) -> list[str]:
    """JSON objects with the answer under each of some keys: as text, and as a number."""
    if not keys:
        return []
    return ["{" + ", ".join(f'"{key}": {value}' for key in keys) + "}" for value in (f'"{SLOT}"', SLOT)]


def _text_that_matches(pattern: str) -> str:
    """A text that a simple regular expression matches. For any other it is only a poor guess."""
    text = re.sub(rf"{_GROUP}|{_WILDCARD}", "...", pattern)
    text = re.sub(r"\(\?[a-z]+\)|\\s[*?]|\\[bAZ]|(?<!\\)[$^?]", "", text)
    text = re.sub(r"\\s\+?", " ", text)
    return re.sub(r"\\(.)", lambda escape: "\n" if escape[1] == "n" else escape[1], text)


def _is_puzzle(place: Any) -> bool:
    """Whether it is a Countdown puzzle, whose answer is arithmetic that the row does not hold."""
    return isinstance(place, Mapping) and any(isinstance(lookup(place, name), list) for name in ("numbers", "nums"))


def _result_of(solution: str) -> str:
    """What a worked solution marks as its result, or else all of it."""
    text = final_answer(solution)
    if found := boxes(text):
        return found[-1][2]
    return text.rpartition("####")[2].strip().strip("$")

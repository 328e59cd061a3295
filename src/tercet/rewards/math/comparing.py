"""Decide whether two answers are equal. Plain numbers are compared here, and the rest by math-verify."""

import dataclasses
import functools
import logging
import operator
import re
from fractions import Fraction
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify

from tercet.rewards.cpu_limit import holds_within
from tercet.rewards.math.names import with_distinct_names
from tercet.rewards.math.notation import Answer, read_answer

MAX_ANSWER_CHARS = 1000
CPU_LIMIT_S = 3.0  # what a reply such as 5^{5^{5^{5^5}}} costs
_DIGITS = 400  # math-verify takes a difference that is smaller than this many digits for none
# A decimal with this many places and significant digits may stand for a value whose digits never end.
_MIN_PLACES, _MIN_SIGNIFICANT = 6, 5
_FLOAT_DIGITS = 15  # those of a float that can be trusted

_NUMBER = re.compile(r"[-+]?\d+(?:\.\d+)?")
_DECIMAL = re.compile(r"(\d+)\.(\d+)")
_TIME = re.compile(r"\d\d?:[0-5]\d")
_COLUMN = re.compile(r"\\begin\{[pb]matrix\}([^&]*)\\end\{[pb]matrix\}")
_RELATION = re.compile(r"[=<>]|\\(?:le|ge|ne|in)(?![a-z])")
# math-verify's own list of units has `t`, `c` and `ab`, so that it reads 3t as 3.
_LATEX = LatexExtractionConfig(boxed_match_priority=0)
_LATEX = dataclasses.replace(_LATEX, normalization_config=dataclasses.replace(_LATEX.normalization_config, units=False))

for _name in ("math_verify.parser", "math_verify.grader"):  # they warn that their limit on wall time is off
    logging.getLogger(_name).setLevel(logging.ERROR)


def are_equal(gold_text: str, reply_text: str) -> bool:
    """Whether a reply's result is the gold one. A unit, or a percent sign, may be left out of either."""
    if max(len(gold_text), len(reply_text)) > MAX_ANSWER_CHARS:
        return gold_text == reply_text
    reply_text = _as_asked(gold_text, reply_text)
    if _as_product(gold_text) == _as_product(reply_text):
        return True
    gold, reply = read_answer(gold_text), read_answer(reply_text)
    if gold.choice and reply.choice:
        return gold.choice == reply.choice
    if gold.unit and reply.unit and gold.unit != reply.unit:
        return False
    if gold.unit_power and reply.unit_power and gold.unit_power != reply.unit_power:
        return False
    if gold.is_text or reply.is_text:
        return _as_words(gold.value) == _as_words(reply.value)
    return any(_values_are_equal(*values) for values in _readings(gold, reply))


def _as_asked(gold: str, reply: str) -> str:
    """A reply without the working before its last `=`, unless the gold answer is an equation or the reply a list."""
    if _RELATION.search(gold) or re.search(r"[<>!]=", reply):
        return reply
    working, _, result = reply.rpartition("=")
    is_list = re.search(r",(?!\d{3}|\\!)|;|\b(?:and|or)\b", working)
    is_inside_brackets = working.count("{") != working.count("}") or working.count("(") != working.count(")")
    if is_list or is_inside_brackets:
        return reply
    is_backwards = re.fullmatch(r"[\d.\s]+", working) and re.fullmatch(r"\s*[A-Za-z]", result)  # as in 20 = x
    return working if is_backwards else result


def _as_product(text: str) -> str:
    """A text with no space between a number and a letter. On its own, `2 m` would be two metres and `2m` twice m."""
    return re.sub(r"(?<=\d) (?=[a-z]\Z)", "", text.strip())


def _as_words(value: str) -> str:
    without_article = re.sub(r"\A(?:an?|the) (?=[a-z]{3})", "", value.casefold())
    return without_article.replace(" ", "").strip("()")


def _readings(gold: Answer, reply: Answer) -> list[tuple[str, str]]:
    """The pairs of values that could be meant: 25% is 25 in a question about percentages, and 0.25 in another."""
    if gold.scale == reply.scale:
        return [(gold.value, reply.value)]
    scaled = (_scaled(gold), _scaled(reply))
    return [scaled] if gold.scale and reply.scale else [(gold.value, reply.value), scaled]


def _scaled(answer: Answer) -> str:
    if not answer.scale:
        return answer.value
    return rf"\frac{{{answer.scale.numerator}}}{{{answer.scale.denominator}}} \cdot ({answer.value})"


def _values_are_equal(gold: str, reply: str) -> bool:
    if gold.replace(" ", "") == reply.replace(" ", ""):
        return True
    if _NUMBER.fullmatch(gold) and _NUMBER.fullmatch(reply):
        is_whole = Fraction(gold).denominator == 1  # GSM8K's labels do not take 17.999999999999998 for 18
        return _numbers_are_equal(gold, reply) or (not is_whole and _numbers_are_equal(reply, gold))
    if _TIME.fullmatch(gold) and _TIME.fullmatch(reply):  # as ratios, 4:30 would be 2:15
        return gold.lstrip("0") == reply.lstrip("0")
    if gold.startswith("(") or reply.startswith("("):
        gold, reply = _as_tuple(gold), _as_tuple(reply)
    if _is_set_and_pair(gold, reply) or _is_set_and_pair(reply, gold):
        return False
    return holds_within(CPU_LIMIT_S, lambda: _expressions_are_equal(gold, reply))


def _as_tuple(latex: str) -> str:
    """A column vector as the tuple of its entries. Any other answer is left as it is."""
    column = _COLUMN.fullmatch(latex)
    if not column:
        return latex
    entries = [entry.strip() for entry in column[1].split(r"\\")]
    return f"({', '.join(filter(None, entries))})"


def _is_set_and_pair(first: str, second: str) -> bool:
    """Whether these are such as {4, 9} and (4, 9), which math-verify takes for equal."""
    return bool(re.fullmatch(r"\\\{[^()|:]*\\\}", first) and re.fullmatch(r"\([^()]*,[^()]*\)", second))


def _numbers_are_equal(first: str, second: str) -> bool:
    """Whether two numbers are the same, or the first is a printed float such as 0.30000000000000004 for the second."""
    if Fraction(first) == Fraction(second):
        return True
    is_float = "." in first and _FLOAT_DIGITS < _significant_digits(first) <= _FLOAT_DIGITS + 2
    if not is_float or _significant_digits(second) >= _FLOAT_DIGITS:
        return False
    without_noise = Fraction(f"{float(first):.{_FLOAT_DIGITS}g}")
    return without_noise == Fraction(second) or _rounds_to(Fraction(first), second)


def _significant_digits(number: str) -> int:
    return len(number.replace(".", "").lstrip("+-0"))


def _rounds_to(value: Fraction, decimal: str) -> bool:
    """Whether a decimal is long enough to stand for a value, and is that value rounded."""
    if not _NUMBER.fullmatch(decimal):
        return False
    places = len(decimal.partition(".")[2])
    if places < _MIN_PLACES or _significant_digits(decimal) < _MIN_SIGNIFICANT:
        return False
    error = abs(value - Fraction(decimal))
    return error <= max(Fraction(1, 2 * 10**places), abs(value) / 10**_FLOAT_DIGITS)


def _expressions_are_equal(gold_latex: str, reply_latex: str) -> bool:
    try:
        return _compare(gold_latex, reply_latex)
    except Exception:  # SymPy has no one error for what it cannot work out
        return False


def _compare(gold_latex: str, reply_latex: str) -> bool:
    gold, reply = map(_parse, with_distinct_names(gold_latex, reply_latex))
    if gold is None or reply is None:
        return False
    gold_number, reply_number = _real_number(gold), _real_number(reply)
    if gold_number is not None and reply_number is not None:
        for number, other in ((gold_number, reply_latex), (reply_number, gold_latex)):
            if _never_ends(number) and _rounds_to(Fraction(str(number.evalf(40))), other):
                return True
        if gold_number.is_Rational and reply_number.is_Rational:
            return bool(gold_number == reply_number)
    if getattr(gold, "is_Union", False) or getattr(reply, "is_Union", False):
        gold, reply = _as_union(gold), _as_union(reply)
    is_set = gold_latex.startswith(r"\{")
    if not is_set and _has_repeats(gold, reply):
        return _pair_off(_listed(gold), _listed(reply))
    return _objects_are_equal(gold, reply)


def _objects_are_equal(gold: Any, reply: Any) -> bool:
    if _is_equation_in_one_unknown(gold):
        return _is_multiple_of(gold, reply)
    if _is_relation(gold) and _is_relation(reply) and gold.free_symbols != reply.free_symbols:
        return False
    if verify(gold, reply, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None):
        return True
    # math-verify compares a lone variable by its name, and takes i for a real variable.
    gold, reply = _assigned_value(gold, reply), _assigned_value(reply, gold)
    if not getattr(gold, "is_scalar", False) or not getattr(reply, "is_scalar", False):
        return False
    difference = gold - reply
    imaginary = {symbol: _parse(r"\sqrt{-1}") for symbol in difference.free_symbols if str(symbol) == "i"}
    if not (imaginary or gold.is_Symbol or reply.is_Symbol):
        return False
    return bool(difference.xreplace(imaginary).doit().expand(complex=bool(imaginary)).simplify() == 0)


def _is_relation(expression: Any) -> bool:
    return bool(getattr(expression, "is_Relational", False))


def _assigned_value(expression: Any, other: Any) -> Any:
    """The right side of such as z = 2i, unless the other answer gives a value to another variable."""
    if not getattr(expression, "is_Equality", False) or not expression.lhs.is_Symbol:
        return expression
    return expression if _is_relation(other) and other.lhs != expression.lhs else expression.rhs


def _is_multiple_of(gold: Any, reply: Any) -> bool:
    """Whether a reply is the gold equation, with its terms moved or scaled."""
    if not getattr(reply, "is_Equality", False):
        return False
    ratio = ((gold.lhs - gold.rhs) / (reply.lhs - reply.rhs)).doit().simplify()
    return bool(ratio.is_number and ratio.is_nonzero)


def _listed(expression: Any) -> list[Any]:
    """The items of a list as they were written. The parser makes a set of them, which has lost any repeats."""
    if not getattr(expression, "is_FiniteSet", False):
        return [expression]
    return list(getattr(expression, "_unsorted_args", expression.args))


def _as_union(expression: Any) -> Any:
    """A list of inequalities in one variable, such as x < 2 or x > 3, as a set. Anything else is left as it is."""
    items = _listed(expression)
    are_conditions = all(_is_relation(item) or getattr(item, "is_Boolean", False) for item in items)
    if len(items) < 2 or not are_conditions or len(expression.free_symbols) != 1:
        return expression
    return functools.reduce(operator.or_, [item.as_set() for item in items])


def _has_repeats(gold: Any, reply: Any) -> bool:
    """Whether the gold answer is a list, and it or the reply names an item twice."""
    if len(_listed(gold)) < 2:
        return False
    return any(len(set(items)) < len(items) for items in (_listed(gold), _listed(reply)))


def _pair_off(gold_items: list[Any], reply_items: list[Any]) -> bool:
    """Whether two lists have the same items, each as often, in any order."""
    unpaired = list(reply_items)
    for item in gold_items:
        partner = next((index for index, other in enumerate(unpaired) if _objects_are_equal(item, other)), None)
        if partner is None:
            return False
        del unpaired[partner]
    return not unpaired


def _parse(latex: str) -> Any:
    """The SymPy object for some LaTeX, or None. Decimals become fractions, since math-verify would round them."""
    exact = _DECIMAL.sub(lambda number: rf"(\frac{{{number[1]}{number[2]}}}{{1{'0' * len(number[2])}}})", latex)
    exact = re.sub(r"(?<![\d.])0+(?=\d)", "", exact)
    found = parse(
        rf"\boxed{{{exact}}}",
        [_LATEX],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=None,
    )
    return found[0] if found else None


def _real_number(expression: Any) -> Any:
    """An expression worked out, if it is one real number, or else None."""
    if not getattr(expression, "is_number", False):
        return None
    value = expression.doit()
    return value if value.is_real else None


def _is_equation_in_one_unknown(expression: Any) -> bool:
    """Whether it is such as x^2 + 1 = 0. To math-verify, one with no real root equals even 1 = 2."""
    if not getattr(expression, "is_Equality", False) or len(expression.free_symbols) != 1:
        return False
    return bool(expression.lhs.is_Add and (expression.rhs.is_Number or expression.rhs.is_Add))


def _never_ends(number: Any) -> bool:
    """Whether a number's decimal digits go on for ever."""
    if not 1e-30 < abs(number) < 1e30:
        return False
    return not number.is_Rational or pow(10, number.q.bit_length(), number.q) != 0


# The parser builds its tables, and SymPy imports its parts, on first use. Here that is once, and not in every fork.
_expressions_are_equal(r"\frac{\sqrt{2}}{2} + (x+1)^2", r"0.5 \cdot x^2 - \pi")
_expressions_are_equal(r"y = 2x", r"(1, 2]")

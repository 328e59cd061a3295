"""Bring the many ways to write one answer to one, and take its unit off."""

# ruff: noqa: RUF001 (the symbols that look like ASCII are the point)
import re
from dataclasses import dataclass, replace
from fractions import Fraction

from tercet.rewards.math.words import FUNCTIONS, KNOWN_SUFFIX, NUMBER_WORDS, SCALES, UNITS, is_word

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|mbox|math(?:rm|bf|it))\s*\{([^{}]*)\}"
_DEGREES = r"\s*\^\s*(?:\\circ|\{\s*\\circ\s*\})"
_SYMBOLS = str.maketrans({
    "−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": r"\div ", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ",
    "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "≈": r"\approx ", "∪": r"\cup ", "∅": r"\emptyset ", "°": r"^\circ ",
    "½": r"\frac{1}{2}", "¼": r"\frac{1}{4}", "¾": r"\frac{3}{4}", "~": " ",
    "€": "", "£": "", "¥": "", "₹": "",
})  # fmt: skip
# Each pattern, and what replaces it, in order.
_REWRITES = (
    (r"(?<=\d)(?:,\\!\s*|\{,\}|\\,)(?=\d{3}(?!\d))", ""),  # LaTeX's separators of thousands
    (r"(?<=\d)(?:st|nd|rd|th)\b(?!\s*[-+])|\^\{?\\(?:text|mathrm)\{(?:st|nd|rd|th)\}\}?", ""),
    (r"\\\\", r"\\\\ "),  # so that the end of a matrix's row is not read as the start of a command
    (r"(?<!\\)\\[,;:! ]|\\q?quad\b|\\displaystyle|\\(?:left|right)\b\.?|\\[Bb]igg?[lr]?\b", " "),
    (r"\\?\$|(?<!\\)\\[()\[\]]", ""),
    (r"\\mathbf\s*\{([a-z])\}", r" \1"),  # a vector, and no unit
    (r"\\[dtc]frac", r"\\frac"),
    (r"\\(le|ge|ne)q(?:slant)?(?![a-z])", r"\\\1"),
    (r"\\varnothing|\\\{\s*\\\}", r"\\emptyset"),
    (r"\\%", "%"),
    (r"\^\s*\{\s*\\prime\s*\\prime\s*\}|″", "''"),
    (r"\^\s*(?:\\prime|\{\s*\\prime\s*\})|′", "'"),
    (rf"(sin|cos|tan|cot|sec|csc)\s*(\d+(?:\.\d+)?){_DEGREES}", r"\1(\\frac{\2\\pi}{180})"),
    (rf"(sin|cos|tan|cot|sec|csc)\s*\(\s*(\d+(?:\.\d+)?){_DEGREES}\s*\)", r"\1(\\frac{\2\\pi}{180})"),
    (rf"{_DEGREES}(?:\s*[CF]\b)?|\\degree\b", " "),
    (r"\*\*", "^"),
    (r"√\s*(\d+|[a-z])", r"\\sqrt{\1}"),
    (r"√", "sqrt"),
    (r"(?<![\\A-Za-z])sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
    (r"(?<![\\A-Za-z])(?:inf|infinity|oo)\b", r"\\infty"),
    (rf"(?<![\\A-Za-z{{])({'|'.join(FUNCTIONS)})(?![A-Za-z])", r"\\\1"),
    (r"\^(-?\d{2,}|-\d)", r"^{\1}"),
    (r",?\s*(?:\\text\s*\{\s*(?:and|or)\s*\}|\b(?:and|or)\b)", ","),
    (r"(?<=[)\]])\s*U\s*(?=[(\[])", r" \\cup "),
    (r"\\langle", "("),
    (r"\\rangle", ")"),
    (r"\s+", " "),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # a mixed number
    (r"(?<![\d.])\.(?=\d)", "0."),
    (r"(?<=\d)\.(?= ?[*/])", ""),  # Python's floats, as in 1./3
)
_THOUSANDS = re.compile(r"(?<![\d.])(?<!\d,)[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?!,?\d)")
_EXPONENT = re.compile(r"(?!\d+e[-+][12]\Z)(-?\d+(?:\.\d+)?)[eE]([-+]?)0*(\d{1,3})")  # but 2e-1 is twice e, less one
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\s*\{?(\d+)\}?")
_PLAIN_UNIT = rf"(?:{KNOWN_SUFFIX})(?:/(?:{KNOWN_SUFFIX}))?"
_UNIT = re.compile(
    rf"(?P<value>.*?[^\s,=])\s*(?:(?:{_TEXT}[\s/]*)+|(?P<plain>%|(?<=[\d}} ]){_PLAIN_UNIT}))(?:\^\{{?\d\}}?)?",
    re.IGNORECASE,
)
_BASE = re.compile(r"(-?[\dA-F.]*\d[\dA-F.]*)_\{?(\d+|\\text\{\w+\})\}?")
_CHOICE = re.compile(r"\(?([A-J])(?:[).:](?: (.*))?)?|\(([A-J])\)(\d.*)")


@dataclass(frozen=True)
class Answer:
    """An answer in plain LaTeX, and what was written after it."""

    value: str
    unit: str = ""  # only a known one, or a numeral's base
    scale: Fraction | None = None  # for a percentage, or a number of millions
    choice: str = ""  # the letter, if it is one of a question's choices
    is_text: bool = False  # words, which are not for algebra
    unit_power: str = ""  # the 2 of cm^2


def read_answer(text: str) -> Answer:
    """The answer that some LaTeX or plain text stands for."""
    text = text.translate(_SYMBOLS)
    if re.fullmatch(rf"\s*{_TEXT}\s*", text) and re.search(r"[\d,]", text):  # mathematics that is set as text
        text = re.sub(_TEXT, r"\1", text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    exact, _, rounded = text.partition(r"\approx")
    text = (exact if re.search(r"[\d\\]", exact) or not rounded else rounded).strip().rstrip(".,").strip()

    plain = re.sub(_TEXT, r"\1 ", text).strip()
    if choice := _CHOICE.fullmatch(re.sub(r"\( (\w) +\)", r"(\1)", plain)):
        letter, rest = choice[1] or choice[3], choice[2] or choice[4]
        if not rest:
            return Answer(letter, choice=letter, is_text=True)
        if not re.search(r"(?<![\w\\])[A-J](?:[).:]|\Z)", rest):  # no other choice is named too
            named = read_answer(rest)
            return replace(named, choice=letter)
    if plain.casefold() in NUMBER_WORDS:
        return Answer(str(NUMBER_WORDS.index(plain.casefold())))
    is_letters = re.fullmatch(r"[^\W\d_]+(?:[ '-]+[^\W\d_]+)*", plain)
    if is_letters and (plain != text or any(is_word(word) for word in plain.split())):
        return Answer(plain, is_text=True)
    return _with_unit_apart(text)


def _with_unit_apart(text: str) -> Answer:
    unit, unit_power, scale = "", "", None
    while (found := _UNIT.fullmatch(text)) and _is_unit(text, found):
        suffix = re.sub(_TEXT, r"\1 ", text[found.end("value") :])
        words = re.findall(r"[a-z]+|%", suffix.replace(".", "").casefold())
        scale = next((Fraction(SCALES[word]) for word in words if word in SCALES), scale)
        units = [UNITS[word] for word in words if word in UNITS]
        unit = units[0] if len(units) == 1 else unit
        if power := re.search(r"\^\{?(\d)", suffix):
            unit_power = power[1]
        text = found["value"]
    if numeral := _BASE.fullmatch(text):
        return Answer(numeral[1], f"base {numeral[2]}" if numeral[2].isdigit() else "", is_text=True)
    if re.fullmatch(r"\d\d?:[0-5]\d", text) and unit:  # a time, and no ratio
        return Answer(text.lstrip("0"), unit, is_text=True)
    if re.fullmatch(r"\d+(?: ?: ?\d+){2,}", text):  # a ratio of three, and no chain of divisions
        return Answer(text, is_text=True)
    return Answer(_with_plain_numbers(text), unit, scale, unit_power=unit_power)


def _is_unit(text: str, found: re.Match[str]) -> bool:
    """Whether what follows a value is its unit, rather than a variable or more of the answer."""
    value, suffix = found["value"], text[found.end("value") :]
    if found["plain"] == "%":
        return "%" not in value  # in a list of percentages, each keeps its own
    if found["plain"]:
        is_after_number = suffix.startswith(" ") and re.fullmatch(r"-?[\d.,/]+", value)
        return len(found["plain"].partition("/")[0]) > 1 or bool(is_after_number)
    words = re.sub(_TEXT, r"\1", suffix).partition("^")[0].strip()
    return not re.search(r"\d", words) and words not in ("i", "e") and not value.endswith(("_", "^", "+", "-"))


def _with_plain_numbers(text: str) -> str:
    """Some LaTeX without separators of thousands, exponents after an e, or repeating digits."""
    is_tuple_or_set = re.search(r"(?:[(\[]|\\\{)[^()]*,", text) and ", " not in text
    if not is_tuple_or_set:
        text = _THOUSANDS.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    if re.fullmatch(r"[-\d. ]+", text):  # numbers in a row are a list, and no product
        text = re.sub(r"(?<=\d) (?=\d)", ",", text)
    text = re.sub(r", ?", ", ", text)
    if power := _EXPONENT.fullmatch(text):
        return rf"{power[1]} \times 10^{{{power[2].strip('+')}{power[3]}}}"
    return _REPEATING.sub(_as_fraction, text)


def _as_fraction(decimal: re.Match[str]) -> str:
    """A repeating decimal as a fraction."""
    whole, fixed, repeated = decimal.groups()
    numerator = int(whole + fixed + repeated) - int(whole + fixed or "0")
    return rf"\frac{{{numerator}}}{{{'9' * len(repeated)}{'0' * len(fixed)}}}"

"""Find the result in a final answer, which may be one expression or a page of prose."""

import re
import unicodedata
from dataclasses import dataclass

from tercet.rewards.answers import boxes
from tercet.rewards.math.words import KNOWN_SUFFIX, SHORT_WORDS, is_word

_MAX_PROSE_CHARS = 4000  # a result that is not marked is looked for this far from the end
_MAX_STATEMENT_CHARS = 1500
_MAX_LABELS = 3  # the last ones, of which the last with a result counts
_MAX_WORDS = 3  # in an answer that is words alone

_LABEL = re.compile(
    r"(?P<firm>(?<!#)####(?![ \t]*(?:step\b|\d+[.)][ \t]+\w))|^A:(?=.*\s*\Z)"
    r"|answer[*_ ]*[:=\uff1a]|final answer is\b:?)"
    r"|answer (?:is|would be|should be|must be)\b(?! not\b):?"
    r"|(?:\bis|option|choice|\n)(?= ?\(?(?-i:[A-J])\)?\.?\Z)",  # a text that ends on one of the choices
    re.IGNORECASE | re.MULTILINE,
)
_CALCULATOR_NOTE = re.compile(r"<<[^<>\n]*>>")  # GSM8K's
_CUT_OFF = re.compile(r"(?:<<[^<>\n]*>?|=[ $]*<?)\Z")  # in the middle of a calculation
_DENIAL = re.compile(r"(?:\bnot|\bcannot|n['\u2019]t)(?: be| equal(?: to)?)? \Z", re.IGNORECASE)
_EMPHASIS = re.compile(r"(?<![\w)])\*\*|\*\*(?![\w(])|`")  # and not a power, as in 2**3
_DELIMITED = (
    r"\$\$(?P<display>[^$]{1,2000})\$\$|\\\[(?P<bracket>[\s\S]{1,2000}?)\\\]|\\\((?P<paren>[\s\S]{1,2000}?)\\\)"
    r"|(?<![\\\d])\$(?P<inline>(?:\\\$|[^$\n]){1,2000}?)(?<!\\)\$(?!\d)"
)
# LaTeX whose letters are no prose.
_COMMAND = (
    r"\\(?:text[a-z]*|mbox|math[a-z]+|operatorname|begin|end)\s*\{[^{}]*\}(?:\{[lcr|]+\})?|\\[A-Za-z]+|\\[^(\[]"
    r"|_\{\w+\}"
)
_WORD = r"[^\W\d_]+(?:['\u2019][a-z]+)?"
_TOKEN = re.compile(
    rf"{_DELIMITED}|(?P<command>{_COMMAND})|(?P<article>\b[aAI](?= [a-z]{{2}}| \$?\d))|(?P<word>{_WORD})"
    r"|(?P<stop>\n|[.?;](?=\s|\Z)|(?<!\d):|:(?=\s+\S)(?<!\s:)|[—。\uff0c])"
)
_POWER = re.compile(r"\^[23]\b|\^\{[23]\}")  # of a unit
_SUFFIX = re.compile(rf"[ -]?(?:{KNOWN_SUFFIX})(?![A-Za-z])(?:{_POWER.pattern})?", re.IGNORECASE)
_FILLER = r"(?:(?:maybe|perhaps|possibly|else|also|even|it|is|could|might|be)\s+)*"
_OR = re.compile(rf"\s*(?P<unit>[a-z]+\b)??[\s,.?(]*\bor\b[\s,]*{_FILLER}", re.IGNORECASE)
_END_OF_CLAIM = r"(?<![ap]\.m)[.;] (?![Oo]r\b)|,? (?:because|since|as|which|where)\b"
_AND = re.compile(r"[\s,]*and\s*")
_BETWEEN_BOXES = re.compile(r"(?:\W|\\text|\\q?quad|\band\b|\b[a-z](?:_\w)?\s*=)*|.{0,20}\b[Oo]r\b.{0,20}", re.DOTALL)


@dataclass(frozen=True)
class _Item:
    """A piece of mathematics in some prose."""

    start: int
    end: int
    text: str
    is_delimited: bool = False


def find_result(text: str) -> str:
    """The result that a text gives: boxed, or after a label, or else its last mathematics. Empty if it has none.

    Alternatives, as in "3 or 4", come back as one list, which equals neither of them.
    """
    text = _tidied(text)
    boxed, box_end = _last_boxes(text)
    for label in reversed(list(_LABEL.finditer(text, box_end))[-_MAX_LABELS:]):
        statement = _first_statement(text[label.end() : label.end() + _MAX_STATEMENT_CHARS])
        if boxed or label[0] == "####":  # more may be a heading, or a remark on the box
            result = _as_a_whole(statement, words=False) if label["firm"] else ""
            result = result or ("" if boxed else _leading_number(statement))
        else:
            is_last = text.endswith(statement)
            result = _as_a_whole(statement, words=is_last or bool(label["firm"])) or _first_result(statement)
        if result and not (_is_phrase(result) and not label["firm"] and re.search(r"\d", text)):
            return result
    if not boxed and _CUT_OFF.search(text[-_MAX_STATEMENT_CHARS:]):
        return ""
    ending = text if len(text) <= _MAX_PROSE_CHARS else text[-_MAX_PROSE_CHARS:].partition(" ")[2]
    last_line = text.rpartition("\n")[2]
    return boxed or _as_a_whole(text) or _last_result(ending) or _as_a_whole(last_line)


def _tidied(text: str) -> str:
    """A text without markup that is no mathematics, and with signs, powers and boxes written in one way."""
    text = _EMPHASIS.sub("", _CALCULATOR_NOTE.sub("", text)).strip()
    if r"\begin" not in text:
        text = re.sub(r"\\\\(?=[A-Za-z]{2}|[{}%$!])", r"\\", text)  # escaped once too often
    text = re.sub(r"\\boxed +([^\s{$]+)", r"\\boxed{\1}", text)
    text = re.sub(r"\b(?:np|numpy|math)\.(?=[a-z]+\(|pi\b)", "", text)  # some gold answers are Python
    text = re.sub(r"(?i)\bnegative (?=\d)|(?:(?<=\bis )|(?<=: )|\A)minus (?=\d)", "-", text)
    text = re.sub(r"(?<=[a-z])\$(\^\{?[23]\}?)\$", r"\1", text)  # cm$^2$
    text = re.sub("⁻?[⁰¹²³⁴-⁹]+", lambda power: f"^{{{unicodedata.normalize('NFKC', power[0])}}}", text)
    return re.sub("[₀-₉]+", lambda index: f"_{{{unicodedata.normalize('NFKC', index[0])}}}", text)


def _last_boxes(text: str) -> tuple[str, int]:
    """What the last box holds, with any boxes that are listed along with it, and where it ends."""
    found = [box for box in boxes(text) if box[2].strip()]
    if not found:
        return "", 0
    start, last_end, content = found.pop()
    contents = [content.strip()]
    for earlier_start, end, content in reversed(found):
        if start - end > 60 or not _BETWEEN_BOXES.fullmatch(text[end:start]):
            break
        contents.insert(0, content.strip())
        start = earlier_start
    return _without_prose(", ".join(dict.fromkeys(contents))), last_end


def _without_prose(formula: str) -> str:
    """What a box or a formula holds. If that is plain prose, as in \\boxed{18 eggs}, only its result."""
    if "\\" in formula or len(formula) > _MAX_STATEMENT_CHARS or _as_a_whole(formula):
        return formula
    return _last_result(formula) or formula


def _first_statement(text: str) -> str:
    """The first line of a text, or all of a formula that begins on it."""
    text = text.lstrip()
    formula = re.match(r"\$\$.+?\$\$|\\\[.+?\\\]|\$?\\begin.+?\\end\{\w+\}\$?", text, re.DOTALL)
    if formula and "\n" in formula[0]:
        return formula[0]
    return text.partition("\n")[0].strip()


def _is_phrase(text: str) -> bool:
    """Whether a text is a few words and nothing else."""
    words = text.split()
    return 0 < len(words) <= _MAX_WORDS and len(text) > 1 and all(re.fullmatch(r"[^\W\d_]+,?", word) for word in words)


def _as_a_whole(text: str, words: bool = True) -> str:
    """A text that is one answer with no prose around it, without its full stop. Empty for any other text."""
    if len(text) > _MAX_STATEMENT_CHARS:
        return ""
    text = re.sub(r"(?<!\\right)(?<!\.\.)(?<![ap]\.m)\.\Z", "", text.strip())
    text = re.sub(rf"\A([-$\d.,]+)/(?=[a-z]{{2}})(?:{KNOWN_SUFFIX})\Z", r"\1", text)  # a rate, as in $18/hour
    if _is_phrase(text):
        return text if words else ""
    if (formula := re.match(_DELIMITED, text)) and formula.end() == len(text):
        return _without_prose(_content_of(formula).strip())
    if "\n" in text and not re.fullmatch(r"\\begin[\s\S]*\}", text):
        return ""
    if re.fullmatch(r"\(?[A-J]\)(?: [^\n()]*)?|[A-J][.:] [^\n]*|[0-9A-F]+_\{?\d+\}?", text):  # a choice; a numeral
        return text
    for token in _TOKEN.finditer(text):
        is_prose = _is_prose(token) and token[0] not in ("and", "or", "\n", ";", ":")
        if is_prose and not _is_unit_at_end(token):
            return ""
    return text if re.search(r"\w|[∞∅]", text) else ""


def _content_of(token: re.Match[str]) -> str:
    """What a formula has between its delimiters. Empty for any other token."""
    return token["display"] or token["bracket"] or token["paren"] or token["inline"] or ""


def _is_unit_at_end(token: re.Match[str]) -> bool:
    return bool(_SUFFIX.fullmatch(token.string, token.start())) and token.start() > 0


def _is_prose(token: re.Match[str]) -> bool:
    """Whether a token ends the mathematics before it."""
    if token["inline"]:  # "$5 and $" and "$5 = $" are money
        is_money = token["inline"][0].isdigit() and token["inline"].endswith(" ")
        return is_money or any(
            _is_prose(inner) for inner in _TOKEN.finditer(token[0][1:-1]) if len(inner["word"] or "") > 2
        )
    if token["word"]:
        return is_word(token[0]) and not _is_factor(token)
    return bool(token["article"] or token["stop"])


def _is_factor(word: re.Match[str]) -> bool:
    """Whether some letters belong to an expression, as in 2yx or mx + b, and unlike in 2km or "is -5"."""
    letters = word[0]
    before = word.string[max(0, word.start() - 12) : word.start()]
    after = word.string[word.end() : word.end() + 3].strip()
    if before.endswith(("{", "^", "_")):
        return True
    if len(letters) > 3 or not letters.isascii():
        return False
    is_suffix = _SUFFIX.fullmatch(letters) or letters in ("st", "nd", "rd", "th")
    if before[-1:].isdigit():
        return not is_suffix or after.startswith(("+", "-"))
    could_be_variables = (len(letters) == 2 or letters.isupper()) and letters.casefold() not in SHORT_WORDS
    is_in_formula = re.search(r"(?:[-+=]|\\[a-z]+) ?\Z", before) or after.startswith(("+", "-", "^"))
    return bool(could_be_variables and is_in_formula and not is_suffix)


def _items(text: str) -> list[_Item]:
    """The pieces of mathematics in some prose, in order."""
    items: list[_Item] = []
    start = position = 0
    while token := _TOKEN.search(text, position):
        position = token.end()
        content = _content_of(token)
        if token["inline"] and _is_prose(token):
            position = token.start() + 1
        elif content or _is_prose(token):
            items += _plain_item(text, start, token.start())
            if content:
                items.append(_Item(token.start(), token.end(), content.strip(), is_delimited=True))
            elif power := _POWER.match(text, position):
                position = power.end()
            start = position
    return items + _plain_item(text, start, len(text))


def _plain_item(text: str, start: int, end: int) -> list[_Item]:
    """The mathematics between two words, without the punctuation around it, if there is any."""
    piece = text[start:end]
    found = re.search(r"(?:-(?=\S)|[\w\\$€£(\[{|√.])(?:.*[\w)\]}|%°])?", piece)
    if not found or not re.search(r"\d|\\[A-Za-z]|\w ?[+^=] ?\w", found[0]):
        return []
    item = re.sub(r"(?<=[\d%]) \(.*", "", found[0])  # a remark in brackets
    is_hyphenated = found.start() == 0 and start > 0 and text[start - 1].isalpha()
    if is_hyphenated:
        item = item.lstrip("-")
    if item.count("(") + item.count("[") != item.count(")") + item.count("]"):
        item = item.strip("()[] ")
    is_before_word = end < len(text) and text[end].isalpha() and not text.startswith(("and ", "or "), end)
    if is_before_word and (clause := re.fullmatch(r"[$\d.,]+, ([$\d.,]+)", item)):  # "after day 3, 72 are left"
        item = clause[1]
    item = re.sub(r"(?<=\d)([mgsh])\Z", r" \1", item)  # in prose, 5m is five metres
    return [_Item(start + found.start(), start + found.end(), item)]


def _are_listed(text: str, first: _Item, second: _Item) -> bool:
    """Whether two items are parts of one list, or alternatives."""
    between = text[first.end : second.start]
    if _AND.fullmatch(between) or (between.strip() == "," and first.is_delimited and second.is_delimited):
        return True
    alternative = _OR.fullmatch(between)
    is_next_step = "=" in first.text and not re.match(r"\w ?=", first.text)  # "2x = 10, or x = 5"
    if not alternative or is_next_step:
        return False
    next_word = re.match(r" ([a-z]+)", text[second.end :])
    is_conversion = alternative["unit"] and next_word and next_word[1] != alternative["unit"]  # 120 minutes, or 2 hours
    return not is_conversion


def _results(text: str) -> list[str]:
    """The items of some prose, each list as one, and each number with the unit that follows it."""
    results: list[str] = []
    previous, previous_list = None, ""
    for item in _items(text):
        if _DENIAL.search(text[max(0, item.start - 20) : item.start]):
            continue
        if previous and _are_listed(text, previous, item):
            results[-1] = f"{previous_list}, {item.text}"
        else:
            results.append(item.text)
        previous, previous_list = item, results[-1]
        if suffix := _SUFFIX.match(text, item.end):
            results[-1] += " " + suffix[0].lstrip(" -")
    return results


def _first_result(text: str) -> str:
    """The first mathematics of a statement, or where it is a calculation, what that comes to."""
    sentence = re.split(_END_OF_CLAIM, text)[0]
    if whole := _as_a_whole(sentence):
        return whole
    results = _results(text)
    if "=" in sentence and not any("=" in result for result in results[:1]):  # 9 eggs * 2 dollars = 18 dollars
        results = _results(sentence.rpartition("=")[2])
    return results[0] if results else ""


def _last_result(text: str) -> str:
    results = _results(text)
    with_numbers = [result for result in results if re.search(r"[\d\\]", result)]  # and not the $n$ of "for all $n$"
    return (with_numbers or results or [""])[-1]


def _leading_number(text: str) -> str:
    """The result of a statement that begins with a number, as "72 clips" does."""
    return _first_result(text) if re.match(r"[-$]*\d", text) else ""

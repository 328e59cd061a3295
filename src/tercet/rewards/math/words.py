"""Tell words and units from algebra."""

import re

# Words that are part of an expression, with or without a backslash.
FUNCTIONS = (
    "sqrt", "pi", "sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan", "log", "ln", "exp", "inf",
    "infinity",
)  # fmt: skip
# Each is at the index of its value.
NUMBER_WORDS = (
    "zero",
    "one",
    "two",
    "three",
    "four",
    "five",
    "six",
    "seven",
    "eight",
    "nine",
    "ten",
    "eleven",
    "twelve",
)
# Words that would otherwise pass for a product of two variables.
SHORT_WORDS = frozenset(re.findall(r"\w+", "an as at be by do go he if in is it me my no of on or so to up us we"))
# Words that multiply the number before them.
SCALES = {"%": "0.01", "percent": "0.01", "thousand": "1e3", "million": "1e6", "billion": "1e9", "trillion": "1e12"}
# The spellings of some common units. Two answers in different ones of these are different answers.
_UNITS = (
    "mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre",
    "inch inches", "ft foot feet", "yd yard", "mi mile", "mph", "mg milligram", "g gram", "kg kilogram",
    "lb pound", "oz ounce", "ml milliliter millilitre", "liter litre", "s second", "min minute", "h hr hour",
    "day", "week", "month", "yr year", "cent", "usd dollar", "deg degree", "rad radian", "am", "pm",
)  # fmt: skip
UNITS = {
    spelling + plural: spellings.split()[0]
    for spellings in _UNITS
    for spelling in spellings.split()
    for plural in (("", "s") if len(spelling) > 1 else ("",))
}
KNOWN_SUFFIX = "|".join(sorted([*UNITS, *SCALES, r"[ap]\.m\.?"], key=len, reverse=True))


def is_word(letters: str) -> bool:
    """Whether some letters are a word. A product of variables, such as `xy` or `abc`, is in alphabetical order."""
    folded = letters.casefold()
    if len(folded) < 2 or folded in FUNCTIONS:
        return False
    is_product = re.fullmatch(r"a?b?c?d?|m?n?|p?q?r?s?t?|u?v?w?x?y?z?|[a-dk][nxyz]{1,3}", folded)
    return not is_product or folded in SHORT_WORDS or folded == "any"

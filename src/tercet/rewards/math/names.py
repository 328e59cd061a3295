"""Keep apart the variables that math-verify's parser would merge, such as R and r, or f and f'."""

import re

# A command with letters that are no variables, or else a variable with its primes and any subscript that is a word.
_PIECE = re.compile(
    r"\\(?:text[a-z]*|mbox|math[a-z]+|operatorname|begin|end)\s*\{[^{}]*\}(?:\{[lcr|]+\})?"
    r"|(?P<name>[A-Za-z] ?_ ?\{ ?\\(?:max|min|odot|infty) ?\}|[A-Za-z]'*|\\gamma(?![A-Za-z]))"
    r"|\\[A-Za-z]+"
)
_SPARE_LETTERS = "qwjzuvkpsgfhbacmnrtlyx"  # without d, e and i, which mean something to the parser


def with_distinct_names(gold: str, reply: str) -> tuple[str, str]:
    """Both answers, with an unused letter for each variable that the parser would misread."""
    both = f"{gold} {reply}"
    names = {_name_of(piece) for piece in _PIECE.finditer(both)} - {""}
    used = {name.casefold() for name in names}
    spare = [letter for letter in _SPARE_LETTERS if letter not in used]
    misread = sorted(name for name in names if _is_misread(name, names))
    if len(misread) > len(spare):
        raise ValueError("there are too many variables to tell apart")
    letters = dict(zip(misread, spare, strict=False))

    def rename(piece: re.Match[str]) -> str:
        name = _name_of(piece)
        return f" {letters[name]}" if name in letters else piece[0]

    return _PIECE.sub(rename, gold), _PIECE.sub(rename, reply)


def _name_of(piece: re.Match[str]) -> str:
    return (piece["name"] or "").replace(" ", "")


def _is_misread(name: str, names: set[str]) -> bool:
    """Whether the parser would drop part of a name, or take it for another variable or for a constant."""
    return len(name) > 1 or name in ("E", "I") or (name.isupper() and name.lower() in names)

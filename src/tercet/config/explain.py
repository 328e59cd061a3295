"""Turn pydantic's findings into one message in the config's own terms."""

import re
import reprlib
from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tercet.config.base import Section, section_of
from tercet.config.schema import Config
from tercet.errors import did_you_mean

_TRUNCATED = (
    " Tercet samples from the whole distribution: after cutting it down, the sampler's probabilities"
    " would not be the ones that the trainer scores. Lower `rollout.temperature` instead."
)
_HINTS = {
    "top_p": _TRUNCATED,
    "top_k": _TRUNCATED,
    "min_p": _TRUNCATED,
    "learning_rate": " Did you mean 'optimizer.lr'?",
}


def explain(error: ValidationError) -> str:
    # A mistyped key also shows up as a missing one; the typo is the cause.
    problems = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"] or error.errors()
    return "\n".join(_describe(problem) for problem in problems[:10])


def _describe(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    given = reprlib.repr(problem["input"])
    match problem["type"]:
        case "extra_forbidden":
            return f"unknown key '{key}'.{_suggest_key(problem['loc'])}"
        case "missing":
            return f"the key '{key}' is missing."
        case "model_type":
            return f"'{key}' should hold `key: value` settings, not {given}."
        case "literal_error":
            expected = problem["ctx"]["expected"]
            hint = did_you_mean(str(problem["input"]), re.findall(r"'(.*?)'", expected))
            return f"'{key}' should be {expected}, not {given}.{hint}"
        case "value_error":
            return f"'{key}': {problem['ctx']['error']}." if key else f"{problem['ctx']['error']}."
    return f"'{key}' is {given}: {problem['msg'][0].lower()}{problem['msg'][1:]}."


def _suggest_key(location: tuple[int | str, ...]) -> str:
    *parents, name = (str(part) for part in location if isinstance(part, str))
    known = list(_keys(Config))
    siblings = [path[-1] for path in known if list(path[:-1]) == parents]
    elsewhere = [".".join(path) for path in known if path[-1] == name]
    if elsewhere and (name not in _HINTS or parents[:1] == ["serve"]):
        return f" Did you mean '{elsewhere[0]}'?"
    return _HINTS.get(name) or did_you_mean(name, siblings) or f" The keys here are: {', '.join(siblings)}."


def _keys(section: type[Section], parents: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for name, field in section.model_fields.items():
        yield (*parents, name)
        if inner := section_of(field):
            yield from _keys(inner, (*parents, name))

"""Turn pydantic's findings into one message in the config's own terms."""

import re
import reprlib
from collections.abc import Iterator

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from tercet.config.base import Section, section_of
from tercet.config.schema import Config
from tercet.errors import did_you_mean

_MAX_PROBLEMS = 10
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
    """One line for each of the first problems."""
    unknown_keys = [problem for problem in error.errors() if problem["type"] == "extra_forbidden"]
    # A mistyped key also shows up as a missing one; the typo is the cause.
    problems = unknown_keys or error.errors()
    return "\n".join(_describe(problem) for problem in problems[:_MAX_PROBLEMS])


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
    message = problem["msg"]
    return f"'{key}' is {given}: {message[0].lower()}{message[1:]}."


def _suggest_key(location: tuple[int | str, ...]) -> str:
    """Advice for an unknown key: the same name in another section, a known mistake, or a neighbour like it."""
    *parents, name = (part for part in location if isinstance(part, str))
    known = list(_keys(Config))
    elsewhere = [".".join(path) for path in known if path[-1] == name]
    has_hint = name in _HINTS
    is_under_serve = parents[:1] == ["serve"]  # where `top_p` and `top_k` do exist
    if elsewhere and (is_under_serve or not has_hint):
        return f" Did you mean '{elsewhere[0]}'?"
    if has_hint:
        return _HINTS[name]
    siblings = [path[-1] for path in known if list(path[:-1]) == parents]
    return did_you_mean(name, siblings) or f" The keys here are: {', '.join(siblings)}."


def _keys(section: type[Section], parents: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Every key in a section and in those below it, each as the names that lead to it."""
    for name, field in section.model_fields.items():
        yield (*parents, name)
        if inner := section_of(field):
            yield from _keys(inner, (*parents, name))

"""Read a rubric from a config or from a row."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MAX_CRITERIA = 100
# The names that public data sets give to a criterion's fields.
_TEXT_FIELDS = ("criterion", "description", "text")
_WEIGHT_FIELDS = ("weight", "points")


@dataclass(frozen=True)
class Criterion:
    """Something that is true of a reply or not. A negative weight marks a fault."""

    text: str
    weight: float = 1.0


def read_rubric(rubric: Any) -> list[Criterion]:
    """The criteria of a list, of a list as JSON text, or of a text with one on each line."""
    if isinstance(rubric, str):
        is_json = rubric.lstrip().removeprefix("[").lstrip().startswith(("{", '"')) and rubric.rstrip().endswith("]")
        rubric = json.loads(rubric) if is_json else [line for line in rubric.splitlines() if line.strip()]
    if not isinstance(rubric, list) or not 0 < len(rubric) <= MAX_CRITERIA:
        raise ValueError(f"a rubric should be a list of 1 to {MAX_CRITERIA} criteria, not {rubric!r:.80}")
    criteria = [_criterion(item) for item in rubric]
    if not any(criterion.weight for criterion in criteria):
        raise ValueError("a rubric needs a criterion whose weight is not 0")
    return criteria


def _criterion(item: Any) -> Criterion:
    fields = item if isinstance(item, Mapping) else {"criterion": item}
    text = next((fields[name] for name in _TEXT_FIELDS if fields.get(name)), None)
    weight = next((fields[name] for name in _WEIGHT_FIELDS if fields.get(name) is not None), 1.0)
    if not isinstance(text, str) or not isinstance(weight, int | float) or not math.isfinite(weight):
        raise ValueError(f"a criterion should be text, or {{criterion: TEXT, weight: NUMBER}}, not {item!r:.80}")
    return Criterion(" ".join(text.split()), float(weight))

"""What every section of the config has in common."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, WrapValidator, field_validator
from pydantic.fields import FieldInfo

MAX_SAMPLES = 1024
MAX_STEPS = 1 << 30
MIN_TEMPERATURE = 0.01
MAX_TEMPERATURE = 100.0

_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # YAML can spell these, and no path, argument or database takes them

Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


def _explain_size(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Validate a `Size`, with one message in place of one for each side of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"it should be `auto` or a whole number from 1 up, not {value!r:.40}") from None


Size = Annotated[Annotated[int, Field(ge=1)] | Literal["auto"], WrapValidator(_explain_size)]


class Section(BaseModel):
    """A frozen group of keys, which refuses any key that it does not know."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        field = cls.model_fields[str(info.field_name)]
        if isinstance(value, bool) and field.annotation is not bool:
            inner = section_of(field)
            keys = f"; its keys are {', '.join(inner.model_fields)}" if inner else ""
            raise ValueError(f"this is not a true-or-false setting{keys}")
        return value

    @field_validator("*", mode="before")
    @classmethod
    def _texts_are_valid(cls, value: Any) -> Any:
        for item in value if isinstance(value, list) else [value]:
            if isinstance(item, str) and (found := _NOT_TEXT.search(item)):
                kind = "a NUL" if found.group() == "\0" else "a lone surrogate"
                raise ValueError(f"it holds {kind} ({found.group()!r}), which is not text")
        return value


def section_of(field: FieldInfo) -> type[Section] | None:
    """The section that a field holds, whether alone, optional or in a list."""
    for candidate in (field.annotation, *get_args(field.annotation)):
        if isinstance(candidate, type) and issubclass(candidate, Section):
            return candidate
    return None


def as_list(value: Any) -> Any:
    """A validator that lets one text stand for a list of one."""
    return [value] if isinstance(value, str) else value


def first_repeated(names: Sequence[str]) -> str | None:
    """The first name that occurs more than once, if any does."""
    return next((name for name in names if names.count(name) > 1), None)

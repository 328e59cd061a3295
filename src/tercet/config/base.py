"""What every section of the config has in common."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, WrapValidator, field_validator
from pydantic.fields import FieldInfo

MAX_SAMPLES = 1024
MAX_STEPS = 1 << 30
MIN_TEMPERATURE = 0.01
MAX_TEMPERATURE = 100.0

Device = Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")]


def _explain_size(value: Any, validate: Callable[[Any], Any]) -> Any:
    """One message, in place of one for each side of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError(f"it should be `auto` or a whole number from 1 up, not {value!r:.40}") from None


Size = Annotated[Annotated[int, Field(ge=1)] | Literal["auto"], WrapValidator(_explain_size)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_not_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            inner = section_of(cls.model_fields[str(info.field_name)])
            keys = f"; its keys are {', '.join(inner.model_fields)}" if inner else ""
            raise ValueError(f"this is not a true-or-false setting{keys}")
        return value


def section_of(field: FieldInfo) -> type[Section] | None:
    """The section that a field holds, whether alone, optional or in a list."""
    kinds = (field.annotation, *get_args(field.annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)

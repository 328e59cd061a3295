"""What the page may ask for. A field's description is what the user is told when its value is wrong."""

from collections.abc import Mapping
from typing import TypeVar

from pydantic import BaseModel, Field, ValidationError

from tercet.errors import TercetError

Query = Mapping[str, str]
Model = TypeVar("Model", bound=BaseModel)

_MAX_STEP = (1 << 31) - 1
_MAX_SERIAL = (1 << 63) - 1
_BAD_STEP = f"A step is a whole number from 0 to {_MAX_STEP:,}."
_BAD_REWARD = "A reward is a finite number."


class Filters(BaseModel):
    held_out: bool = Field(False, description="`held_out` is true or false.")
    step: int | None = Field(None, ge=0, le=_MAX_STEP, description=_BAD_STEP)
    until: int | None = Field(None, ge=0, le=_MAX_STEP, description=_BAD_STEP)  # the last step that is listed
    task: str | None = None
    min_reward: float | None = Field(None, allow_inf_nan=False, description=_BAD_REWARD)
    max_reward: float | None = Field(None, allow_inf_nan=False, description=_BAD_REWARD)
    finish_reason: str | None = None
    page: int = Field(0, ge=0, description="A page is a whole number that is not negative.")


class TimelineQuery(BaseModel):
    last: int | None = Field(None, ge=0, le=_MAX_STEP, description=_BAD_STEP)


class GroupQuery(BaseModel):
    serial: int = Field(ge=0, le=_MAX_SERIAL, description="A group is named by its number in the ledger.")


class ImageQuery(BaseModel):
    digest: str = Field(pattern=r"^[0-9a-f]{64}$", description="An image is named by its SHA-256.")


def parse(model: type[Model], query: Query) -> Model:
    """Read a query. Raises with plain words for the first value that is wrong."""
    try:
        return model.model_validate(query)
    except ValidationError as error:
        (name,) = error.errors()[0]["loc"]
        raise TercetError(model.model_fields[str(name)].description) from None

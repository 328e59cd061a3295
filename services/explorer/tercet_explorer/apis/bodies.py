"""Read a request's JSON body, in any dialect."""

from typing import Any, TypeVar

import grpc
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from tercet.net.rpc import RefusedError

Json = dict[str, Any]
Kind = TypeVar("Kind", bound=BaseModel)

_MAX_PARAM_CHARS = 200


class JsonObject(BaseModel):
    """An object in a request. A field that is null counts as left out."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}


def parse(kind: type[Kind], body: bytes | str) -> Kind:
    """Validate a body. Raises RefusedError, which names the first field that is wrong."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
    param = ".".join(map(str, problem["loc"]))[:_MAX_PARAM_CHARS]
    message = problem["msg"].removeprefix("Value error, ")
    raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"{param or 'The body'}: {message}", param or None)


def as_list(value: Any) -> Any:
    """A validator that lets one text stand for a list of one."""
    return [value] if isinstance(value, str) else value

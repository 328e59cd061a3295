"""Reading and writing JSON files, with errors that name the file, the place and the cause."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

ModelT = TypeVar("ModelT", bound=BaseModel)


class PagepushError(Exception):
    """Bad input. The message is for the user."""


def parse(model: type[ModelT], text: str | bytes, name: str) -> ModelT:
    """Parse JSON into a pydantic model. `name` says in errors where the text came from."""
    try:
        return model.model_validate(json.loads(text))  # which detects UTF-16 and byte-order marks
    except ValidationError as error:
        raise PagepushError(f"{name}: {explain(error)}") from None
    except (ValueError, RecursionError) as error:
        raise PagepushError(f"{name} is not JSON: {error}") from None


def explain(error: ValidationError) -> str:
    """The first problem that pydantic found, with its place if it has one."""
    first = error.errors()[0]
    plainer = {"model_type": "Input should be an object", "string_pattern_mismatch": "Input should be an http(s) URL"}
    cause = plainer.get(first["type"], first["msg"].removeprefix("Value error, "))
    place = ".".join(map(str, first["loc"]))
    return f"{place}: {cause}" if place else cause


def read(model: type[ModelT], path: Path, max_bytes: int) -> ModelT:
    with path.open("rb") as file:
        text = file.read(max_bytes + 1)
    if len(text) > max_bytes:
        raise PagepushError(f"{path} is larger than {max_bytes >> 20} MiB.")
    return parse(model, text, str(path))


def write(value: BaseModel, path: Path) -> None:
    """Write a pydantic model as JSON. The file appears whole or not at all."""
    if path.is_dir():
        raise PagepushError(f"{path} is a folder. Name a file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(value.model_dump_json(indent=1) + "\n", encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)

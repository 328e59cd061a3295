"""The many ways in which an image is given: as a file, bytes, a data URL, a picture in memory, or a message's part."""

import base64
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tercet.images import pictures
from tercet.images.pictures import ImageError, Picture

DIGEST = re.compile(r"[0-9a-f]{64}")

_PART_TYPES = ("image", "image_url", "input_image")
# Where an object has its image, in order: `datasets`, TRL and verl, OpenAI, Anthropic, transformers.
_FIELDS = ("bytes", "image", "image_url", "url", "source", "data", "base64", "path")
_BASE64_FIELDS = ("bytes", "data", "base64")
_BASE64 = re.compile(r"[A-Za-z0-9+/\r\n]{64,}=*\s*")
_URL = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)
_MAX_NESTING = 4


class MissingFileError(ImageError):
    """A path names no file."""


def is_part(value: Any) -> bool:
    """Whether an item of a message's content stands for an image."""
    if not isinstance(value, dict):
        return is_in_memory(value)
    if value.get("type"):
        return value["type"] in _PART_TYPES
    return value.get("image") is not None or value.get("image_url") is not None


def is_bare(part: Any) -> bool:
    """Whether a part only marks the place of one of its row's images, as TRL's {"type": "image"} does."""
    return isinstance(part, dict) and not _filled_field(part) and not part.get("digest")


def is_in_memory(value: Any) -> bool:
    """Whether a value is a picture: Pillow's, or an array of bytes with rows, columns and colours."""
    if isinstance(value, np.ndarray):
        return value.dtype == np.uint8 and value.ndim == 3 and value.shape[-1] in (3, 4)
    return isinstance(value, Picture | Image.Image)


def read(source: Any, folder: Path | None = None) -> Picture:
    """The image that a value gives. Raises ImageError.

    Text is taken for a path only if there is a `folder` for it to start from, so give none for what a client has sent.
    """
    field = ""
    for _ in range(_MAX_NESTING):
        if not isinstance(source, dict):
            break
        if DIGEST.fullmatch(str(source.get("digest"))):
            return Picture(source["digest"])
        if not (field := _filled_field(source)):
            raise ImageError("an image part is empty. A message may hold only text, and images with their data")
        source = source[field]

    if isinstance(source, Picture):
        return source
    if isinstance(source, bytes):
        return Picture.of(source)
    if is_in_memory(source):
        return Picture.of(pictures.encode(Image.fromarray(source) if isinstance(source, np.ndarray) else source))
    if isinstance(source, Path):
        return _from_file(str(source), folder or Path())
    if isinstance(source, str):
        is_base64 = field in _BASE64_FIELDS and not _is_data_url(source)
        return _from_base64(source) if is_base64 else _from_text(source, folder)
    raise ImageError(f"an image should be a file, its bytes or a data URL, not {source!r:.60}")


def _filled_field(fields: dict[str, Any]) -> str:
    """The field that has an object's image. Empty if none has: a table gives each part the fields of all the others."""
    for name in _FIELDS:
        value = fields.get(name)
        if isinstance(value, dict):
            is_filled = any(inner is not None for inner in value.values())
        else:
            is_filled = bool(value) if isinstance(value, str | bytes) else value is not None
        if is_filled:
            return name
    return ""


def _is_data_url(text: str) -> bool:
    return text[:5].lower() == "data:"


def _from_text(text: str, folder: Path | None) -> Picture:
    text = text.strip()
    if _is_data_url(text):
        header, _, encoded = text.partition(",")
        if not header.lower().endswith(";base64"):
            raise ImageError(f"an image's data URL should start like data:image/png;base64, and not {text!r:.40}")
        return _from_base64(encoded)
    if folder is None:
        raise ImageError(
            f"an image should be a data URL (data:image/png;base64,...), not {text!r:.60}. "
            "No URL is fetched, and no file is read"
        )
    path = text.removeprefix("file://")
    if _URL.match(path):
        raise ImageError(f"the image {text!r:.100} is a URL, and none is fetched. Download it, and name the file")
    if _BASE64.fullmatch(text) and not names_a_file(text, folder):
        return _from_base64(text)
    return _from_file(path, folder)


def _from_base64(text: str) -> Picture:
    try:
        return Picture.of(base64.b64decode(text.replace("\n", "").replace("\r", ""), validate=True))
    except ValueError as error:
        raise ImageError(f"an image is not valid base64: {error}") from None


def names_a_file(path: str, folder: Path) -> bool:
    return os.path.isfile(folder / path)  # noqa: PTH113 (unlike pathlib, it takes a name of any length)


def _from_file(path: str, folder: Path) -> Picture:
    file = folder / path
    if not names_a_file(path, folder):
        raise MissingFileError(f"there is no image file {file!s:.300}")
    try:
        pictures.check_bytes(file.stat().st_size)
        return Picture.of(file.read_bytes(), path)
    except OSError as error:
        raise ImageError(f"{file} cannot be read: {error.strerror}") from None
    except ImageError as error:
        raise ImageError(f"{file}: {error}") from None

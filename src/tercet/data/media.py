"""Tell which of a row's columns hold images, and refuse sound and video, which no model here is given."""

import re
from collections.abc import Mapping
from typing import Any

from tercet.data.cells import is_empty, parsed
from tercet.data.rows import fold
from tercet.errors import TercetError

_ENDING = r"s?(_(url|path|file|bytes|base64|\d+)s?)?"
_IMAGE_COLUMN = re.compile(f"(image|img){_ENDING}")
_OTHER_COLUMN = re.compile(f"(audio|video){_ENDING}")
_OTHER_PART_TYPE = re.compile(r"audio|video")  # as in input_audio
# Other text in such a column is something else, such as the name of a container's image.
_REFERENCE = re.compile(
    r"""
    \.(png|jpe?g|gif|webp|bmp|tiff?|svg|avif|heic|wav|mp3|flac|ogg|opus|m4a|mp4|mov|avi|mkv|webm)$  # a file
    | ^(https?|file|s3|gs):// | ^data:    # an address
    | ^b['"] | ^<PIL\.                    # bytes or a picture, after a row's way through JSON
    | ^[a-z0-9+/\r\n]{64,}=*$             # base64
    """,
    re.IGNORECASE | re.VERBOSE,
)
_REASON = "Tercet gives a model text and images, and would train it on a question about something that it never got."


def is_named_for_images(column: object) -> bool:
    return bool(_IMAGE_COLUMN.fullmatch(fold(str(column))))


def holds_images(column: object, value: Any) -> bool:
    """Whether a column holds an image or a list of them: by its name and its value, or as a data set stores one."""
    if _OTHER_COLUMN.fullmatch(fold(str(column))):
        return False
    return _is_stored_file(value) or (is_named_for_images(column) and _is_media(parsed(value)))


def refuse_in_columns(columns: Mapping[str, Any]) -> None:
    """Raise if one of a row's columns holds sound or video."""
    if name := _field_with_sound(columns):
        raise TercetError(
            f"the column '{name}' holds sound or video. {_REASON} "
            f'If the rest is enough, have `tasks.map` return {{"{name}": None}}.'
        )


def refuse_in_message(message: Mapping[str, Any]) -> None:
    """Raise if a message holds sound or video, in a field or as a part of its content."""
    if kind := _field_with_sound(message) or _part_with_sound(message.get("content")):
        raise TercetError(f"it holds sound or video ('{kind}'). {_REASON}")


def _field_with_sound(fields: Mapping[str, Any]) -> str | None:
    for name, value in fields.items():
        if _OTHER_COLUMN.fullmatch(fold(str(name))) and _is_media(parsed(value)):
            return str(name)
    return None


def _part_with_sound(content: Any) -> str | None:
    for part in content if isinstance(content, list) else []:
        if not isinstance(part, dict):
            continue
        if _OTHER_PART_TYPE.search(str(part.get("type"))):
            return str(part["type"])
        if kind := _field_with_sound(part) or _part_with_sound(part.get("content")):  # a tool's result has parts too
            return kind
    return None


def _is_stored_file(value: Any) -> bool:
    """Whether a value is, or lists, what `datasets` stores for an image, a sound or a video."""
    if isinstance(value, list):
        return any(map(_is_stored_file, value))
    return isinstance(value, dict) and value.keys() == {"bytes", "path"} and _is_media_file(value)


def _is_media_file(file: dict[str, Any]) -> bool:
    is_size = isinstance(file["bytes"], int)  # a listing of files has the same two fields
    return not is_size and not is_empty(file)


def _is_media(value: Any) -> bool:
    """Whether the value of a column that is named for media is any."""
    if isinstance(value, str):
        return bool(_REFERENCE.search(value.strip()))
    if isinstance(value, list):
        is_samples = any(isinstance(item, int | float) for item in value)  # of a sound, or a row of pixels
        return is_samples or any(map(_is_media, value))
    return not isinstance(value, int | float) and not is_empty(value)

"""Take the images out of a row, so that it can travel with only their hashes, and put them back at the other end."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tercet.data import media
from tercet.data.cells import is_empty, looks_structured, parsed
from tercet.data.rows import Row, fold
from tercet.images import pictures, sources
from tercet.images.files import Files
from tercet.images.pictures import ImageError, Picture

_MARK = "tercet_image"  # the field of the object that stands for an image in a row's JSON
_MAX_PATH_CHARS = 2048


@dataclass(frozen=True)
class Unreadable:
    """In place of an image that cannot be used. The row is refused for it, unless `tasks.map` removes it."""

    reason: str
    path: str | None = None  # or URL, as the row spells it


class PackedRow(NamedTuple):
    """A row as it travels."""

    row: Row  # plain data
    files: Files
    has_marks: bool  # whether `unpacked` has anything to put back


def packed(row: Row, folder: Path, worded: Collection[str]) -> PackedRow:
    """Replace a row's images by their hashes. Paths start from `folder`. The `worded` columns are a template's text."""
    files: dict[str, bytes] = {}
    reasons: list[str] = []

    def mark(source: Any) -> Any:
        try:
            picture = sources.read(source, folder)
            if picture.data is None:
                return source
            if picture.digest not in files:
                pictures.check_count(len(files) + 1)
                pictures.check_total_bytes([*files.values(), picture.data])
        except sources.MissingFileError:
            return source  # `tasks.map` may yet make it a path that exists
        except ImageError as error:
            reasons.append(str(error))
            return {_MARK: None, "reason": str(error), "path": _short_text(source)}
        files[picture.digest] = picture.data
        return {_MARK: picture.digest, "path": picture.path}

    columns = {}
    for name, value in row.items():
        if fold(str(name)) in worded:
            columns[name] = value
        elif holds_images(name, value, folder):
            columns[name] = _each(value, mark)
        else:
            columns[name] = _in_messages(value, mark)
    return PackedRow(columns, files, bool(files or reasons))


def task_as_json(task: dict[str, Any], row: PackedRow) -> str:
    """A task with its row, and with a list of the images that `row_of` will need."""
    listing = {"images": list(row.files)} if row.has_marks else {}
    return json.dumps(task | {"row": row.row} | listing, default=str)


def unpacked(value: Any, files: Files) -> Any:
    """A packed row with a `Picture` or an `Unreadable` in place of each mark."""
    if isinstance(value, list):
        return [unpacked(item, files) for item in value]
    if not isinstance(value, dict):
        return value
    if _MARK in value and str(value[_MARK]) in files:
        return Picture(value[_MARK], files[value[_MARK]], value.get("path"))
    if _MARK in value:
        return Unreadable(str(value.get("reason")), value.get("path"))
    return {name: unpacked(item, files) for name, item in value.items()}


def row_of(task: dict[str, Any], files: Files) -> Row:
    """The row of a task that has come as JSON. `files` has the images that the task lists."""
    row: Row = unpacked(task["row"], files) if "images" in task else task["row"]
    return row


def through_json(row: PackedRow) -> Row:
    """A packed row as a worker would get it."""
    plain: Row = json.loads(json.dumps(row.row, default=str))
    return unpacked(plain, row.files) if row.has_marks else plain


def holds_images(column: object, value: Any, folder: Path) -> bool:
    """Whether a column is one of images, before it is packed or afterwards."""
    items = value if isinstance(value, list) else [value]
    if items and (isinstance(items[0], Unreadable) or sources.is_in_memory(items[0])):
        return True
    if media.holds_images(column, value):
        return True
    # The name of a file need not end as an image's does.
    paths = [item for item in items if isinstance(item, str)] if media.is_named_for_images(column) else []
    return any(sources.names_a_file(path, folder) for path in paths)


def listed(value: Any) -> list[Any]:
    """The images in a column of one or of several."""
    value = parsed(value)
    return [item for item in (value if isinstance(value, list) else [value]) if not is_empty(item)]


def for_map(row: Row) -> Row:
    """A row as `tasks.map` gets it: a path is still that text, and any other image is a Pillow picture."""
    converted: Row = _converted(row, lambda image: image.path or _as_pillow(image))
    return converted


def with_pillow(row: Row) -> Row:
    """A row as rewards and workflows get it, with a Pillow picture for each image."""
    converted: Row = _converted(row, _as_pillow)
    return converted


def _as_pillow(image: Picture | Unreadable) -> Any:
    return pictures.decode(image.data) if isinstance(image, Picture) and image.data else image


def _converted(value: Any, convert: Callable[[Picture | Unreadable], Any]) -> Any:
    """A value with its images converted. One that has none is returned itself, and not a copy."""
    if isinstance(value, Picture | Unreadable):
        return convert(value)
    if isinstance(value, dict):
        return _unless_same(value, {name: _converted(item, convert) for name, item in value.items()})
    if _may_hold_objects(value):
        return _unless_same(value, [_converted(item, convert) for item in value])
    return value


def _may_hold_objects(value: Any) -> bool:
    """Whether a value is a list, and not one of numbers, which may be long."""
    return isinstance(value, list) and bool(value) and not isinstance(value[0], int | float)


def _unless_same(old: Any, new: Any) -> Any:
    """`old`, if `new` is a list or a dict of the very same items."""
    pairs = zip(old.values(), new.values(), strict=True) if isinstance(old, dict) else zip(old, new, strict=True)
    return old if all(before is after for before, after in pairs) else new


def _each(value: Any, mark: Callable[[Any], Any]) -> Any:
    """A column of images with each of them marked."""
    given = parsed(value)
    if not isinstance(given, list):
        return mark(given)
    marked = _unless_same(given, [item if is_empty(item) else mark(item) for item in given])
    return value if marked is given else marked


def _in_messages(value: Any, mark: Callable[[Any], Any]) -> Any:
    """Any other value, with the images marked that its messages have. They may be at any depth, and in JSON text."""
    if isinstance(value, str):
        if not ("image" in value and looks_structured(value)) or (given := parsed(value)) is value:
            return value
        marked = _in_messages(given, mark)
        return value if marked is given else marked
    if _may_hold_objects(value):
        return _unless_same(value, [_in_messages(item, mark) for item in value])
    if not isinstance(value, dict):
        return value
    is_message = "role" in value or "from" in value or value.get("type") == "tool_result"
    fields = {}
    for name, item in value.items():
        if is_message and media.holds_images(name, item):
            fields[name] = _each(item, mark)
        elif is_message and isinstance(item, list) and name in ("content", "value"):
            fields[name] = _unless_same(item, [_in_part(part, mark) for part in item])
        else:
            fields[name] = _in_messages(item, mark)
    return _unless_same(value, fields)


def _in_part(part: Any, mark: Callable[[Any], Any]) -> Any:
    if not sources.is_part(part):
        return _in_messages(part, mark) if isinstance(part, dict) else part
    marked = part if sources.is_bare(part) else mark(part)
    return part if marked is part else {"type": "image", "image": marked}


def _short_text(source: Any) -> str | None:
    """A source that is a path or a URL."""
    return source if isinstance(source, str) and len(source) <= _MAX_PATH_CHARS else None

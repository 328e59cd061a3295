"""Rows from one file or data set. Each is checked when it is opened, and parsed only when it is asked for."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from pydantic_core import from_json

from tercet.errors import TercetError, first_line
from tercet.textfiles import read_text

MAX_FILE_BYTES = 4 << 30
MAX_ROW_CHARS = 8 << 20
_FINGERPRINTED_ROWS = 1000

Row = dict[str, Any]


@dataclass
class Shard:
    size: int
    row: Callable[[int], Row]
    locate: Callable[[int], str]
    fingerprint: str
    columns: dict[str, set[type]] = field(default_factory=dict)  # with the types seen in each, where they can differ


def read_json(path: Path, what: str) -> Shard:
    """JSON lines or one JSON document, whatever the file is called."""
    text = read_text(path, what=what, max_bytes=MAX_FILE_BYTES)
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    stripped = [line.strip().lstrip("\ufeff") for line in text.split("\n")]
    numbers = [number for number, line in enumerate(stripped, start=1) if line]
    lines = [line for line in stripped if line]
    fingerprint = xxhash.xxh3_128_hexdigest("".join(lines).encode())
    if lines and (rows := _as_document(path, text, lines)) is not None:
        return Shard(
            len(rows), rows.__getitem__, lambda index: f"{path}, item {index + 1}", fingerprint, _columns(rows)
        )

    def locate(index: int) -> str:
        return f"{path}, line {numbers[index]}"

    def row(index: int) -> Row:
        try:
            if len(lines[index]) > MAX_ROW_CHARS:
                raise ValueError(f"the line is longer than {MAX_ROW_CHARS:,} characters")
            if not isinstance(found := from_json(lines[index]), dict):
                raise ValueError(f"found {lines[index]:.40}")
        except ValueError as error:
            problem = _explain(error).replace("line 1 ", "")
            raise TercetError(f"{locate(index)}: each line should be one JSON object ({problem}).") from None
        return found

    return Shard(len(lines), row, locate, fingerprint, _columns(map(row, range(len(lines)))))


def _as_document(path: Path, text: str, lines: Sequence[str]) -> list[Row] | None:
    """None if the file is JSON lines."""
    spans_lines = len(lines) > 1 and lines[0].startswith("{") and not lines[0].endswith("}") and lines[-1] == "}"
    if not (lines[0].startswith("[") or spans_lines or (len(lines) == 1 and ".json" in path.suffixes)):
        return None
    try:
        document = from_json(text)
    except ValueError as error:
        raise TercetError(f"{path} is not valid JSON: {_explain(error)}.") from None
    rows = _rows_of(document) if isinstance(document, dict) else document
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise TercetError(f"{path} should hold a list of objects, one for each task.")
    return rows


def _rows_of(document: Row) -> list[Any]:
    """Rows under one key, columns as pandas or datasets write them, or one row."""
    values = list(document.values())
    tables = [each for each in values if isinstance(each, list) and each and isinstance(each[0], dict)]
    if len(tables) == 1 and "role" not in tables[0][0]:
        return tables[0]
    if values and all(isinstance(each, list) and len(each) == len(values[0]) for each in values) and not tables:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(each, dict) and each.keys() == values[0].keys() for each in values):
        if all(key.isdigit() for key in values[0]):
            return [{name: column[key] for name, column in document.items()} for key in values[0]]
        return values
    return [document]


def _explain(error: ValueError) -> str:
    if "recursion" in str(error):
        return "it is nested too deeply"
    return (
        "it holds half of a \\u surrogate pair"
        if "surrogate" in str(error) or "hex escape" in str(error)
        else str(error)
    )


def _columns(rows: Iterable[Row]) -> dict[str, set[type]]:
    columns: dict[str, set[type]] = {}
    for names, kinds in dict.fromkeys((tuple(row), tuple(map(type, row.values()))) for row in rows):
        for name, kind in zip(names, kinds, strict=True):
            columns.setdefault(name, set()).add(kind)
    return columns


def read_arrow(path: Path, what: str) -> Shard:
    import pyarrow.parquet

    try:
        if path.suffix.lower() == ".arrow":
            table = pyarrow.ipc.open_stream(pyarrow.memory_map(str(path))).read_all()
        else:
            table = pyarrow.parquet.ParquetFile(path).read(use_threads=False)
    except (OSError, pyarrow.ArrowException) as error:
        raise TercetError(f"{what} {path} cannot be read: {first_line(error)}") from None
    return _indexed(str(path), table.num_rows, lambda index: table.slice(index, 1).to_pylist()[0])


def read_dataset(name: str, subset: str | None, split: str, key: str) -> Shard:
    import datasets

    datasets.disable_progress_bars()
    try:
        if any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            rows = saved[split] if isinstance(saved, dict) else saved
        else:
            rows = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # from any of the Hub, the network and a dozen readers
        problem = f"it has no split {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:500]
        raise TercetError(f"{key}.dataset: '{name}' cannot be loaded: {problem}") from None
    return _indexed(name, len(rows), rows.__getitem__)


def read_reasoning_gym(name: str, settings: dict[str, Any], key: str) -> Shard:
    try:
        import reasoning_gym

        rows = reasoning_gym.create_dataset(name, **settings)
    except ImportError:
        raise TercetError(f"{key}.reasoning_gym needs Tercet's `reasoning-gym` extra.") from None
    except (ValueError, TypeError, AssertionError) as error:
        raise TercetError(f"{key}.reasoning_gym: {first_line(error)}") from None
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps([name, settings], sort_keys=True).encode())
    return Shard(len(rows), lambda index: dict(rows[index]), lambda index: f"{name}, row {index + 1}", fingerprint)


def _indexed(name: str, size: int, row: Callable[[int], Row]) -> Shard:
    """Its fingerprint is of rows spread over the table, which a library's own may not keep from version to version."""
    spread = [row(index) for index in range(0, size, max(1, size // _FINGERPRINTED_ROWS))]
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps([size, spread], default=str).encode())
    return Shard(size, row, lambda index: f"{name}, row {index + 1}", fingerprint)

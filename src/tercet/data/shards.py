"""Rows from one file or data set. Each is checked when it is opened, and parsed only when it is asked for."""

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
from pydantic_core import from_json

from tercet.data.rows import Row
from tercet.errors import TercetError, first_line
from tercet.textfiles import read_text

MAX_FILE_BYTES = 4 << 30
MAX_ROW_CHARS = 8 << 20
_SAMPLED_ROWS = 1000
_HASHED_ROWS = 1000  # at a time
_MAX_CAUSE_CHARS = 500
_FEATHER_MARK = b"ARROW1"


@dataclass
class Shard:
    """The rows of one file or data set."""

    size: int
    row: Callable[[int], Row]  # by index
    locate: Callable[[int], str]  # where a row is, for messages
    fingerprint: str
    columns: dict[str, set[type]] = field(default_factory=dict)  # with the types seen in each, where they can differ
    # Gives the fingerprint that earlier releases recorded, where that is another.
    former_fingerprint: Callable[[], str] | None = None
    folder: Path = Path()  # where the paths of its images start


def read_json(path: Path, what: str) -> Shard:
    """Read JSON lines or one JSON document, whatever the file is called."""
    text = read_text(path, what=what, max_bytes=MAX_FILE_BYTES)
    # Not splitlines(), which also splits at characters that JSON allows inside a string.
    stripped = [line.strip().lstrip("\ufeff") for line in text.split("\n")]
    numbers = [number for number, line in enumerate(stripped, start=1) if line]
    lines = [line for line in stripped if line]
    fingerprint = xxhash.xxh3_128_hexdigest("".join(lines).encode())
    if lines and _is_one_document(path, lines):
        rows = _read_document(path, text)
        return Shard(
            len(rows), rows.__getitem__, lambda index: f"{path}, item {index + 1}", fingerprint, _columns(rows)
        )

    def locate(index: int) -> str:
        return f"{path}, line {numbers[index]}"

    def row(index: int) -> Row:
        try:
            if len(lines[index]) > MAX_ROW_CHARS:
                raise ValueError(f"the line is longer than {MAX_ROW_CHARS:,} characters")
            found = from_json(lines[index])
            if not isinstance(found, dict):
                raise ValueError(f"found {lines[index]:.40}")
        except ValueError as error:
            problem = _explain(error).replace("line 1 ", "")
            raise TercetError(f"{locate(index)}: each line should be one JSON object ({problem}).") from None
        return found

    return Shard(len(lines), row, locate, fingerprint, _columns(map(row, range(len(lines)))))


def _is_one_document(path: Path, lines: Sequence[str]) -> bool:
    """Whether a file is a single JSON value, rather than JSON lines."""
    first, last = lines[0], lines[-1]
    if first.startswith("["):
        return True
    if len(lines) == 1:
        return ".json" in path.suffixes
    return first.startswith("{") and not first.endswith("}") and last == "}"


def _read_document(path: Path, text: str) -> list[Row]:
    try:
        document = from_json(text)
    except ValueError as error:
        raise TercetError(f"{path} is not valid JSON: {_explain(error)}.") from None
    rows = _rows_of(document) if isinstance(document, dict) else document
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise TercetError(f"{path} should hold a list of objects, one for each task.")
    return rows


def _rows_of(document: dict[str, Any]) -> list[Any]:
    """The rows in a JSON object, in whichever of the usual layouts it has. Failing those, it is one row."""
    values = list(document.values())
    if not values:
        return [document]
    first = values[0]

    # {"data": [row, row]}, unless these are the messages or the tools of one row
    tables = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(tables) == 1 and not _is_part_of_a_row(tables[0][0]):
        return tables[0]

    # {"column": [cell, cell]}, as `datasets` writes it
    if not tables and all(isinstance(value, list) and len(value) == len(first) for value in values):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*values, strict=True)]

    if all(isinstance(value, dict) and value.keys() == first.keys() for value in values):
        # {"column": {"0": cell, "1": cell}}, as pandas writes it
        if all(key.isdigit() for key in first):
            return [{name: column[key] for name, column in document.items()} for key in first]
        # {"id": row, "other id": row}
        return values
    return [document]


def _is_part_of_a_row(item: dict[str, Any]) -> bool:
    """Whether an object is a message or a tool's schema."""
    return "role" in item or item.keys() >= {"from", "value"} or item.keys() == {"type", "function"}


def _explain(error: ValueError) -> str:
    """The JSON parser's error, in plainer words where it needs them."""
    message = str(error)
    if "recursion" in message:
        return "it is nested too deeply"
    if "surrogate" in message or "hex escape" in message:
        return "it holds half of a \\u surrogate pair"
    return message


def _columns(rows: Iterable[Row]) -> dict[str, set[type]]:
    """Each column that any row has, with the types of its values."""
    # Most rows have the same names and types, so each such layout is looked at once.
    layouts = dict.fromkeys((tuple(row), tuple(map(type, row.values()))) for row in rows)
    columns: dict[str, set[type]] = {}
    for names, types in layouts:
        for name, value_type in zip(names, types, strict=True):
            columns.setdefault(name, set()).add(value_type)
    return columns


def read_arrow(path: Path, what: str) -> Shard:
    """Read a Parquet, Arrow or Feather file. `what` names it in errors."""
    import pyarrow.parquet

    from tercet.data.digests import table_digest
    from tercet.data.padding import restored_columns

    try:
        if path.suffix.lower() == ".parquet":
            table = pyarrow.parquet.ParquetFile(path).read(use_threads=False)
        else:
            file = pyarrow.memory_map(str(path))
            is_feather = file.read_at(len(_FEATHER_MARK), 0) == _FEATHER_MARK  # `datasets` writes a stream instead
            open_table = pyarrow.ipc.open_file if is_feather else pyarrow.ipc.open_stream
            table = open_table(file, options=pyarrow.ipc.IpcReadOptions(use_threads=False)).read_all()
        fingerprint = table_digest(table.to_batches(_HASHED_ROWS))
    except (OSError, pyarrow.ArrowException) as error:
        raise TercetError(f"{what} {path} cannot be read: {first_line(error)}") from None

    def stored(index: int) -> Row:
        return dict(table.slice(index, 1).to_pylist()[0])

    def row(index: int) -> Row:
        columns = stored(index)
        return columns | restored_columns(columns, table.schema)

    return _indexed(str(path), table.num_rows, stored, row, fingerprint)


def read_dataset(name: str, subset: str | None, split: str, key: str) -> Shard:
    """Read one split of a Hugging Face data set, from the Hub or a folder. `key` is "tasks" or "eval"."""
    import datasets

    datasets.disable_progress_bars()
    try:
        if any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            saved = datasets.load_from_disk(name)
            rows = saved[split] if isinstance(saved, dict) else saved
        else:
            rows = datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # from any of the Hub, the network and a dozen readers
        one_line = " ".join(str(error).split())[:_MAX_CAUSE_CHARS]
        problem = f"it has no split {error}" if isinstance(error, KeyError) else one_line
        raise TercetError(f"{key}.dataset: '{name}' cannot be loaded: {problem}") from None
    return _shard_of_dataset(name, rows)


def _shard_of_dataset(name: str, rows: Any) -> Shard:
    from tercet.data.digests import table_digest
    from tercet.data.padding import holds_files, restored_columns

    schema, tables = rows.data.schema, rows.with_format("arrow")
    # Decoding an image or a sound takes packages that may be missing, so those stay as they are stored.
    files = [column.name for column in schema if holds_files(column.type)]
    if files:
        rows = rows.with_format(columns=[column for column in rows.column_names if column not in files])

    def with_files(index: int, raw: Row) -> Row:
        return dict(rows[index]) | {column: raw[column] for column in files}

    def stored(index: int) -> Row:
        return with_files(index, tables[index].select(files).to_pylist()[0] if files else {})

    def row(index: int) -> Row:
        raw = tables[index].to_pylist()[0]
        return with_files(index, raw) | restored_columns(raw, schema)

    batches = (batch for table in tables.iter(_HASHED_ROWS) for batch in table.to_batches())
    return _indexed(name, len(rows), stored, row, table_digest(batches))


def read_reasoning_gym(name: str, settings: dict[str, Any], key: str) -> Shard:
    """Rows from one of reasoning-gym's generators. `key` is "tasks" or "eval"."""
    try:
        import reasoning_gym

        rows = reasoning_gym.create_dataset(name, **settings)
    except ImportError:
        raise TercetError(f"{key}.reasoning_gym needs Tercet's `reasoning-gym` extra.") from None
    except (ValueError, TypeError, AssertionError) as error:
        raise TercetError(f"{key}.reasoning_gym: {first_line(error)}") from None
    fingerprint = xxhash.xxh3_128_hexdigest(json.dumps([name, settings], sort_keys=True).encode())
    return Shard(len(rows), lambda index: dict(rows[index]), lambda index: f"{name}, row {index + 1}", fingerprint)


def _indexed(name: str, size: int, stored: Callable[[int], Row], row: Callable[[int], Row], fingerprint: str) -> Shard:
    """A shard over a library's table. `stored` gives a row as the library does, and `row` as it is handed on."""

    def of_sampled_rows() -> str:
        spread = [stored(index) for index in range(0, size, max(1, size // _SAMPLED_ROWS))]
        return xxhash.xxh3_128_hexdigest(json.dumps([size, spread], default=str).encode())

    return Shard(size, row, lambda index: f"{name}, row {index + 1}", fingerprint, former_fingerprint=of_sampled_rows)

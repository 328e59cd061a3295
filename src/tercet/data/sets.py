"""One source of tasks, whatever it is stored as."""

import bisect
import glob
import itertools
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash

from tercet.config.data import Source
from tercet.data import row_images, shards
from tercet.data.delimited import read_delimited
from tercet.data.layouts import CONVERSATION_COLUMNS
from tercet.data.rows import ANSWER_COLUMNS, Row, lookup
from tercet.data.shards import Shard
from tercet.data.templates import TextTemplate
from tercet.errors import TercetError

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow", ".feather")
_NOT_DATA = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SPLIT_NAME = re.compile(r"(?i)(?<![a-z])(train|test|valid(?:ation)?|val|dev|eval)(?![a-z])")
_MAX_DIGITS = 20  # of a number in a file's name
_GYM_SIZES = {"tasks": 10_000, "eval": 200}
_GYM_HELD_OUT_SEED = 1 << 40  # its rows are seeded with consecutive numbers


class TaskSet:
    """The rows of one source, by index, over all of its files."""

    def __init__(self, source: Source, key: str) -> None:
        """Open a source. `key` is its section of the config: "tasks" or "eval"."""
        self.source = source
        self._shards = _open(source, key)
        self._starts = [0, *itertools.accumulate(shard.size for shard in self._shards)]
        self._row_count = self._starts[-1]
        if not self._row_count:
            raise TercetError(f"{source.origin} ({key}.path) holds no tasks.")

        types: dict[str, set[type]] = {}
        for shard in self._shards:
            for name, seen in shard.columns.items():
                types.setdefault(name, set()).update(seen)
        self._empty_row = dict.fromkeys(types)
        self._mixed_columns = [name for name, seen in types.items() if str in seen and seen & {int, float}]
        self.fingerprint = _combined([shard.fingerprint for shard in self._shards])

    def __len__(self) -> int:
        return min(self._row_count, self.source.limit or self._row_count)

    def former_fingerprint(self) -> str:
        """The fingerprint that earlier releases recorded. For a table, it was of a sample of the rows."""
        return _combined(
            [shard.former_fingerprint() if shard.former_fingerprint else shard.fingerprint for shard in self._shards]
        )

    def row(self, index: int) -> Row:
        """One row. A column that only other rows have is None, and one that is text in any row is text in all."""
        shard, place = self._find(index)
        row = self._empty_row | shard.row(place)
        for name in self._mixed_columns:
            if type(row[name]) in (int, float):
                row[name] = str(row[name])
        return row

    def packed_row(self, index: int) -> row_images.PackedRow:
        """One row as it travels, with the files of its images beside it."""
        return row_images.packed(self.row(index), self._find(index)[0].folder, self._worded_columns)

    def id(self, index: int) -> int | str:
        """A task's id: its `id` column, or else its index."""
        given: Any = lookup(self.row(index), "id")
        if given in (None, ""):
            return index
        if type(given) is int and abs(given) < 1 << 63:  # what a 64-bit integer holds
            return given
        return str(given)

    def locate(self, index: int) -> str:
        """Where a row is, such as its file and line, for messages."""
        shard, place = self._find(index)
        return shard.locate(place)

    @cached_property
    def _worded_columns(self) -> set[str]:
        return TextTemplate(self.source.template, "tasks.template").columns if self.source.template else set()

    def _find(self, index: int) -> tuple[Shard, int]:
        """The shard that has a row, and the row's index in it."""
        number = bisect.bisect_right(self._starts, index) - 1
        return self._shards[number], index - self._starts[number]


def _combined(fingerprints: list[str]) -> str:
    return xxhash.xxh3_128_hexdigest(" ".join(fingerprints).encode())


def _open(source: Source, key: str) -> list[Shard]:
    split = source.split or ("test" if key == "eval" else "train")
    if source.dataset:
        shard = shards.read_dataset(source.dataset, source.subset, split, key)
        return [replace(shard, folder=Path(source.dataset)) if Path(source.dataset).is_dir() else shard]
    if source.reasoning_gym:
        defaults: dict[str, Any] = {"size": _GYM_SIZES[key], "seed": _GYM_HELD_OUT_SEED if key == "eval" else 0}
        return [shards.read_reasoning_gym(source.reasoning_gym, defaults | source.args, key)]
    assert source.path
    what = f"The task file ({key}.path)"
    return [replace(_read(path, what, source), folder=path.parent) for path in _files(source.path, split, key)]


def _files(path: Path, split: str, key: str) -> list[Path]:
    """The files that a path stands for, in natural order. It may be a file, a folder or a glob."""
    # Only the end is a pattern, so that brackets in the project's own path are not.
    is_pattern = glob.has_magic(path.name + path.parent.name + path.parent.parent.name)
    if path.is_dir():
        files = _files_in_folder(path, split, key)
    elif is_pattern and not path.exists():
        files = _files_matching(path)
    else:
        return [path]
    if not files:
        raise TercetError(f"{key}.path: {path} has no files of tasks ({', '.join(_SUFFIXES)}).")
    return sorted(files, key=_natural_order)


def _files_in_folder(folder: Path, split: str, key: str) -> list[Path]:
    """A folder's data files. If their names tell of several splits, only one's, so that no test data is trained on."""
    splits_by_file: dict[Path, set[str]] = {}
    for file in folder.rglob("*"):
        relative = file.relative_to(folder)
        if _is_data(relative) and file.is_file():
            splits_by_file[file] = {name.lower() for name in _SPLIT_NAME.findall(str(relative))}
    # Beside files of another format, a Feather file is most likely a copy of them.
    others = {file: splits for file, splits in splits_by_file.items() if _suffix(file) != ".feather"}
    splits_by_file = others or splits_by_file
    all_splits = {name for splits in splits_by_file.values() for name in splits}
    if len(all_splits) <= 1:
        return list(splits_by_file)
    files = [file for file, splits in splits_by_file.items() if splits == {split.lower()}]
    if not files:
        raise TercetError(f"{folder} has the splits {', '.join(sorted(all_splits))}. Name one in `{key}.split`.")
    return files


def _files_matching(pattern: Path) -> list[Path]:
    root = next(parent for parent in pattern.parents if parent.is_dir())
    matches = root.glob(str(pattern.relative_to(root)))
    return [file for file in matches if file.is_file() and not file.name.startswith(".")]


def _natural_order(file: Path) -> list[str]:
    """A sort key that puts train-2 before train-10."""
    return [part.zfill(_MAX_DIGITS) for part in re.split(r"(\d+)", str(file))]


def _is_data(path: Path) -> bool:
    """Whether a file in a folder holds rows. Hidden files do not, nor do the notes and caches of `datasets`."""
    is_hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    is_bookkeeping = path.name in _NOT_DATA or path.name.startswith("cache-")
    return _suffix(path) in _SUFFIXES and not is_hidden and not is_bookkeeping


def _suffix(path: Path) -> str:
    """The suffix that tells a file's format, in lower case and without any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path, what: str, source: Source) -> Shard:
    match _suffix(path):
        case ".parquet" | ".arrow" | ".feather" if path.is_file():
            return shards.read_arrow(path, what)
        case ".csv" | ".tsv":
            in_template = re.findall(r"{{\s*(\w+)", source.template or "")
            expected = [source.prompt or "prompt", source.answer or "answer", *ANSWER_COLUMNS, *in_template]
            return read_delimited(path, what, [*expected, *CONVERSATION_COLUMNS])
        case ".xlsx" | ".xls" | ".ods":
            raise TercetError(f"{what} {path} is a spreadsheet. Save it as CSV UTF-8.")
    return shards.read_json(path, what)

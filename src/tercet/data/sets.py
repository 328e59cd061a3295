"""One source of tasks, whatever it is stored as."""

import bisect
import glob
import itertools
import re
from pathlib import Path
from typing import Any

import xxhash

from tercet.config.data import Source
from tercet.data import shards
from tercet.data.delimited import read_delimited
from tercet.data.shards import Row, Shard
from tercet.data.tasks import ANSWER_COLUMNS, lookup
from tercet.errors import TercetError

_KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow")
_NOT_DATA = ("state.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_SPLIT_NAME = re.compile(r"(?i)(?<![a-z])(train|test|valid(?:ation)?|val|dev|eval)(?![a-z])")
_GYM_SIZES = {"tasks": 10_000, "eval": 200}
_GYM_HELD_OUT_SEED = 1 << 40  # its rows are seeded with consecutive numbers


class TaskSet:
    def __init__(self, source: Source, key: str) -> None:
        """`key` is "tasks" or "eval"."""
        self.source, self._shards = source, _open(source, key)
        self._starts = [0, *itertools.accumulate(shard.size for shard in self._shards)]
        if not self._starts[-1]:
            raise TercetError(f"{source.origin} ({key}.path) holds no tasks.")
        kinds: dict[str, set[type]] = {}
        for name, seen in (pair for shard in self._shards for pair in shard.columns.items()):
            kinds.setdefault(name, set()).update(seen)
        self._columns = dict.fromkeys(kinds)
        self._mixed = [name for name, seen in kinds.items() if str in seen and seen & {int, float}]
        self.fingerprint = xxhash.xxh3_128_hexdigest(" ".join(shard.fingerprint for shard in self._shards).encode())

    def __len__(self) -> int:
        return min(self._starts[-1], self.source.limit or self._starts[-1])

    def row(self, index: int) -> Row:
        """A column that only other rows have is None. One that is text in any row is text in all."""
        shard, place = self._find(index)
        row = self._columns | shard.row(place)
        return row | {name: str(row[name]) for name in self._mixed if type(row[name]) in (int, float)}

    def id(self, index: int) -> int | str:
        given: Any = lookup(self.row(index), "id")
        if given in (None, ""):
            return index
        return given if type(given) is int and abs(given) < 1 << 63 else str(given)

    def locate(self, index: int) -> str:
        shard, place = self._find(index)
        return shard.locate(place)

    def _find(self, index: int) -> tuple[Shard, int]:
        number = bisect.bisect_right(self._starts, index) - 1
        return self._shards[number], index - self._starts[number]


def _open(source: Source, key: str) -> list[Shard]:
    split = source.split or ("test" if key == "eval" else "train")
    if source.dataset:
        return [shards.read_dataset(source.dataset, source.subset, split, key)]
    if source.reasoning_gym:
        defaults: dict[str, Any] = {"size": _GYM_SIZES[key], "seed": _GYM_HELD_OUT_SEED if key == "eval" else 0}
        return [shards.read_reasoning_gym(source.reasoning_gym, defaults | source.args, key)]
    assert source.path
    return [_read(path, f"The task file ({key}.path)", source) for path in _files(source.path, split, key)]


def _files(path: Path, split: str, key: str) -> list[Path]:
    if path.is_dir():
        found = [each for each in path.rglob("*") if _is_data(each.relative_to(path)) and each.is_file()]
        splits = {each: [name.lower() for name in _SPLIT_NAME.findall(str(each.relative_to(path)))] for each in found}
        names = {name for each in splits.values() for name in each}  # so that the test split is never trained on
        if len(names) > 1 and not (found := [each for each in found if set(splits[each]) == {split.lower()}]):
            raise TercetError(f"{path} has the splits {', '.join(sorted(names))}. Name one in `{key}.split`.")
    elif not path.exists() and glob.has_magic(path.name + path.parent.name + path.parent.parent.name):
        # Only the end is a pattern, so that brackets in the project's own path are not.
        root = next(parent for parent in path.parents if parent.is_dir())
        found = [each for each in root.glob(str(path.relative_to(root))) if each.is_file() and each.name[0] != "."]
    else:
        return [path]
    if not found:
        raise TercetError(f"{key}.path: {path} has no files of tasks ({', '.join(_KINDS)}).")
    return sorted(found, key=lambda each: [part.zfill(20) for part in re.split(r"(\d+)", str(each))])


def _is_data(path: Path) -> bool:
    hidden = any(part.startswith((".", "_", "~$")) for part in path.parts)
    return _kind(path) in _KINDS and path.name not in _NOT_DATA and not hidden and not path.name.startswith("cache-")


def _kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read(path: Path, what: str, source: Source) -> Shard:
    match _kind(path):
        case ".parquet" | ".arrow" if path.is_file():
            return shards.read_arrow(path, what)
        case ".csv" | ".tsv":
            in_template = re.findall(r"{{\s*(\w+)", source.template or "")
            return read_delimited(
                path, what, [source.prompt or "prompt", source.answer or "answer", *ANSWER_COLUMNS, *in_template]
            )
        case ".xlsx" | ".xls" | ".ods":
            raise TercetError(f"{what} {path} is a spreadsheet. Save it as CSV UTF-8.")
    return shards.read_json(path, what)

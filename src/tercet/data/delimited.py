"""CSV and TSV as spreadsheets save them. Every value is text, so that 007 stays 007."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash

from tercet.data.shards import MAX_FILE_BYTES, MAX_ROW_CHARS, Row, Shard
from tercet.errors import TercetError
from tercet.textfiles import read_text

_DELIMITERS = ",;\t|"
_LOOKED_AT = 50

Record = tuple[int, list[str]]  # its first line, and its cells


def fold(name: str) -> str:
    """A column's name, apart from its case and how its words are joined."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def read_delimited(path: Path, what: str, expected: Collection[str]) -> Shard:
    """`expected` are columns by which the header can be told from a title."""
    text = re.sub(r"(?i)\A\"?sep=.\"?(?=\n)", "", read_text(path, what=what, max_bytes=MAX_FILE_BYTES))
    csv.field_size_limit(MAX_ROW_CHARS)
    wanted = {fold(name) for name in expected}
    _, delimiter, header_line = max(
        (_find_header(path, text, each, wanted) for each in _DELIMITERS), key=lambda found: found[0]
    )
    records = [record for record in _records(path, text, delimiter) if record[0] >= header_line]
    names = [name.strip() for name in records.pop(0)[1]] if records else []
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise TercetError(f"{path}, line {header_line}: two columns are called '{twice[0]}'.")
    records = [record for record in records if [cell.strip() for cell in record[1]] != names]  # files joined end to end
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)
    for line, cells in records:
        if len(cells) < width or "".join(cells[width:]).strip():
            problem = f"it has {len(cells)} values for the {width} columns in line {header_line}"
            raise TercetError(f"{path}, line {line}: {problem}. A value that holds {delimiter!r} needs double quotes.")

    def row(index: int) -> Row:
        return {name: cell.strip() for name, cell in zip(names, records[index][1], strict=False) if name}

    fingerprint = xxhash.xxh3_128_hexdigest(text.encode())
    return Shard(len(records), row, lambda index: f"{path}, line {records[index][0]}", fingerprint)


def _records(path: Path, text: str, delimiter: str) -> Iterator[Record]:
    """Those that are not blank. Tabs are rarely quoted, so a quote in such a file is most likely part of its text."""
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quote(text) else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TercetError(f"{path}, line {line}: its quotes do not match ({error}).") from None


def _has_bare_quote(text: str) -> bool:
    return bool(re.search(r'(?m)(^|\t)"([^"\t\n]|"")+"[^"\t\n]', text))


def _find_header(path: Path, text: str, delimiter: str, wanted: set[str]) -> tuple[tuple[int, ...], str, int]:
    """How well this delimiter fits, the delimiter, and the header's line with it."""
    first: list[Record] = []
    with suppress(TercetError):
        first.extend(itertools.islice(_records(path, text[: 1 << 20], delimiter), _LOOKED_AT))
    if not first:
        return (0,), delimiter, 1
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in first]
    usual = max(Counter(filled).items(), key=lambda pair: pair[::-1])[0]
    named = [sum(fold(cell) in wanted for cell in cells) for _, cells in first]
    if any(named):
        place = max(range(len(first)), key=lambda each: (named[each], filled[each] >= usual, -each))
    else:
        place = next(each for each, count in enumerate(filled) if count >= usual)
    agreeing = sum(len(cells) == len(first[place][1]) for _, cells in first[place:]) if filled[place] > 1 else 0
    return (named[place], agreeing, filled[place]), delimiter, first[place][0]

"""CSV and TSV as spreadsheets save them. Every value is text, so that 007 stays 007."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from tercet.data.rows import Row, fold
from tercet.data.shards import MAX_FILE_BYTES, MAX_ROW_CHARS, Shard
from tercet.errors import TercetError
from tercet.textfiles import read_text

_DELIMITERS = ",;\t|"
# The header is looked for in this much of the file's start.
_HEAD_RECORDS = 50
_HEAD_CHARS = 1 << 20
_EXCEL_HINT = re.compile(r"(?i)\A\"?sep=.\"?(?=\n)")  # a first line such as sep=;
_BARE_QUOTE = re.compile(r'(?m)(^|\t)"([^"\t\n]|"")+"[^"\t\n]')  # a cell that goes on after its closing quote

_CsvRecord = tuple[int, list[str]]  # the number of its first line, and its cells


class _Header(NamedTuple):
    """Where the header would be, if the file had a certain delimiter."""

    delimiter: str
    line: int
    fit: tuple[int, ...]  # the delimiter with the greatest is taken


def read_delimited(path: Path, what: str, expected: Collection[str]) -> Shard:
    """Read a CSV or TSV file, whose delimiter and header are found from its content.

    `what` names the file in errors. `expected` are columns by which the header can be told from a title.
    """
    text = _EXCEL_HINT.sub("", read_text(path, what=what, max_bytes=MAX_FILE_BYTES))
    csv.field_size_limit(MAX_ROW_CHARS)
    wanted = {fold(name) for name in expected}
    candidates = [_find_header(path, text, delimiter, wanted) for delimiter in _DELIMITERS]
    header = max(candidates, key=lambda candidate: candidate.fit)

    records = [(line, cells) for line, cells in _records(path, text, header.delimiter) if line >= header.line]
    names = _stripped(records[0][1]) if records else []
    # This drops the header, and its repeats in files that were joined end to end.
    records = [(line, cells) for line, cells in records if _stripped(cells) != names]
    _check_columns(path, header, names, records)

    def row(index: int) -> Row:
        _, cells = records[index]
        return {name: cell.strip() for name, cell in zip(names, cells, strict=False) if name}

    def locate(index: int) -> str:
        line, _ = records[index]
        return f"{path}, line {line}"

    return Shard(len(records), row, locate, fingerprint=xxhash.xxh3_128_hexdigest(text.encode()))


def _stripped(cells: list[str]) -> list[str]:
    return [cell.strip() for cell in cells]


def _check_columns(path: Path, header: _Header, names: list[str], records: list[_CsvRecord]) -> None:
    """Refuse a name that is used twice, and a record with more or fewer values than there are columns."""
    repeated = [name for name, count in Counter(names).items() if name and count > 1]
    if repeated:
        raise TercetError(f"{path}, line {header.line}: two columns are called '{repeated[0]}'.")
    width = max((place + 1 for place, name in enumerate(names) if name), default=0)
    for line, cells in records:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise TercetError(
                f"{path}, line {line}: it has {len(cells)} values for the {width} columns in line {header.line}. "
                f"A value that holds {header.delimiter!r} needs double quotes."
            )


def _records(path: Path, text: str, delimiter: str) -> Iterator[_CsvRecord]:
    """The records that are not blank."""
    # A TSV file rarely quotes its cells, so a stray quote in one is most likely part of the text.
    quotes_are_text = delimiter == "\t" and _BARE_QUOTE.search(text)
    quoting: Any = csv.QUOTE_NONE if quotes_are_text else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True, quoting=quoting)
    line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise TercetError(f"{path}, line {line}: its quotes do not match ({error}).") from None


def _find_header(path: Path, text: str, delimiter: str, wanted: set[str]) -> _Header:
    """Find the header under one delimiter: the record with the most `wanted` names, or else the first full one."""
    head: list[_CsvRecord] = []
    with suppress(TercetError):  # a wrong delimiter or the cut can break a quote, and the records before it still count
        head.extend(itertools.islice(_records(path, text[:_HEAD_CHARS], delimiter), _HEAD_RECORDS))
    if not head:
        return _Header(delimiter, line=1, fit=(0,))

    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in head]
    named = [sum(fold(cell) in wanted for cell in cells) for _, cells in head]
    usually_filled = max(filled, key=lambda count: (filled.count(count), count))
    # Of records that rank the same, `max` takes the first.
    place = max(range(len(head)), key=lambda index: (named[index], filled[index] >= usually_filled))

    line, header_cells = head[place]
    equally_wide = 0
    if filled[place] > 1:  # a wrong delimiter makes every record one cell wide, which proves nothing
        equally_wide = sum(len(cells) == len(header_cells) for _, cells in head[place:])
    return _Header(delimiter, line, fit=(named[place], equally_wide, filled[place]))

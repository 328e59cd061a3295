"""A table's fingerprint is of all its values, and of nothing else."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from tercet.config.data import Source
from tercet.data.digests import table_digest
from tercet.data.sets import TaskSet

ROWS = [{"prompt": f"q{n}", "tags": [{"n": n, "note": None if n % 3 else "x"}] * (n % 4)} for n in range(2500)]


def of_file(path):
    return TaskSet(Source(path=path), "tasks").fingerprint


def of_data_set(path, rows, features=None):
    import datasets

    datasets.Dataset.from_list(rows, features).save_to_disk(path)
    return TaskSet(Source(dataset=str(path)), "tasks").fingerprint


def test_every_row_counts_and_the_way_of_storing_does_not(tmp_path):
    table = pa.Table.from_pylist(ROWS)
    pq.write_table(table, tmp_path / "a.parquet")
    pq.write_table(table.replace_schema_metadata({"by": "me"}), tmp_path / "b.parquet", 7, compression="gzip")
    pyarrow.feather.write_feather(table, tmp_path / "c.arrow", chunksize=333)
    same = {of_file(tmp_path / name) for name in ("a.parquet", "b.parquet", "c.arrow")}
    assert same == {of_data_set(tmp_path / "same", ROWS)}

    edited = [*ROWS[:2001], ROWS[2001] | {"tags": [{"n": 0, "note": None}]}, *ROWS[2002:]]
    pq.write_table(pa.Table.from_pylist(edited), tmp_path / "a.parquet")
    assert {of_file(tmp_path / "a.parquet"), of_data_set(tmp_path / "edited", edited)}.isdisjoint(same)


def test_an_image_counts_by_its_bytes(tmp_path):
    import datasets

    features = datasets.Features(prompt=datasets.Value("string"), picture=datasets.Image())
    first, again, other = (
        of_data_set(tmp_path / name, [{"prompt": "q", "picture": {"bytes": pixels, "path": None}}], features)
        for name, pixels in (("first", b"one"), ("again", b"one"), ("other", b"two"))
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("kind", "one", "other"),
    [
        (pa.string(), ["ab", "c"], ["a", "bc"]),
        (pa.string_view(), ["", None], [None, ""]),
        (pa.binary(2), [b"ab", None], [b"ac", None]),
        (pa.json_(), ["1", "2"], ["1", "3"]),
        (pa.dictionary(pa.int8(), pa.string()), ["a", "b"], ["b", "a"]),
        (pa.bool_(), [True, None], [False, None]),
        (pa.uint64(), [2**64 - 1, 0], [2**64 - 2, 0]),
        (pa.float16(), [1.0, None], [1.5, None]),
        (pa.decimal128(5, 2), [decimal.Decimal("1.10"), None], [decimal.Decimal("1.11"), None]),
        (pa.date32(), [datetime.date(2020, 1, 1), None], [datetime.date(2020, 1, 2), None]),
        (pa.timestamp("ns", "UTC"), [1, None], [2, None]),
        (pa.time64("ns"), [1, None], [2, None]),
        (pa.list_(pa.int32()), [[1, 2], [3]], [[1], [2, 3]]),
        (pa.large_list(pa.null()), [[None], None], [[], None]),
        (pa.list_(pa.int8(), 1), [None, [1]], [None, [2]]),
        (pa.list_view(pa.int8()), [[1], [2]], [[1], [3]]),
        (pa.map_(pa.string(), pa.int8()), [{"a": 1}, {"b": 1}], [{"a": 1}, {"c": 1}]),
        (pa.struct({"a": pa.int8()}), [{"a": 1}, None], [{"a": 1}, {"a": None}]),
        (pa.struct({"a": pa.list_(pa.string())}), [None, {"a": ["x"]}], [None, {"a": ["y"]}]),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_values_of_every_type_count_wherever_batches_end(kind, one, other):
    def digest(values, rows_a_batch):
        return table_digest(pa.table({"column": pa.array(values, kind)}).to_batches(rows_a_batch))

    assert digest(one, 1) == digest(one, 2) != digest(other, 2)

"""A digest of every value in an Arrow table, whatever its chunks, compression and metadata."""

from collections import defaultdict
from collections.abc import Iterable

import pyarrow
import pyarrow.compute
import xxhash
from pyarrow import types

# Each stream is named by its column and the fields within it, and then by what it holds.
_Name = tuple[str, ...]
_Streams = defaultdict[_Name, xxhash.xxh3_128]

_LISTS = (
    pyarrow.ListArray,
    pyarrow.LargeListArray,
    pyarrow.FixedSizeListArray,
    pyarrow.ListViewArray,
    pyarrow.LargeListViewArray,
)
_TEXTS_AND_BYTES = (
    pyarrow.string(),
    pyarrow.large_string(),
    pyarrow.string_view(),
    pyarrow.binary(),
    pyarrow.binary_view(),
)


def table_digest(batches: Iterable[pyarrow.RecordBatch]) -> str:
    """Hash a table, batch by batch.

    Each column is taken apart into flat streams, such as its nulls, its lengths and its bytes. Each stream has a hash
    of its own, so it does not matter where one batch ends and the next begins.
    """
    streams: _Streams = defaultdict(xxhash.xxh3_128)
    for batch in batches:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            _add(streams, (name,), column)
    digests = sorted((name, stream.hexdigest()) for name, stream in streams.items())
    return xxhash.xxh3_128_hexdigest(ascii(digests).encode())


def _add(streams: _Streams, name: _Name, values: pyarrow.Array) -> None:
    values = _plain(values)
    kind = values.type
    streams[*name, "nulls"].update(values.is_null().to_numpy(zero_copy_only=False).tobytes())
    if types.is_struct(kind):
        for field, children in zip(kind, values.flatten(), strict=True):
            _add(streams, (*name, "field", field.name), children)
    elif isinstance(values, _LISTS):
        _add_numbers(streams, (*name, "lengths"), pyarrow.compute.list_value_length(values))
        _add(streams, (*name, "items"), values.flatten())
    elif types.is_large_binary(kind):
        present = values.drop_null()
        _add_numbers(streams, (*name, "lengths"), pyarrow.compute.binary_length(present))
        streams[*name, "bytes"].update(b"".join(present.to_pylist()))
    elif types.is_signed_integer(kind) or types.is_floating(kind):
        _add_numbers(streams, name, values)
    elif types.is_temporal(kind) and not types.is_interval(kind):  # as ticks, since Python has no nanoseconds
        _add_numbers(streams, (*name, str(kind)), values.view(f"int{kind.bit_width}"))
    else:  # the rarer types, such as decimals
        texts = [f"{value}\n" for value in values.to_pylist() if value is not None]
        streams[*name, "text"].update("".join(texts).encode())


def _add_numbers(streams: _Streams, name: _Name, values: pyarrow.Array) -> None:
    """Add the numbers that are not null, at a width that does not depend on how they are stored."""
    widest = "float64" if types.is_floating(values.type) else "int64"
    streams[*name, widest].update(values.drop_null().to_numpy().astype(widest).tobytes())


def _plain(values: pyarrow.Array) -> pyarrow.Array:
    """The same values, in one chosen type where Arrow has several ways to store them."""
    kind = values.type
    if isinstance(values, pyarrow.ExtensionArray):
        return _plain(values.storage)
    if types.is_dictionary(kind):
        return _plain(values.dictionary_decode())
    if types.is_map(kind):
        return values.cast(pyarrow.list_(pyarrow.struct([kind.key_field, kind.item_field])))
    if kind in _TEXTS_AND_BYTES:
        return values.cast(pyarrow.large_binary())
    return values

"""A hash of each row of a Parquet file, which identifies the row in any other file.

It depends on the columns' names and values. It does not depend on their order, on the width of
their types or on columns that are null, since rewriting a table changes those. Hashes are stored,
so they can never change.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import xxhash

from clickmill.core.hashing import scramble
from clickmill.data.files.partitions import partition_values
from clickmill.data.files.unpacking import explain_damage

_BATCH_ROWS = 2**13


def hashed_batches(path: str, name: str) -> Iterator[tuple[pa.RecordBatch, np.ndarray]]:
    """A local file's rows without the partition columns in its name, and their hashes as uint64."""
    with (
        explain_damage(name, "Parquet", pa.ArrowException),
        pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**18) as file,
    ):
        partitions = partition_values(name)
        names = [column for column in file.schema_arrow.names if column not in partitions]
        for batch in file.iter_batches(_BATCH_ROWS, columns=names):
            yield batch, hash_values(batch.to_struct_array())


def hash_values(values: pa.Array) -> np.ndarray:
    """A uint64 hash of each value. A null's is 0, so that it adds nothing to a row's hash."""
    kind = values.type
    if isinstance(values, pa.ExtensionArray):
        return hash_values(values.storage)
    if pa.types.is_dictionary(kind):
        return hash_values(values.dictionary_decode())
    if values.null_count == len(values):
        return np.zeros(len(values), np.uint64)
    if pa.types.is_struct(kind):
        hashes = np.ones(len(values), np.uint64)
        for field, column in zip(kind, values.flatten(), strict=True):
            own = hash_values(column)
            hashes += scramble(own, field.name.lower()) * (own != 0)
    elif pa.types.is_nested(kind):
        hashes = _of_lists(values)
    else:
        hashes = scramble(_bits(values), "value")
    return hashes * values.is_valid().to_numpy(zero_copy_only=False)


def _of_lists(lists: pa.Array) -> np.ndarray:
    if pa.types.is_map(lists.type):
        lists = lists.cast(pa.list_(pa.struct([lists.type.key_field, lists.type.item_field])))
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy().astype(np.int64)
    ends = np.cumsum(lengths)
    places = np.arange(ends[-1]) - np.repeat(ends - lengths, lengths)
    items = scramble(hash_values(lists.flatten()) + scramble(places, "place"), "item")
    sums = np.concatenate([np.zeros(1, np.uint64), np.cumsum(items)])
    return sums[ends] - sums[ends - lengths] + np.uint64(1)


def _bits(values: pa.Array) -> np.ndarray:
    kind = values.type
    if pa.types.is_timestamp(kind):
        values = values.cast(pa.timestamp("us", kind.tz), safe=False)
    if pa.types.is_floating(kind):
        numbers = values.cast(pa.float64()).to_numpy(zero_copy_only=False)
        return np.where(numbers == numbers, numbers, np.nan).view(np.uint64)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_timestamp(kind):
        return values.cast(pa.int64(), safe=False).fill_null(0).to_numpy().view(np.uint64)
    if pa.types.is_decimal(kind) or pa.types.is_temporal(kind):
        values = values.cast(pa.large_string())
    encoded = values.cast(pa.large_binary()).fill_null(b"").dictionary_encode()
    distinct = np.array([*map(xxhash.xxh3_64_intdigest, encoded.dictionary.to_pylist())], np.uint64)
    return distinct[encoded.indices.to_numpy()]

"""The newest values of joined or derived features by key, for an export to carry."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class Lookup:
    """A table with one row for each key. Its values have the types that shards hold."""

    #: Its name in messages and metrics.
    name: str
    #: Columns of ids, which a caller sends or an earlier lookup gives.
    keys: tuple[str, ...]
    #: The model's features that it gives, and the keys of later lookups.
    columns: tuple[str, ...]
    #: Reads its keys and columns by those names, in any order of rows. No key is missing.
    batches: Callable[[], Iterator[pa.RecordBatch]]
    #: One row of the columns: what training gave an event whose key is unknown or missing.
    unmatched: pa.RecordBatch
    #: If it goes by time: it holds what had happened before this time, in microseconds.
    until: int | None = None

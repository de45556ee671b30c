"""Binary files as batches of Arrow columns: Parquet, Arrow, and TorchRec's NumPy files."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.data.files.listing import MULTI_HOT, members
from clickmill.data.files.unpacking import explain_damage
from clickmill.schema.columns import CRITEO

#: A piece ends at whichever it reaches first. Its bytes are those in memory, not in the file.
PIECE_ROWS, PIECE_BYTES = 2**16, 2**26
#: Converting lists takes this many times the memory of other values.
_LIST_WEIGHT = 4
#: Parquet tells only a column's total size. Where that could all lie in a few rows and would not
#: fit, so many rows are decoded at a time.
_CAREFUL_ROWS = 256
#: A multi-hot row is many times as large as any other.
_MOST_IDS_AT_ONCE = 2**21
_STREAM_START, _STREAM_END = b"\xff" * 4, b"\xff" * 4 + b"\0" * 4


@dataclass(frozen=True)
class Columnar:
    """An open Parquet or Arrow file."""

    names: list[str]
    #: Takes the names to read. Gives each batch with the share of the file read by then.
    batches: Callable[[Sequence[str]], Iterator[tuple[pa.RecordBatch, float]]]
    #: Spark's INT96 timestamps, which are in UTC though their type does not say so.
    instants: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Arrays:
    """The open NumPy files of one day."""

    #: The slots of each column of a multi-hot file; else empty.
    lists: dict[str, int]
    labelled: bool
    #: Each with the share of the rows read by its end.
    batches: Iterator[tuple[pa.RecordBatch, float]]


def kind_of(head: bytes) -> str | None:
    if head.startswith(b"PAR1\x15"):
        return "Parquet"
    return "Arrow" if head.startswith((b"ARROW1\0", _STREAM_START)) else None


@contextmanager
def open_columnar(
    kind: str, stream: IO[bytes], path: str, name: str, most_groups: int | None = None
) -> Iterator[Columnar]:
    """Packed content is first copied to a file, because both formats seek.

    ``most_groups`` is for a sample: it reads so many evenly spaced row groups of a Parquet file.
    """
    with ExitStack() as stack:
        if not stream.seekable():
            with storage.explain_full_disk(tempfile.gettempdir()):
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="clickmill-"))
                shutil.copyfileobj(stream, copy)
                copy.flush()
            path = copy.name
        file = stack.enter_context(pa.OSFile(path))
        with explain_damage(name, kind, pa.ArrowException):
            table = _parquet(file, most_groups) if kind == "Parquet" else _arrow(file)

        def batches(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
            with explain_damage(name, kind, pa.ArrowException):
                yield from table.batches(wanted)

        yield replace(table, batches=batches)


@contextmanager
def open_arrays(path: str) -> Iterator[Arrays]:
    with ExitStack() as stack:
        ids_file, dense_file, labels_file = (
            stack.enter_context(open(each, "rb")) for each in members(path)
        )
        dense = _matrix(dense_file.name, dense_file, len(CRITEO.dense), "f")
        labels = _matrix(labels_file.name, labels_file, 1, "iuf")
        if path.endswith(MULTI_HOT):
            with explain_damage(path, "NumPy", ValueError, KeyError):
                archive = stack.enter_context(zipfile.ZipFile(ids_file))
                inner = [archive.open(f"{n}.npy") for n in range(len(CRITEO.sparse))]
            ids = [_matrix(path, stack.enter_context(file), None, "iu") for file in inner]
            lists = {name: each.width for name, each in zip(CRITEO.sparse, ids, strict=True)}
        else:
            ids, lists = [_matrix(path, ids_file, len(CRITEO.sparse), "iu")], {}
        for other in (dense, *ids):
            if other.rows != labels.rows:
                raise UserError(
                    f"{other.name} has {other.rows:,} rows and {labels.name} has "
                    f"{labels.rows:,}. Give the files of one conversion."
                )
        # The converter gives Kaggle's unlabelled rows the label -1.
        filler = np.array(-1).astype(labels.dtype).tobytes()
        labelled = not labels_file.peek(len(filler)).startswith(filler)
        yield Arrays(lists, labelled, _batches(labels, dense, ids, bool(lists)))


def _parquet(file: pa.NativeFile, most_groups: int | None) -> Columnar:
    # Reading ahead would hold on to every row group.
    options = {"pre_buffer": False, "buffer_size": 2**18, "page_checksum_verification": True}
    parquet = pyarrow.parquet.ParquetFile(file, **options)
    metadata, leaves = parquet.metadata, [*parquet.schema]
    texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
    encoded = pyarrow.parquet.ParquetFile(file, metadata=metadata, read_dictionary=texts, **options)
    count = metadata.num_row_groups
    groups = (
        np.linspace(0, count - 1, min(count, most_groups or count)).round().astype(int).tolist()
    )
    rows = sum(metadata.row_group(group).num_rows for group in groups)

    def slices(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float, float]]:
        done, paths = 0, parquet.reader.column_paths
        used = [index for index, path in enumerate(paths) if path[0] in wanted]
        for group in groups:
            step = _rows_at_once(encoded, group, used)
            for batch in parquet.iter_batches(step, [group], [*wanted]):
                row_bytes = _row_bytes(batch := without_views(batch))
                # Pieces end where they would without row groups, so the same rows train alike.
                cut = PIECE_ROWS - done % PIECE_ROWS
                for part in filter(len, (batch[:cut], batch[cut:])):
                    done += part.num_rows
                    yield part, row_bytes * part.num_rows, done / rows

    instants = frozenset(leaf.path for leaf in leaves if leaf.physical_type == "INT96")
    return Columnar(parquet.schema_arrow.names, lambda wanted: _gathered(slices(wanted)), instants)


def _rows_at_once(encoded: pyarrow.parquet.ParquetFile, group: int, used: Sequence[int]) -> int:
    """How many rows of a row group fit in a piece once they are decoded."""
    chunks, most, total = encoded.metadata.row_group(group), PIECE_ROWS, 1
    for index in used:
        chunk, leaf = chunks.column(index), encoded.schema.column(index)
        stored, value_bytes = 0, max(leaf.length, 8)
        if leaf.physical_type == "BYTE_ARRAY":
            stored = chunk.total_uncompressed_size
            # A dictionary holds a long value once, however many rows repeat it.
            if chunk.has_dictionary_page and stored * chunk.num_values > PIECE_BYTES / len(used):
                value_bytes += _longest_in_dictionary(encoded, group, index)
        size = stored + value_bytes * chunk.num_values
        uneven = size if leaf.max_repetition_level else stored
        if uneven > 2 * PIECE_BYTES or "DELTA_BYTE_ARRAY" in chunk.encodings:
            most = min(most, _CAREFUL_ROWS)
        total += size * (_LIST_WEIGHT if leaf.max_repetition_level else 1)
    return max(min(most, PIECE_BYTES * chunks.num_rows // total), 1)


def _longest_in_dictionary(encoded: pyarrow.parquet.ParquetFile, group: int, index: int) -> int:
    """The first row that has a value comes with the whole dictionary."""
    for batch in encoded.reader.iter_batches(_CAREFUL_ROWS, [group], [index], use_threads=False):
        values = batch.column(0)
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        if not pa.types.is_dictionary(values.type) or len(values.dictionary):
            return _longest(values)
    return 0


def _longest(column: pa.Array) -> int:
    """The bytes of the longest value, if the column is a dictionary of text."""
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    if not (pa.types.is_dictionary(column.type) and column.type.value_type in texts):
        return 0
    return pc.max(pc.binary_length(column.dictionary)).as_py() or 0


def without_views(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Polars and Delta write text as views, from which Arrow cannot take rows."""

    def plain(kind: pa.DataType) -> pa.DataType:
        if pa.types.is_dictionary(kind):
            return pa.dictionary(kind.index_type, plain(kind.value_type))
        if pa.types.is_list(kind) or pa.types.is_large_list(kind):
            return pa.large_list(plain(kind.value_type))
        if pa.types.is_fixed_size_list(kind):
            return pa.list_(plain(kind.value_type), kind.list_size)
        if pa.types.is_struct(kind):
            return pa.struct([each.with_type(plain(each.type)) for each in kind])
        if pa.types.is_map(kind):
            return pa.map_(plain(kind.key_type), plain(kind.item_type))
        views = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
        return next((other for view, other in views.items() if kind == view), kind)

    if not any("_view" in str(kind) for kind in batch.schema.types):
        return batch
    return pa.record_batch([c.cast(plain(c.type)) for c in batch.columns], batch.schema.names)


def _row_bytes(batch: pa.RecordBatch) -> float:
    """What a row takes once its dictionaries are decoded, with lists at their weight."""
    size = 0.0
    for column in batch.columns:
        if _longest(column):
            lengths = pc.binary_length(column.dictionary).take(column.indices)
            size += (pc.sum(lengths).as_py() or 0) + 8 * len(column)
        else:
            weight = _LIST_WEIGHT if pa.types.is_nested(column.type) else 1
            size += column.get_total_buffer_size() * weight
    return size / max(batch.num_rows, 1)


def _gathered(
    slices: Iterable[tuple[pa.RecordBatch, float, float]],
) -> Iterator[tuple[pa.RecordBatch, float]]:
    """Pieces, from batches that come with their weight and the share read by their end."""
    held: list[pa.RecordBatch] = []
    rows, size = 0, 0.0
    for batch, weight, share in slices:
        held.append(batch)
        rows, size = rows + batch.num_rows, size + weight
        if rows >= PIECE_ROWS or size >= PIECE_BYTES * 0.9:
            piece, held, rows, size = pa.concat_batches(held) if held[1:] else batch, [], 0, 0.0
            yield piece, share
    if held:
        yield pa.concat_batches(held), 1.0


def _arrow(file: pa.NativeFile) -> Columnar:
    if file.read_at(4, 0) == _STREAM_START:
        # A stream that is cut between two batches would otherwise look whole.
        if file.size() < 8 or file.read_at(8, file.size() - 8) != _STREAM_END:
            raise pa.ArrowInvalid("it has no end mark")
        file.seek(0)
        reader = pa.ipc.open_stream(file)
        found = ((batch, file.tell() / file.size()) for batch in reader)
    else:
        reader = pa.ipc.open_file(file)
        count = reader.num_record_batches
        found = ((reader.get_batch(index), (index + 1) / count) for index in range(count))

    def slices(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float, float]]:
        for batch, share in found:
            batch.validate(full=True)
            batch = without_views(batch.select([*wanted]))
            row_bytes = _row_bytes(batch)
            step = max(min(PIECE_ROWS, int(PIECE_BYTES / (row_bytes + 1))), 1)
            for start in range(0, batch.num_rows, step):
                part = batch.slice(start, step)
                yield part, row_bytes * part.num_rows, share

    return Columnar(reader.schema.names, lambda wanted: _gathered(slices(wanted)))


@dataclass(frozen=True)
class _Matrix:
    name: str
    file: IO[bytes]
    dtype: np.dtype
    rows: int
    width: int

    def read(self, rows: int) -> np.ndarray:
        with explain_damage(self.name, "NumPy", ValueError):
            content = self.file.read(rows * self.width * self.dtype.itemsize)
            values = np.frombuffer(content, self.dtype).reshape(rows, self.width)
        return values.astype(self.dtype.newbyteorder("="), copy=False)


def _matrix(name: str, file: IO[bytes], width: int | None, kinds: str) -> _Matrix:
    """Only the header is interpreted, so a file never gets to unpickle anything."""
    with explain_damage(name, "NumPy", ValueError, KeyError):
        first = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if first else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read(file)
    found = math.prod(shape[1:])
    if len(shape) not in (1, 2) or dtype.kind not in kinds or found != (width or max(found, 1)):
        wanted = "floats" if kinds == "f" else "whole numbers"
        raise UserError(
            f"{name} holds {dtype} of shape {shape}, where TorchRec's converters write "
            f"{width or 'some'} {wanted} to a row. Check the file's name."
        )
    if by_columns and min(shape[0], found) > 1:
        raise UserError(f"{name} is stored by columns. Save it after np.ascontiguousarray.")
    return _Matrix(name, file, dtype, shape[0], found)


def _batches(
    labels: _Matrix, dense: _Matrix, ids: Sequence[_Matrix], multi_hot: bool
) -> Iterator[tuple[pa.RecordBatch, float]]:
    step = min(PIECE_ROWS, max(_MOST_IDS_AT_ONCE // sum(each.width for each in ids), 1))
    for start in range(0, labels.rows, step):
        rows = min(step, labels.rows - start)
        clicks = labels.read(rows)[:, 0]
        columns = [pa.array(clicks, mask=clicks == -1), *dense.read(rows).T]
        if multi_hot:
            columns += [
                pa.FixedSizeListArray.from_arrays(each.read(rows).ravel(), each.width)
                for each in ids
            ]
        else:
            columns += [*ids[0].read(rows).T]
        yield pa.record_batch(columns, names=CRITEO.names), (start + rows) / labels.rows

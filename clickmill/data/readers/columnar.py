"""Reading Parquet, Arrow and TorchRec's NumPy files as Arrow record batches."""

import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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

#: A piece ends at this many rows or this many decoded bytes, whichever comes first.
PIECE_ROWS, PIECE_BYTES = 2**16, 2**26
#: Converting lists takes this many times the memory of other values.
_LIST_WEIGHT = 4
#: Parquet records only a column's total size. If a few rows could hold enough of it to overflow a
#: piece, only this many rows are decoded at a time.
_CAREFUL_ROWS = 256
#: Limits a batch of NumPy rows by its ids, because multi-hot rows are far larger than others.
_MAX_IDS_PER_BATCH = 2**21
_STREAM_START, _STREAM_END = b"\xff" * 4, b"\xff" * 4 + b"\0" * 4
#: Batches of rows, each with the share of the file that has been read by its end.
Batches = Iterator[tuple[pa.RecordBatch, float]]
#: The same, with each batch's decoded bytes before the share.
_Slices = Iterator[tuple[pa.RecordBatch, float, float]]


@dataclass(frozen=True)
class Columnar:
    """An open Parquet or Arrow file."""

    names: list[str]
    #: Reads the columns with these names.
    batches: Callable[[Sequence[str]], Batches]
    #: The columns of Spark's INT96 timestamps, which are in UTC though their type does not say so.
    instants: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Arrays:
    """One day's open NumPy files, as TorchRec's converters write them."""

    #: The slots of each column of a multi-hot file. Empty for other files.
    lists: dict[str, int]
    labelled: bool
    batches: Batches


def kind_of(head: bytes) -> str | None:
    """Recognise "Parquet" or "Arrow" by a file's first bytes."""
    if head.startswith(b"PAR1\x15"):
        return "Parquet"
    return "Arrow" if head.startswith((b"ARROW1\0", _STREAM_START)) else None


@contextmanager
def open_columnar(
    kind: str, stream: IO[bytes], path: str, name: str, most_groups: int | None = None
) -> Iterator[Columnar]:
    """Open a Parquet or Arrow file. A stream that cannot seek is first copied to disk.

    ``most_groups`` is for sampling: only that many evenly spaced Parquet row groups are read.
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
            is_arrow = kind == "Arrow"
            table = _open_arrow(file, name) if is_arrow else _open_parquet(file, name, most_groups)
        yield table


@contextmanager
def open_arrays(path: str) -> Iterator[Arrays]:
    """Open one day's ids, dense values and labels, and check that their shapes agree."""
    with ExitStack() as stack:
        files = [stack.enter_context(open(each, "rb")) for each in members(path)]
        ids_file, dense_file, labels_file = files
        dense = _open_matrix(dense_file.name, dense_file, len(CRITEO.dense), "f")
        labels = _open_matrix(labels_file.name, labels_file, 1, "iuf")
        if path.endswith(MULTI_HOT):
            with explain_damage(path, "NumPy", ValueError, KeyError):
                archive = stack.enter_context(zipfile.ZipFile(ids_file))
                inner = [archive.open(f"{n}.npy") for n in range(len(CRITEO.sparse))]
            ids = [_open_matrix(path, stack.enter_context(file), None, "iu") for file in inner]
            lists = {name: each.width for name, each in zip(CRITEO.sparse, ids, strict=True)}
        else:
            ids, lists = [_open_matrix(path, ids_file, len(CRITEO.sparse), "iu")], {}
        for other in (dense, *ids):
            if other.rows != labels.rows:
                rows = f"{other.name} has {other.rows:,} rows and {labels.name} has {labels.rows:,}"
                raise UserError(f"{rows}. Give the files of one conversion.")
        # The converter gives Kaggle's unlabelled rows the label -1.
        filler = np.array(-1).astype(labels.dtype).tobytes()
        labelled = not labels_file.peek(len(filler)).startswith(filler)
        yield Arrays(lists, labelled, _array_batches(labels, dense, ids))


def _open_parquet(file: pa.NativeFile, name: str, most_groups: int | None) -> Columnar:
    # Reading ahead would hold on to every row group.
    options = {"pre_buffer": False, "buffer_size": 2**18, "page_checksum_verification": True}
    parquet = pyarrow.parquet.ParquetFile(file, **options)
    metadata, leaves = parquet.metadata, [*parquet.schema]
    texts = [leaf.path for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
    encoded = pyarrow.parquet.ParquetFile(file, metadata=metadata, read_dictionary=texts, **options)
    count = metadata.num_row_groups
    spaced = np.linspace(0, count - 1, min(count, most_groups or count))
    groups = spaced.round().astype(int).tolist()
    rows = sum(metadata.row_group(group).num_rows for group in groups)

    def slices(wanted: Sequence[str]) -> _Slices:
        done, paths = 0, parquet.reader.column_paths
        used = [index for index, path in enumerate(paths) if path[0] in wanted]
        for group in groups:
            step = _rows_per_batch(encoded, group, used)
            for batch in parquet.iter_batches(step, [group], [*wanted]):
                row_bytes = _row_bytes(batch := without_views(batch))
                # Pieces end where they would without row groups, so the same rows train alike.
                cut = PIECE_ROWS - done % PIECE_ROWS
                for part in filter(len, (batch[:cut], batch[cut:])):
                    done += part.num_rows
                    yield part, row_bytes * part.num_rows, done / rows

    instants = frozenset(leaf.path for leaf in leaves if leaf.physical_type == "INT96")
    names = parquet.schema_arrow.names
    return Columnar(names, lambda wanted: _into_pieces(slices(wanted), name, "Parquet"), instants)


def _rows_per_batch(encoded: pyarrow.parquet.ParquetFile, group: int, used: Sequence[int]) -> int:
    """How many rows of a row group fit in a piece once they are decoded."""
    chunks, limit, total = encoded.metadata.row_group(group), PIECE_ROWS, 1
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
            limit = min(limit, _CAREFUL_ROWS)
        total += size * (_LIST_WEIGHT if leaf.max_repetition_level else 1)
    return max(min(limit, PIECE_BYTES * chunks.num_rows // total), 1)


def _longest_in_dictionary(encoded: pyarrow.parquet.ParquetFile, group: int, index: int) -> int:
    """The bytes of a column chunk's longest dictionary value. Any non-null row brings them all."""
    for batch in encoded.reader.iter_batches(_CAREFUL_ROWS, [group], [index], use_threads=False):
        values = batch.column(0)
        while pa.types.is_nested(values.type):
            values = values.field(0) if pa.types.is_struct(values.type) else values.values
        if not pa.types.is_dictionary(values.type) or len(values.dictionary):
            return _longest_value(values)
    return 0


def _longest_value(column: pa.Array) -> int:
    """The bytes of the longest value, if the column is a dictionary of text."""
    texts = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
    if not (pa.types.is_dictionary(column.type) and column.type.value_type in texts):
        return 0
    return pc.max(pc.binary_length(column.dictionary)).as_py() or 0


def without_views(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Cast string views, which Polars and Delta write and Arrow cannot ``take``, to plain types."""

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
    """Estimate a row's bytes with its dictionaries decoded, and lists weighted."""
    size = 0.0
    for column in batch.columns:
        if _longest_value(column):
            lengths = pc.binary_length(column.dictionary).take(column.indices)
            size += (pc.sum(lengths).as_py() or 0) + 8 * len(column)
        else:
            weight = _LIST_WEIGHT if pa.types.is_nested(column.type) else 1
            size += column.get_total_buffer_size() * weight
    return size / max(batch.num_rows, 1)


def _into_pieces(slices: _Slices, name: str, kind: str) -> Batches:
    """Concatenate a file's slices into pieces, and report any damage in it."""
    held: list[pa.RecordBatch] = []
    rows, size = 0, 0.0
    with explain_damage(name, kind, pa.ArrowException):
        for batch, weight, share in slices:
            held.append(batch)
            rows, size = rows + batch.num_rows, size + weight
            if rows >= PIECE_ROWS or size >= PIECE_BYTES * 0.9:
                piece, held, rows, size = pa.concat_batches(held) if held[1:] else batch, [], 0, 0.0
                yield piece, share
        if held:
            yield pa.concat_batches(held), 1.0


def _open_arrow(file: pa.NativeFile, name: str) -> Columnar:
    if file.read_at(4, 0) == _STREAM_START:
        # Without this check, a stream that is truncated between two batches would look complete.
        if file.size() < 8 or file.read_at(8, file.size() - 8) != _STREAM_END:
            raise pa.ArrowInvalid("it has no end mark")
        file.seek(0)
        reader = pa.ipc.open_stream(file)
        found = ((batch, file.tell() / file.size()) for batch in reader)
    else:
        reader = pa.ipc.open_file(file)
        count = reader.num_record_batches
        found = ((reader.get_batch(index), (index + 1) / count) for index in range(count))

    def slices(wanted: Sequence[str]) -> _Slices:
        for batch, share in found:
            batch.validate(full=True)
            batch = without_views(batch.select([*wanted]))
            row_bytes = _row_bytes(batch)
            step = max(min(PIECE_ROWS, int(PIECE_BYTES / (row_bytes + 1))), 1)
            for start in range(0, batch.num_rows, step):
                part = batch.slice(start, step)
                yield part, row_bytes * part.num_rows, share

    return Columnar(reader.schema.names, lambda wanted: _into_pieces(slices(wanted), name, "Arrow"))


@dataclass(frozen=True)
class _Matrix:
    """A ``.npy`` array that is read a few rows at a time."""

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


def _open_matrix(name: str, file: IO[bytes], width: int | None, kinds: str) -> _Matrix:
    """Read and check a ``.npy`` header. Nothing in the file is ever unpickled."""
    with explain_damage(name, "NumPy", ValueError, KeyError):
        is_v1 = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_v1 else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read(file)
    found = math.prod(shape[1:])
    if len(shape) not in (1, 2) or dtype.kind not in kinds or found != (width or max(found, 1)):
        wanted = "floats" if kinds == "f" else "whole numbers"
        raise UserError(
            f"{name} holds {dtype} of shape {shape}, where TorchRec's converters write "
            f"{width or 'some'} {wanted} to a row. Check the file's name."
        )
    if fortran_order and min(shape[0], found) > 1:
        raise UserError(f"{name} is in Fortran order. Save it after np.ascontiguousarray.")
    return _Matrix(name, file, dtype, shape[0], found)


def _array_batches(labels: _Matrix, dense: _Matrix, ids: Sequence[_Matrix]) -> Batches:
    step = min(PIECE_ROWS, max(_MAX_IDS_PER_BATCH // sum(each.width for each in ids), 1))
    for start in range(0, labels.rows, step):
        rows = min(step, labels.rows - start)
        clicks = labels.read(rows)[:, 0]
        columns = [pa.array(clicks, mask=clicks == -1), *dense.read(rows).T]
        if len(ids) == 1:
            columns += [*ids[0].read(rows).T]
        else:  # Multi-hot files have a matrix for each column.
            to_lists = pa.FixedSizeListArray.from_arrays
            columns += [to_lists(each.read(rows).ravel(), each.width) for each in ids]
        yield pa.record_batch(columns, names=CRITEO.names), (start + rows) / labels.rows

"""Reading Parquet, ORC and Arrow files as Arrow record batches."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.orc
import pyarrow.parquet

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.data.files.unpacking import explain_damage

#: A piece ends at this many rows or this many decoded bytes, whichever comes first.
PIECE_ROWS, PIECE_BYTES = 2**16, 2**26
#: Converting lists takes this many times the memory of other values.
_LIST_WEIGHT = 4
#: Parquet records only a column's total size. If a few rows could hold enough of it to overflow a
#: piece, only this many rows are decoded at a time.
_CAREFUL_ROWS = 256
#: ORC does not say how large its rows are, so they are decoded this many at a time.
_ORC_ROWS = 2048
#: How the binary formats begin that are not read.
_UNREAD = {
    "Avro": rb"(?s)Obj\x01.*avro\.",
    "Hadoop SequenceFile": rb"SEQ[\x04-\x06]",
    "Hive RCFile": rb"RCF\x01",
}
_STREAM_START, _STREAM_END = b"\xff" * 4, b"\xff" * 4 + b"\0" * 4
#: Batches of rows, each with the share of the file that has been read by its end.
Batches = Iterator[tuple[pa.RecordBatch, float]]
#: The same, with each batch's decoded bytes before the share.
_Slices = Iterator[tuple[pa.RecordBatch, float, float]]


@dataclass(frozen=True)
class Columnar:
    """An open Parquet, ORC or Arrow file."""

    names: list[str]
    #: Reads the columns with these names.
    batches: Callable[[Sequence[str]], Batches]
    #: The columns of Spark's INT96 timestamps, which are in UTC though their type does not say so.
    instants: frozenset[str] = frozenset()


def kind_of(head: bytes, name: str) -> str | None:
    """Recognise "Parquet", "ORC" or "Arrow" by a file's first bytes, and refuse Avro by name."""
    for kind, start in _UNREAD.items():
        if re.match(start, head):
            raise UserError(f"{name} is {kind}, which is not read. Export it as Parquet or ORC.")
    if head.startswith(b"PAR1\x15"):
        return "Parquet"
    # A header may begin with these letters too, but text has no such control characters.
    if head.startswith(b"ORC") and re.search(rb"[\0\x04-\x08]", head):
        return "ORC"
    return "Arrow" if head.startswith((b"ARROW1\0", _STREAM_START)) else None


@contextmanager
def open_columnar(
    kind: str, stream: IO[bytes], path: str, name: str, most_groups: int | None = None
) -> Iterator[Columnar]:
    """Open a Parquet, ORC or Arrow file. A stream that cannot seek is first copied to disk.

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
            if kind == "Parquet":
                table = _open_parquet(file, name, most_groups)
            else:
                table = _open_orc(file, name) if kind == "ORC" else _open_arrow(file, name)
        yield table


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

    def batches(wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        used = [n for n, path in enumerate(parquet.reader.column_paths) if path[0] in wanted]
        for group in groups:
            step = _rows_per_batch(encoded, group, used)
            yield from map(without_views, parquet.iter_batches(step, [group], [*wanted]))

    instants = frozenset(leaf.path for leaf in leaves if leaf.physical_type == "INT96")
    names = parquet.schema_arrow.names
    return Columnar(names, lambda some: _regrouped(batches(some), rows, name, "Parquet"), instants)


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


def _regrouped(batches: Iterator[pa.RecordBatch], rows: int, name: str, kind: str) -> Batches:
    """Pieces that end where they would without row groups, so that the same rows train alike."""

    def slices() -> _Slices:
        done = 0
        for batch in batches:
            row_bytes, cut = _row_bytes(batch), PIECE_ROWS - done % PIECE_ROWS
            for part in filter(len, (batch[:cut], batch[cut:])):
                done += part.num_rows
                yield part, row_bytes * part.num_rows, done / max(rows, done)

    return _into_pieces(slices(), name, kind)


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


def _open_orc(file: pa.NativeFile, name: str) -> Columnar:
    # Imported here because it takes a moment. ``ORCFile`` alone decodes a whole stripe at once.
    from pyarrow import dataset

    fragment, rows = dataset.OrcFileFormat().make_fragment(file), pyarrow.orc.ORCFile(file).nrows

    def batches(wanted: Sequence[str]) -> Iterator[pa.RecordBatch]:
        columns = {column: dataset.field(column) for column in wanted}
        step, options = min(_ORC_ROWS, PIECE_ROWS), {"batch_readahead": 0, "use_threads": False}
        try:
            for batch in fragment.to_batches(columns=columns, batch_size=step, **options):
                batch.validate(full=True)
                yield batch
        except pa.ArrowInvalid as error:
            if "out of range for nanosecond" not in str(error):
                raise
            types = fragment.physical_schema
            times = [each for each in wanted if pa.types.is_timestamp(types.field(each).type)]
            raise UserError(
                f"{name}, column {' or '.join(times)}: ORC's timestamps can be read only from 1678 "
                "to 2262, and one is not, as 9999-12-31 is. Write it as null, or drop the column."
            ) from None

    names = fragment.physical_schema.names
    return Columnar(names, lambda wanted: _regrouped(batches(wanted), rows, name, "ORC"))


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

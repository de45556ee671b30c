"""Reading Parquet and Arrow files."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from clickmill import storage
from clickmill.core.errors import UserError

PIECE_ROWS = 2**16
_STREAM_START, _STREAM_END = b"\xff" * 4, b"\xff" * 4 + b"\0" * 4


@dataclass(frozen=True)
class Columnar:
    names: list[str]
    #: Takes the names to read. Gives each batch with the share of the file read by then.
    batches: Callable[[Sequence[str]], Iterator[tuple[pa.RecordBatch, float]]]


def kind_of(head: bytes) -> str | None:
    if head.startswith(b"PAR1\x15"):
        return "Parquet"
    return "Arrow" if head.startswith((b"ARROW1\0", _STREAM_START)) else None


@contextmanager
def open_columnar(kind: str, path: str | None, stream: Any, name: str) -> Iterator[Columnar]:
    """Without a path, the stream is first copied to a file, because both formats seek."""
    with ExitStack() as stack:
        if path is None:
            with storage.explain_full_disk(tempfile.gettempdir()):
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="clickmill-"))
                shutil.copyfileobj(stream, copy)
                copy.flush()
            path = copy.name
        file = stack.enter_context(pa.OSFile(path))
        with _explained(name, kind):
            names, read = (_parquet if kind == "Parquet" else _arrow)(file)

        def batches(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
            with _explained(name, kind):
                yield from read(wanted)

        yield Columnar(names, batches)


def _parquet(file: pa.NativeFile) -> tuple[list[str], Callable]:
    import pyarrow.parquet

    # Reading ahead would hold on to every row group.
    parquet = pyarrow.parquet.ParquetFile(
        file, pre_buffer=False, buffer_size=2**18, page_checksum_verification=True
    )

    def read(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        done = 0
        for batch in parquet.iter_batches(PIECE_ROWS, columns=[*wanted]):
            done += batch.num_rows
            yield batch, done / parquet.metadata.num_rows

    return parquet.schema_arrow.names, read


def _arrow(file: pa.NativeFile) -> tuple[list[str], Callable]:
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

    def read(wanted: Sequence[str]) -> Iterator[tuple[pa.RecordBatch, float]]:
        held: list[pa.RecordBatch] = []
        rows = 0
        for batch, share in found:
            batch.validate(full=True)
            for start in range(0, batch.num_rows, PIECE_ROWS):
                held.append(batch.select([*wanted]).slice(start, PIECE_ROWS))
                if (rows := rows + held[-1].num_rows) >= PIECE_ROWS:
                    yield pa.concat_batches(held), share
                    held, rows = [], 0
        if held:
            yield pa.concat_batches(held), 1.0

    return reader.schema.names, read


@contextmanager
def _explained(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        reason = str(error).partition("\n")[0][:120]
        raise UserError(
            f"{name} is a cut-off or damaged {kind} file ({reason}). Copy or download it again."
        ) from None

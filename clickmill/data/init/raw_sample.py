"""A bounded sample of raw rows from all over a log's files, whose columns are not yet known."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.data.files import remote
from clickmill.data.files.listing import is_array, status
from clickmill.data.files.unpacking import Enough
from clickmill.data.readers.parsing import Piece
from clickmill.data.readers.reader import Log, open_any, open_log
from clickmill.schema.columns import CRITEO
from clickmill.scorer.values import to_text

_MOST_FILES = 16
_MOST_ROWS, _MOST_BYTES = 200_000, 2**26
#: Over all files: the pieces that rows are drawn from, and those that are read to reach them.
_MOST_PARSED, _MOST_READ = 16, 256
#: A remote file is fetched whole.
_MOST_FETCHED_BYTES = 2**31


@dataclass(frozen=True)
class RawSample:
    """Rows in the order of their files. A column is null in the rows of a file that lacks it."""

    columns: dict[str, pa.Array]
    #: The files that gave rows, with their columns, and the number of each row's file.
    files: dict[str, list[str]]
    file_of_row: np.ndarray
    #: What ``[data]`` must say for the files to be read like this.
    settings: dict[str, Any]
    is_criteo: bool
    #: The files that were too long to read to their end.
    unfinished: list[str]

    def of_files_with(self, name: str) -> "RawSample":
        """Without the files that lack this column."""
        kept = np.array([name in names for names in self.files.values()])
        files = {file: names for file, names in self.files.items() if name in names}
        rows, left = kept[self.file_of_row], {each for names in files.values() for each in names}
        values = {
            each: column.filter(rows) for each, column in self.columns.items() if each in left
        }
        numbers = (np.cumsum(kept) - 1)[self.file_of_row[rows]]
        return RawSample(values, files, numbers, self.settings, self.is_criteo, self.unfinished)


@dataclass
class _Part:
    """What one file gives."""

    is_criteo: bool
    tables: list[pa.Table] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    is_finished: bool = True


def take_sample(files: Sequence[str], config: DataConfig) -> RawSample:
    """From files that are spread evenly over these, the last one among them."""
    if is_array(files[0]):
        raise UserError(f"{files[0]} needs no recipe. Give its folder to `clickmill run --data`.")
    count = min(len(files), _MOST_FILES)
    if urls.is_remote(files[-1]):
        count = min(count, max(_MOST_FETCHED_BYTES // max(status(files[-1]).size, 1), 1))
    parts: dict[str, _Part] = {}
    for stretch in np.array_split(np.arange(len(files)), count):
        # Some parts have no rows.
        for file in (files[number] for number in stretch[::-1][:20]):
            if (part := _read(file, config, count)).tables:
                parts[file] = part
                break
    if not parts:
        raise UserError(f"{files[0]} has no rows. Give a file with some.")
    if len({part.is_criteo for part in parts.values()}) > 1:
        parts = {file: part for file, part in parts.items() if part.is_criteo}

    tables = [table for part in parts.values() for table in part.tables]
    names = dict.fromkeys(name for table in reversed(tables) for name in table.column_names)
    sizes = [sum(map(len, part.tables)) for part in parts.values()]
    newest = [*parts.values()][-1]
    return RawSample(
        {name: _joined(tables, name) for name in names},
        {file: part.tables[0].column_names for file, part in parts.items()},
        np.repeat(np.arange(len(parts)), sizes),
        newest.settings,
        newest.is_criteo,
        [file for file, part in parts.items() if not part.is_finished],
    )


def _read(file: str, config: DataConfig, files: int) -> _Part:
    """A file's share of the sample, which ``files`` files divide among themselves."""
    with remote.local_file(file) as path:
        size = status(path).size
        for training in (True, False):
            part = _Part(is_criteo=True)
            # Any true fault of the file shows again when it is read as other columns.
            with suppress(Enough, UserError), open_log(path, file, config, CRITEO, training) as log:
                for piece, share in _spread(log, size, files, part):
                    parsed = log.parser.parse(piece)
                    unknown_header = any(reject.line == 0 for reject in parsed.rejects[:1])
                    if unknown_header or len(parsed.rejects) >= parsed.batch.num_rows / 10:
                        break
                    part.tables.append(_thinned(pa.table(parsed.batch), share / files))
                raise Enough
            if part.tables:
                return part
        part = _Part(is_criteo=False)
        with suppress(Enough), open_any(path, file, config) as log:
            found = log.parser.config
            if found.column_names != config.column_names:
                part.settings = {"column_names": found.column_names, "skip_lines": found.skip_lines}
            for piece, share in _spread(log, size, files, part):
                if len(table := log.parser.fields(piece).table):
                    part.tables.append(_thinned(table, share / files))
            raise Enough
    return part


def _spread(log: Log, size: int, files: int, part: _Part) -> Iterator[tuple[Piece, float]]:
    """Pieces from a file's start to its end, each with the share of the file that it stands for."""
    step, done = size / max(_MOST_PARSED // files, 3), 0
    for number, (piece, offset) in enumerate(log.pieces, 1):
        # Spans cost nothing to pass over.
        is_enough = not log.spanned and number >= _MOST_READ // files and offset < size
        if number == 1 or offset >= min(done + step, size) or is_enough:
            yield piece, max(offset - done, step) / size
            done = offset
        if is_enough:
            part.is_finished = False
            return


def _thinned(table: pa.Table, share: float) -> pa.Table:
    """Random rows, in order, that take at most this share of the sample's rows and bytes."""
    most = share * min(_MOST_ROWS, _MOST_BYTES * len(table) / max(table.nbytes, 1))
    picks = np.random.default_rng(0).permutation(len(table))[: max(int(most), 1)]
    return table.take(np.sort(picks))


def _joined(tables: Sequence[pa.Table], name: str) -> pa.Array:
    """A column of all tables. One whose types do not agree is joined as text."""
    parts = [
        table.select([name])
        if name in table.column_names
        else pa.table({name: pa.nulls(len(table))})
        for table in tables
    ]
    try:
        column = pa.concat_tables(parts, promote_options="permissive")[name].combine_chunks()
    except pa.ArrowException:
        try:
            column = pa.concat_arrays([to_text(part[name]) for part in parts])
        except (ValueError, pa.ArrowException):
            kinds = " and ".join(sorted({str(part[name].type) for part in parts} - {"null"}))
            raise UserError(
                f"The column {name} holds {kinds} in different files. Give files of one form."
            ) from None
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

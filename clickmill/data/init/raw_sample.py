"""Sampling a bounded number of raw rows from across a log's files, before any schema exists."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.config.data import DataConfig
from clickmill.config.file_form import FileForm
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.data.files import remote
from clickmill.data.files.listing import is_array, status
from clickmill.data.files.unpacking import Enough
from clickmill.data.init.column import SampledColumn
from clickmill.data.readers.parsing import Piece
from clickmill.data.readers.reader import Log, open_any, open_log
from clickmill.schema.columns import CRITEO, Schema
from clickmill.scorer.values import to_text

_MAX_FILES = 16
_MAX_ROWS, _MAX_BYTES = 200_000, 2**26
#: Limits over all files: the pieces that are parsed, and the pieces read to reach them.
_MAX_PARSED, _MAX_READ = 16, 256
#: Limits the number of remote files, each of which must be downloaded whole.
_MAX_FETCHED_BYTES = 2**31
_OPENING_ROWS = 20_000
#: The settings that a side table does not take from the log.
_LAYOUT_KEYS = {"separator", "column_names", "skip_lines", "member"}
#: Of a side table, so many rows are read at most, and so many bytes of its files.
_MAX_SIDE_ROWS, _MAX_SIDE_BYTES = 5_000_000, 2**29


@dataclass(frozen=True)
class RawSample:
    """Sampled rows, in the files' order. A column is null in the rows of a file that lacks it."""

    columns: dict[str, pa.Array]
    #: The sampled files with their column names, and each row's index into them.
    files: dict[str, list[str]]
    file_of_row: np.ndarray
    #: The ``[data]`` settings that a run needs to read the files the same way.
    settings: dict[str, Any]
    is_criteo: bool
    #: The files that were too long to read to their end.
    unfinished: list[str]

    def of_files_with(self, name: str) -> "RawSample":
        """Keep only the files that have this column."""
        kept = np.array([name in names for names in self.files.values()])
        files = {file: names for file, names in self.files.items() if name in names}
        rows, left = kept[self.file_of_row], {each for names in files.values() for each in names}
        columns = {key: column.filter(rows) for key, column in self.columns.items() if key in left}
        numbers = (np.cumsum(kept) - 1)[self.file_of_row[rows]]
        return replace(self, columns=columns, files=files, file_of_row=numbers)

    def with_column(self, name: str, values: pa.Array) -> "RawSample":
        return replace(self, columns=self.columns | {name: values})


@dataclass(frozen=True)
class Opening:
    """A file's first rows."""

    columns: dict[str, SampledColumn]
    rows_per_byte: float
    has_header: bool
    #: The columns that JSON Lines has as arrays.
    lists: tuple[str, ...]
    #: The settings of ``_LAYOUT_KEYS`` that it was read with.
    layout: dict[str, Any]


@dataclass
class _FileSample:
    """The rows sampled from one file, and how the file was read."""

    is_criteo: bool
    tables: list[pa.Table] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    is_finished: bool = True


def take_sample(files: Sequence[str], config: DataConfig) -> RawSample:
    """Sample rows from evenly spaced files, including the last one."""
    if is_array(files[0]):
        raise UserError(f"{files[0]} needs no recipe. Give its folder to `clickmill run --data`.")
    count = min(len(files), _MAX_FILES)
    if urls.is_remote(files[-1]):
        count = min(count, max(_MAX_FETCHED_BYTES // max(status(files[-1]).size, 1), 1))
    parts: dict[str, _FileSample] = {}
    for group in np.array_split(np.arange(len(files)), count):
        # Some files have no rows, so try the earlier ones of the group.
        for file in (files[number] for number in group[::-1][:20]):
            if (part := _sample_file(file, config, count)).tables:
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
        columns={name: _concat_column(tables, name) for name in names},
        files={file: part.tables[0].column_names for file, part in parts.items()},
        file_of_row=np.repeat(np.arange(len(parts)), sizes),
        settings=newest.settings,
        is_criteo=newest.is_criteo,
        unfinished=[file for file, part in parts.items() if not part.is_finished],
    )


def opening_of(files: Sequence[str], config: DataConfig) -> Opening:
    """The first rows of the first of these files that has any.

    The user's settings on the layout may be meant for another table, so they are tried last.
    """
    if layout := config.model_dump(include=_LAYOUT_KEYS, exclude_defaults=True):
        with suppress(UserError):
            if (found := _opening_of(files, config, {})).has_header:
                return found
    return _opening_of(files, config, layout)


def _form_of(config: DataConfig, layout: dict[str, Any]) -> FileForm:
    shared = FileForm.model_fields.keys() - _LAYOUT_KEYS
    return FileForm().model_copy(update={key: getattr(config, key) for key in shared} | layout)


def _opening_of(files: Sequence[str], config: DataConfig, layout: dict[str, Any]) -> Opening:
    form = _form_of(config, layout)
    for file in files[:20]:
        found = None
        with remote.local_file(file) as path, suppress(Enough), open_any(path, file, form) as log:
            for piece, offset in log.pieces:
                if len(table := log.parser.fields(piece).table):
                    first = [table[:_OPENING_ROWS]]
                    found = Opening(
                        {n: SampledColumn(n, _concat_column(first, n)) for n in table.column_names},
                        rows_per_byte=len(table) / max(offset, 1),
                        has_header=log.parser.config.column_names == form.column_names,
                        lists=(*dict(log.parser.schema.multi_hot),),
                        layout=layout,
                    )
                    raise Enough
        if found:
            return found
    raise UserError(f"{files[0]} has no rows. Give a file with some.")


def read_columns(
    files: Sequence[str],
    opening: Opening,
    wanted: Sequence[str],
    config: DataConfig,
    rows: np.ndarray | None = None,
) -> tuple[dict[str, pa.Array], int | None]:
    """A side table's columns, in all rows or in the sorted ``rows``, from its newest file back.

    Also returns the number of rows that were read, if the table is too large to read them all.
    """
    lists = dict.fromkeys((name for name in wanted if name in opening.lists), 1)
    schema = Schema.of("\1", (), [name for name in wanted if name not in lists], lists)
    form = _form_of(config, opening.layout)
    form = form.model_copy(update={"label": schema.label, "optional_columns": [*wanted]})
    tables, count, size = [], 0, 0
    for file in reversed(files if wanted else ()):
        with remote.local_file(file) as path, suppress(Enough):
            with open_log(path, file, form, schema, training=False) as log:
                for piece, offset in log.pieces:
                    if count >= _MAX_SIDE_ROWS or (count and size + offset > _MAX_SIDE_BYTES):
                        raise Enough
                    table = log.parser.fields(piece).table
                    start, count = count, count + len(table)
                    if rows is not None:
                        table = table.take(rows[(start <= rows) & (rows < count)] - start)
                    tables.append(table)
            size += status(path).size
            continue
        return {name: _concat_column(tables, name) for name in wanted}, count
    return {name: _concat_column(tables, name) for name in wanted}, None


def _sample_file(file: str, config: DataConfig, files: int) -> _FileSample:
    """Sample one of ``files`` files: as Criteo's format if it parses so, else as any columns."""
    with remote.local_file(file) as path:
        size = status(path).size
        for training in (True, False):
            part = _FileSample(is_criteo=True)
            # A real fault in the file is raised again below, when it is read as other columns.
            with suppress(Enough, UserError), open_log(path, file, config, CRITEO, training) as log:
                for piece, share in _spaced_pieces(log, size, files, part):
                    parsed = log.parser.parse(piece)
                    unknown_header = any(reject.line == 0 for reject in parsed.rejects[:1])
                    if unknown_header or len(parsed.rejects) >= parsed.batch.num_rows / 10:
                        break
                    part.tables.append(_subsample(pa.table(parsed.batch), share / files))
                raise Enough
            if part.tables:
                return part
        part = _FileSample(is_criteo=False)
        with suppress(Enough), open_any(path, file, config) as log:
            found = log.parser.config
            if found.column_names != config.column_names:
                part.settings = {"column_names": found.column_names, "skip_lines": found.skip_lines}
            for piece, share in _spaced_pieces(log, size, files, part):
                if len(table := log.parser.fields(piece).table):
                    part.tables.append(_subsample(table, share / files))
            raise Enough
    return part


def _spaced_pieces(
    log: Log, size: int, files: int, part: _FileSample
) -> Iterator[tuple[Piece, float]]:
    """Yield evenly spaced pieces of a file, each with the share of the file that it represents."""
    step, done = size / max(_MAX_PARSED // files, 3), 0
    for number, (piece, offset) in enumerate(log.pieces, 1):
        # Skipping a span reads nothing, so only other pieces count towards the limit.
        is_enough = not log.spanned and number >= _MAX_READ // files and offset < size
        if number == 1 or offset >= min(done + step, size) or is_enough:
            yield piece, max(offset - done, step) / size
            done = offset
        if is_enough:
            part.is_finished = False
            return


def _subsample(table: pa.Table, share: float) -> pa.Table:
    """Pick random rows, in order, up to this share of the sample's rows and bytes."""
    most = share * min(_MAX_ROWS, _MAX_BYTES * len(table) / max(table.nbytes, 1))
    picks = np.random.default_rng(0).permutation(len(table))[: max(int(most), 1)]
    return table.take(np.sort(picks))


def _concat_column(tables: Sequence[pa.Table], name: str) -> pa.Array:
    """Concatenate a column over all tables, as text if its types do not agree."""
    columns = (each[name] if name in each.column_names else pa.nulls(len(each)) for each in tables)
    parts = [pa.table({name: column}) for column in columns]
    try:
        column = pa.concat_tables(parts, promote_options="permissive")[name].combine_chunks()
    except pa.ArrowException:
        try:
            column = pa.concat_arrays([to_text(part[name]) for part in parts])
        except (ValueError, pa.ArrowException):
            kinds = " and ".join(sorted({str(part[name].type) for part in parts} - {"null"}))
            problem = f"The column {name} holds {kinds} in different files"
            raise UserError(f"{problem}. Give files of one form.") from None
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column

"""Parses the bodies of scoring requests into rows, within limits on their size."""

import csv
import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.parquet
import pydantic_core

from clickmill.scorer.conversion import BadInput

MOST_BYTES, MOST_ROWS = 2**24, 10_000
#: The depth at which pydantic's JSON parser stops.
MOST_NESTING = 200
_MOST_UNPACKED = 4 * MOST_BYTES
_FORMS = ("dataframe_split", "dataframe_records", "instances", "inputs")


class TooLarge(BadInput):
    """A request is over a limit on its size."""


@dataclass(frozen=True)
class Body:
    """A parsed request: its rows, as a list of dicts or a dict of lists, and shared values."""

    table: list[Any] | dict[str, Any]
    shared: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        columns = [self.table] if isinstance(self.table, list) else self.table.values()
        _check_row_count(max((len(each) for each in columns if isinstance(each, list)), default=0))

    @property
    def columns(self) -> set[str]:
        rows = self.table if isinstance(self.table, list) else [self.table]
        return set(self.shared).union(*rows)


def rank_body(content: bytes) -> Body:
    """Parse ``{"shared": {column: value}, "candidates": [{column: value}]}``."""
    body = _json(content)
    shared, candidates = body.get("shared", {}), body.get("candidates")
    if not isinstance(shared, dict) or not isinstance(candidates, list):
        raise BadInput('Send {"shared": {column: value}, "candidates": [{column: value}]}.')
    if unknown := sorted(body.keys() - {"shared", "candidates"}):
        raise BadInput(f"There is no key {unknown[0][:40]!r}. Send shared and candidates.")
    return Body(candidates, shared)


def mlflow_body(content: bytes) -> Body:
    """Parse any form of JSON that ``mlflow models serve`` takes."""
    body = _json(content)
    if len(forms := [form for form in _FORMS if form in body]) != 1:
        raise BadInput(f"Send exactly one of {', '.join(_FORMS)}.")
    given = body[form := forms[0]]
    if form == "dataframe_split":
        split = given if isinstance(given, dict) else {}
        return _from_header(split.get("columns"), split.get("data"))
    if isinstance(given, dict) and form != "dataframe_records":
        is_one_row = not all(isinstance(values, list) for values in given.values())
        return Body([given] if is_one_row else given)
    if not isinstance(given, list):
        raise BadInput(f"{form} must be a list of rows, each {{column: value}}.")
    return Body(given)


def csv_body(content: bytes) -> Body:
    """Parse CSV with a header. Every value stays text, so 007 stays 007."""
    try:
        lines = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""), strict=True)
        # As in a file, a line of only separators is blank. A lone "" is one column's null.
        rows = [row for row in lines if row == [""] or any(cell.strip() for cell in row)]
        return _from_header(rows[0] if rows else None, rows[1:])
    except (UnicodeDecodeError, csv.Error) as error:
        raise BadInput(f"The body is not CSV in UTF-8: {error}.") from None


def parquet_body(content: bytes) -> Body:
    """Parse Parquet, a few rows at a time, because a small file can unpack to any size."""
    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content))
        groups = [*map(file.metadata.row_group, range(file.num_row_groups))]
        values = sum(g.column(n).num_values for g in groups for n in range(g.num_columns))
        _check_row_count(file.metadata.num_rows)
        batches, size = [], max(values, sum(group.total_byte_size for group in groups))
        for batch in file.iter_batches(16) if size <= _MOST_UNPACKED else ():
            batches.append(batch)
            if (size := size + batch.nbytes) > _MOST_UNPACKED:
                break
        if size > _MOST_UNPACKED:
            raise TooLarge("The file unpacks to too much. Split it.")
        table = pa.Table.from_batches(batches, file.schema_arrow).combine_chunks()
        table.validate(full=True)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadInput(f"The body is not Parquet: {error}") from None
    if len({*table.column_names}) < table.num_columns:
        raise BadInput("Two columns have the same name. Keep one.")
    return Body(dict(zip(table.column_names, table.columns, strict=True)))


def _check_row_count(count: int) -> None:
    if count > MOST_ROWS:
        raise TooLarge(f"A request may have {MOST_ROWS:,} rows. Split it.")


def _from_header(names: Any, rows: Any) -> Body:
    if not (isinstance(names, list) and isinstance(rows, list) and {*map(type, names)} == {str}):
        raise BadInput("Send the columns' names, and a list of values for each row.")
    if len({*names}) < len(names):
        raise BadInput("Two columns have the same name. Keep one.")
    _check_row_count(len(rows))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise BadInput(f"Row {number} must have {len(names)} values, one for each column.")
    columns = map(list, zip(*rows, strict=True)) if rows else ([] for _ in names)
    return Body(dict(zip(names, columns, strict=True)))


def _json(content: bytes) -> Mapping[str, Any]:
    try:
        body = pydantic_core.from_json(content, cache_strings="keys")
    except ValueError as error:
        raise BadInput(f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise BadInput("The body must be a JSON object.")
    return body

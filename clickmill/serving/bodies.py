"""Turns the body of a scoring request into a model's arrays, within limits on its size."""

import csv
import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pydantic_core

from clickmill.scorer.conversion import BadInput, Converter
from clickmill.scorer.lookups import GivenRows
from clickmill.scorer.names import Names
from clickmill.scorer.row_keys import PAIRS, shown

MOST_BYTES, MOST_ROWS, MOST_COLUMNS = 2**24, 10_000, 20_000
#: The rows times the model's slots. A list fills all its slots, however short or shared it is.
MOST_SLOTS = 5_000_000
#: The depth at which pydantic's JSON parser stops.
MOST_NESTING = 200
_FORMS = ("dataframe_split", "dataframe_records", "instances", "inputs")


class TooLarge(BadInput):
    """A request is over a limit on its size."""


@dataclass(frozen=True)
class Body:
    """A parsed request: its rows, as a list of dicts or a dict of lists, and shared values."""

    table: list[Any] | dict[str, Any]
    shared: dict[str, Any] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        columns = [self.table] if isinstance(self.table, list) else self.table.values()
        lists = (each for each in columns if isinstance(each, list | pa.ChunkedArray))
        return max(map(len, lists), default=0)


@dataclass(frozen=True)
class Converted:
    """A request's rows before any lookup, and the names of all the columns that it had."""

    rows: GivenRows
    columns: set[str]


#: Parses a body, for a model that reads these columns.
Parse = Callable[[bytes, Names], Body]


def convert(parse: Parse, content: bytes, inputs: str) -> Converted:
    """Parse and convert a body for the model whose ``inputs.json`` is given."""
    converter = _converter(inputs)
    body = parse(content, converter.names)
    slots = sum(converter.layout.widths.values())
    _check_row_count(body.rows, min(MOST_ROWS, MOST_SLOTS // slots))
    rows = body.table if isinstance(body.table, list) else [body.table]
    columns = set(body.shared).union(*(row for row in rows if type(row) is dict))
    _check_column_count(columns)
    return Converted(converter.read(body.table, body.shared), columns)


def rank_body(content: bytes, wanted: Names) -> Body:
    """Parse ``{"shared": {column: value}, "candidates": [{column: value}]}``."""
    body = _json(content)
    shared, candidates = body.get("shared", {}), body.get("candidates")
    if not isinstance(shared, dict) or not isinstance(candidates, list):
        raise BadInput('Send {"shared": {column: value}, "candidates": [{column: value}]}.')
    if unknown := body.keys() - {"shared", "candidates"}:
        raise BadInput(f"There is no key {shown(min(unknown))}. Send shared and candidates.")
    return Body(candidates, shared)


def mlflow_body(content: bytes, wanted: Names) -> Body:
    """Parse any form of JSON that ``mlflow models serve`` takes."""
    body = _json(content)
    if len(forms := [form for form in _FORMS if form in body]) != 1:
        raise BadInput(f"Send exactly one of {', '.join(_FORMS)}.")
    given = body[form := forms[0]]
    if form == "dataframe_split":
        split = given if isinstance(given, dict) else {}
        return _from_header(split.get("columns"), split.get("data"))
    if isinstance(given, dict) and form != "dataframe_records":
        is_columns = given and all(isinstance(values, list) for values in given.values())
        return Body(given if is_columns else [given])
    if not isinstance(given, list):
        raise BadInput(f"{form} must be a list of rows, each {{column: value}}.")
    return Body(given)


def csv_body(content: bytes, wanted: Names) -> Body:
    """Parse CSV with a header. Every value stays text, so 007 stays 007."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="")
    try:
        lines = csv.reader(text, strict=True)
        names = next((line for line in filter(None, lines) if not _is_empty(line)), [])
        return _from_header(names, [*islice(_csv_rows(lines, len(names)), MOST_ROWS + 1)])
    except UnicodeDecodeError as error:
        raise BadInput(f"The body is not CSV in UTF-8: {error.reason}.") from None
    except csv.Error as error:
        raise BadInput(f"The body is not CSV: {error} (line {lines.line_num}).") from None


def parquet_body(content: bytes, wanted: Names) -> Body:
    """Parse Parquet. Only the columns that the model reads are decoded."""
    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(content), pre_buffer=False)
        _check_row_count(file.metadata.num_rows)
        _check_names(names := file.schema_arrow.names)
        table = file.read([*filter(wanted.meanings, names)], use_threads=False)
        table.validate(full=True)
    except MemoryError:  # Arrow's is an ArrowException too.
        raise
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise BadInput(f"The body is not Parquet: {str(error)[:200]}") from None
    # A column that is not decoded keeps its name, which may be a misspelling.
    columns = dict.fromkeys(names, pa.chunked_array([pa.nulls(len(table))]))
    return Body(columns | dict(zip(table.column_names, table.columns, strict=True)))


@lru_cache(2)  # The served version, and the one that is tried.
def _converter(inputs: str) -> Converter:
    return Converter(json.loads(inputs), saves_memory=True)


def _check_row_count(count: int, most: int = MOST_ROWS) -> None:
    if count > most:
        why = "" if most == MOST_ROWS else ", as this model's lists are long"
        raise TooLarge(f"A request may have {most:,} rows{why}. Split it.")


def _check_column_count(names: Sized) -> None:
    if len(names) > MOST_COLUMNS:
        raise TooLarge(f"A request may name {MOST_COLUMNS:,} columns. Send those of the model.")


def _check_names(names: list[str]) -> None:
    _check_column_count(names)
    if len({*names}) < len(names):
        raise BadInput(f"Column {shown(_repeated(names))} is there twice. Keep one.")


def _repeated(names: Iterable[str]) -> str:
    return Counter(names).most_common(1)[0][0]


def _is_empty(line: list[str]) -> bool:
    return not any(map(str.strip, line))


def _csv_rows(lines: Iterator[list[str]], width: int) -> Iterator[list[str]]:
    """The rows after a header. None is dropped that a writer could have meant as a row."""
    if width > 1:
        lines = (line for line in filter(None, lines) if len(line) > 1 or not _is_empty(line))
    for number, line in enumerate(lines, 1):
        if _is_empty(line) and line != [""]:  # Writers quote a lone missing value.
            raise BadInput(f"Row {number} is empty. Remove it, or write NULL for a missing value.")
        yield line


def _from_header(names: Any, rows: Any) -> Body:
    if not (isinstance(names, list) and isinstance(rows, list) and {*map(type, names)} == {str}):
        raise BadInput("Send the columns' names, and a list of values for each row.")
    _check_names(names)
    _check_row_count(len(rows))
    for number, row in enumerate(rows, 1):
        if not isinstance(row, list) or len(row) != len(names):
            raise BadInput(f"Row {number} must have {len(names)} values, one for each column.")
    columns = map(list, zip(*rows, strict=True)) if rows else ([] for _ in names)
    return Body(dict(zip(names, columns, strict=True)))


def _json(content: bytes) -> dict[str, Any]:
    try:
        body = pydantic_core.from_json(content, cache_strings="keys")
    except ValueError as error:
        raise BadInput(f"The body is not JSON: {error}.") from None
    if not isinstance(body, dict):
        raise BadInput("The body must be a JSON object.")
    # The parser keeps the last of two equal keys. Each key ends in a quote, perhaps white space
    # and a colon. If the objects have as many keys as the text has such ends, none was repeated.
    text = np.frombuffer(content, np.uint8)
    ends = np.count_nonzero((text[1:] == ord(":")) & (text[:-1] <= ord('"')))
    if ends > sum(map(len, _objects(body))):
        _check_keys(content)
    return body


def _objects(body: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The objects whose keys are read: the body, its parts and its rows."""
    yield body
    for part in body.values():
        if type(part) is list:
            yield from (row for row in part[:MOST_ROWS] if type(row) is dict)
        elif type(part) is dict:
            yield part


def _check_keys(content: bytes) -> None:
    """Refuse a key that one of the ``_objects`` has twice."""

    def check(pairs: Any, place: str) -> None:
        if type(pairs) is tuple and len(dict(pairs)) < len(pairs):
            key = shown(_repeated(key for key, _ in pairs))
            raise BadInput(f"{place} has the key {key} twice. Keep one.")

    body = PAIRS.decode(content.decode())
    check(body, "The body")
    for name, part in body:
        check(part, f"The object {shown(name)}")
        for number, row in enumerate(part[:MOST_ROWS] if type(part) is list else (), 1):
            check(row, f"Row {number}")

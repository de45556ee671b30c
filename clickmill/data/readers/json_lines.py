"""Parsing JSON Lines: one object per line. A key that a line lacks is a missing value."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from clickmill.config.file_form import FileForm
from clickmill.core.errors import UserError
from clickmill.data.files.partitions import partition_values
from clickmill.data.readers.layout import (
    Layout,
    find_columns,
    locate_columns,
    names_of,
    numeric_columns,
)
from clickmill.data.readers.rejects import Reject
from clickmill.data.readers.text import Fields
from clickmill.schema.columns import Schema
from clickmill.scorer.row_keys import PAIRS, misspellings, shown
from clickmill.scorer.spelling import json_number
from clickmill.scorer.values import NUMBER, BadValues, from_values

_KEY = r'\s*"(?:[^"\\]|\\.)*"\s*:'
_TYPES = {str: pa.string(), int: pa.int64(), bool: pa.bool_()}
#: How many lines of a piece its types are guessed from. A wrong guess only costs time.
_TYPED_LINES = 200
#: Beyond so many keys that the model does not read, a search for them all would be slow.
_MOST_OTHER_KEYS = 1000


class _Fraction(str):
    """A number with a point or an exponent, kept as text because a float would lose digits."""


def is_json_lines(lines: Sequence[str], name: str) -> bool:
    """Whether a file that begins with these lines is JSON Lines. Other JSON is an error."""
    first = next((line.strip() for line in lines if line.strip()), "")
    if re.match(rf"\{{{_KEY}", first) and not first.endswith(("{", "[", ",")):
        return True
    if re.match(rf"\s*(\[\s*)?\{{{_KEY}", "".join(lines[:4])):
        raise UserError(
            f"{name} is JSON, but not JSON Lines. Write one object to a line, with no brackets "
            "around them, as `jq -c '.[]'` or pandas' to_json(orient='records', lines=True) do."
        )
    return False


def keys_of(lines: Iterable[bytes]) -> dict[str, set[type]]:
    """The keys of these lines' objects, each with the types of its values."""
    keys: dict[str, set[type]] = {}
    for row in _objects(lines):
        for key, value in row.items():
            keys.setdefault(key, set()).add(type(value))
    return keys


def locate_keys(keys: Sequence[str], config: FileForm, schema: Schema, file: str) -> Layout:
    """The layout of JSON Lines that begin with these keys. An optional one may yet appear."""
    given = find_columns([*keys, *partition_values(file)], config, schema)
    every = (*keys, *(name for name in config.optional_columns if name not in given))
    layout = locate_columns(every, config, schema, file)
    return replace(layout, keys=every, names=(*keys,), top=config.skip_lines)


def check_spellings(
    lines: Sequence[bytes], layout: Layout, config: FileForm, schema: Schema, file: str
) -> None:
    """Refuse lines that spell a column's key in another way. They would seem to lack it."""
    names, used = names_of(schema, config.label, config.id_column), {*layout.places.values()}
    for place, other in enumerate(layout.keys):
        for column in () if place in used else layout.places.keys() & names.meanings(other):
            key = layout.keys[layout.places[column]]
            if any(other in row and key not in row for row in _objects(lines)):
                raise UserError(
                    f"In {file}, some lines have the key {key!r} and others {other!r}. Spell it "
                    "in one way."
                )


def with_usual_keys(lines: Sequence[bytes], layout: Layout) -> Layout:
    """Add the keys that a file's first lines show to stand in no column's place, at any depth."""
    used = {layout.keys[place] for place in layout.places.values()}
    keys = {*layout.keys, *_all_keys([*_objects(lines[:_TYPED_LINES])])} - used
    doubtful = {
        key
        for key, column in misspellings(sorted(used), keys)
        if not any(key in row and column in row for row in _objects(lines))
    }
    usual = sorted(keys - doubtful)[:_MOST_OTHER_KEYS]
    return replace(layout, usual_keys=frozenset({*used, *usual}))


def _all_keys(value: Any) -> Iterator[str]:
    left = [value]
    while left:
        if type(value := left.pop()) is dict:
            yield from value
            left += value.values()
        elif type(value) is list:
            left += value


def unscorable_lines(text: bytes, layout: Layout, regular: Fields | None) -> list[Reject]:
    """The lines that are empty objects, or that repeat or misspell a column's key.

    ``regular`` is what ``split_regular`` gave. If it took the text, no key is repeated.
    """
    if regular and not any(column.null_count for column in regular.table.columns):
        return []
    used = {layout.keys[place]: name for name, place in layout.places.items()}
    rejects: list[Reject] = []
    # For each other key: its first line, and the columns' keys that are in none of its lines.
    others: dict[str, tuple[int, set[str]]] = {}
    lines = _unusual_lines(text, layout) if regular else enumerate(io.BytesIO(text))
    for number, line in lines:
        try:
            pairs = PAIRS.decode(line.decode())
        except (ValueError, RecursionError):
            continue  # Parsing reports it.
        if type(pairs) is not tuple:
            continue
        if not (row := dict(pairs)):
            rejects.append(Reject(number, None, "the object is empty"))
        elif len(row) < len(pairs):
            counts = Counter(key for key, _ in pairs)
            twice = [name for key, name in used.items() if counts[key] > 1]
            rejects += [Reject(number, name, "its key is there twice") for name in twice]
        for key in row.keys() - layout.usual_keys:
            if key not in others:
                others[key] = number, {*used}
            others[key][1].difference_update(row)
    for key, column in misspellings(used, others):
        number, lacked = others[key]
        if column in lacked:
            reason = f"the line lacks its key, and has {shown(key)} in its place"
            rejects.append(Reject(number, used[column], reason))
    return rejects


def _unusual_lines(text: bytes, layout: Layout) -> Iterable[tuple[int, bytes]]:
    """The lines with no key, or with one that is not among the usual ones, by number."""
    written = {json.dumps(key, ensure_ascii=a) for key in layout.usual_keys for a in (True, False)}
    known = "|".join(re.escape(key) for key in sorted(written) if key.isprintable())
    key, value = rf"(?:{known})\s*:", r'"(?:[^"\\]|\\.)*"\s*[,\]}]'
    lines = pc.split_pattern(pa.scalar(text, pa.large_binary()), "\n").values
    is_usual = pc.match_substring_regex(lines, f'^[^"]*{key}(?:[^"]|{key}|{value})*$')
    numbers = np.flatnonzero(~is_usual.to_numpy(zero_copy_only=False))
    return zip(numbers.tolist(), lines.take(numbers).to_pylist(), strict=True)


def how_cut_off(text: bytes) -> str | None:
    """Say where a piece without a final newline was truncated, or None if it looks complete."""
    last = text.rpartition(b"\n")[2]
    return "inside an object" if last.strip(b" \t\r\x1a") and not [*_objects([last])] else None


def split_regular(text: bytes, lines: int, layout: Layout, schema: Schema) -> Fields | None:
    """The fast path, in Arrow. None unless each line is an object and each column has one type."""
    if text.startswith(b"{") + text.count(b"\n{") != lines:
        return None
    first, types = [*_objects(islice(io.BytesIO(text), _TYPED_LINES))], {}
    for name, place in layout.places.items():
        key, numeric = layout.keys[place], name in numeric_columns(schema)
        is_vector = any(feature.name == name for feature in schema.layout.own_layer_features)
        kind = _type_of([row.get(key) for row in first], numeric or is_vector)
        if kind is None or (pa.types.is_list(kind) and name not in schema.layout.lists):
            return None
        types[key] = kind
    reading = pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1)
    parsing = pyarrow.json.ParseOptions(pa.schema(types), unexpected_field_behavior="ignore")
    try:
        table = pyarrow.json.read_json(pa.BufferReader(text), reading, parsing)
        table.validate(full=True)
    except pa.ArrowInvalid:
        return None
    if table.num_rows != lines:
        return None
    columns = {name: table[layout.keys[place]] for name, place in layout.places.items()}
    return Fields(pa.table(columns), np.arange(lines))


def split_any(text: bytes, layout: Layout, config: FileForm, schema: Schema, most: int) -> Fields:
    """The slow path, in Python. Gives values as text, and handles blank and ``most`` bad lines."""
    decoder = json.JSONDecoder(
        parse_int=str, parse_float=lambda word: _Fraction(json_number(word)), parse_constant=str
    )
    keys = [layout.keys[place] for place in layout.places.values()]
    rows, line_numbers, rejects = [], [], []
    for number, line in enumerate(io.BytesIO(text)):
        if not line.strip(b" \t\r\n\x1a"):
            continue
        try:
            if not isinstance(row := decoder.decode(line.decode()), dict):
                raise ValueError
            values = [*map(row.get, keys)]
            if re.search(rb"\\u[dD]", line):  # A lone surrogate is not valid text.
                json.dumps(values, ensure_ascii=False).encode()
        except (ValueError, RecursionError) as error:
            wrong = "valid UTF-8" if isinstance(error, UnicodeError) else "one JSON object"
            rejects.append(Reject(number, None, f"the line is not {wrong}"))
            if len(rejects) >= most:
                break
        else:
            rows.append(values)
            line_numbers.append(number)
    columns, lists = {}, schema.layout.lists
    bad_rows: dict[int, Reject] = {}
    for place, name in enumerate(layout.places):
        cells = [row[place] for row in rows]
        if config.decimal != "." and name in numeric_columns(schema):
            cells = [c.replace(".", config.decimal) if type(c) is _Fraction else c for c in cells]
        if name in lists:
            cells = [*map(_bare_numbers, cells)]
        try:
            columns[name] = from_values(cells, name in lists)
        except BadValues as bad:
            for index, reason in bad.reasons.items():
                bad_rows.setdefault(index, Reject(line_numbers[index], name, reason))
                cells[index] = None
            columns[name] = from_values(cells, name in lists)
    good = np.delete(np.arange(len(rows)), [*bad_rows])
    rejects = sorted([*rejects, *bad_rows.values()], key=lambda reject: reject.line)
    return Fields(pa.table(columns).take(good), np.array(line_numbers, np.int64)[good], rejects)


def _bare_numbers(cell: Any) -> Any:
    """A list of numbers with a fraction as it was written, so that a vector is known for one."""
    if type(cell) is not list or _Fraction not in map(type, cell):
        return cell
    items = ["NaN" if item is None else str(item) for item in cell]
    return (
        f"[{', '.join(items)}]" if all(NUMBER.fullmatch(v) or v == "NaN" for v in items) else cell
    )


def _objects(lines: Iterable[bytes]) -> Iterable[dict[str, Any]]:
    """Parse the lines that hold a JSON object, and skip the others."""
    for line in lines:
        with suppress(ValueError, RecursionError):
            if line.lstrip().startswith(b"{"):
                yield json.loads(line)


def _type_of(values: list[Any], numeric: bool) -> pa.DataType | None:
    """The one Arrow type that holds all these values exactly, or None."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {list}:
        items = _type_of([item for value in values for item in value or ()], numeric)
        return pa.list_(items) if items in (*_TYPES.values(), pa.float64()) else None
    if numeric and kinds <= {int, float}:
        return pa.float64()
    return _TYPES.get(next(iter(kinds), str)) if len(kinds) < 2 else None

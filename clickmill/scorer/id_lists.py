"""Lists of ids: splitting them into items, and putting those into slots."""

from collections.abc import Callable
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.scorer.id_rules import to_hashed_ids, to_ids_as_first_released
from clickmill.scorer.spelling import LIST_START, parse_list, parse_list_as_first_released
from clickmill.scorer.values import (
    MAX_LIST_BYTES,
    BadValues,
    LazyReasons,
    as_written,
    decoded,
    each_distinct,
    is_text,
    refuse_rows,
    to_text,
)

#: No multi-hot feature has more slots, so the rest of a list is never used.
MAX_SLOTS = 1024
#: Hashing takes many times the memory of its input, so long lists go a few at a time.
_ITEMS_AT_ONCE = 2**19
#: In so many different lists, a separator would have shown.
_MANY_LISTS = 20


def to_id_lists(
    column: pa.Array,
    separator: str,
    to_ids: Callable[[pa.Array], np.ndarray] = to_hashed_ids,
    last: bool = False,
) -> pa.Array:
    """list<int64> of each list's first or ``last`` ``MAX_SLOTS`` ids, without missing items.

    A lone value is a list of one.
    """
    column = decoded(column)
    if pa.types.is_struct(column.type) or pa.types.is_map(column.type):
        raise ValueError(f"it holds {column.type}, where lists of single values are expected")
    if pa.types.is_nested(column.type):
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        refuse_rows(sizes > MAX_LIST_BYTES // 2, f"a list has over {MAX_LIST_BYTES // 2:,} items")
    else:
        column = (as_written if to_ids is to_ids_as_first_released else to_text)(column)
        sizes = pc.binary_length(column).to_numpy()
        refuse_rows(sizes > MAX_LIST_BYTES, f"a list has over {MAX_LIST_BYTES:,} bytes")
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // _ITEMS_AT_ONCE)) + 1
    parts = []
    for start, stop in pairwise([0, *cuts.tolist(), len(column)]):
        try:
            parts.append(_id_lists(column[start:stop], separator, to_ids, last))
        except BadValues as bad:
            raise _in_rows(bad, np.arange(start, stop)) from None
    return pa.concat_arrays(parts)


def other_separator(column: pa.Array, separator: str | None) -> str | None:
    """The mark that evidently separates the items of lists in text, if it is another one.

    ``separator`` is ``data.list_separator``. Where it is set, more evidence is needed.
    """
    if not is_text(column := decoded(column)):
        return None
    text = to_text(column)
    if pc.any(pc.match_substring(text, separator or "|")).as_py():
        return None
    text = pc.ascii_trim_whitespace(pc.unique(text))
    text = text.filter(pc.invert(pc.match_substring_regex(text, f"{LIST_START}|^$")))

    def share(pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0

    # A request may hold one row, whose one item is "New York", or "Paris, Texas".
    for mark in ",;^|\t":
        code = f"\\x{ord(mark):02x}"
        if share(rf"\S{code}\S") >= 0.1 or (separator is None and share(code)):
            return mark
    if share(r"^\S*[0-9]\S*( \S*[0-9]\S*)+$") >= 0.1 or (
        separator is None and len(text) >= _MANY_LISTS and share(" ")
    ):
        return "," if share(", ") else " "
    return None


def check_separator(column: pa.Array, separator: str | None) -> None:
    """With the wrong separator, each whole list would pass for one id."""
    if mark := other_separator(column, separator):
        raise ValueError(
            f"the lists hold {mark!r} but never {separator or '|'!r}. Set data.list_separator to "
            'the mark between their items, or give them as lists, such as ["a", "b"]'
        )


def to_slots(lists: pa.Array, slots: int, last: bool = False) -> np.ndarray:
    """The first or ``last`` ids of each list, in order, as int64 [rows, slots], padded with -1."""
    return into_slots(lists.values.to_numpy(), lists.offsets.to_numpy(), slots, last)


def into_slots(values: np.ndarray, offsets: np.ndarray, slots: int, last: bool) -> np.ndarray:
    """As ``to_slots``, for the lists that begin and end at these offsets."""
    starts = np.maximum(offsets[:-1], offsets[1:] - slots) if last else offsets[:-1]
    places = starts[:, None] + np.arange(slots)
    filled = places < offsets[1:, None]
    ids = np.full(places.shape, -1, np.int64)
    ids[filled] = values[places[filled]]
    return ids


def _id_lists(
    column: pa.Array, separator: str, to_ids: Callable[[pa.Array], np.ndarray], last: bool
) -> pa.Array:
    if not pa.types.is_nested(column.type):
        parse = parse_list_as_first_released if to_ids is to_ids_as_first_released else parse_list
        if pc.any(pc.match_substring_regex(column, rf"\[|{LIST_START}")).as_py():
            lists = each_distinct(column, lambda field: parse(field, separator), object)
            column = pa.array(lists, pa.list_(pa.large_string()))
        else:
            column = pc.split_pattern(column, separator)
    edges = np.append(0, np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy()))
    try:
        ids = to_ids(pc.list_flatten(column))
    except BadValues as bad:
        raise _in_rows(bad, np.repeat(np.arange(len(column)), np.diff(edges))) from None
    if not (filled := ids >= 0).all():
        ids, edges = ids[filled], np.append(0, np.cumsum(filled))[edges]
    if (lengths := np.diff(edges)).max(initial=0) > MAX_SLOTS:
        ends = np.repeat(edges[1:] - 1 if last else edges[:-1], lengths)
        ids = ids[np.abs(np.arange(len(ids)) - ends) < MAX_SLOTS]
        edges = np.append(0, np.cumsum(np.minimum(lengths, MAX_SLOTS)))
    return pa.ListArray.from_arrays(edges.astype(np.int32), ids)


def _in_rows(bad: BadValues, owners: np.ndarray) -> BadValues:
    """The same faults by row, given the row of each value."""
    values = np.fromiter(bad.reasons, np.int64)
    rows, first = np.unique(owners[values], return_index=True)
    return BadValues(
        LazyReasons(rows, lambda row: bad.reasons[values[first[rows.searchsorted(row)]]])
    )

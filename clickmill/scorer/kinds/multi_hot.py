"""Multi-hot features: a list of ids to a row, whose embeddings are pooled."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..id_rules import DEFAULT_RULE, IdRule
from ..plain_ids import plain_texts
from ..spelling import LIST_START, parse_bracketed_list, parse_list
from ..values import (
    MAX_LIST_BYTES,
    BadValues,
    LazyReasons,
    as_written,
    decoded,
    each_distinct,
    is_text,
    refuse_rows,
    to_text,
    with_setting,
)
from ..vectors import FLOATS_ARE_NO_IDS, are_printed_floats, are_typed_floats, may_hold
from .kind import Feature, FeatureKind, ValueForm

#: No multi-hot feature has more slots, so the rest of a list is never used.
MAX_SLOTS = 1024
#: Hashing takes many times the memory of its input, so long lists go a few at a time.
_ITEMS_AT_ONCE, _ITEMS_TO_SAVE_MEMORY = 2**19, 2**17
#: In so many different lists, a separator would have shown.
_MANY_LISTS = 20
#: A file's first rows may hold no list, so each piece of at least so many rows is checked too.
_CHECKED_ROWS = 1000
#: Beyond so many items, or characters of text, Arrow's kernels are quicker than plain Python.
_MOST_PLAIN_ITEMS, _MOST_PLAIN_CHARACTERS = 2048, 2**16
_LIST_MARKS = re.compile(r"[,;^|\s]")
#: Text with any of these is left to Arrow: brackets, Hive's separator, and a fraction.
_NOT_PLAIN = re.compile(r"[\[{(\x02]|[.,][0-9]|[0-9.][eE]-")
#: Hive puts this control character between items. No id has it, so it needs no setting.
_HIVE_SEPARATOR = "\x02"


def to_id_lists(
    column: pa.Array,
    separator: str,
    rule: IdRule = DEFAULT_RULE,
    last: bool = False,
    saves_memory: bool = False,
) -> pa.Array:
    """A column as list<int64>: each list's first or ``last`` ``MAX_SLOTS`` ids.

    Missing items are left out, and a lone value is a list of one.
    """
    column = decoded(column)
    if pa.types.is_struct(column.type) or pa.types.is_map(column.type):
        raise ValueError(f"it holds {column.type}, where lists of single values are expected")
    if pa.types.is_nested(column.type):
        sizes = pc.list_value_length(column).fill_null(0).to_numpy()
        refuse_rows(sizes > MAX_LIST_BYTES // 2, f"a list has over {MAX_LIST_BYTES // 2:,} items")
    else:
        column = as_written(column) if rule.verbatim else to_text(column)
        sizes = pc.binary_length(column).to_numpy()
        refuse_rows(sizes > MAX_LIST_BYTES, f"a list has over {MAX_LIST_BYTES:,} bytes")
        column = column if rule.verbatim else _without_hive_separators(column, separator)
    refuse_rows(_are_floats(column, separator), FLOATS_ARE_NO_IDS)
    at_once = _ITEMS_TO_SAVE_MEMORY if saves_memory else _ITEMS_AT_ONCE
    cuts = np.flatnonzero(np.diff(np.cumsum(sizes) // at_once)) + 1
    parts = []
    for start, stop in pairwise([0, *cuts.tolist(), len(column)]):
        try:
            parts.append(_id_lists(column[start:stop], separator, rule, last))
        except BadValues as bad:
            raise _in_rows(bad, np.arange(start, stop)) from None
    return pa.concat_arrays(parts)


def holds_floats(column: pa.Array) -> bool:
    """Whether a column has lists of floats, as a type or printed."""
    column = decoded(column)
    return bool(_are_floats(to_text(column) if is_text(column) else column, "|").any())


def other_separator(column: pa.Array, separator: str | None) -> str | None:
    """The mark that evidently separates the items of lists in text, if it is another one.

    ``separator`` is ``data.list_separator``. Where it is set, more evidence is needed.
    """
    if not is_text(column := decoded(column)):
        return None
    text = _without_hive_separators(to_text(column), separator or "|")
    if pc.any(pc.match_substring(text, separator or "|")).as_py():
        return None
    text = pc.ascii_trim_whitespace(pc.unique(text))
    if not pc.any(pc.match_substring_regex(text, r"^[\[{].*[,'\"]")).as_py():
        # Go prints [a b], which would pass for a list of the one phrase.
        text = pc.replace_substring_regex(text, r"^\[(.*[A-Za-z].*)\]$", r"\1")
    text = text.filter(pc.invert(pc.match_substring_regex(text, f"{LIST_START}|^$")))

    def share(pattern: str) -> float:
        return pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0

    # A request may hold one row, whose one item is "New York", or "Paris, Texas".
    for mark in ",;^|\t":
        code = f"\\x{ord(mark):02x}"
        if share(rf"\S{code}\S") >= 0.1 or (separator is None and share(code)):
            return mark
    if share(r"^\S*[0-9]\S*( +\S*[0-9]\S*)+$") >= 0.1 or (
        separator is None
        and share(" ")
        and (len(text) >= _MANY_LISTS or (len(column) >= _MANY_LISTS and _words_recur(text)))
    ):
        return "," if share(", ") else " "
    return None


def check_separator(column: pa.Array, separator: str | None) -> None:
    """Refuse lists that use another separator. Each whole list would pass for one id."""
    if mark := other_separator(column, separator):
        problem = f"the lists hold {mark!r} but never {separator or '|'!r}"
        advice = 'Give them as lists, such as ["a", "b"]'
        setting = "data.list_separator to the mark between their items"
        raise ValueError(with_setting(f"{problem}. {advice}", setting))


def to_slots(lists: pa.Array, slots: int, last: bool = False) -> np.ndarray:
    """The first or ``last`` ids of each list, in order, as int64 [rows, slots], padded with -1."""
    return _into_slots(lists.values.to_numpy(), lists.offsets.to_numpy(), slots, last)


def _without_hive_separators(text: pa.Array, separator: str) -> pa.Array:
    if may_hold(text, _HIVE_SEPARATOR):
        return pc.replace_substring(text, _HIVE_SEPARATOR, separator)
    return text


def _words_recur(text: pa.Array) -> bool:
    """Whether several lists with spaces are made only of words that other lists have too."""
    lists = [{*each.split()} for each in text.to_pylist()]
    counts = Counter(chain.from_iterable(lists))
    return sum(len(words) > 1 and all(counts[word] > 1 for word in words) for words in lists) > 1


def _are_floats(column: pa.Array, separator: str) -> np.ndarray:
    is_printed = column.type == pa.large_string()
    return are_printed_floats(column, separator) if is_printed else are_typed_floats(column)


def _into_slots(values: np.ndarray, offsets: np.ndarray, slots: int, last: bool) -> np.ndarray:
    starts = np.maximum(offsets[:-1], offsets[1:] - slots) if last else offsets[:-1]
    places = starts[:, None] + np.arange(slots)
    filled = places < offsets[1:, None]
    ids = np.full(places.shape, -1, np.int64)
    ids[filled] = values[places[filled]]
    return ids


def _id_lists(column: pa.Array, separator: str, rule: IdRule, last: bool) -> pa.Array:
    if not pa.types.is_nested(column.type):
        parse = parse_bracketed_list if rule.verbatim else parse_list
        if pc.any(pc.match_substring_regex(column, rf"\[|{LIST_START}")).as_py():
            lists = each_distinct(column, lambda field: parse(field, separator), object)
            column = pa.array(lists, pa.list_(pa.large_string()))
        else:
            column = pc.split_pattern(column, separator)
    edges = np.append(0, np.cumsum(pc.list_value_length(column).fill_null(0).to_numpy()))
    try:
        ids = rule.to_ids(pc.list_flatten(column))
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
    faults = values[first]  # The first bad value of each row.
    return BadValues(LazyReasons(rows, lambda row: bad.reasons[faults[rows.searchsorted(row)]]))


def _plain_lists(values: Sequence[Any], separator: str) -> list[Sequence[Any]] | None:
    """Each row's items, as ``to_id_lists`` would split them."""
    kinds = {*map(type, values)} - {type(None)}
    if kinds <= {list, np.ndarray}:
        if any(isinstance(each, np.ndarray) and each.ndim != 1 for each in values):
            return None
        return [v if type(v) is list else [] if v is None else v.tolist() for v in values]
    if (texts := plain_texts(values)) is None or bool in kinds:
        return None
    joined = "".join(texts)
    if len(joined) > _MOST_PLAIN_CHARACTERS:
        return None
    # Where commas part the items and there is no other mark, 25,26 holds no fraction.
    if not (separator == "," and joined.replace(",", "").isalnum()) and _NOT_PLAIN.search(joined):
        return None
    if not any(separator in text for text in texts) and _LIST_MARKS.search(joined):
        return None
    return [text.split(separator) for text in texts]


def _convert_plain(values: Sequence[Any], feature: Feature, form: ValueForm) -> np.ndarray | None:
    if (lists := _plain_lists(values, form.separator)) is None:
        return None
    lengths = [*map(len, lists)]
    if sum(lengths) > _MOST_PLAIN_ITEMS:
        return None
    if (ids := form.id_rule.plain_ids([*chain.from_iterable(lists)])) is None:
        return None
    edges = np.append(0, np.cumsum(ids >= 0))[np.append(0, np.cumsum(lengths, dtype=int))]
    return _into_slots(ids[ids >= 0], edges, feature.slots, feature.keep_last)


def _convert(column: pa.Array, feature: Feature, form: ValueForm) -> pa.Array:
    if len(column) >= _CHECKED_ROWS and not form.id_rule.verbatim:
        check_separator(column, form.separator)
    return to_id_lists(column, form.separator, form.id_rule, feature.keep_last, form.saves_memory)


def _check(column: pa.Array, form: ValueForm) -> None:
    if not form.id_rule.verbatim:
        check_separator(column, form.list_separator)


def _store(lists: pa.Array, form: ValueForm) -> pa.Array:
    return lists.cast(pa.list_(pa.from_numpy_dtype(form.id_rule.stored_type)))


def _to_slots(lists: pa.Array, feature: Feature) -> np.ndarray:
    return to_slots(lists, feature.slots, feature.keep_last)


def _examples(feature: Feature, made_up: np.ndarray, form: ValueForm) -> list[Any]:
    # The second list is too long for its slots, so that the example shows which end is kept.
    items = [form.id_rule.example(slot, slot) for slot in range(feature.slots)]
    return [items[:1], [*(items if feature.keep_last else ()), *form.id_rule.tricky], None]


KIND = FeatureKind(
    name="multi-hot",
    setting="lists",
    description="Multi-hot features, each with how many ids of its list to use.",
    tensor="ids",
    entry="lists",
    convert=_convert,
    convert_plain=_convert_plain,
    check=_check,
    store=_store,
    examples=_examples,
    to_slots=_to_slots,
    most_slots=MAX_SLOTS,
    truncates=True,
)

"""Guessing from a sample what each column is, and whether it gives the label away."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.core.errors import UserError
from clickmill.core.metrics import auc_of
from clickmill.ingest import columns

_LABELS = re.compile(r"(is_?|was_?|has_?)?(label|click|clicked|clk|target|y)", re.IGNORECASE)
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|ids|code|zip|key|uid)$)|[a-z]I[dD]$|(?<=[^\x00-\x7f])ID$")
_TIME_NAME = re.compile(r"(^|[\W_])(timestamp|ts|time|datetime|date|at)$", re.IGNORECASE)
_DATE = r"^\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./]\d\d?[./]\d{4})($|[ T])"
_EPOCH = r"^1\d{9}(\d{3})*(\.\d+)?$"
_MOST_SLOTS = 64
#: No honest column of a click log comes near this by itself.
LEAK_AUC = 0.97
_FEWEST_CLICKS = 10


@dataclass(frozen=True)
class Guess:
    role: Literal["number", "category", "list", "row id", "unused"]
    #: The evidence, for a comment in the recipe.
    why: str
    slots: int = 0


def find_label(table: pa.Table, wanted: str | None, file: str) -> str:
    binary = []
    for name in table.column_names:
        with suppress(ValueError):
            labels = columns.to_labels(table[name], required=False)
            if np.mean(labels >= 0) > 0.9:
                binary.append(name)
    named = [name for name in binary if name == wanted or (not wanted and _LABELS.fullmatch(name))]
    if len(found := named if named or wanted else binary) == 1:
        return found[0]
    if not binary:
        raise UserError(f"{file} has no label: no column holds only 0 and 1. Give labelled rows.")
    problem = f"no column {wanted!r} of 0 and 1" if wanted else "several columns of 0 and 1"
    raise UserError(f"{file} has {problem}. Choose one with --label: {', '.join(binary[:10])}.")


def find_mark(table: pa.Table, decimal: str) -> str:
    """The separator of the lists that are written as text."""
    texts = [_filled(table[name]) for name in table.column_names if _is_single(table[name])]
    texts = [text for text in texts if len(text) and _share_of_numbers(text, decimal) < 0.95]
    for mark in "|;,^":
        if any(_share(text, _joined_by(mark)) > 0.1 for text in texts):
            return mark
    return "|"


def has_decimal_commas(table: pa.Table) -> bool:
    texts = [_filled(table[name]) for name in table.column_names if _is_single(table[name])]
    return any(
        _share_of_numbers(text, ",") == 1 and _share(text, r"^-?0,|,(\d\d?|\d{4,})$") > 0.1
        for text in texts
        if len(text)
    )


def guess(name: str, column: pa.Array, mark: str, decimal: str) -> Guess:
    try:
        return _guess(name, column, mark, decimal)
    except (ValueError, pa.ArrowException) as error:
        return Guess("unused", f"cannot be read: {error}")


def auc_alone(column: pa.Array, labels: np.ndarray, mark: str, decimal: str) -> float:
    """How well the column alone tells the clicks, by its order or by its values."""
    if min(np.sum(labels == 0), np.sum(labels == 1)) < _FEWEST_CLICKS:
        return 0.5
    aucs = [0.5]
    with suppress(ValueError, pa.ArrowException):
        numbers = columns.to_numbers(column, decimal)
        auc = auc_of(labels, np.nan_to_num(numbers, nan=-np.inf))
        aucs += [auc, 1 - auc]
    with suppress(ValueError, pa.ArrowException):
        if _is_single(column):
            ids = columns.to_text(column).dictionary_encode().indices.to_numpy()
        else:
            ids = columns.to_slots(columns.to_id_lists(column, mark), 1)[:, 0]
        _, codes, counts = np.unique(ids, return_inverse=True, return_counts=True)
        # Rare values are pooled, so that a column which is filled only after a click shows.
        codes = np.where(counts[codes] > 2, codes + 1, 0)
        # Rates from one half of the rows are tried on the other, or any row id would score 1.
        half = np.random.default_rng(0).random(len(codes)) < 0.5
        clicks, seen = (np.bincount(codes, w) for w in (half * (labels == 1), half * 1.0))
        rates = (clicks + np.mean(labels == 1)) / (seen + 1)
        aucs.append(auc_of(labels[~half], rates[codes][~half]))
    return max(aucs)


def _guess(name: str, column: pa.Array, mark: str, decimal: str) -> Guess:
    if not _is_single(column):
        return _as_list(column, mark)
    if pa.types.is_floating(column.type) and not _ID_NAME.search(name):
        column = column.cast(pa.string())
    text = _filled(column)
    if not len(text):
        return Guess("unused", "is empty")
    distinct, numeric = len(pc.unique(text)), _share_of_numbers(text, decimal)
    seen = f"{distinct:,} distinct, such as {text[0].as_py()[:30]!r}"
    if len(text) < len(column):
        seen += f"; {1 - len(text) / len(column):.0%} missing"
    if _share(text, _DATE) > 0.9 or (_TIME_NAME.search(name) and _share(text, _EPOCH) > 0.9):
        return Guess("unused", f"is a time, which later rows will not repeat ({seen})")
    if numeric < 0.95 and _share(text, rf"^\[.*\]$|{_joined_by(mark)}") > 0.05:
        return _as_list(column, mark)
    whole = _share(text, r"^-?\d+(\.0+)?$") == 1
    coded = whole and (_ID_NAME.search(name) or _share(text, r"^(0\d|\d{9})") > 0.05)
    if distinct == len(column) > 100:
        counts_up = whole and np.all(np.diff(columns.to_numbers(text)) >= 0)
        if numeric < 0.95 or coded or counts_up:
            return Guess("row id", f"differs in every row ({seen})")
    if numeric < 0.95 or coded:
        return Guess("category", seen)
    if numeric < 1:
        seen += f"; {1 - numeric:.2%} are not numbers, and make their rows bad"
    return Guess("number", seen)


def _joined_by(mark: str) -> str:
    # Prose has a space after its commas.
    return rf"^[^\[].*{mark}\S" if mark in (";", ",") else rf"\Q{mark}\E"


def _as_list(column: pa.Array, mark: str) -> Guess:
    lengths = pc.list_value_length(columns.to_id_lists(column, mark)).to_numpy()
    slots = int(np.clip(np.quantile(lengths, 0.999, method="higher"), 1, _MOST_SLOTS))
    return Guess("list", f"{lengths.mean():.1f} ids on average, at most {lengths.max()}", slots)


def _is_single(column: pa.Array) -> bool:
    return not pa.types.is_nested(column.type)


def _filled(column: pa.Array) -> pa.Array:
    try:
        text = columns.to_text(column)
        return text.filter(columns.to_hashed_ids(text) >= 0)
    except (ValueError, pa.ArrowException):
        return pa.array([], pa.large_string())


def _share(text: pa.Array, pattern: str) -> float:
    return pc.mean(pc.match_substring_regex(text, pattern)).as_py()


def _share_of_numbers(text: pa.Array, decimal: str) -> float:
    first = text[:2000]
    try:
        columns.to_numbers(first, decimal)
    except columns.BadValues as bad:
        return 1 - len(bad.reasons) / len(first)
    return 1.0

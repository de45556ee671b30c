"""Guessing each sampled column's role from its values and its name."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.scorer.id_rules import DEFAULT_RULE
from clickmill.scorer.kinds import KINDS
from clickmill.scorer.kinds.kind import Feature, ValueForm
from clickmill.scorer.kinds.vector import vector_length
from clickmill.scorer.values import BadValues, to_text

_MAX_SLOTS = 64
_MARKS = "|;,^"
#: In lists of words, this share of the words, and this many, also occur at another place.
_MOVING_WORDS, _FEWEST_WORDS = 0.6, 6
_DATE = r"^\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[./]\d\d?[./]\d{4})($|[ T])"
_CLOCK = r"\d:\d\d"
_RANGE = r"^(\([^,]*,[^,]*\]|\[[^,]*,[^,]*\))$"
#: A column with less than this share of numbers is text.
NUMERIC = 0.95
#: A dense feature needs this share of numbers, because any other value makes a bad row.
_DENSE = 0.998
#: So many of a column's vectors are read.
_VECTORS = 2000


@dataclass(frozen=True)
class Guess:
    """A column's guessed role, with the evidence for it."""

    role: Literal[
        "dense", "sparse", "multi-hot", "vector", "position", "row id", "unused", "unreadable"
    ]
    #: The evidence, for the table of decisions and a comment in the recipe.
    why: str
    slots: int = 0
    #: The evidence that it is not known before ranking, if any. It is then left out.
    leak: str | None = None
    #: Why it is known before ranking however strong it is, if it is.
    trusted: str | None = None
    #: The evidence of a leak that the trust overrules.
    despite: str | None = None
    #: Whether its values change from day to day, so that the data checks must ignore it.
    drifts: bool = False


def has_decimal_commas(sample: list[SampledColumn]) -> bool:
    with_commas = (column for column in sample if column.share(r"^-?0,|,(\d\d?|\d{4,})$") > 0.1)
    return any(column.share_of_numbers(",") == 1 for column in with_commas)


def find_list_separator(sample: list[SampledColumn]) -> str:
    """Guess the separator between the items of lists that are written as text."""
    if any(names.declared_type(column.name) == "token_seq" for column in sample):
        return " "
    texts = [c for c in sample if c.share_of_numbers(c.decimal) < NUMERIC and _may_be_list(c)]
    found = (mark for mark in _MARKS if any(c.share(_list_pattern(mark)) > 0.1 for c in texts))
    return next(found, " " if any(_has_lists(column, " ") for column in texts) else "|")


def holds_dates(column: SampledColumn) -> bool:
    return column.share(_DATE) > 0.9


def guess_role(column: SampledColumn, labels: np.ndarray, days: np.ndarray | None) -> Guess:
    """Guess a column's role, and check it for drift. ``days`` numbers each row's day."""
    try:
        guess = _guess_from_values(column, labels)
        if guess.role in ("unused", "unreadable", "vector"):
            return guess
        column.as_feature("sparse" if guess.role == "row id" else guess.role)
    except (ValueError, pa.ArrowException) as error:
        return Guess("unreadable", f"cannot be read: {error}")
    return guess if guess.role == "row id" else with_drift(column, guess, days)


def with_drift(column: SampledColumn, guess: Guess, days: np.ndarray | None) -> Guess:
    """Mark a feature whose values change from day to day."""
    drifts = days is not None and _drifts(column.as_feature(guess.role), days)
    return replace(guess, drifts=drifts or names.is_calendar(column.name))


def _guess_from_values(column: SampledColumn, labels: np.ndarray) -> Guess:
    declared = names.declared_type(column.name)
    if column.is_vector:
        return _guess_vector(column)
    if pa.types.is_nested(column.values.type) or declared == "token_seq":
        return _guess_list(column)
    text, rows = column.text, len(column.values)
    if not len(text):
        to_text(column.values)  # Raises, if that is why there is no text.
        return Guess("unused", "is empty")
    example = repr(text[0].as_py()[:30])
    if column.distinct == 1 and len(text) == rows:
        return Guess("unused", f"is always {example}")
    seen = f"{column.distinct:,} distinct, such as {example}"
    if len(text) < rows:
        seen += f"; {1 - len(text) / rows:.0%} missing"
    if holds_dates(column):
        return Guess("unused", f"is a time, which later rows will not repeat ({seen})")

    numeric = column.share_of_numbers(column.decimal)
    is_unique = rows > 100 and column.distinct > 0.999 * rows
    if numeric < NUMERIC or declared == "token":
        if _may_be_list(column) and (guess := _guess_text_list(column)):
            return guess
        return Guess("row id", "differs in every row") if is_unique else Guess("sparse", seen)
    if _are_integers(column):
        code = _evidence_of_codes(column, labels)
        if is_unique and (code or np.all(np.diff(column.numbers) >= 0)):
            return Guess("row id", "differs in every row")
        if code:
            return Guess("sparse", f"codes, {code}; {seen}")
    if numeric < _DENSE:
        words = f"{1 - numeric:.1%} of its values are not numbers"
        if column.distinct < rows / 20:
            return Guess("sparse", f"{words}; {seen}")
        return Guess("unreadable", f"is a number, but {words}; leave those empty")
    if numeric < 1:
        seen += f"; {1 - numeric:.2%} are not numbers, and make their rows bad"
    return Guess("dense", seen)


def _guess_vector(column: SampledColumn) -> Guess:
    form = ValueForm(DEFAULT_RULE, column.decimal, column.list_separator)
    rows = np.linspace(0, len(column.values) - 1, min(len(column.values), _VECTORS)).astype(int)
    values = column.values.take(rows)
    if length := vector_length(values, form):
        try:
            KINDS["vector"].convert(values, Feature(column.name, KINDS["vector"], 0, length), form)
            return Guess("vector", f"lists of {length:,} floats", length)
        except BadValues as bad:
            if len(bad.reasons) <= (1 - _DENSE) * len(values):
                return Guess("vector", f"lists of {length:,} floats, and a few bad ones", length)
    return Guess("unreadable", "holds lists of floats of no one length, so neither ids nor vectors")


def _are_integers(column: SampledColumn) -> bool:
    """Whether all numbers are integers, in the text too: a large float32 loses its fraction."""
    numbers = column.numbers[~np.isnan(column.numbers)]
    has_fractions = np.any(numbers % 1) or column.share(r"[.,]\d*[1-9]\d*\s*$")
    return bool(column.share(r"\d")) and not has_fractions  # Booleans have no digits.


def _evidence_of_codes(column: SampledColumn, labels: np.ndarray) -> str | None:
    """Say why integers look like category codes, or return None if they look like quantities."""
    if names.is_id(column.name):
        return "by its name"
    if names.is_quantity(column.name) or names.declared_type(column.name) == "float":
        return None
    if names.is_code(column.name) or names.is_calendar(column.name):
        return "by its name"
    if column.share(r"^(0\d|-?\d{9})") > 0.05:
        return "by their digits"
    present = ~np.isnan(column.numbers)
    numbers = column.numbers[present].astype(np.float64)
    values, ranks, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    if len(values) < 3:
        return None
    # In a count, 7 is about as frequent as 6 or 8. The two ends may be a default and a cap.
    gaps = np.diff(values)
    adjacent = gaps == gaps.min()
    near = np.maximum(np.append(0, counts[:-1] * adjacent), np.append(counts[1:] * adjacent, 0))
    stands_out = (counts > 2 * near + 3 * np.sqrt(near) + 2)[1:-1]
    if counts[1:-1][stands_out].sum() > 0.2 * counts[1:-1].sum():
        return "as neighbouring values differ in frequency"
    if _rates_jump(np.bincount(ranks, labels[present] == 1), counts):
        return "as neighbouring values differ in click rate"
    return None


def _rates_jump(clicks: np.ndarray, counts: np.ndarray) -> bool:
    """Whether the click rates of rising values lie on no smooth curve."""
    rate = clicks.sum() / counts.sum()
    enough = counts * min(rate, 1 - rate) >= 2
    if enough.sum() < 5:
        return False
    # After the arcsine transform, a rate's variance is one over its number of rows.
    angles, variances = 2 * np.arcsin(np.sqrt(clicks / counts))[enough], 1 / counts[enough]
    bends = np.diff(angles, 2) ** 2 / np.convolve(variances, [1, 4, 1], "valid")
    # By chance alone the median is 0.45. It ignores a single step, as from 0 to 1.
    return bool(np.median(bends) > 0.7 + 5 / np.sqrt(len(bends)))


def _may_be_list(column: SampledColumn) -> bool:
    """Whether a column of text could hold lists of ids. An item's title may have any mark."""
    is_single = names.declared_type(column.name) == "token" or names.is_item(column.name)
    is_single = is_single or column.share(_CLOCK) > 0.9 or column.share(_RANGE) > 0.05
    return not (is_single or column.is_vector)


def _list_pattern(mark: str) -> str:
    if mark == " ":  # Unlike the words of a name, ids have digits.
        return r"^\S*\d\S*( \S*\d\S*)+$"
    # Prose has a space after its commas, and a range such as (10,50] a bracket in front.
    return rf"^[^\[({{].*{mark}\S" if mark in (";", ",") else rf"\Q{mark}\E"


def _has_lists(column: SampledColumn, mark: str) -> bool:
    """Whether the mark evidently separates a list's items, and not the parts of a name."""
    item, code = rf"[^\s\{mark}]*\d[^\s\{mark}]*", rf"\Q{mark}\E"
    # Some names look like lists of ids too, as "S21 5G" does.
    if column.share(rf"^{item}({code}{item})+$") > max(0.1, 0.9 * column.share(code)):
        return True
    if column.share(code) <= 0.1 or (mark == " " and column.share("[(),;/|]") > 0.1):
        return False
    # An item may stand anywhere in a list. A first name or a brand keeps its place.
    lists = [each.split(mark) for each in pc.unique(column.examples).to_pylist()]
    places = Counter(word for word, _ in {(w, n) for own in lists for n, w in enumerate(own)})
    moves = [places[word] > 1 for own in lists if len(own) > 1 for word in own]
    return sum(moves) >= max(_MOVING_WORDS * len(moves), _FEWEST_WORDS)


def _guess_text_list(column: SampledColumn) -> Guess | None:
    """Guess for text that holds lists, also with another separator than the recipe's."""
    own = column.list_separator
    if column.share(rf"\x02|^\[.*\]$|^\{{[^:]*\}}$|{_list_pattern(own)}") > 0.05:
        return _guess_list(column)
    mark = next((mark for mark in f"{_MARKS} " if _has_lists(column, mark)), None)
    if mark and mark != own:
        why = f"holds lists with {mark!r} between the items, and data.list_separator is {own!r}"
        return Guess("unreadable", f"{why}; write all lists alike")
    is_given = column.is_separator_given and column.share(rf"\S\Q{own}\E\s*\S") > 0.05
    return _guess_list(column) if mark or is_given else None


def _guess_list(column: SampledColumn) -> Guess:
    lengths = pc.list_value_length(column.lists).to_numpy()
    if not lengths.any():
        return Guess("unused", "is empty")
    slots = int(np.clip(np.quantile(lengths, 0.999, method="higher"), 1, _MAX_SLOTS))
    why = f"{lengths.mean():.1f} ids on average, at most {lengths.max()}"
    return Guess("multi-hot", why, slots)


def _drifts(values: np.ndarray, days: np.ndarray) -> bool:
    """Whether the column keeps changing from day to day. One broken day or change is not drift."""
    values, days = values[days >= 0], days[days >= 0]
    ranks, count = np.unique(values, return_inverse=True)[1], days.max(initial=0) + 1
    if count > 1 and len(np.unique(ranks * count + days)) == count < len(values) / 10:
        return len(np.unique(values)) > 1
    if count < 3:
        return False
    parts = min(count, 4)
    periods = days * parts // count
    counts = [np.bincount(ranks[periods == n], minlength=ranks.max() + 1) for n in range(parts)]
    moved = _has_shifted if values.dtype.kind == "f" else _has_other_ids
    return all(map(moved, counts, counts[1:]))


def _has_shifted(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether two histograms of a number differ, by the Kolmogorov-Smirnov distance."""
    gap = np.abs(np.cumsum(old / old.sum() - new / new.sum())).max()
    return bool(gap > max(0.15, 2.5 * np.sqrt(1 / old.sum() + 1 / new.sum())))


def _has_other_ids(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether the ids that were frequent in ``old`` have mostly gone from ``new``."""
    frequent = (old >= 10) & (old * new.sum() >= 10 * old.sum())
    before, after = old[frequent] / old.sum(), new[frequent] / new.sum()
    return bool(before.sum() >= 0.05 and np.minimum(before, after).sum() < before.sum() / 4)

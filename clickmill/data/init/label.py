"""Choosing the label column, and explaining why one cannot be used."""

import difflib
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.init import names
from clickmill.labels.binary import to_labels
from clickmill.scorer.values import BadValues, to_numbers, to_text

#: A column with more distinct values is taken as the label only if it is named like one.
_MAX_VALUES = 12
#: Up to these shares of missing and invalid labels are bad rows. More mean the wrong column.
_MAX_MISSING, _MAX_INVALID = 0.1, 0.001


def find_label(sample: Mapping[str, pa.Array], wanted: str | None, where: str) -> str:
    """Choose the column asked for, else one named like a label, else the only binary one."""
    if wanted:
        same = [name for name in sample if names.words(name) == names.words(wanted)]
        if wanted in sample or len(same) == 1:
            return wanted if wanted in sample else same[0]
        near = difflib.get_close_matches(wanted, sample, n=1)
        advice = f"Did you mean {near[0]!r}?" if near else f"It has {_listed([*sample])}."
        raise UserError(f"--label: {where} has no column {wanted!r}. {advice}")

    few = [name for name, column in sample.items() if _count_values(column) <= _MAX_VALUES]
    named = [name for name in sample if names.is_label(name)]
    if not (choices := [name for name in named if name in few] or named):
        outcomes = [name for name in few if names.is_outcome(name, is_flag=True)]
        flags = outcomes or [name for name in few if _is_binary(sample[name])]
        choices = [name for name in sample if name in flags or names.may_be_label(name)]
        choices += [name for name in few if names.is_rating(name) and not outcomes + choices]
    if not choices:
        raise UserError(
            f"{where} has no label: no column is named like one, or holds only 0 and 1. Give "
            "labelled rows, or name the column with --label."
        )
    if len(choices) > 1:
        advice = f"Choose one with --label: {_listed(choices)}."
        raise UserError(f"{where} has several columns that could be the label. {advice}")
    return choices[0]


def named_label(columns: Mapping[str, pa.Array], config: DataConfig) -> str | None:
    """The column that the user chose, or else one that its name makes the label, if any."""
    if "label" in config.model_fields_set:
        return next((n for n in columns if names.words(n) == names.words(config.label)), None)
    kinds = (names.is_label, names.is_rating)
    named = (name for kind in kinds for name in columns if kind(name))
    return next((name for name in named if _count_values(columns[name]) <= _MAX_VALUES), None)


def is_five_stars(name: str, column: pa.Array, decimal: str) -> bool:
    """Whether the label is a rating of up to five stars, in whole or half stars."""
    with suppress(ValueError, pa.ArrowException):
        stars = np.unique(to_numbers(column, decimal))
        stars = stars[~np.isnan(stars)]
        is_scale = len(stars) > 2 and stars[-1] == 5 and 0 <= stars[0] < 4
        return bool(is_scale and not np.any(stars % 0.5) and names.is_rating(name))
    return False


def read_labels(name: str, column: pa.Array, config: DataConfig, where: str) -> np.ndarray:
    """Convert the column to labels: 0, 1, or -1 for a bad row. Raise if it is unusable."""

    def refusal(problem: str, advice: str) -> UserError:
        return UserError(f"{where}: the label {name} {problem}. {advice}")

    other = "choose another column with --label."
    try:
        labels = to_labels(column, False, config.positive, config.decimal)
    except BadValues as bad:
        wrong = np.isin(np.arange(len(column)), [*bad.reasons])
        words = [value for value in _value_counts(column.filter(wrong)) if value[:1].isalpha()]
        # A rare word, such as a repeated header, is a bad row. A rare number is a third class.
        if wrong.mean() > _MAX_INVALID or not words:
            example = '["VALUE"]'
            with suppress(ValueError):
                numbers = to_numbers(column)
                least = 1 if np.nanmin(numbers) < 1 else np.nanquantile(numbers, 0.75)
                example = f'">= {least:g}"'
            raise refusal(
                f"holds {_describe_values(column)}",
                "Say which values count as a click with data.positive, as in "
                f"--set 'data.positive={example}', or {other}",
            ) from None
        labels = to_labels(pc.if_else(wrong, None, column), False, config.positive, config.decimal)
    except (ValueError, pa.ArrowException) as error:
        raise refusal(f"cannot be read: {error}", other.capitalize()) from None
    if (missing := np.mean(labels < 0)) > _MAX_MISSING:
        advice = f"If those rows are not clicks, write 0 in them; else leave them out, or {other}"
        raise refusal(f"is missing in {missing:.0%} of the rows", advice)
    if len(found := np.unique(labels[labels >= 0])) < 2:
        under = " under data.positive" if config.positive else ""
        which = "every" if found[0] else "no"
        problem = f"holds {_describe_values(column)}, so{under} {which} row is a click"
        raise refusal(problem, f"Give rows of both kinds, or {other}")
    return labels


def _is_binary(column: pa.Array) -> bool:
    with suppress(ValueError, pa.ArrowException):
        labels = to_labels(column, required=False)
        return float(np.mean(labels < 0)) <= _MAX_MISSING and 0 in labels and 1 in labels
    return False


def _count_values(column: pa.Array) -> float:
    try:
        return len(_value_counts(column[:20_000]))
    except (ValueError, pa.ArrowException):
        return np.inf


def _value_counts(column: pa.Array) -> dict[str, int]:
    """The number of rows with each value, the commonest first."""
    values, counts = (each.to_pylist() for each in to_text(column).value_counts().flatten())
    return dict(sorted(zip(values, counts, strict=True), key=lambda pair: -pair[1]))


def _describe_values(column: pa.Array) -> str:
    values = _value_counts(column)
    commonest = [*values.items()][:6]
    first = [f"{value[:30]!r} in {n:,} {'rows' if n > 1 else 'row'}" for value, n in commonest]
    return ", ".join(first) + (f" and {len(values) - 6:,} other values" if len(values) > 6 else "")


def _listed(choices: list[str]) -> str:
    return ", ".join(choices[:20]) + (", …" if len(choices) > 20 else "")

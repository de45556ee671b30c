"""Recognising aggregated rows: rows that each stand for several impressions."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from clickmill.core.errors import UserError
from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.data.quality.anomalies import SIGMAS

#: Totals in real reports have a few rows with more clicks than impressions.
_MOST_EXCESS = 0.01
#: With so many clicks, it shows whether they grow with a count.
_MANY_CLICKS = 100
#: Rows with a click may be this many times heavier, or lighter, without standing for fewer or more.
_HEAVIER, _LIGHTER = 1.15, 2


def refuse_aggregated(label: SampledColumn, others: Iterable[SampledColumn], where: str) -> None:
    """Raise if a column counts the impressions of each row. As a feature, it would hide that."""
    for column in (each for each in others if names.may_count_rows(each.name)):
        try:
            advice = _advice(label, column)
        except (ValueError, pa.ArrowException):  # One of the two holds no numbers.
            continue
        if advice:
            raise UserError(
                f"{where} seems to have aggregated rows: {advice} If {column.name} is instead a "
                "feature that is known before the impression, give --set "
                f"'checks.trusted_columns=[\"{column.name}\"]'."
            )


def _advice(label: SampledColumn, column: SampledColumn) -> str | None:
    """The evidence that the column counts impressions, and how to give such rows."""
    known = ~np.isnan(label.numbers) & ~np.isnan(column.numbers)
    clicks, counts = (each.numbers[known].astype(np.float64) for each in (label, column))
    if not len(counts) or counts.min() < 0 or counts.max() <= 1 or np.any(counts % 1):
        return None
    size = f"a row stands for up to {counts.max():,.0f} impressions ({column.name})"
    is_flag = {*np.unique(clicks)} == {0, 1}
    fits = np.mean(clicks > counts) <= _MOST_EXCESS and clicks.min() >= 0
    if is_flag and counts.min() >= 1 and _is_above(counts, clicks == 0, _LIGHTER):
        return f"{size}. To count each row so many times, give --set data.weight={column.name}."
    is_total, is_named = names.is_total(label.name), names.is_impressions(column.name)
    if not (fits and (is_total or is_named)):
        return None
    # More impressions give more chances of a click. Earlier ones seldom do.
    needs_proof = is_flag and not (is_total and (is_named or clicks.sum() < _MANY_CLICKS))
    if needs_proof and (counts.min() < 1 or not _is_above(counts, clicks == 1, _HEAVIER)):
        return None
    total = label.name
    if clicks.max() <= 1 and np.any(clicks % 1):
        total, clicks = f"{label.name} * {column.name}", clicks * counts
    return (
        f"{size}, and the true click rate is {clicks.sum() / counts.sum():.2%}. Give a row for "
        f"each impression. Or give two rows for each of these, with a new column weight in place "
        f"of {column.name}: one with {label.name} 1 and the weight {total}, and one with "
        f"{label.name} 0 and the weight {column.name} - {total}. Leave out rows of weight 0, and "
        "run init with --set data.weight=weight."
    )


def _is_above(counts: np.ndarray, chosen: np.ndarray, factor: float) -> bool:
    """Whether the chosen rows' mean count is this many times the others', and beyond chance."""
    ours, theirs = counts[chosen], counts[~chosen]
    error = np.log(counts).std() * math.sqrt(1 / len(ours) + 1 / len(theirs))
    gap = np.log(ours).mean() - np.log(theirs).mean()
    return bool(ours.mean() > factor * theirs.mean() and gap > SIGMAS * error)

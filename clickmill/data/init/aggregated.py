"""Recognising aggregated rows: rows that each stand for several impressions."""

import math
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from clickmill.core.errors import UserError
from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.data.quality.anomalies import SIGMAS

#: In real reports, a few of the clicked rows have more clicks than impressions.
_MOST_EXCESS = 0.05
#: Non-clicks that stand for several rows are at least this many times heavier than clicks.
_HEAVIER = 2
_NEARLY_ALL = 0.95
#: Clicks are in proportion to a count if their growth with it is this near to 1.
_NEAR = 0.2


@dataclass(frozen=True)
class _Suspicion:
    """What the rows would stand for, how to give them, and whether the evidence is enough."""

    advice: str
    is_sure: bool


def check_aggregated(
    label: SampledColumn, others: Sequence[SampledColumn], trusted: Container[str], where: str
) -> Iterator[str]:
    """Raise if a column counts each row's impressions, and yield a warning if it only may."""
    for column in (c for c in others if names.may_count_rows(c.name) and c.name not in trusted):
        try:
            found = _suspect(label, column, [each for each in others if each is not column])
        except (ValueError, pa.ArrowException):  # One of the two holds no numbers.
            continue
        if found and found.is_sure:
            raise UserError(
                f"{where} seems to have aggregated rows: {found.advice} If {column.name} is "
                "instead a feature that is known before the impression, give --set "
                f"'checks.trusted_columns=[\"{column.name}\"]'."
            )
        if found:
            yield (
                f"{column.name} is taken as a feature, which is right if each row is one "
                f"impression. If the rows are aggregated instead, {found.advice}"
            )


def _suspect(
    label: SampledColumn, column: SampledColumn, rest: Sequence[SampledColumn]
) -> _Suspicion | None:
    known = ~np.isnan(label.numbers) & ~np.isnan(column.numbers)
    clicks, counts = (each.numbers[known].astype(np.float64) for each in (label, column))
    if not len(counts) or counts.min() < 0 or counts.max() <= 1 or np.any(counts % 1):
        return None
    size = f"a row stands for up to {counts.max():,.0f} impressions ({column.name})"
    is_flag = {*np.unique(clicks)} == {0, 1}
    if is_flag and counts.min() >= 1 and _are_heavier(counts, clicks == 0):
        # Ad fatigue also makes non-clicks heavier, but leaves the clicks' counts spread out.
        commonest = np.unique(counts[clicks == 1], return_counts=True)[1].max() / clicks.sum()
        return _Suspicion(
            f"{size}. To count each row so many times, give --set data.weight={column.name}.",
            commonest >= _NEARLY_ALL or _are_pairs(label.numbers == 1, rest),
        )
    is_total, is_named = names.is_total(label.name), names.is_impressions(column.name)
    total = label.name
    if clicks.max() <= 1 and np.any(clicks % 1) and (is_total or is_named):
        total, clicks = f"{label.name} * {column.name}", clicks * counts
    if clicks.min() < 0 or np.sum(clicks > counts) > _MOST_EXCESS * np.sum(clicks > 0):
        return None
    growth, error = _growth(clicks[counts > 0], counts[counts > 0], is_flag)
    grows, may_grow = growth > max(SIGMAS * error, _NEAR), growth + 2 * error > 0.5
    # The more the two names say, the less the values must.
    if is_total and is_named:
        is_possible, is_sure = True, may_grow or not is_flag
    elif is_total or is_named:
        is_likely = growth > max(2 * error, 0.5) or (may_grow and not is_flag)
        is_possible, is_sure = may_grow, is_likely or (grows and is_named)
    else:
        is_possible, is_sure = growth > 0.5, grows and abs(growth - 1) < _NEAR + 2 * error
    if not (is_possible or is_sure):
        return None
    # A count that each user or item has one of is their history.
    owners = (c for c in rest if names.is_item(c.name) or names.is_person(c.name))
    if is_flag and any(owner.determines(column.numbers) for owner in owners):
        return None
    return _Suspicion(
        f"{size}, and the true click rate is {clicks.sum() / counts.sum():.2%}. Give a row for "
        f"each impression. Or give two rows for each of these, with a new column weight in place "
        f"of {column.name}: one with {label.name} 1 and the weight {total}, and one with "
        f"{label.name} 0 and the weight {column.name} - {total}. Leave out rows of weight 0, and "
        "run init with --set data.weight=weight.",
        is_sure,
    )


def _growth(clicks: np.ndarray, counts: np.ndarray, is_flag: bool) -> tuple[float, float]:
    """How clicks grow with the counts, and the standard error.

    It is 0 if they do not, and 1 if every counted impression has the same chance of a click.
    """
    if not clicks.any() or np.ptp(counts) == 0:
        return 0, math.inf
    expected, rate = counts, clicks.sum() / counts.sum()
    for _ in range(20 if is_flag else 0):  # A flag stays at 1, however many clicks there were.
        expected = -np.expm1(-rate * counts)
        rate *= clicks.sum() / expected.sum()
    sizes = np.log(counts) - np.log(counts).mean()
    if (full := np.average(sizes, weights=expected)) <= 0:
        return 0, math.inf
    error = sizes.std() * np.linalg.norm(clicks - clicks.mean()) / clicks.sum()
    return float(np.average(sizes, weights=clicks) / full), float(error / full)


def _are_heavier(counts: np.ndarray, chosen: np.ndarray) -> bool:
    """Whether the chosen rows' mean count is well above the others', and beyond chance."""
    ours, theirs = counts[chosen], counts[~chosen]
    error = np.log(counts).std() * math.sqrt(1 / len(ours) + 1 / len(theirs))
    gap = np.log(ours).mean() - np.log(theirs).mean()
    return bool(ours.mean() > _HEAVIER * theirs.mean() and gap > SIGMAS * error)


def _are_pairs(clicked: np.ndarray, columns: Sequence[SampledColumn]) -> bool:
    """Whether nearly every click has exactly one twin, a non-click, as our own advice makes."""
    rows = np.zeros(len(clicked), np.int64)
    for column in (each for each in columns if len(each.text)):
        codes = column.values.dictionary_encode("encode").indices.to_numpy()
        rows = np.unique(rows * len(rows) + codes, return_inverse=True)[1]
    twins = np.bincount(rows, ~clicked)[rows[clicked]]
    return bool(np.mean(twins == 1) >= 0.9)

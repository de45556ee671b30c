"""A column's strength, which is its AUC alone, and whether that shows a leak of the label."""

import math
from collections.abc import Iterator

import numpy as np

from clickmill.core.hashing import uniform
from clickmill.data.shards.row_sets import RowSet
from clickmill.metrics.auc import auc_of
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.scorer.feature_layout import is_missing
from clickmill.storage.store import Manifests

FEWEST_OF_A_CLASS = 10
_SAMPLE_ROWS = 2**15
_BINS = 32
_LEAK_AUC = 0.9
#: Where clicks are rare, the ids of apps or advertisers can come close to this without any leak.
_LEAK_AUC_OF_IDS = 0.97
#: A column with no more ids than this is a flag or a status, and held to the lower limit.
_FEW_IDS = 5
#: Values leak if this share of their rows are clicks, and they cover this share of all clicks.
_CERTAIN, _LEAST_MARKED = 0.98, 0.2


def leaking_features(manifests: Manifests, split: str) -> list[tuple[str, str, str]]:
    """Each feature that alone gives a label away in a split, with the label and the evidence."""
    chosen = RowSet.of(manifests, split).sample(_SAMPLE_ROWS)
    rows, schema = Rows.concatenate([*chosen.batches(_SAMPLE_ROWS)]), chosen.shards.schema
    return [
        (name, label, evidence)
        for label, labels in rows.by_label(schema).items()
        for name, values in feature_values(schema, rows)
        if (evidence := leak_of(labels[labels >= 0], values[labels >= 0]))
    ]


def feature_values(schema: Schema, rows: Rows) -> Iterator[tuple[str, np.ndarray]]:
    """Each feature's one value for each row. A list gives its first item, and then its last.

    Histories and click rates are left out, as they hold only earlier events.
    """
    derived = schema.past.features if schema.past else ()
    for name, feature in schema.layout.by_name.items():
        if name in derived:
            continue
        slots = rows.of(feature)
        yield name, slots[:, 0]
        if feature.slots > 1:
            yield name, slots[np.arange(len(slots)), (~is_missing(slots)).sum(axis=1) - 1]


def leak_of(labels: np.ndarray, values: np.ndarray) -> str | None:
    """The evidence that a column gives the labels away, if there is any.

    ``values`` are floats for a dense feature, and integers for ids.
    """
    clicked = labels == 1
    if (fewest := min(clicked.sum(), (~clicked).sum())) < FEWEST_OF_A_CLASS:
        return None
    auc, groups, rates = _alone(labels, values)
    has_many_ids = values.dtype.kind != "f" and groups > _FEW_IDS
    limit = _LEAK_AUC_OF_IDS if has_many_ids else _LEAK_AUC
    if auc - 2 * math.sqrt(max(auc * (1 - auc), 0) / fewest) >= limit:
        return f"AUC {auc:.3f}"
    # A value that only ever follows a click leaks, even if most clicks lack it.
    certain = clicked[rates >= 0.95]
    marked = certain.sum() / clicked.sum()
    # Where most rows are clicks, some users really do click on everything.
    is_telling = clicked.mean() < (0.5 if has_many_ids else 0.8)
    if is_telling and marked >= _LEAST_MARKED and certain.mean() >= _CERTAIN:
        return f"values that hardly occur without a click mark {marked:.0%} of the clicks"
    return None


def strength_of(labels: np.ndarray, values: np.ndarray) -> float:
    """The AUC that a column has alone."""
    return _alone(labels, values)[0]


def follows_clicks(labels: np.ndarray, values: np.ndarray) -> str | None:
    """The evidence that a column is seldom set but after a click, as a purchase or a like is."""
    _, ranks, counts = np.unique(values, return_inverse=True, return_counts=True)
    clicked, base = labels[ranks != counts.argmax()] == 1, np.mean(labels == 1)
    if not 0 < len(clicked) <= len(labels) / 2 or (rate := clicked.mean()) < 0.9:
        return None
    # Chernoff's bound on the chance of so many clicks among rows that are like any others.
    shares = ((rate, base), (1 - rate, 1 - base))
    surprise = len(clicked) * sum(own * math.log(own / all_) for own, all_ in shares if own)
    if 1 - rate > (1 - base) / 5 or surprise < 12:
        return None
    return f"{rate:.0%} of the rows where it is set are clicks, against {base:.0%} of all"


def _alone(labels: np.ndarray, values: np.ndarray) -> tuple[float, int, np.ndarray]:
    """A column's AUC, its number of bins or frequent ids, and each row's predicted rate."""
    is_dense = values.dtype.kind == "f"
    ranks = np.unique(values, return_inverse=True)[1]
    groups = _bins(ranks, np.isnan(values)) if is_dense else _frequent(ranks)
    rates = _rates_from_other_rows(labels == 1, groups)
    auc = auc_of(labels, rates)
    if is_dense:
        by_order = auc_of(labels, ranks)
        auc = max(auc, by_order, 1 - by_order)
    return auc, int(groups.max()), rates


def _bins(ranks: np.ndarray, missing: np.ndarray) -> np.ndarray:
    """Equally full bins, in which a frequent value such as 0 is alone."""
    counts = np.bincount(ranks)
    ends = np.cumsum(counts) * _BINS // len(ranks)
    starts = np.append(0, ends[:-1])
    return np.where(missing, 0, (starts + ends + 1)[ranks])


def _frequent(ranks: np.ndarray) -> np.ndarray:
    """Rare ids are pooled, so that a column which is filled only after a click shows."""
    frequent = np.bincount(ranks) > 2
    return (np.cumsum(frequent) * frequent)[ranks]


def _rates_from_other_rows(clicked: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Each row's group's click rate, out of fold, as otherwise a row id would have an AUC of 1."""
    cells = 2 * groups + (uniform(np.arange(len(groups)), "halves") < 0.5)
    size = 2 * groups.max() + 2
    clicks, seen = np.bincount(cells, clicked, size), np.bincount(cells, minlength=size)
    return ((clicks + clicked.mean()) / (seen + 1))[cells ^ 1]

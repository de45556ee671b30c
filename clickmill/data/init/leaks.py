"""Telling the features that are known before ranking from those that are known only afterwards."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace

import numpy as np

from clickmill.data.init import names
from clickmill.data.init.column import SampledColumn
from clickmill.data.init.roles import NUMERIC, Guess
from clickmill.data.quality.anomalies import SIGMAS
from clickmill.data.quality.strength import follows_clicks, leak_of

_SHOWN = "is the item that was shown"
_LIKE_AN_ITEM = "has many ids in both classes, like an item's id"
_POSITION = "is the item's position, which is not known before ranking"
_LAST_POSITION = 1000
#: A catalogue's non-clicks have at least this many ids, and none in more than this share of them.
_CATALOGUE_IDS, _COMMONEST = 50, 0.2
#: Fewer are enough under an item's name.
_NAMED_IDS = 10
#: At least this share of a catalogue's clicks are on ids that also occur without a click.
_IN_BOTH_CLASSES = 0.25
#: A snapshot's number holds the labels if it leaves less than this share of their chance variance.
_UNEXPLAINED = 0.8


def judge(
    features: Sequence[tuple[SampledColumn, Guess]], labels: np.ndarray, trusted: Container[str]
) -> dict[str, Guess]:
    """Mark each feature as trusted, or as a leak with the evidence, or as neither."""
    found = {column.name: _alone(column, guess, labels, trusted) for column, guess in features}
    users = [column for column, _ in features if names.is_user(column.name)]
    shown = (column for column, _ in features if found[column.name].trusted == _SHOWN)
    plain = [column for column in shown if not found[column.name].despite]
    items = []
    for column, guess in (each for each in features if found[each[0].name].despite):
        if not names.is_user(column.name) and any(_is_rival(each, column, users) for each in plain):
            found[column.name] = replace(guess, leak=found[column.name].despite)
        else:
            items.append(column)
    # Where an item's id nearly gives the label away, so may its price or its brand.
    for column, guess in features:
        if names.may_follow_click(column.name) or found[column.name].trusted == _SHOWN:
            continue
        for item in (each for each in items if found[each.name].despite):
            if item is not column and item.determines(column.as_feature(guess.role)):
                found[column.name] = replace(guess, trusted=f"follows from {item.name}")
    return found


def find_position(
    features: Sequence[tuple[SampledColumn, Guess]], labels: np.ndarray
) -> dict[str, Guess]:
    """The first of the log's positions that a run can learn a bias for, if there is one."""
    for column, guess in features:
        if guess.leak != _POSITION:
            continue
        places = column.numbers[~np.isnan(column.numbers)]
        is_whole = len(places) == len(column.text) and places.min() >= 0 and not np.any(places % 1)
        if is_whole and not _evidence(labels[labels >= 0], column.numbers[labels >= 0]):
            why = f"is the item's place, from {places.min():.0f} to {places.max():.0f}"
            return {column.name: Guess("position", why)}
    return {}


def counted_later(
    column: SampledColumn, role: str, rows: np.ndarray, labels: np.ndarray, items: np.ndarray | None
) -> str | None:
    """The evidence that a side table's column was made from the log's own events.

    ``rows`` has each event's row in the table, or -1, and ``items`` the id of its item.
    """
    known = (rows >= 0) & (labels >= 0)
    if role == "multi-hot" and items is not None:
        lists = column.lists
        owners = np.repeat(np.arange(len(lists)), np.diff(lists.offsets.to_numpy()))
        has_item = np.zeros(len(lists), np.int64)
        has_item[owners[lists.flatten().to_numpy() == items[owners]]] = 1
        if _evidence(labels[known], has_item[known]):
            return "already holds the items that the events go on to click"
    elif role != "multi-hot" and column.share_of_numbers(column.decimal) == 1:
        known &= ~np.isnan(column.numbers)
        if _explains_chance(column.numbers[known], rows[known], labels[known]):
            return "follows the clicks more closely than chance allows, so it has counted them"
    return None


def _explains_chance(values: np.ndarray, rows: np.ndarray, labels: np.ndarray) -> bool:
    """Whether a count or a rate predicts each row's clicks better than their true chance could."""
    _, first, groups, sizes = np.unique(rows, True, True, True)
    several = sizes > 1
    clicks, n = np.bincount(groups, labels)[several], sizes[several].astype(np.float64)
    value = values[first][several].astype(np.float64)
    if len(n) < _NAMED_IDS or not (chance := np.sum(clicks * (n - clicks) / (n - 1) / n)):
        return False

    def unexplained(*terms: np.ndarray) -> float:
        inputs, target = np.stack(terms, 1) / np.sqrt(n)[:, None], clicks / np.sqrt(n)
        return np.sum((inputs @ np.linalg.lstsq(inputs, target)[0] - target) ** 2) / chance

    # Only rows with a click vary, so they set the precision. The bound is on a chi-square's root.
    error = math.sqrt(0.5 / np.count_nonzero(clicks))
    limit = min(max(1 - SIGMAS * error, 0) ** 2, _UNEXPLAINED)
    # Sampled negatives can fix each user's rate, which then needs no column to explain it.
    return unexplained(n, value, n * value) < limit * min(unexplained(n, np.ones_like(n)), 1) - 1e-9


def _is_rival(item: SampledColumn, strong: SampledColumn, users: Sequence[SampledColumn]) -> bool:
    """Whether an id without a sign of a leak is the shown item, so that ``strong`` is not.

    A track's artist is no rival of the track, and neither is a user's job.
    """
    ours, theirs = (np.unique(c.as_feature("sparse"), False, True)[1] for c in (item, strong))
    pairs = len(np.unique(ours * len(ours) + theirs))
    is_related = pairs == max(ours.max(), theirs.max()) + 1
    return not (is_related or any(user.determines(ours) for user in users))


def _alone(
    column: SampledColumn, guess: Guess, labels: np.ndarray, trusted: Container[str]
) -> Guess:
    if column.name in trusted:
        return replace(guess, trusted="is in checks.trusted_columns")
    if guess.role != "multi-hot" and _is_position(column):
        return replace(guess, leak=_POSITION)
    if guess.role != "multi-hot" and names.is_propensity(column.name):
        return replace(guess, leak="is a propensity, which is not known before ranking")
    labels, values = labels[labels >= 0], column.as_feature(guess.role)[labels >= 0]
    evidence = _evidence(labels, values)
    if guess.role == "sparse" and not _marks_non_clicks(labels, values):
        # Sampled negatives seldom hold popular items, so an honest id can give the label away.
        if names.is_item(column.name) and (not evidence or _is_catalogue(labels, values, True)):
            return replace(guess, trusted=_SHOWN, despite=evidence)
        if evidence and not names.may_follow_click(column.name) and _is_catalogue(labels, values):
            return replace(guess, trusted=_LIKE_AN_ITEM, despite=evidence)
    if guess.role != "multi-hot" and names.is_outcome(column.name, column.distinct <= 2):
        evidence = evidence or "is named like an outcome"
    return replace(guess, leak=evidence)


def _is_position(column: SampledColumn) -> bool:
    """Whether it is a place in a list. A word such as "sidebar" is known before."""
    if not names.is_position(column.name) or column.share_of_numbers(column.decimal) < NUMERIC:
        return False
    places = column.numbers[~np.isnan(column.numbers)]
    return bool(len(places) and np.quantile(places, 0.9) <= _LAST_POSITION)


def _evidence(labels: np.ndarray, values: np.ndarray) -> str | None:
    if evidence := leak_of(labels, values):
        return f"alone gives the label away ({evidence})"
    if evidence := follows_clicks(labels, values):
        return f"looks like an outcome: {evidence}"
    return None


def _marks_non_clicks(labels: np.ndarray, ids: np.ndarray) -> bool:
    """Whether most non-clicks have one value that clicks lack, as a clicked item's column does."""
    values, counts = np.unique(ids[labels == 0], return_counts=True)
    is_filler = ids == values[counts.argmax()]
    return counts.max() > counts.sum() / 2 and bool(_evidence(labels, is_filler.astype(np.int64)))


def _is_catalogue(labels: np.ndarray, ids: np.ndarray, is_named: bool = False) -> bool:
    """Whether clicks and non-clicks draw on one large set of ids, as items and users do."""
    others, counts = np.unique(ids[labels == 0], return_counts=True)
    fewest = _NAMED_IDS if is_named else _CATALOGUE_IDS
    if len(others) < fewest or counts.max() > _COMMONEST * counts.sum():
        return False
    shared = np.isin(clicked := ids[labels == 1], others).mean()
    if not is_named:
        return bool(shared >= _IN_BOTH_CLASSES)
    # Of a huge catalogue the sample has only a part, which shows in how often non-clicks repeat.
    covered = 1 - np.sum(counts == 1) / counts.sum()
    shared = max(shared, np.isin(np.unique(clicked), others).mean())
    return bool(shared > _IN_BOTH_CLASSES * covered)

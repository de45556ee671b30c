"""Suggesting other labels, a group and segments, which the recipe lists as comments."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from clickmill.data.init import names
from clickmill.data.init.roles import SampledColumn
from clickmill.labels.binary import to_other_labels

_MAX_SEGMENT_VALUES = 50
#: A label with fewer rows of either class in the sample could not be measured.
_MIN_CLASS_ROWS = 20


def suggest(columns: Sequence[SampledColumn], labels: np.ndarray) -> Iterator[tuple[str, Any, str]]:
    """Yield suggested keys of ``[data]``, each with its value and what it does."""
    if others := _other_labels(columns, labels):
        yield "other_labels", others, "Predict these too, with the same model."
    groups = [c for c in columns if names.is_user(c.name) and 1 < c.distinct < len(labels)]
    if groups:
        yield "group", min(groups, key=lambda c: c.distinct).name, "Measure the AUC within each."
    few = (c.name for c in columns if 1 < c.distinct <= _MAX_SEGMENT_VALUES)
    if segments := [name for name in few if names.is_surface(name)]:
        yield "segments", segments, "Measure and gate each frequent value."


def _other_labels(columns: Sequence[SampledColumn], labels: np.ndarray) -> list[str]:
    found, seen = [], [labels]
    for column in (column for column in columns if names.is_outcome(column.name, is_flag=True)):
        with suppress(ValueError):
            values = to_other_labels(column.values)
            enough = min(np.sum(values == 0), np.sum(values == 1)) >= _MIN_CLASS_ROWS
            if enough and not any(np.array_equal(values, other) for other in seen):
                found.append(column.name)
                seen.append(values)
    return found

"""Sparse features: one id to a row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ..values import with_nulls
from .kind import Feature, FeatureKind, ValueForm


def _convert(column: pa.Array, feature: Feature, form: ValueForm) -> np.ndarray:
    return form.id_rule.to_ids(column)


def _convert_plain(values: Sequence[Any], feature: Feature, form: ValueForm) -> np.ndarray | None:
    return form.id_rule.plain_ids(values)


def _store(ids: np.ndarray, form: ValueForm) -> pa.Array:
    return with_nulls(ids.astype(form.id_rule.stored_type, copy=False), ids >= 0)


def _examples(feature: Feature, made_up: np.ndarray, form: ValueForm) -> list[Any]:
    rule, slot = form.id_rule, feature.first_slot
    known = rule.example(max(made_up[0], 0), slot)
    return [known, rule.tricky[slot % len(rule.tricky)], None]


KIND = FeatureKind(
    name="sparse",
    setting="categories",
    description="Sparse features: one id to a row.",
    tensor="ids",
    entry="columns",
    convert=_convert,
    convert_plain=_convert_plain,
    store=_store,
    examples=_examples,
)

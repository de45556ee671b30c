"""Binary labels, such as clicks: 0 or 1, predicted as a probability, trained on the log loss."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.labels import LabelKind
from clickmill.metrics.counts import ScoreCounts
from clickmill.scorer.values import (
    NO_ID,
    NO_NUMBER,
    NUMBER,
    BadValues,
    LazyReasons,
    decoded,
    each_distinct,
    is_text,
    normalized,
    parse_number,
    refuse_rows,
    to_text,
)

if TYPE_CHECKING:
    from torch import nn

_NO_LABEL, _MINUS_ONE = -1, -2
_LABEL_WORDS = {"true": 1, "t": 1, "yes": 1, "y": 1, "false": 0, "f": 0, "no": 0, "n": 0}
_POSITIVE_ADVICE = 'data.positive says which count as 1, such as ">= 1" or a list of them'
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt}


def to_labels(
    column: pa.Array,
    required: bool,
    positive: str | Sequence[str] | None = None,
    decimal: str = ".",
    negative: int | None = None,
) -> np.ndarray:
    """The main label's column as int8, with -1 where missing. ``positive`` is ``data.positive``.

    ``negative`` is what ``negative_label`` found at the start of the same file.
    """
    text = to_text(column)
    if positive is not None:
        decimal = decimal if is_text(decoded(column)) else "."
        labels = each_distinct(text, _label_test(positive, decimal), np.int8)
    else:
        seen = pc.unique(text)[:7].to_pylist()
        values = ", ".join(repr(value[:20]) for value in sorted(seen[:6]))
        advice = f" (its values are {values}{', …' if len(seen) > 6 else ''}; {_POSITIVE_ADVICE})"
        labels = each_distinct(text, lambda field: _parse_label(field, advice), np.int8)
        # Beside 0 and 1, a -1 usually stands for an outcome that is not known.
        if negative == -1 or np.any(labels == _MINUS_ONE):
            mixed = f"the label is 0 in some rows and -1 in others ({_POSITIVE_ADVICE})"
            if negative == 0 or (negative is None and np.any(labels == 0)):
                refuse_rows(labels == _MINUS_ONE, mixed)
            refuse_rows(labels == 0, mixed)
            labels[labels == _MINUS_ONE] = 0
    if required and len(rows := np.flatnonzero(labels == _NO_LABEL)):
        wanted = "the label must be 0 or 1" if positive is None else "the label must be a value"
        raise BadValues(LazyReasons(rows, lambda row: f"{wanted}, not {text[row].as_py()[:40]!r}"))
    return labels


def label_value(text: str, decimal: str = ".") -> str | float:
    """A value of the label in the one spelling by which ``data.positive`` knows it."""
    word = normalized(text).strip().casefold().replace("−", "-")
    if NUMBER.fullmatch(number := word.replace(decimal, ".")):
        return float(number)
    return {"true": 1.0, "false": 0.0}.get(word, word)


def to_other_labels(column: pa.Array) -> np.ndarray:
    """A column as int8, with -1 where missing. It refuses -1, which may mean 0 or missing."""

    def parse(text: str) -> int:
        if (label := _label_of(text)) is None or label == _MINUS_ONE:
            raise ValueError(f"a label must be 0, 1 or missing, not {text[:40]!r}")
        return label

    return each_distinct(to_text(column), parse, np.int8)


def negative_label(column: pa.Array) -> int | None:
    """Whether these labels write a non-click as 0 or as -1. None if they show neither."""
    found = {_label_of(value) for value in pc.unique(to_text(column)).to_pylist()}
    return 0 if 0 in found else -1 if _MINUS_ONE in found else None


def _label_of(text: str) -> int | None:
    word = text.strip().lower().replace("−", "-")
    if word in NO_NUMBER:
        return _NO_LABEL
    if NUMBER.fullmatch(number := word.replace(",", ".")):
        return {1.0: 1, 0.0: 0, -1.0: _MINUS_ONE}.get(float(number))
    return _LABEL_WORDS.get(word)


def _parse_label(text: str, advice: str) -> int:
    if (label := _label_of(text)) is None:
        helps = re.fullmatch(r"[-\w., ]+", text)
        raise ValueError(f"the label must be 0 or 1, not {text[:40]!r}{advice if helps else ''}")
    return label


def _label_test(positive: str | Sequence[str], decimal: str) -> Callable[[str], int]:
    """The function from a value to its label. A threshold is a sign, a space and a number."""

    def passes(text: str) -> int:
        sign, limit = str(positive).split()
        number = parse_number(text, decimal)
        return _NO_LABEL if math.isnan(number) else _COMPARISONS[sign](number, float(limit))

    if isinstance(positive, str):
        return passes
    key = partial(label_value, decimal=decimal)
    listed = {*map(key, positive)}
    # Among words, "none" may well be a kind of outcome. Among numbers it is a missing one.
    missing = NO_NUMBER if all(isinstance(each, float) for each in listed) else NO_ID
    return lambda text: _NO_LABEL if key(text) in missing else key(text) in listed


def _is_known(labels: np.ndarray) -> np.ndarray:
    return labels >= 0


def _logit(rate: float) -> float:
    return math.log(rate / (1 - rate))


def _sigmoid() -> "nn.Module":
    from torch import nn

    return nn.Sigmoid()


def _log_loss() -> "nn.Module":
    from torch import nn

    return nn.BCEWithLogitsLoss(reduction="none")


KIND = LabelKind(
    dtype=np.int8,
    convert=to_other_labels,
    is_known=_is_known,
    link=_logit,
    activation=_sigmoid,
    loss=_log_loss,
    counts=ScoreCounts,
)

"""Checks of a file that is read by the id rule fnv1a-63, which takes values as they are written."""

import re
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from clickmill.scorer.id_rules import DEFAULT_RULE
from clickmill.scorer.kinds.kind import Feature, ValueForm
from clickmill.scorer.kinds.multi_hot import check_separator


def refuse_unreadable_lists(column: pa.Array) -> None:
    """Refuse lists in delimited text that the rule would take for one id each."""
    check_separator(column, None)
    if any(re.fullmatch(r"\{[^|]*,[^|]*\}", cell) for cell in column.to_pylist()):
        raise ValueError(
            "the id rule fnv1a-63 cannot read PostgreSQL's arrays. Export them with "
            "array_to_json, or train anew"
        )


def spelling_notices(column: pa.Array, feature: Feature, form: ValueForm) -> list[str]:
    """A notice if the default rule would read the column in another way, or refuse it."""

    def ids(form: ValueForm) -> list:
        if feature.kind.check:
            feature.kind.check(column, form)
        return feature.kind.convert(column, feature, form).tolist()

    try:
        as_written = ids(form)
    except (ValueError, pa.ArrowException):
        return []  # Parsing reports it.
    with suppress(ValueError):
        if as_written == ids(replace(form, id_rule=DEFAULT_RULE)):
            return []
    return [
        f"the id rule fnv1a-63 takes the values of column {feature.name} as they are written, so "
        "they must be written as in training; a model that is trained anew reads every spelling"
    ]

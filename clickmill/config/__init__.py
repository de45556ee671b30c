"""The recipe: every section of it, and what enters a stage's key."""

import re
from collections.abc import Iterator, Mapping
from typing import Any


def dotted_keys(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Turn sections into dotted keys. Deeper keys are column names, and stay in the values."""
    for key, value in values.items():
        if isinstance(value, Mapping) and "." not in key:
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        else:
            yield key, value


def shown_settings(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """As ``dotted_keys``, with a key for each setting of a join or a history, as in ``--set``."""
    for key, value in dotted_keys(values):
        tables = dict(enumerate(value)) if key == "data.joins" else value
        has_tables = key in ("data.joins", "features.histories")
        # MLflow refuses a key that is long, or has other marks.
        if has_tables and all(re.fullmatch(r"[\w-]{1,100}", str(name)) for name in tables):
            yield from ((f"{key}.{n}.{k}", v) for n, own in tables.items() for k, v in own.items())
        else:
            yield key, value

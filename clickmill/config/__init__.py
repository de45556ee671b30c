"""The recipe: every section of it, and what enters a stage's key."""

from collections.abc import Iterator, Mapping
from typing import Any


def dotted_keys(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Turn sections into dotted keys. Deeper keys are column names, and stay in the values."""
    for key, value in values.items():
        if isinstance(value, Mapping) and "." not in key:
            yield from ((f"{key}.{name}", each) for name, each in value.items())
        else:
            yield key, value

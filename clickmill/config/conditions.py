"""The recipe's spelling of tests on a column's values, in ``data.positive`` and each ``where``."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_THRESHOLD = re.compile(r"([<>]=?)\s*([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)")


def threshold_or_values(given: Any) -> str | list[str]:
    """A threshold as a sign, a space and a number, or else a list of values as text."""
    if isinstance(given, str) and given.strip().startswith((*"<>=!≥≤",)):
        if not (found := _THRESHOLD.fullmatch(given.strip())):
            raise ValueError(
                f'{given!r} is no threshold; write >=, >, <= or < and a number, as in ">= 4", '
                "or list the values"
            )
        return " ".join(found.groups())
    values = given if isinstance(given, list) else [given]
    if not values or not all(isinstance(v, str | int | float) and v != "" for v in values):
        raise ValueError('list the values that count as 1, as in ["click", "purchase"]')
    return [*map(str, values)]


def _test(given: Any) -> str | list[str]:
    if isinstance(given, str) and (found := re.fullmatch(r"\s*(!=|==?)\s*(\S.*?)\s*", given)):
        return f"!= {found[2]}" if found[1] == "!=" else [found[2]]
    return threshold_or_values(given)


#: A value of ``where``: as ``data.positive``, or "!=" and one value.
Test = Annotated[str | list[str], BeforeValidator(_test)]

"""The magnitudes of dense features, which show a column in another unit, such as cents for dollars.

A change of unit adds a constant to the logarithm of every value but 0. So the statistics are of
the logarithms of the non-zero absolute values, which neither a long tail nor many zeros can move.
"""

import math
from collections.abc import Mapping

import numpy as np

#: Distinct values are counted by the top bits of a hash, so up to 256 of them.
_HASH_BITS, _MULTIPLIER = 8, np.uint32(2_654_435_761)
#: The smallest factor that is another unit, and the drift that chance is reckoned on top of.
_LEAST_FACTOR, _DRIFT = 5, 2
#: A column of few values may be an hour or a day of the month, which moves by up to 31 times.
_FEW_DISTINCT, _LEAST_FACTOR_OF_FEW = 16, 40
_SIGMAS = 5
_FEWEST_RECORDED, _FEWEST_DISTINCT = 8, 4
#: ``values`` that are not 0 or missing, how many were ``distinct``, their geometric mean as
#: ``typical``, and the standard deviation of their logarithms as ``spread``.
Magnitude = Mapping[str, float]


class Magnitudes:
    """Running statistics of the size of each dense slot's values."""

    def __init__(self, width: int) -> None:
        #: The number of values, the sum of their logarithms, and that of the squares.
        self._sums = np.zeros((3, width))
        self._seen = np.zeros((width, 2**_HASH_BITS), bool)

    def add(self, dense: np.ndarray) -> None:
        sizes = np.abs(dense.T, dtype=np.float32, order="C")
        counted = (sizes > 0) & (sizes < np.inf)
        logs = np.log(np.where(counted, sizes, 1)).astype(np.float64)
        self._sums += counted.sum(axis=1), logs.sum(axis=1), np.square(logs).sum(axis=1)
        hashes = sizes.view(np.uint32) * _MULTIPLIER >> np.uint32(32 - _HASH_BITS)
        places = hashes + (np.arange(len(sizes))[:, None] << _HASH_BITS)
        self._seen.put(places[counted], True)

    def merge(self, other: "Magnitudes") -> None:
        self._sums += other._sums
        self._seen |= other._seen

    def by_slot(self) -> list[Magnitude | None]:
        """Each slot's statistics, or None if it had only zeros and missing values."""
        found: list[Magnitude | None] = []
        distinct = self._seen.sum(axis=1).tolist()
        for seen, count, total, squares in zip(distinct, *self._sums.tolist(), strict=True):
            mean = total / (count or 1)
            spread = math.sqrt(max(squares - total * mean, 0) / max(count - 1, 1))
            own = {"values": int(count), "distinct": seen, "typical": math.exp(mean)}
            found.append(own | {"spread": spread} if count else None)
        return found


def describe_change(new: Magnitude, old: Magnitude) -> str:
    """Both typical values, in words."""
    now, then = (float(f"{each['typical']:.3g}") for each in (new, old))
    return f"a typical size of {now:g}, against {then:g}"


def is_in_another_unit(new: Magnitude, old: Magnitude) -> bool:
    """Whether the typical value has moved by a large factor, beyond drift and chance."""
    # The candidates of one request share their user's value, which may be any.
    fewest = min(2, old["distinct"]) if old["distinct"] < _FEW_DISTINCT else _FEWEST_DISTINCT
    if new["distinct"] < fewest or old["values"] < _FEWEST_RECORDED:
        return False
    # A user's or an item's value repeats in all its rows, so each distinct value counts once. A
    # column of a few levels repeats them anyway, and if most of them occur, every row counts.
    count = "values" if new["distinct"] >= 0.75 * old["distinct"] else "distinct"
    variance = sum(1 / min(each[count], 2**_HASH_BITS) for each in (new, old))
    chance = _SIGMAS * max(new["spread"], old["spread"]) * math.sqrt(variance)
    has_few = min(new["distinct"], old["distinct"]) < _FEW_DISTINCT
    least = math.log(_LEAST_FACTOR_OF_FEW if has_few else _LEAST_FACTOR)
    return abs(math.log(new["typical"] / old["typical"])) > max(least, math.log(_DRIFT) + chance)

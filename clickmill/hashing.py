"""Randomness as a pure function of names and positions: the same on any machine and release."""

import numpy as np
import xxhash


def salt(*names: str | int) -> int:
    return xxhash.xxh3_64_intdigest("\0".join(map(str, names)).encode())


def scramble(positions: np.ndarray, *names: str | int) -> np.ndarray:
    """SplitMix64 at the given positions of the stream that the names choose."""
    bits = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt(*names))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def uniform(positions: np.ndarray, *names: str | int) -> np.ndarray:
    """A number in [0, 1) for each position."""
    return (scramble(positions, *names) >> np.uint64(11)) * 2.0**-53


def permutation(length: int, *names: str | int) -> np.ndarray:
    # The hash is one-to-one, so there are no ties for the sort to break.
    return np.argsort(scramble(np.arange(length), *names))

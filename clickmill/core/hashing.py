"""Content hashes, and randomness that is a pure function of names and positions.

Stored keys, row orders and splits depend on these, so their results can never change.
"""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from clickmill.core.resources import cores

#: Rows are known by their file's digest, so this can never change.
_STRETCH_BYTES = 2**25
_BLOCK_BYTES = 2**20


def salt(*names: str | int) -> int:
    """A 64-bit hash of the names."""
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
    """The shuffle that the names choose. The hash is one-to-one, so the sort meets no ties."""
    return np.argsort(scramble(np.arange(length), *names))


def file_digest(path: str) -> str:
    """XXH3-128 of a small file. A larger one is hashed in stretches, on all cores."""

    def of_stretch(start: int) -> bytes:
        hashed = xxhash.xxh3_128()
        for offset in range(start, min(start + _STRETCH_BYTES, size), _BLOCK_BYTES):
            hashed.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
        return hashed.digest()

    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _STRETCH_BYTES:
            return of_stretch(0).hex()
        with ThreadPoolExecutor(cores()) as pool:
            stretches = pool.map(of_stretch, range(0, size, _STRETCH_BYTES))
            return xxhash.xxh3_128_hexdigest(b"".join(stretches))


def fingerprint(value: Any) -> str:
    """A short hash of anything that JSON can hold, for use as a key."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]

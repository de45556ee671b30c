"""Content hashes, and random numbers that are a pure function of names and positions.

Stored keys, row orders and splits depend on these functions, so their results must never change.
"""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from clickmill.core.resources import cores

#: Part of the digest's definition. Rows are identified by their file's digest, so never change it.
_CHUNK_BYTES = 2**25
_BLOCK_BYTES = 2**20


def salt(*names: str | int) -> int:
    """A 64-bit hash of the names."""
    return xxhash.xxh3_64_intdigest("\0".join(map(str, names)).encode())


def scramble(positions: np.ndarray, *names: str | int) -> np.ndarray:
    """SplitMix64's outputs at the given positions of the stream that the names seed."""
    bits = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt(*names))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits ^ (bits >> np.uint64(31))


def uniform(positions: np.ndarray, *names: str | int) -> np.ndarray:
    """A uniform random number in [0, 1) for each position, seeded by the names."""
    return (scramble(positions, *names) >> np.uint64(11)) * 2.0**-53


def permutation(length: int, *names: str | int) -> np.ndarray:
    """A random permutation, seeded by the names. The hash is one-to-one, so there are no ties."""
    return np.argsort(scramble(np.arange(length), *names))


def file_digest(path: str) -> str:
    """A file's XXH3-128. For a large file, the hash of its chunks' hashes, made on all cores."""

    def hash_chunk(start: int) -> bytes:
        hashed = xxhash.xxh3_128()
        for offset in range(start, min(start + _CHUNK_BYTES, size), _BLOCK_BYTES):
            hashed.update(os.pread(file.fileno(), _BLOCK_BYTES, offset))
        return hashed.digest()

    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        if size <= _CHUNK_BYTES:
            return hash_chunk(0).hex()
        with ThreadPoolExecutor(cores()) as pool:
            digests = pool.map(hash_chunk, range(0, size, _CHUNK_BYTES))
            return xxhash.xxh3_128_hexdigest(b"".join(digests))


def fingerprint(value: Any) -> str:
    """A short hash of anything that JSON can hold, for use as a key."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]

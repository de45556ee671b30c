"""The digest of an input file."""

import os
from concurrent.futures import ThreadPoolExecutor

import xxhash

from clickmill.resources import cores

#: Rows are known by their file's digest, so this can never change.
_STRETCH_BYTES = 2**25
_BLOCK_BYTES = 2**20


def digest(path: str) -> str:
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

"""Refusing an input file that is a copy of another, in the same or another format."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import xxhash

from clickmill.core.errors import UserError
from clickmill.data.shards.blocks import Shards, to_rows
from clickmill.formats.manifests import ParsedFile

#: Smaller files can have the same rows by chance.
_FEWEST_ROWS = 10


def refuse_copies(shards: Shards, files: Sequence[ParsedFile], openings: Sequence[str]) -> None:
    """Raise if two files have the same bytes, or the same rows in every column that is read.

    ``openings`` has the hash that parsing made of each file's first rows. Files are compared in
    full only if those hashes and their counts agree.
    """
    # A row is identified by its file's digest, so even tiny files cannot share one.
    _refuse_equal((file.path, file.digest) for file in files)
    marks = [(file.rows, file.clicks, each) for file, each in zip(files, openings, strict=True)]
    counts = Counter(marks)
    _refuse_equal(
        (file.path, _hash_rows(shards, file))
        for file, mark in zip(files, marks, strict=True)
        if counts[mark] > 1 and file.rows >= _FEWEST_ROWS
    )


def _hash_rows(shards: Shards, file: ParsedFile) -> tuple[bytes, ...]:
    """A hash of each array of the file's rows, whichever way the file was cut into blocks."""
    hashes: dict[int, xxhash.xxh3_128] = defaultdict(xxhash.xxh3_128)
    for block in shards.walk(shards.blocks_by_file[file.digest]):
        rows = to_rows(shards.read(block), shards.schema, np.arange(shards.block_rows[block]))
        for index, array in enumerate((rows.labels, rows.dense, rows.ids, *rows.extras.values())):
            hashes[index].update(array.tobytes())
    return tuple(hashed.digest() for hashed in hashes.values())


def _refuse_equal(contents: Iterable[tuple[str, Hashable]]) -> None:
    first: dict[Hashable, str] = {}
    for path, content in contents:
        if first.setdefault(content, path) != path:
            raise UserError(
                f"{path} has the same content as {first[content]}, so training rows would leak "
                "into validation. Leave one of them out."
            )

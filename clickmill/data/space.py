"""Checking, before any parsing, that the shards will fit on the disk."""

import os
import shutil
from collections.abc import Mapping
from contextlib import suppress

from clickmill import storage
from clickmill.data import urls
from clickmill.data.config import DataConfig
from clickmill.data.reader import open_log
from clickmill.data.sources import Source
from clickmill.data.unpacking import Enough
from clickmill.errors import ClickmillError
from clickmill.resources import describe_bytes
from clickmill.store import Store

#: No real log grows by more than this, so with such room nothing needs measuring.
_MOST_GROWTH = 50
#: That of Criteo's plain text. It stands in where measuring would take a download.
_LEAST_GROWTH = 0.65


def check_space(store: Store, keys: Mapping[Source, str], config: DataConfig, redo: bool) -> None:
    if not storage.is_local(store.root):
        return
    waiting = [source for source, key in keys.items() if redo or not store.find("parse", key)]
    size, free = sum(source.size for source in waiting), shutil.disk_usage(store.root).free
    if size * _MOST_GROWTH <= free:
        return
    needed = size * _growth(max(waiting, key=lambda source: source.size), config)
    for source in [] if redo else waiting:
        if os.path.isdir(begun := storage.join(store.root, "parse", keys[source])):
            needed -= storage.size(begun)
    if needed > free:
        raise ClickmillError(
            f"The shards need about {describe_bytes(needed)}, and the disk of {store.root} has "
            f"{describe_bytes(free)} free. Free some space (`clickmill gc`), choose another "
            "--workdir, or read less with data.last_days."
        )


def _growth(source: Source, config: DataConfig) -> float:
    """Bytes of shards for each byte of the file, going by its first piece."""
    growth = _LEAST_GROWTH
    if not urls.is_remote(source.path):
        with suppress(Enough), open_log(source.path, source.path, config, training=True) as log:
            for piece, offset in log.pieces:
                growth = log.parser.parse(piece).batch.nbytes / max(offset, 1)
                raise Enough
    return growth

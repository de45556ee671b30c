"""A place for an export's files until they have passed their checks."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

from clickmill import storage

_STAGING = ".staging"


@contextmanager
def staged(folder: str) -> Iterator[str]:
    """A local folder whose files move to ``folder`` if the block ends well."""
    local = storage.is_local(folder)
    staging = storage.join(folder, _STAGING) if local else tempfile.mkdtemp()
    storage.remove(staging)  # A killed attempt leaves it.
    try:
        with storage.explain_full_disk(staging):
            os.makedirs(staging)
            try:
                yield staging
            except RuntimeError:
                if shutil.disk_usage(staging).free < 2**20:  # torch's writers give no errno.
                    raise OSError(errno.ENOSPC, staging) from None
                raise
            for name in storage.names(staging):
                publish = _move if local else storage.copy
                publish(storage.join(staging, name), storage.join(folder, name))
    finally:
        storage.remove(staging)


def _move(source: str, target: str) -> None:
    with open(source, "rb") as file:
        os.fsync(file.fileno())
    os.replace(source, target)

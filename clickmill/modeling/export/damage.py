"""Damage to an export, as an error that says where the export is kept."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from clickmill import storage
from clickmill.core.errors import DamagedError
from clickmill.scorer.integrity import DamagedExport, verify_export


@contextmanager
def damage_named(export: str) -> Iterator[None]:
    """For a block that reads the export at this location, or a local copy of it."""
    try:
        yield
    except DamagedExport as error:
        location = storage.join(export, os.path.basename(error.path))
        raise DamagedError.at(location, error.reason) from None


def verify_stored(export: str) -> None:
    """Verify all files of an export on a local disk. S3 looks after its own."""
    if storage.is_local(export):
        with damage_named(export):
            verify_export(export)

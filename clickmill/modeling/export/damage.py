"""Damage to an export, as an error that says where the export is kept."""

from collections.abc import Iterator
from contextlib import contextmanager

from clickmill import storage
from clickmill.core.errors import DamagedError
from clickmill.scorer.integrity import DamagedExport, verify_export


@contextmanager
def damage_named(export: str) -> Iterator[None]:
    """Raise damage that the block finds, perhaps in a local copy, with the stored file's name."""
    try:
        yield
    except DamagedExport as error:
        location = storage.join(export, error.name)
        raise DamagedError.at(location, error.reason) from None


def verify_stored(export: str) -> None:
    """Verify all files of an export on a local disk. S3 looks after its own."""
    if storage.is_local(export):
        with damage_named(export):
            verify_export(export)

"""An export's checksums, which ``inputs.json`` holds.

Every export carries a copy of this code, so it needs only the standard library.
"""

import os
import zlib
from collections.abc import Iterable
from typing import Any

from clickmill.scorer.records import decode_record

INPUTS_FILE = "inputs.json"
#: The key in ``inputs.json``: the size and CRC-32 of each other file, by name.
CHECKSUMS = "checksums"


class DamagedExport(ValueError):
    """A file of an export is not as it was written."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(path, reason)
        self.path, self.reason = path, reason

    def __str__(self) -> str:
        return f"{self.path} is damaged: {self.reason}. Copy or download the export again."


def file_checksum(path: str) -> dict[str, Any]:
    """A file's entry among the checksums."""
    size = crc = 0
    with open(path, "rb") as file:
        while block := file.read(2**20):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return {"bytes": size, "crc32": f"{crc:08x}"}


def verify_export(
    folder: str | os.PathLike[str], names: Iterable[str] | None = None
) -> dict[str, Any]:
    """``inputs.json``, once it and the named files are verified. Default: all files.

    Raises ``DamagedExport``. An export of release 0.1.0 has no checksums, and passes.
    """
    path = os.path.join(folder, INPUTS_FILE)
    try:
        with open(path, "rb") as file:
            inputs = decode_record(file.read())
        known = inputs.get(CHECKSUMS, {})
        for name in known if names is None else filter(known.__contains__, names):
            path = os.path.join(folder, name)
            if file_checksum(path) != known[name]:
                raise ValueError("it does not match its checksum")
    except FileNotFoundError:
        raise DamagedExport(path, "it is missing") from None
    except ValueError as error:
        raise DamagedExport(path, str(error)) from None
    return inputs

"""Verifying an export's files against the checksums in its ``inputs.json``."""

import os
import zlib
from collections.abc import Iterable
from typing import Any

from .records import decode_record

INPUTS_FILE = "inputs.json"
#: The key in ``inputs.json``: the size and CRC-32 of each other file, by name.
CHECKSUMS = "checksums"


class DamagedExport(ValueError):
    """A file of an export is not as it was written."""

    def __init__(self, folder: str, name: str, reason: str) -> None:
        super().__init__(folder, name, reason)
        self.folder, self.name, self.reason = folder, name, reason

    def __str__(self) -> str:
        path = os.path.join(self.folder, self.name)
        return f"{path} is damaged: {self.reason}. Copy or download the export again."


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

    Raises ``DamagedExport``. A file for which it lists no checksum passes.
    """
    folder, name = os.fspath(folder), INPUTS_FILE
    try:
        with open(os.path.join(folder, name), "rb") as file:
            inputs = decode_record(file.read())
        known = inputs.get(CHECKSUMS, {})
        for name in known if names is None else filter(known.__contains__, names):
            if file_checksum(os.path.join(folder, name)) != known[name]:
                raise ValueError("it does not match its checksum")
    except FileNotFoundError:
        raise DamagedExport(folder, name, "it is missing") from None
    except ValueError as error:
        raise DamagedExport(folder, name, str(error)) from None
    return inputs

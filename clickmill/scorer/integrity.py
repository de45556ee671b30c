"""Checksums: of a JSON record, at its end, and of an export's files, in its ``inputs.json``."""

import json
import os
import zlib
from collections.abc import Iterable
from typing import Any

INPUTS_FILE, EXAMPLES_FILE = "inputs.json", "examples.json"
#: The key in ``inputs.json``: the size and CRC-32 of each other file, by name.
CHECKSUMS = "checksums"
_LAST_FIELD, _END = b',\n "crc32": "', b'"\n}\n'


def encode_record(value: Any) -> bytes:
    """A value as JSON. An object ends in the field ``crc32``, of all the bytes before it."""
    if not (value and isinstance(value, dict)):
        return json.dumps(value, indent=1).encode() + b"\n"
    body = json.dumps(value, indent=1).encode().removesuffix(b"\n}")
    return b"%b%b%08x%b" % (body, _LAST_FIELD, zlib.crc32(body), _END)


def decode_record(content: bytes) -> Any:
    """The value of a record. Raises ``ValueError`` if it has a checksum, and does not match it."""
    body, sealed, rest = content.rpartition(_LAST_FIELD)
    if sealed and rest[:8] != b"%08x" % zlib.crc32(body):
        raise ValueError("it does not match its checksum")
    value = json.loads(content)
    if isinstance(value, dict):
        value.pop("crc32", None)
    return value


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
    """Verify ``inputs.json`` and the named files, by default all, and return ``inputs.json``.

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

"""JSON records that end in their own checksum."""

import json
import zlib
from typing import Any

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

"""JSON records that end in their own checksum. Exports carry a copy of this code."""

import json
import zlib
from typing import Any

_LAST_FIELD, _END = b',\n "crc32": "', b'"\n}\n'


def encode_record(value: Any) -> bytes:
    """JSON. An object gets the last field ``crc32``, of all the bytes before that field."""
    if not (value and isinstance(value, dict)):
        return json.dumps(value, indent=1).encode() + b"\n"
    body = json.dumps(value, indent=1).encode().removesuffix(b"\n}")
    return b"%b%b%08x%b" % (body, _LAST_FIELD, zlib.crc32(body), _END)


def decode_record(content: bytes) -> Any:
    """Raises ``ValueError`` if it is damaged. Release 0.1.0 wrote no checksum."""
    body, sealed, rest = content.rpartition(_LAST_FIELD)
    if sealed and rest[:8] != b"%08x" % zlib.crc32(body):
        raise ValueError("it does not match its checksum")
    value = json.loads(content)
    if isinstance(value, dict):
        value.pop("crc32", None)
    return value

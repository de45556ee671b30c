"""Upgrades of the records that earlier releases stored, applied as they are read.

Each function takes a plain record and returns it in today's format. A current record passes
through unchanged. Only this module, and the scorer for exports, knows the earlier formats.
"""

from collections.abc import Mapping
from typing import Any

Record = dict[str, Any]

_CRITEO_COLUMNS = {
    "label": "label",
    "numbers": [f"I{i}" for i in range(1, 14)],
    "categories": [f"C{i}" for i in range(1, 27)],
    "lists": {},
}


def schema(record: Mapping[str, Any]) -> Record:
    """A stored schema. Release 0.1.0 stored no id rule: its format and its columns implied one."""
    if record.get("format") == "torchrec":
        rule = "torchrec"
    elif all(record.get(key) == columns for key, columns in _CRITEO_COLUMNS.items()):
        rule = "criteo"
    else:
        rule = "fnv1a-63"
    return {"id_rule": rule, **record}


def manifest(record: Record) -> Record:
    """The manifest of a stage's output, or of an export."""
    if isinstance(record.get("schema"), dict):
        return record | {"schema": schema(record["schema"])}
    return record


def checkpoint_index(record: Record) -> Record:
    """A checkpoint's index, once its checksum has been verified."""
    return record | {"schema": schema(record["schema"])}


def data_profile(record: Record) -> Record:
    """The data checks' record of a run."""
    return record | {"schema": schema(record["schema"])}

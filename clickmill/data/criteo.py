"""The fast path, for clean text with exactly Criteo's columns in Criteo's order."""

import numpy as np
import pyarrow as pa

from clickmill.data.criteo_kernel import count_lines, parse_clean_lines
from clickmill.data.schema import CRITEO
from clickmill.data.shards import nullable


def parse_clean(piece: bytes, separator: str, labelled: bool) -> pa.RecordBatch | None:
    """One row for each line, or None if any line needs the general reader."""
    text = np.frombuffer(piece, np.uint8)
    lines = count_lines(text)
    if len(text) < lines * (len(CRITEO.columns) - 1):
        return None
    labels = np.full(lines, -1, np.int8)
    dense = np.empty((len(CRITEO.numbers), lines), np.float32)
    ids = np.empty((len(CRITEO.categories), lines), np.uint32)
    present = np.empty(ids.shape, np.bool_)
    if not parse_clean_lines(text, ord(separator), labelled, labels, dense, ids, present):
        return None
    columns = [
        pa.array(labels),
        *(nullable(values, values == values) for values in dense),
        *(nullable(values, valid) for values, valid in zip(ids, present, strict=True)),
    ]
    return pa.record_batch(columns, names=CRITEO.columns)

"""The fast path, for clean text with exactly Criteo's columns in Criteo's order."""

import numpy as np
import pyarrow as pa

from clickmill.data.criteo_kernel import GROUP, count_lines, parse_clean_lines
from clickmill.data.schema import CRITEO


def parse_clean(piece: bytes, separator: str, labelled: bool) -> pa.RecordBatch | None:
    """One row for each line, or None if any line needs the general reader."""
    text, features = np.frombuffer(piece, np.uint8), len(CRITEO.columns) - 1
    lines = count_lines(text)
    if not piece.endswith(b"\n") or len(text) < lines * features:
        return None
    labels = np.full(lines, -1, np.int8)
    dense = np.empty((len(CRITEO.numbers), lines), np.float32)
    ids = np.empty((len(CRITEO.categories), lines), np.uint32)
    valid = np.empty((features, -(-lines // GROUP)), np.uint64)
    if not parse_clean_lines(text, ord(separator), labelled, labels, dense, ids, valid):
        return None
    columns = [
        pa.Array.from_buffers(
            pa.from_numpy_dtype(values.dtype), lines, [pa.py_buffer(bits), pa.py_buffer(values)]
        )
        for values, bits in zip([*dense, *ids], valid, strict=True)
    ]
    return pa.record_batch([pa.array(labels), *columns], names=CRITEO.columns)

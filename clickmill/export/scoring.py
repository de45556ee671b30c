"""Scoring tables of raw columns with an export: ``Scorer(folder).predict(table)``.

Every export carries a copy of this file, which needs only numpy, pyarrow and torch.
"""

import json
import os
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from clickmill.data.values import FLOAT32_MAX, parse_id, parse_number

FORMAT_VERSION = 1
MODEL_FILE = "model.pt"
INPUTS_FILE = "inputs.json"
_BATCH_ROWS = 4096


class Scorer:
    def __init__(self, folder: str | os.PathLike[str]) -> None:
        with open(os.path.join(folder, INPUTS_FILE), encoding="utf-8") as file:
            inputs = json.load(file)
        if inputs["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} was exported by a later release. Upgrade clickmill.")
        self.numbers: list[str] = inputs["dense"]["columns"]
        self.categories: list[str] = inputs["ids"]["columns"]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*torch.jit.*")  # its deprecation notice
            self.model = torch.jit.load(os.path.join(folder, MODEL_FILE), map_location="cpu")

    def score(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Click probabilities for raw arrays, laid out as ``inputs.json`` describes."""
        scores = np.empty(len(dense), np.float32)
        # The optimizing executor recompiles for new batch sizes, which costs more than it saves.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            for start in range(0, len(dense), _BATCH_ROWS):
                part = slice(start, start + _BATCH_ROWS)
                scores[part] = self.model(
                    torch.tensor(dense[part]), torch.tensor(ids[part])
                ).numpy()
        return scores

    def predict(self, table: Any) -> np.ndarray:
        """Click probabilities for an Arrow table or a pandas frame. Other columns are ignored."""
        dense = [_convert(table, name, _numbers) for name in self.numbers]
        ids = [_convert(table, name, _ids) for name in self.categories]
        return self.score(np.stack(dense, axis=1), np.stack(ids, axis=1))


def _convert(table: Any, name: str, convert: Callable[[pa.Array], np.ndarray]) -> np.ndarray:
    if name not in (table.column_names if hasattr(table, "column_names") else table.columns):
        raise ValueError(f"Column {name} is absent. Add it, with nulls where it has no value.")
    try:
        column = table[name]
        if not isinstance(column, pa.Array | pa.ChunkedArray):
            column = pa.array(column, from_pandas=True)
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if pa.types.is_dictionary(column.type):
            column = column.dictionary_decode()
        if column.null_count == len(column):
            column = pa.nulls(len(column), pa.string())
        return convert(column)
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"Column {name}: {error}.") from None


def _numbers(column: pa.Array) -> np.ndarray:
    if _is_text(column):
        return _from_text(column, parse_number, np.float32)
    values = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    if (np.abs(values) > FLOAT32_MAX).any():
        raise ValueError("a value is infinite, or too large for float32")
    return values.astype(np.float32)


def _ids(column: pa.Array) -> np.ndarray:
    if column.type == pa.uint32():  # as shards hold them
        return column.cast(pa.int64()).fill_null(-1).to_numpy()
    if not _is_text(column):
        # An id such as 00123456 or 1e345678 that was read as a number cannot be recovered.
        raise ValueError(f"ids must be text, not {column.type}; read the column as strings")
    return _from_text(column, parse_id, np.int64)


def _is_text(column: pa.Array) -> bool:
    return column.type in (pa.string(), pa.large_string(), pa.string_view())


def _from_text(column: pa.Array, parse: Callable[[str], float], dtype: type) -> np.ndarray:
    encoded = column.cast(pa.large_string()).fill_null("").dictionary_encode()
    values: np.ndarray = np.array([parse(text) for text in encoded.dictionary.to_pylist()], dtype)
    return values[encoded.indices.to_numpy()]

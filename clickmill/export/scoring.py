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

from clickmill.ingest.columns import ID_RULES, to_id_lists, to_numbers, to_slots

FORMAT_VERSION = 1
MODEL_FILE = "model.pt"
INPUTS_FILE = "inputs.json"
_BATCH_ROWS = 4096


class Scorer:
    """The TorchScript model of an export's folder, on the CPU or another torch device."""

    def __init__(self, folder: str | os.PathLike[str], device: str = "cpu") -> None:
        with open(os.path.join(folder, INPUTS_FILE), encoding="utf-8") as file:
            inputs = json.load(file)
        if inputs["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} was exported by a later release. Upgrade clickmill.")
        self.device = device
        self.inputs: dict[str, Any] = inputs
        self.numbers: list[str] = inputs["dense"]["columns"]
        self.categories: list[str] = inputs["ids"]["columns"]
        self.lists = {each["name"]: each["slots"] for each in inputs["ids"]["lists"]}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*torch.jit.*")  # its deprecation notice
            self.model = torch.jit.load(os.path.join(folder, MODEL_FILE), map_location=device)

    def score(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Click probabilities for raw arrays, laid out as ``inputs.json`` describes."""
        scores = np.empty(len(dense), np.float32)
        # The optimizing executor recompiles for new batch sizes, which costs more than it saves.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            for start in range(0, len(dense), _BATCH_ROWS):
                part = slice(start, start + _BATCH_ROWS)
                inputs = (torch.tensor(each[part], device=self.device) for each in (dense, ids))
                scores[part] = self.model(*inputs).cpu().numpy()
        return scores

    def predict(self, table: Any) -> np.ndarray:
        """Click probabilities for an Arrow, pandas or Polars table. Other columns are ignored."""
        if not (hasattr(table, "shape") and hasattr(table, "columns")):
            raise TypeError(
                f"Give an Arrow table, or a pandas or Polars DataFrame; not {type(table).__name__}."
            )
        to_ids = ID_RULES[self.inputs["ids"]["hash"]]
        separator = self.inputs["ids"]["list_separator"]
        dense = [np.empty((len(table), 0), np.float32)]
        ids = [np.empty((len(table), 0), np.int64)]
        dense += [_convert(table, name, to_numbers) for name in self.numbers]
        ids += [_convert(table, name, to_ids) for name in self.categories]
        for name, slots in self.lists.items():
            lists = _convert(table, name, lambda column: to_id_lists(column, separator, to_ids))
            ids.append(to_slots(lists, slots))
        return self.score(np.column_stack(dense), np.column_stack(ids))


def _convert(table: Any, name: str, convert: Callable[[pa.Array], Any]) -> Any:
    is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
    count = [*(table.schema.names if is_arrow else table.columns)].count(name)
    if count == 0:
        raise ValueError(f"Column {name} is absent. Add it, with nulls where it has no value.")
    if count > 1:
        raise ValueError(f"Column {name} is there {count} times. Keep one.")
    try:
        return convert(_as_arrow(table[name]))
    except (ValueError, pa.ArrowException) as error:
        raise ValueError(f"Column {name}: {error}.") from None


def _as_arrow(column: Any) -> pa.Array:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(column, "to_arrow"):  # Polars
        return column.to_arrow()
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        # A request may give 7 in one row and "a7" in the next.
        return pa.array(map(_as_text, column), pa.large_string())


def _as_text(value: Any) -> str:
    if isinstance(value, dict):
        raise ValueError("it holds an object, where a value or a list is expected")
    if isinstance(value, list | tuple | np.ndarray):
        return json.dumps([_as_text(item) for item in value])
    return "" if value is None or str(value) == "<NA>" else str(value)

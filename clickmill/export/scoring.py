"""Scoring tables of raw columns with an export: ``Scorer(folder).predict(table)``.

Every export carries a copy of this file, which needs only numpy, pyarrow and torch.
"""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from clickmill.export.checksums import verify_export
from clickmill.export.skew import FEWEST_ROWS, SKEW_RECORD, ColumnCounts, Tally
from clickmill.ingest.columns import (
    ID_RULES,
    BadValues,
    check_separator,
    from_values,
    to_id_lists,
    to_numbers,
    to_slots,
)
from clickmill.ingest.times import to_calendar, to_times

FORMAT_VERSION = 2
MODEL_FILE = "model.pt"
_BATCH_ROWS = 4096


class BadInput(ValueError):
    """The rows cannot be scored. The message names the column, and the row if there is one."""


def score_columns(labels: Sequence[str]) -> list[str]:
    """What files and answers call each label's probabilities."""
    return ["probability", *(f"probability_{name}" for name in labels[1:])]


class Scorer:
    """The model of an export's folder. Several threads may call it at once."""

    def __init__(
        self, folder: str | os.PathLike[str], device: str = "cpu", threads: int | None = None
    ) -> None:
        """``threads`` is how many one call may use. Default: the runtime's own choice."""
        inputs = verify_export(folder, [MODEL_FILE])
        if inputs["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} was exported by a later release. Upgrade clickmill.")
        self.device = device
        self.inputs: dict[str, Any] = inputs
        self.numbers: list[str] = inputs["dense"]["columns"]
        self.categories: list[str] = inputs["ids"]["columns"]
        self.lists = {each["name"]: each["slots"] for each in inputs["ids"]["lists"]}
        self.keep_last = {each["name"] for each in inputs["ids"]["lists"] if each.get("keep_last")}
        #: The main label first.
        self.labels: list[str] = [inputs["files"]["label"], *inputs.get("other_labels", ())]
        clock = inputs["ids"].get("clock", {})
        read = [*self.numbers, *self.categories, *self.lists]
        read = [name for name in read if name not in clock.get("columns", ())]
        #: Every column that is read, and those of them that a caller must give.
        self.columns: list[str] = [*dict.fromkeys(read + ([clock["column"]] if clock else []))]
        optional = inputs["files"].get("optional_columns", ())
        self.required_columns = [name for name in self.columns if name not in optional]
        if threads:
            torch.set_num_threads(threads)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*torch.jit.*")  # its deprecation notice
            self.model = torch.jit.load(os.path.join(folder, MODEL_FILE), map_location=device)

    def score(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The model's output for raw arrays, all laid out as ``inputs.json`` describes."""
        labels = len(self.labels)
        scores = np.empty((len(dense), labels) if labels > 1 else len(dense), np.float32)
        # The optimizing executor recompiles for new batch sizes, which costs more than it saves.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            for start in range(0, len(dense), _BATCH_ROWS):
                part = slice(start, start + _BATCH_ROWS)
                inputs = (torch.tensor(each[part], device=self.device) for each in (dense, ids))
                scores[part] = self.model(*inputs).cpu().numpy()
        return scores

    def predict(self, table: Any) -> np.ndarray:
        """The main label's probability for each row. Columns that the model lacks are ignored.

        ``table`` is Arrow's, pandas' or Polars', a list of dicts, or a dict of lists. Warns if
        enough rows are far from the validation rows in their missing or unknown values.
        """
        return self.probabilities(table)[self.labels[0]]

    def rank(self, shared: Mapping[str, Any], candidates: Any) -> np.ndarray:
        """As ``predict``, for candidates that all have the values in ``shared`` too."""
        return self.probabilities(candidates, shared)[self.labels[0]]

    def probabilities(
        self, table: Any, shared: Mapping[str, Any] | None = None, tally: Tally | None = None
    ) -> dict[str, np.ndarray]:
        """Every label's probabilities, by its name. A ``tally`` takes the place of the warning."""
        if shared:
            table = [{**shared, **row} for row in table]
        arrays = self._arrays(table)
        if tally:
            tally.add(*arrays)
        elif len(arrays[0]) >= FEWEST_ROWS and (counts := self.column_counts()):
            counts.add(*arrays)
            if skew := counts.skew_from(self.inputs[SKEW_RECORD]):
                warnings.warn(skew, stacklevel=3)
        scores = self.score(*arrays).reshape(-1, len(self.labels))
        return dict(zip(self.labels, np.ascontiguousarray(scores.T), strict=True))

    def tally(self) -> Tally:
        """An empty running count of missing values and unknown ids, for ``probabilities``."""
        return Tally(self.inputs, self._look_up)

    def _arrays(self, table: Any) -> tuple[np.ndarray, np.ndarray]:
        if isinstance(table, list | Mapping):
            import pandas

            table = pandas.DataFrame(table, dtype=object)
        if not (hasattr(table, "shape") and hasattr(table, "columns")):
            raise TypeError(
                f"Give an Arrow table, or a pandas or Polars DataFrame; not {type(table).__name__}."
            )
        to_ids = ID_RULES[self.inputs["ids"]["hash"]]
        dense = [np.empty((len(table), 0), np.float32)]
        ids = [np.empty((len(table), 0), np.int64)]
        dense += [self._convert(table, name, self._to_numbers) for name in self.numbers]
        derived = self._calendar(table)
        for name in self.categories:
            ids.append(derived[name] if name in derived else self._convert(table, name, to_ids))
        for name, slots in self.lists.items():
            last = name in self.keep_last
            lists = self._convert(table, name, partial(self._to_lists, last=last))
            ids.append(to_slots(lists, slots, last))
        return np.column_stack(dense), np.column_stack(ids)

    def column_counts(self) -> ColumnCounts | None:
        """Empty counts to compare with the validation rows, if the export has a record of those."""
        return ColumnCounts(self.inputs, self._look_up) if SKEW_RECORD in self.inputs else None

    def _look_up(self, ids: np.ndarray) -> np.ndarray:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            return self.model.encoder.ids(torch.tensor(ids, device=self.device)).cpu().numpy()

    def _calendar(self, table: Any) -> dict[str, np.ndarray]:
        """The ids of the features that are derived from the time."""
        if not (clock := self.inputs["ids"].get("clock")):
            return {}
        zone = clock["timezone"]
        times = self._convert(
            table, clock["column"], lambda c: to_times(c, clock["format"], zone, required=False)
        )
        return {name: to_calendar(times, part, zone) for name, part in clock["columns"].items()}

    def _to_numbers(self, column: pa.Array) -> np.ndarray:
        """Text has decimal points, or else the decimal commas of the model's logs."""
        try:
            return to_numbers(column)
        except BadValues:
            if self.inputs["files"].get("decimal") != ",":
                raise
            return to_numbers(column, ",")

    def _to_lists(self, column: pa.Array, last: bool) -> pa.Array:
        rule, separator = self.inputs["ids"]["hash"], self.inputs["ids"]["list_separator"]
        if rule != "fnv1a-63":  # Models of release 0.1.0 keep every score that they gave.
            check_separator(column, self.inputs["files"]["list_separator"])
        return to_id_lists(column, separator, ID_RULES[rule], last)

    def _convert(self, table: Any, name: str, convert: Callable[[pa.Array], Any]) -> Any:
        is_arrow = isinstance(table, pa.Table | pa.RecordBatch)
        count = [*(table.schema.names if is_arrow else table.columns)].count(name)
        if count == 0 and name in self.inputs["files"].get("optional_columns", ()):
            return convert(pa.nulls(len(table), pa.string()))
        if count == 0:
            raise BadInput(f"Column {name} is absent. Add it, with nulls where it has no value.")
        if count > 1:
            raise BadInput(f"Column {name} is there {count} times. Keep one.")
        try:
            return convert(_as_arrow(table[name], name in self.lists))
        except BadValues as bad:
            raise BadInput(f"Column {name}: {bad} (row {min(bad.reasons) + 1}).") from None
        except (ValueError, pa.ArrowException) as error:
            raise BadInput(f"Column {name}: {error}.") from None


def _as_arrow(column: Any, may_be_lists: bool) -> pa.Array:
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return column
    if hasattr(column, "to_arrow"):  # Polars
        return column.to_arrow()
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowException, OverflowError):
        return from_values(column, may_be_lists)

"""Scoring tables of raw columns with an export: ``Scorer(folder).predict(table)``."""

import json
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

from .conversion import Converter
from .integrity import verify_export
from .lookups import GivenRows, LookupTables
from .runtimes import OnnxRuntime, TorchScriptRuntime
from .skew import FEWEST_ROWS, SKEW_RECORD, ColumnCounts, RunningCounts

#: An export without lookup tables or vectors says 2, so that an older server can still follow it.
FORMAT_VERSION = 3
#: A CPU is quickest while a batch stays in its cache.
_CPU_BATCH_ROWS, _GPU_BATCH_ROWS = 512, 4096


def score_columns(labels: Sequence[str]) -> list[str]:
    """What files and answers call each label's probabilities."""
    return ["probability", *(f"probability_{name}" for name in labels[1:])]


class Scorer:
    """The model of an export's folder. Several threads may call it at once."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: str = "cpu",
        threads: int | None = None,
        torchscript: bool = False,
    ) -> None:
        """Load ONNX on a CPU if possible, else TorchScript. ``torchscript`` forces that.

        ``threads`` is how many threads one call may use. Default: all cores.
        """
        folder = os.fspath(folder)
        inputs = verify_export(folder, [])
        if inputs["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{folder} was exported by a later release. Upgrade clickmill.")
        self.device = device
        self.inputs: dict[str, Any] = inputs
        #: The same as text, from which another process can make a ``Converter``.
        self.inputs_json = json.dumps({k: v for k, v in inputs.items() if k != SKEW_RECORD})
        #: The main label first.
        self.labels: list[str] = [inputs["files"]["label"], *inputs.get("other_labels", ())]
        self._converter = Converter(inputs)
        self.layout = self._converter.layout
        #: Every column that is read, and those that a caller gives who leaves out all stored ones.
        self.columns = [*self._converter.columns]
        self.required_columns = self._converter.required()
        #: The columns that the export holds by key.
        self.stored_columns = [*self._converter.needs.stored]
        self.lookups = LookupTables(folder, inputs, self.layout)
        wants_onnx = not torchscript and device == "cpu" and "onnx" in inputs.get("formats", ())
        self._runtime = (
            OnnxRuntime(folder, inputs, threads)
            if wants_onnx and find_spec("onnxruntime")
            else TorchScriptRuntime(folder, device, threads)
        )
        self.model = self._runtime.model

    def score(self, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """The model's output for raw arrays, all laid out as ``inputs.json`` describes."""
        return self._in_batches(self._runtime.score, dense, ids)

    def predict(self, table: Any) -> np.ndarray:
        """The main label's probability for each row. Columns that the model lacks are ignored.

        ``table`` is Arrow's, pandas' or Polars', a list of dicts, or a dict of lists. A stored
        column that a row leaves out is looked up by its key, and a null is a missing value. Warns
        if enough rows are far from the validation rows in their missing or unknown values.
        """
        return self.probabilities(table)[self.labels[0]]

    def rank(self, shared: Mapping[str, Any], candidates: Any) -> np.ndarray:
        """As ``predict``, for candidates that all have the values in ``shared`` too."""
        return self.probabilities(candidates, shared)[self.labels[0]]

    def probabilities(
        self, table: Any, shared: Mapping[str, Any] | None = None
    ) -> dict[str, np.ndarray]:
        """Every label's probabilities, by its name. ``shared`` is as for ``rank``."""
        given = self._converter.read(table, shared)
        if given.gaps and (fallback := self.lookups.fill(given).fallback_warning()):
            warnings.warn(fallback, stacklevel=3)
        # One user's missing values say nothing about the logs.
        if not shared and len(given.ids) >= FEWEST_ROWS and (counts := self.column_counts()):
            counts.add(given.dense, given.ids, stored=given.gaps)
            if skew := counts.skew_from(self.inputs[SKEW_RECORD]):
                warnings.warn(skew, stacklevel=3)
        return self._by_label(given.dense, given.ids)

    def arrays(
        self, table: Any, shared: Mapping[str, Any] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The model's ``dense`` and ``ids`` for these rows, with the stored values."""
        self.lookups.fill(given := self._converter.read(table, shared))
        return given.dense, given.ids

    def columns_needed(self, left_out: Collection[str]) -> list[str]:
        """As ``required_columns``, for a caller who leaves out only these stored columns."""
        return self._converter.required(left_out)

    def tallied(self, tally: RunningCounts, given: GivenRows) -> dict[str, np.ndarray]:
        """Every label's probabilities for filled rows. The tally takes the warning's place."""
        tally.add(given.dense, given.ids, given.gaps)
        return self._by_label(given.dense, given.ids)

    def tally(self) -> RunningCounts:
        """An empty running count of missing values and unknown ids."""
        look_up = self._runtime.look_up if self._runtime.has_look_up else None
        return RunningCounts(self.inputs, self.layout, look_up)

    def column_counts(self) -> ColumnCounts | None:
        """Empty counts to compare with the validation rows, if the export has a record of those."""
        if SKEW_RECORD in self.inputs and self._runtime.has_look_up:
            return ColumnCounts(self.inputs, self.layout, self._runtime.look_up)
        return None

    def _by_label(self, dense: np.ndarray, ids: np.ndarray) -> dict[str, np.ndarray]:
        scores = self._in_batches(self._runtime.score_alike, dense, ids)
        by_label = np.ascontiguousarray(scores.reshape(-1, len(self.labels)).T)
        return dict(zip(self.labels, by_label, strict=True))

    def _in_batches(self, score: Any, dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        labels = len(self.labels)
        scores = np.empty((len(dense), labels) if labels > 1 else len(dense), np.float32)
        rows = _CPU_BATCH_ROWS if self.device == "cpu" else _GPU_BATCH_ROWS
        for start in range(0, len(dense), rows):
            part = slice(start, start + rows)
            scores[part] = score(dense[part], ids[part])
        return scores

"""A Criteo file in memory, split 80/10/10 in order, and the choice among tuned candidates."""

import importlib
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from pyarrow import csv
from sklearn.metrics import roc_auc_score

NUMBERS, CATEGORIES = 13, 26


@dataclass(frozen=True)
class Log:
    labels: np.ndarray
    #: NaN where missing.
    numbers: np.ndarray
    #: Each column's ids, numbered from 0. A missing id is one more id.
    codes: np.ndarray
    train: slice
    val: slice
    test: slice

    @classmethod
    def read(cls, path: Path, train_rows: int, val_rows: int) -> Self:
        types = [pa.float32()] * (1 + NUMBERS) + [pa.string()] * CATEGORIES
        columns = csv.read_csv(
            path,
            csv.ReadOptions(autogenerate_column_names=True),
            csv.ParseOptions(delimiter="\t"),
            csv.ConvertOptions(column_types={f"f{n}": kind for n, kind in enumerate(types)}),
        ).columns
        floats = np.stack([column.to_numpy() for column in columns[: 1 + NUMBERS]], axis=1)
        codes = [c.combine_chunks().dictionary_encode().indices for c in columns[1 + NUMBERS :]]
        end = train_rows + val_rows
        splits = slice(train_rows), slice(train_rows, end), slice(end, None)
        return cls(floats[:, 0], floats[:, 1:], np.stack(codes, axis=1), *splits)

    def ids(self, min_count: int) -> np.ndarray:
        """The ids numbered from 1, with 0 for those that are rarer in the training rows."""
        columns = []
        for codes in self.codes.T:
            kept = np.bincount(codes[self.train], minlength=codes.max() + 1) >= min_count
            columns.append((np.cumsum(kept) * kept)[codes])
        return np.stack(columns, axis=1)

    @property
    def held_out(self) -> slice:
        return slice(self.val.start, None)

    def split(self, held_out_scores: np.ndarray) -> list[np.ndarray]:
        """The scores of the validation rows, and of the test rows."""
        return np.split(held_out_scores, [self.val.stop - self.val.start])

    def val_auc(self, held_out_scores: np.ndarray) -> float:
        return float(roc_auc_score(self.labels[self.val], self.split(held_out_scores)[0]))


def tune(module: str, log: Log) -> tuple[dict[str, float], np.ndarray]:
    """The rival's best settings on the validation rows, and the held-out rows' scores with them."""
    rival = importlib.import_module(f"benchmarks.rivals.{module}")
    grid = [dict(zip(rival.GRID, values, strict=True)) for values in product(*rival.GRID.values())]
    fitted = ((settings, rival.fit(log, **settings)) for settings in grid)
    return max(fitted, key=lambda candidate: log.val_auc(candidate[1]))

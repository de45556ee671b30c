"""Skew: inputs that are unlike an export's validation rows, as respelt ids or another unit are."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from .feature_layout import FeatureLayout
from .lookups import LookupEntry
from .magnitudes import Magnitude, Magnitudes, describe_change, is_in_another_unit

#: The key of the record in ``inputs.json``.
SKEW_RECORD = "validation"
FEWEST_ROWS = 100
_MOST_COUNTED = 2048
#: Cohen's h between two shares: from 0% to 9%, from 1% to 15%, or from 20% to 48%.
_FAR = 0.6
_SIGMAS = 5
#: Up to so many rows may be the candidates of one request, which all have the same user.
_ONE_REQUEST = 2000
#: ``RunningCounts`` takes so many rows of each call, and looks up so many at once.
_ROWS_PER_CALL, _ROWS_PER_LOOKUP = 16, 128
_LookUp = Callable[[np.ndarray], np.ndarray]


class ColumnCounts:
    """How many of each column's values were missing or unknown ids, and how large its numbers."""

    def __init__(
        self, inputs: Mapping[str, Any], layout: FeatureLayout, look_up: _LookUp | None
    ) -> None:
        """``look_up`` maps ids to their embedding indices, which are 0 for unknown ids."""
        self._look_up, self._places = look_up, {f.name: f.place for f in layout.features}
        self._dense = {f.name: f.first_slot for f in layout.features if f.kind.tensor == "dense"}
        self._slots = {f.name: f.place for f in layout.features if f.kind.tensor == "ids"}
        #: A weekday that training never saw is no fault of the input.
        self._calendar = inputs["ids"].get("clock", {}).get("columns", ())
        self._stored = {name for table in LookupEntry.all_of(inputs) for name in table.columns}
        #: The rows that were counted, and those that they were drawn from.
        self.rows = self._all_rows = 0
        #: By feature, the rows in which it was not counted.
        self._skipped: Counter[str] = Counter()
        self._missing = np.zeros(layout.widths["dense"], np.int64)
        self._present, self._unknown = np.zeros((2, layout.widths["ids"]), np.int64)
        self._varies = np.zeros(layout.widths["ids"], bool)
        self._magnitudes = Magnitudes(layout.widths["dense"])

    def add(
        self,
        dense: np.ndarray,
        ids: np.ndarray,
        most: int = _MOST_COUNTED,
        stored: Collection[str] = (),
    ) -> None:
        """Count a batch, or ``most`` rows from all over a larger one.

        The ``stored`` columns are not counted. The export gave their values, of a later time than
        the validation rows', and no caller can have written them wrongly.
        """
        self._all_rows += len(ids)
        if len(ids) > most:
            # Not every n-th row, which could always be the same position of a page.
            picks = np.random.default_rng(0).choice(len(ids), most, replace=False)
            dense, ids = dense[picks], ids[picks]
        if stored:
            dense, ids = self._without(stored, dense.copy(), ids.copy())
        self.rows += len(ids)
        self._missing += np.isnan(dense).sum(axis=0)
        self._magnitudes.add(dense)
        self._present += (ids >= 0).sum(axis=0)
        if self._look_up:
            self._unknown += ((ids >= 0) & (self._look_up(ids) == 0)).sum(axis=0)
        self._varies |= (ids != ids[:1]).any(axis=0)

    def _without(
        self, names: Collection[str], dense: np.ndarray, ids: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        for name in self._places.keys() & names:
            self._skipped[name] += len(ids)
            if name in self._slots:
                ids[:, self._slots[name]] = -1
            else:
                dense[:, self._places[name]] = np.nan
        return dense, ids

    def merge(self, other: "ColumnCounts") -> None:
        self._skipped.update(other._skipped)
        self.rows, self._all_rows = self.rows + other.rows, self._all_rows + other._all_rows
        self._missing += other._missing
        self._present += other._present
        self._unknown += other._unknown
        self._varies |= other._varies
        self._magnitudes.merge(other._magnitudes)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the counts without the model, so that they can travel between machines."""
        return vars(self) | {"_look_up": None}

    def totals(self) -> dict[str, dict[str, int]]:
        """By column: ``rows``, and ``missing`` of them; for ids also ``ids``, and ``unknown``."""
        missing = self._missing.tolist()
        present, unknown = self._present.tolist(), self._unknown.tolist()
        columns = {n: {"rows": self.rows, "missing": missing[at]} for n, at in self._dense.items()}
        for name, place in self._slots.items():
            columns[name] = {"rows": self.rows, "missing": self.rows - present[place.start]}
            if self._look_up:
                columns[name] |= {"ids": sum(present[place]), "unknown": sum(unknown[place])}
        for name, rows in self._skipped.items():
            columns[name]["rows"] -= rows
            columns[name]["missing"] -= rows
        return columns

    def magnitudes(self) -> dict[str, Magnitude | None]:
        """By dense feature, the size of its values."""
        by_slot = self._magnitudes.by_slot()
        return {name: by_slot[at] for name, at in self._dense.items()}

    def record(self) -> dict[str, Any]:
        """The totals as shares, and each dense feature's ``magnitude``.

        ``unknown`` is of the ids that are present, or None if none is.
        """
        columns: dict[str, dict[str, Any]] = {}
        for name, total in self.totals().items():
            columns[name] = {"missing": total["missing"] / (total["rows"] or 1)}
            if name in self._slots:
                columns[name]["unknown"] = total["unknown"] / n if (n := total.get("ids")) else None
        for name, magnitude in self.magnitudes().items():
            columns[name]["magnitude"] = magnitude
        return {"rows": self.rows, "columns": columns}

    def skew_from(self, validation: Mapping[str, Any]) -> str | None:
        """A warning that names each column which is far from that record, if any is."""
        if self.rows < FEWEST_ROWS:
            return None
        found, in_other_units, blanked = [], [], []
        for name, new in self.record()["columns"].items():
            if (counted := self.rows - self._skipped[name]) < FEWEST_ROWS:
                continue
            old, rows = validation["columns"][name], (counted, validation["rows"])
            filled = rows[0] * (1 - new["missing"]), rows[1] * (1 - old["missing"])
            if abs(_departure(new["missing"], old["missing"], *rows)) > 1:
                shares = f"{new['missing']:.0%} of rows, against {old['missing']:.0%}"
                found.append(f"{name} is missing in {shares}")
                if name in self._stored and new["missing"] == 1:
                    blanked.append(name)
            elif (
                None not in (new.get("unknown"), old.get("unknown"))
                and _departure(new["unknown"], old["unknown"], *filled) > 1
                and name not in self._calendar
                and not (old["unknown"] and self._may_be_one_user(name))
            ):
                shares = f"{new['unknown']:.0%} unknown ids, against {old['unknown']:.0%}"
                found.append(f"{name} has {shares}")
            sizes = new.get("magnitude"), old.get("magnitude")
            if all(sizes) and is_in_another_unit(*sizes):
                change = describe_change(*sizes)
                in_other_units.append(f"{name} seems to be in another unit, with {change}")
        if not (found or in_other_units):
            return None
        warning = (
            "These rows are unlike the model's validation rows, so their scores may be wrong: "
            f"{'; '.join(found + in_other_units)}. Check that they are written as in training."
        )
        if blanked:
            warning += (
                f" An empty column replaces the stored values: leave out {', '.join(blanked)} to "
                "get those."
            )
        if len(found) > len(blanked):
            warning += (
                " pandas, for one, turns 07508 into 7508 unless it reads with dtype=str and "
                "keep_default_na=False."
            )
        return warning

    def _may_be_one_user(self, name: str) -> bool:
        return self._all_rows <= _ONE_REQUEST and not self._varies[self._slots[name]].any()


class RunningCounts:
    """Running counts over some rows of each call, cheap enough for every request of a server."""

    def __init__(
        self, inputs: Mapping[str, Any], layout: FeatureLayout, look_up: _LookUp | None
    ) -> None:
        #: By column, the validation rows' part of ``ColumnCounts.record``. Empty if the export has
        #: no such record.
        self.validation: Mapping[str, Any] = inputs.get(SKEW_RECORD, {}).get("columns", {})
        self._counts, self._lock = ColumnCounts(inputs, layout, look_up), threading.Lock()
        self._random = np.random.default_rng(0)
        #: By the columns that took stored values.
        self._waiting: dict[tuple[str, ...], list[tuple[np.ndarray, ...]]] = defaultdict(list)
        self._waiting_rows = 0

    def add(self, dense: np.ndarray, ids: np.ndarray, stored: Collection[str] = ()) -> None:
        with self._lock:
            if len(ids) > _ROWS_PER_CALL:
                picks = self._random.integers(len(ids), size=_ROWS_PER_CALL)
                dense, ids = dense[picks], ids[picks]
            if len(ids):
                self._waiting[(*stored,)].append((dense, ids))
                self._waiting_rows += len(ids)
            if self._waiting_rows >= _ROWS_PER_LOOKUP:
                self._count()

    def totals(self) -> dict[str, dict[str, int]]:
        """As ``ColumnCounts.totals``. They only rise."""
        with self._lock:
            self._count()
            return self._counts.totals()

    def magnitudes(self) -> dict[str, Magnitude | None]:
        """As ``ColumnCounts.magnitudes``."""
        with self._lock:
            self._count()
            return self._counts.magnitudes()

    def _count(self) -> None:
        for stored, batches in self._waiting.items():
            dense, ids = map(np.concatenate, zip(*batches, strict=True))
            self._counts.add(dense, ids, stored=stored)
        self._waiting.clear()
        self._waiting_rows = 0


def _departure(new: float, old: float, new_rows: float, old_rows: float) -> float:
    """How far a share has risen, in units of what is both large and beyond chance."""
    effect = 2 * (math.asin(math.sqrt(new)) - math.asin(math.sqrt(old)))
    return effect / max(_FAR, _SIGMAS * math.sqrt(1 / new_rows + 1 / old_rows))

"""Noticing inputs that are unlike an export's validation rows, as ids in another spelling are.

Every export carries a copy of this code, so it needs only numpy.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

#: The key of the record in ``inputs.json``.
SKEW_RECORD = "validation"
FEWEST_ROWS = 100
_MOST_COUNTED = 2048
#: Cohen's h between two shares: from 0% to 9%, from 1% to 15%, or from 20% to 48%.
_FAR = 0.6
_SIGMAS = 5
#: Up to so many rows may be the candidates of one request, which all have the same user.
_ONE_REQUEST = 2000


class ColumnCounts:
    """How many of each column's values were missing, and how many of its ids unknown."""

    def __init__(
        self, inputs: Mapping[str, Any], look_up: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """``look_up`` gives ids their embedding indices, which are 0 for unknown ones."""
        self._look_up, self._dense = look_up, [*inputs["dense"]["columns"]]
        self._slots = {name: (n, n + 1) for n, name in enumerate(inputs["ids"]["columns"])}
        for each in inputs["ids"]["lists"]:
            self._slots[each["name"]] = each["first_slot"], each["first_slot"] + each["slots"]
        #: A weekday that training never saw is no fault of the input.
        self._calendar = inputs["ids"].get("clock", {}).get("columns", ())
        #: The rows that were counted, and those that they were drawn from.
        self.rows = self._all_rows = 0
        self._missing = np.zeros(len(self._dense), np.int64)
        self._present, self._unknown = np.zeros((2, inputs["ids"]["width"]), np.int64)
        self._varies = np.zeros(inputs["ids"]["width"], bool)

    def add(self, dense: np.ndarray, ids: np.ndarray, most: int = _MOST_COUNTED) -> None:
        """Count a batch, or ``most`` rows from all over a larger one."""
        self._all_rows += len(ids)
        if len(ids) > most:
            # Not every n-th row, which could always be the same position of a page.
            picks = np.random.default_rng(0).choice(len(ids), most, replace=False)
            dense, ids = dense[picks], ids[picks]
        indices = self._look_up(ids)
        self.rows += len(ids)
        self._missing += np.isnan(dense).sum(axis=0)
        self._present += (ids >= 0).sum(axis=0)
        self._unknown += ((ids >= 0) & (indices == 0)).sum(axis=0)
        self._varies |= (ids != ids[:1]).any(axis=0)

    def record(self) -> dict[str, Any]:
        """The shares. ``unknown`` is of the ids that are present, and None if none is."""
        columns: dict[str, dict[str, float | None]] = {
            name: {"missing": float(missing / self.rows)}
            for name, missing in zip(self._dense, self._missing, strict=True)
        }
        for name, (start, stop) in self._slots.items():
            present, unknown = self._present[start:stop].sum(), self._unknown[start:stop].sum()
            columns[name] = {
                "missing": float(1 - self._present[start] / self.rows),
                "unknown": float(unknown / present) if present else None,
            }
        return {"rows": self.rows, "columns": columns}

    def skew_from(self, validation: Mapping[str, Any]) -> str | None:
        """A warning that names each column which is far from that record, if any is."""
        if self.rows < FEWEST_ROWS:
            return None
        found = []
        for name, new in self.record()["columns"].items():
            old, rows = validation["columns"][name], (self.rows, validation["rows"])
            filled = rows[0] * (1 - new["missing"]), rows[1] * (1 - old["missing"])
            if abs(_departure(new["missing"], old["missing"], *rows)) > 1:
                found.append(
                    f"{name} is missing in {new['missing']:.0%} of rows, "
                    f"against {old['missing']:.0%}"
                )
            elif (
                None not in (new.get("unknown"), old.get("unknown"))
                and _departure(new["unknown"], old["unknown"], *filled) > 1
                and name not in self._calendar
                and not (old["unknown"] and self._may_be_one_user(name))
            ):
                found.append(
                    f"{name} has {new['unknown']:.0%} unknown ids, against {old['unknown']:.0%}"
                )
        if not found:
            return None
        return (
            "These rows are unlike the model's validation rows, so their scores may be wrong: "
            f"{'; '.join(found)}. Check that they are written as in training. pandas, for one, "
            "turns 07508 into 7508 unless it reads with dtype=str and keep_default_na=False."
        )

    def _may_be_one_user(self, name: str) -> bool:
        start, stop = self._slots[name]
        return self._all_rows <= _ONE_REQUEST and not self._varies[start:stop].any()


def _departure(new: float, old: float, new_rows: float, old_rows: float) -> float:
    """How far a share has risen, in units of what is both large and beyond chance."""
    effect = 2 * (math.asin(math.sqrt(new)) - math.asin(math.sqrt(old)))
    return effect / max(_FAR, _SIGMAS * math.sqrt(1 / new_rows + 1 / old_rows))

"""The columns of a click log, and rows of raw values in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class Schema:
    label: str
    numbers: tuple[str, ...]
    categories: tuple[str, ...]
    #: List-valued columns, each with its number of slots in ``Rows.ids``.
    lists: tuple[tuple[str, int], ...] = ()
    #: As ``data.format``. A model of one format would misread the values of the other.
    format: str = "logs"

    @property
    def id_rule(self) -> str:
        """The name under which ``columns.ID_RULES`` has the way from a column to ids."""
        if self.format == "torchrec":
            return "torchrec"
        return "criteo" if self == CRITEO else "fnv1a-63"

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.label, *self.numbers, *self.slots)

    @property
    def slots(self) -> dict[str, int]:
        """How many columns of ``Rows.ids`` each column of ids takes, in order."""
        return dict.fromkeys(self.categories, 1) | dict(self.lists)

    @property
    def id_width(self) -> int:
        return sum(self.slots.values())

    def to_json(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "numbers": [*self.numbers],
            "categories": [*self.categories],
            "lists": dict(self.lists),
        } | ({} if self.format == "logs" else {"format": self.format})

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        names = tuple(record["numbers"]), tuple(record["categories"])
        lists = tuple(record["lists"].items())
        return cls(record["label"], *names, lists, record.get("format", "logs"))


CRITEO = Schema("label", tuple(f"I{i}" for i in range(1, 14)), tuple(f"C{i}" for i in range(1, 27)))


@dataclass(frozen=True)
class Rows:
    labels: np.ndarray  # int8 [rows]; -1 in a log without labels
    dense: np.ndarray  # float32 [rows, numbers]; NaN where missing
    ids: np.ndarray  # int64 [rows, id_width]; -1 where missing, and after a list's end

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | np.ndarray) -> "Rows":
        return Rows(self.labels[index], self.dense[index], self.ids[index])

    @staticmethod
    def blank(schema: Schema, count: int) -> "Rows":
        return Rows(
            np.zeros(count, np.int8),
            np.zeros((count, len(schema.numbers)), np.float32),
            np.zeros((count, schema.id_width), np.int64),
        )

    @staticmethod
    def concatenate(parts: Sequence["Rows"]) -> "Rows":
        return Rows(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.dense for part in parts]),
            np.concatenate([part.ids for part in parts]),
        )

"""One line of the results, and the table of them."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Column, Table


@dataclass(frozen=True)
class Comparison:
    """Rows per second in each round. The two sides of a round run back to back."""

    name: str
    baseline: Sequence[float]
    ours: Sequence[float]
    target: float

    @property
    def ratio(self) -> float:
        return statistics.median(b / a for a, b in zip(self.baseline, self.ours, strict=True))

    @property
    def met(self) -> bool:
        return self.ratio >= self.target

    def cells(self) -> list[str]:
        rates = (f"{statistics.median(side):,.0f}" for side in (self.baseline, self.ours))
        return [*rates, f"{self.ratio:.2f}×", f"≥ {self.target:.3g}×"]


@dataclass(frozen=True)
class Figure:
    """A line without a baseline."""

    name: str
    rounds: Sequence[float]
    form: str
    least: float = -math.inf
    most: float = math.inf

    @property
    def met(self) -> bool:
        return self.least <= statistics.median(self.rounds) <= self.most

    def cells(self) -> list[str]:
        sign, bound = ("≥", self.least) if math.isfinite(self.least) else ("≤", self.most)
        median = statistics.median(self.rounds)
        return ["", format(median, self.form), "", f"{sign} {bound:{self.form}}"]


def report(lines: Sequence[Comparison | Figure]) -> int:
    """Print the table, and return the exit status: 1 if a target is missed."""
    headers = ("Baseline", "clickmill", "Ratio", "Target")
    columns = (Column(header, justify="right") for header in headers)
    table = Table("Rows per second", *columns, "", box=None)
    for line in lines:
        table.add_row(line.name, *line.cells(), "met" if line.met else "MISSED")
    Console(width=110).print(table)
    return 0 if all(line.met for line in lines) else 1

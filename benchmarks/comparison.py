"""One line of the results, and the table of them."""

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


def report(comparisons: Sequence[Comparison]) -> int:
    """Print the table, and return the exit status: 1 if a target is missed."""
    headers = ("Baseline", "clickmill", "Ratio", "Target")
    columns = (Column(header, justify="right") for header in headers)
    table = Table("Rows per second", *columns, "", box=None)
    for line in comparisons:
        rates = (f"{statistics.median(side):,.0f}" for side in (line.baseline, line.ours))
        verdict = "met" if line.met else "MISSED"
        table.add_row(line.name, *rates, f"{line.ratio:.2f}×", f"{line.target:g}×", verdict)
    Console().print(table)
    return 0 if all(line.met for line in comparisons) else 1

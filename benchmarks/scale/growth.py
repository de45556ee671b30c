"""A cost at two sizes."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

#: Ten times the size may cost this many times as much.
MOST_GROWTH = 12
_ROUNDS, _ENOUGH_SECONDS = 5, 4


@dataclass(frozen=True)
class Growth:
    """Seconds at a tenth of the full size, and at the full size."""

    name: str
    unit: str
    sizes: Sequence[int]
    seconds: Sequence[float]

    @property
    def factor(self) -> float:
        """For exactly ten times the size."""
        return self.seconds[1] / self.seconds[0] * 10 * self.sizes[0] / self.sizes[1]


def cpu_seconds(*works: Callable[[], object]) -> list[float]:
    """Each one's mean, over rounds in which they take turns. The first also runs once before."""
    works[0]()
    totals, rounds = [0.0] * len(works), 0
    while rounds < _ROUNDS and sum(totals) < _ENOUGH_SECONDS:
        rounds += 1
        for number, work in enumerate(works):
            gc.collect()
            started = time.process_time()
            work()
            totals[number] += time.process_time() - started
    return [total / rounds for total in totals]

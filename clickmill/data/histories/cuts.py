"""The instant up to which a row sees the log: the start of its day, less the label delay."""

from dataclasses import dataclass

import numpy as np

from clickmill.scorer.times import from_wall_clock, to_days

HOUR = 3600 * 10**6
DAY = 24 * HOUR


@dataclass(frozen=True)
class Cuts:
    """Gives each event time its cut. A later time never has an earlier cut."""

    timezone: str
    #: In microseconds, as times are.
    delay: int

    def of(self, times: np.ndarray) -> np.ndarray:
        if not len(times):
            return times
        first, last = to_days(np.array([times.min(), times.max()]), self.timezone)
        starts = from_wall_clock(np.arange(first - 1, last + 2) * DAY, self.timezone)
        return starts[np.searchsorted(starts, times, "right") - 1] - self.delay

    def at(self, time: int) -> int:
        return int(self.of(np.array([time]))[0])

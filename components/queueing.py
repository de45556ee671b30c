"""A job's wait in a scheduler's queue: saying why, telling of a long one, and giving up."""

from dataclasses import dataclass

from clickmill.core.errors import JobError
from clickmill.core.events import Events
from clickmill.core.findings import Finding

#: A wait is told of after this long, and again each time that it has doubled.
LONG_WAIT_MINUTES = 30.0


@dataclass
class Wait:
    job: str
    limit_minutes: float | None
    events: Events
    began: float
    _reason: str | None = None
    _times_told: int = 0

    def go_on(self, reason: str, now: float) -> None:
        """Call this whenever the job is found queued. Raises ``JobError`` at the limit."""
        minutes, why = (now - self.began) / 60, f": {reason}." if reason else "."
        if reason != self._reason:
            self.events.info(f"{self.job} is queued{why}")
            self._reason = reason
        if self.limit_minutes is not None and minutes > self.limit_minutes:
            raise JobError(
                f"{self.job} did not start within launch.max_queue_minutes "
                f"({self.limit_minutes:g}), and is cancelled{why} Ask for less, choose another "
                "launch.queue, or raise the limit."
            )
        if minutes > LONG_WAIT_MINUTES * 2**self._times_told:
            self._times_told += 1
            message = f"{self.job} has been queued for {minutes:.0f} minutes{why}"
            self.events.report(Finding("job", "note", message), long_wait=True)

"""Reports why a job is queued and when its wait grows long, and enforces the queue time limit."""

from dataclasses import dataclass

from clickmill.core.errors import JobError
from clickmill.core.events import Events
from clickmill.core.findings import Finding

#: A wait is reported after this long, and again each time it has doubled.
LONG_WAIT_MINUTES = 30.0


@dataclass
class QueueWait:
    """One job's wait in its scheduler's queue."""

    job: str
    limit_minutes: float | None
    events: Events
    began: float
    _reason: str | None = None
    _reports: int = 0

    def update(self, reason: str, now: float) -> None:
        """Report on a job that is still queued. Raises ``JobError`` at the time limit."""
        minutes, why = (now - self.began) / 60, f": {reason}." if reason else "."
        if reason != self._reason:
            self.events.info(f"{self.job} is queued{why}")
            self._reason = reason
        if self.limit_minutes is not None and minutes > self.limit_minutes:
            raise JobError(
                f"{self.job} did not start within launch.max_queue_minutes "
                f"({self.limit_minutes:g}), and is cancelled{why} Ask for fewer resources, choose "
                "another launch.queue, or raise the limit."
            )
        if minutes > LONG_WAIT_MINUTES * 2**self._reports:
            self._reports += 1
            message = f"{self.job} has been queued for {minutes:.0f} minutes{why}"
            self.events.report(Finding("job", "note", message), long_wait=True)

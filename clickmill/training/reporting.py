"""Turning the losses of the steps into events."""

import time
from collections.abc import Iterator

from clickmill.events import Events
from clickmill.training.batches import Batch
from clickmill.training.order import Order
from clickmill.training.schedule import Schedule

_CURVE_POINTS = 200


class Reporter:
    def __init__(self, events: Events, schedule: Schedule, order: Order, start: int) -> None:
        self._events, self._schedule, self._order = events, schedule, order
        self._steps = schedule.steps
        self._losses: list[float] = []
        self._last_point = (start, 0.0)
        self._resumed = time.monotonic()
        #: Time spent on steps, without validation and waiting for checkpoints.
        self.seconds = 0.0
        #: The part of it in which the reader had no batch ready.
        self.waited = 0.0

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        asked = time.monotonic()
        for batch in batches:
            self.waited += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

    def resume_clock(self) -> None:
        self._resumed = time.monotonic()

    def record(self, step: int, losses: list[float], flush: bool) -> None:
        """Take the losses up to ``step``. A point of the curve averages all since the last one."""
        self.seconds += time.monotonic() - self._resumed
        self._losses += losses
        rows = self._order.rows_before
        self._events.progress("train", rows(step), rows(self._steps))
        if flush or len(self._losses) >= self._steps / _CURVE_POINTS:
            last_step, last_seconds = self._last_point
            self._events.emit("losses", step=step, values=self._losses)
            values = {
                "train_loss": sum(self._losses) / len(self._losses),
                "learning_rate": self._schedule.dense_rate(step - 1),
                "rows_per_second": (rows(step) - rows(last_step)) / (self.seconds - last_seconds),
                "data_wait_share": self.waited / self.seconds,
            }
            self._events.metrics(step, values)
            self._losses, self._last_point = [], (step, self.seconds)

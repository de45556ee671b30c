"""The training loop: steps, and between them reports, validation, checkpoints and stopping."""

import itertools
import math
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, profiler

from clickmill import storage
from clickmill.core.errors import DivergedError, Preempted
from clickmill.core.events import Events
from clickmill.dataset.sampler import Sampler
from clickmill.dataset.splits import RowSet
from clickmill.storage.spec import Spec
from clickmill.training.batches import Batch, training_batches, validation_batches
from clickmill.training.learner import Learner
from clickmill.training.mllog import MLLog
from clickmill.training.plan import Schedule
from clickmill.training.saving import Progress, Saver
from clickmill.training.world import World

_CURVE_POINTS = 200

#: The ranks compare notes this often. In between, nothing waits for the device.
_SYNC_STEPS = 10
_LEAST_VALIDATION_BATCH = 2048
_VALIDATION_METRICS = ("auc", "logloss", "normalized_entropy", "calibration")

PROFILE_FOLDER = "profile"
_SKIPPED_STEPS = 3  # The first steps trace the model and allocate, so they are not typical.


class Reporter:
    def __init__(self, events: Events, schedule: Schedule, order: Sampler, start: int) -> None:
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


@dataclass(frozen=True)
class Loop:
    learner: Learner
    order: Sampler
    schedule: Schedule
    val: RowSet
    saver: Saver
    reporter: Reporter
    events: Events
    mllog: MLLog
    #: Set on SIGTERM.
    stopping: threading.Event

    def run(self, progress: Progress, after_step: Callable[[], None]) -> Progress:
        config, world = self.learner.recipe.train, self.learner.world
        steps, rehearsed = self.schedule.steps, self.schedule.rehearsed
        batches = training_batches(self.order, progress.step, steps, world)
        while progress.step < steps and not progress.stopped:
            self.mllog.training_from(progress.step)
            before_step(self.learner, self.schedule, progress.step)
            # The pipeline reads ahead, so it gets just the batches up to the next validation.
            end = min(
                _next(progress.step, self.order.steps_per_epoch),
                _next(max(progress.step, rehearsed), config.validate_every),
            )
            count = (int(end) - progress.step) * config.micro_batches
            stretch = self.reporter.timed(itertools.islice(batches, count))
            while progress.step < end:
                start = progress.step
                stop = int(
                    min(end, _next(start, _SYNC_STEPS), _next(start, config.checkpoint_every))
                )
                self.reporter.resume_clock()
                losses = []
                for step in range(start, stop):
                    losses.append(self.learner.step(stretch, step, self.schedule))
                    after_step()
                after_steps(self.learner, self.schedule, stop)
                whole = stop >= self.schedule.first_epoch_end and not self.order.cut_short
                progress = replace(progress, step=stop, whole_epoch=whole)
                validate = stop == end and stop > rehearsed
                progress = self._between_steps(progress, losses, validate, stop == steps)
        self.saver.commit()
        return progress

    def _between_steps(
        self, progress: Progress, losses: list[Tensor], validate: bool, last: bool
    ) -> Progress:
        config, step = self.learner.recipe.train, progress.step
        overdue = time.monotonic() - self.saver.last_saved > 60 * config.checkpoint_minutes
        flags = torch.tensor([self.stopping.is_set(), overdue, self.saver.writing])
        notes = torch.cat([torch.stack(losses), flags.to(losses[0])])
        dist.all_reduce(notes)
        *means, stopping, overdue, writing = (notes / self.learner.world.size).tolist()
        for number, loss in enumerate(means, step - len(means) + 1):
            if not math.isfinite(loss):
                raise DivergedError(f"The loss is {loss} at step {number:,}")

        scheduled = config.checkpoint_every is not None and step % config.checkpoint_every == 0
        save = bool(stopping or scheduled or (overdue and not writing))
        self.reporter.record(step, means, flush=save or validate)
        if not writing:
            self.saver.commit()
        if validate:
            progress = self._validate(progress)
        finished = last or progress.stopped is not None
        improved = config.keep_best and progress.best_step == step
        if finished and progress.result_step(config) != step:
            return progress
        if save or finished or improved:
            self.saver.save(progress, wait=bool(stopping) or finished)
        if stopping and not finished:
            raise Preempted(f"The job was told to stop, and saved step {step:,}.")
        return progress

    def _validate(self, progress: Progress) -> Progress:
        world = self.learner.world
        size = max(-(-self.order.batch_size // world.size), _LEAST_VALIDATION_BATCH)
        self.mllog.validating(progress.step)
        metrics = self.learner.validate(validation_batches(self.val, size, world))
        self.mllog.validated(progress.step, metrics["auc"])
        self.events.metrics(progress.step, {f"val_{k}": metrics[k] for k in _VALIDATION_METRICS})
        self.events.info(
            f"Step {progress.step:,}: validation AUC {metrics['auc']:.4f}, "
            f"log loss {metrics['logloss']:.4f}."
        )
        return progress.validated(metrics["auc"], self.learner.recipe.train)


def _next(step: int, every: int | None) -> float:
    """The first multiple of ``every`` after the step."""
    return math.inf if every is None else (step // every + 1) * every


def make_room(learner: Learner, schedule: Schedule) -> None:
    """For the sum of the passes' tables, in host memory. Checkpoints store it."""
    if schedule.rehearsals > 1:
        for part in learner.table_parts():
            place = (part.table, part.first_row, part.first_column)
            learner.rehearsal_sums[place] = torch.zeros(part.weight.shape)


def before_step(learner: Learner, schedule: Schedule, step: int) -> None:
    passes, within = divmod(step, schedule.steps_per_epoch)
    if within or not 0 < passes <= schedule.rehearsals:
        return
    for part in learner.table_parts():
        if passes > 1 and part.rehearsal_sum is not None:
            part.rehearsal_sum.add_(part.weight.cpu())
    learner.initialise_tables()


def after_steps(learner: Learner, schedule: Schedule, steps: int) -> None:
    if steps != schedule.first_epoch_end or schedule.rehearsals < 2:
        return
    for part in learner.table_parts():
        assert part.rehearsal_sum is not None
        part.weight.copy_(part.rehearsal_sum.add_(part.weight.cpu()).div_(schedule.rehearsals))
    learner.rehearsal_sums.clear()
    learner.tables_changed()


@contextmanager
def profiled(spec: Spec, world: World, steps_left: int) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    steps = min(spec.recipe.train.profile_steps, steps_left)
    if not steps:
        yield lambda: None
        return

    def store(trace: profiler.profile) -> None:
        name = f"rank-{world.rank}.json.gz"
        with tempfile.TemporaryDirectory() as folder:
            trace.export_chrome_trace(os.path.join(folder, name))
            storage.copy(os.path.join(folder, name), spec.path(PROFILE_FOLDER, name))

    warmup = min(_SKIPPED_STEPS, steps_left - steps)
    schedule = profiler.schedule(wait=0, warmup=warmup, active=steps, repeat=1)
    with profiler.profile(schedule=schedule, on_trace_ready=store) as trace:
        yield trace.step

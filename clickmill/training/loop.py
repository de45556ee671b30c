"""The training loop: steps, and between them validation, checkpoints and stopping."""

import itertools
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor

from clickmill.errors import DivergedError
from clickmill.events import Events
from clickmill.features.rows import RowSet
from clickmill.training import rehearsals
from clickmill.training.batches import training_batches, validation_batches
from clickmill.training.failures import Preempted
from clickmill.training.learner import Learner
from clickmill.training.mllog import MLLog
from clickmill.training.order import Order
from clickmill.training.progress import Progress
from clickmill.training.reporting import Reporter
from clickmill.training.saving import Saver
from clickmill.training.schedule import Schedule

#: The ranks compare notes this often. In between, nothing waits for the device.
_SYNC_STEPS = 10
_LEAST_VALIDATION_BATCH = 2048
_VALIDATION_METRICS = ("auc", "logloss", "normalized_entropy", "calibration")


@dataclass(frozen=True)
class Loop:
    learner: Learner
    order: Order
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
            rehearsals.before_step(self.learner, self.schedule, progress.step)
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
                rehearsals.after_steps(self.learner, self.schedule, stop)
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

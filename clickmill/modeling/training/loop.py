"""The training loop: steps, and between them reports, validation, checkpoints and stopping."""

import itertools
import math
import os
import signal
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Final

import torch
import torch.distributed as dist
from torch import Tensor, profiler

from clickmill import storage
from clickmill.core.errors import DivergedError, Preempted
from clickmill.core.events import Events
from clickmill.metrics.counts import metric_key
from clickmill.metrics.evidence import shortage
from clickmill.modeling.training.batches import Batch
from clickmill.modeling.training.checkpointing.saving import Progress, Saver
from clickmill.modeling.training.learner import Learner
from clickmill.modeling.training.local.gpu import WARM_UP_CALLS
from clickmill.modeling.training.mllog import MLLog
from clickmill.modeling.training.plan import TrainingPlan
from clickmill.modeling.training.ranks.world import World
from clickmill.modeling.training.validation import Validator
from clickmill.storage.store import Spec

PROFILE_FOLDER = "profile"
_CURVE_POINTS = 200
#: Steps between reads of the losses and stop flags. In between, nothing waits for the device.
_SYNC_STEPS = 10
_VALIDATION_METRICS: Final = ("auc", "logloss", "normalized_entropy", "calibration")
_PROBE_METRICS: Final = ("auc", "logloss")
#: The first steps trace the model, allocate and record a graph, so they are not typical.
_SKIPPED_STEPS = WARM_UP_CALLS + 1


class Losses:
    """Averages the losses over the ranks, and raises if one is not finite.

    On a single GPU they are read one call late, so the GPU has work queued while the host reads.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        #: Each ``add``'s step and losses. A GPU's are a tensor, valid once its event is done.
        self._pending: deque[tuple[int, list[float] | tuple[Tensor, torch.cuda.Event]]] = deque()

    def add(self, step: int, losses: Sequence[Tensor], flags: Sequence[bool]) -> list[bool]:
        """Queue the losses up to ``step``, and return for each flag whether any rank has set it."""
        values, world = torch.stack([*losses]), self._world
        if world.cuda and world.size == 1:
            copy, arrived = values.to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record()
            self._pending.append((step, (copy, arrived)))
            return [*flags]
        both = torch.cat([values, torch.tensor(flags).to(values)])
        if world.size > 1:
            dist.all_reduce(both)
        means = (both / world.size).tolist()
        self._pending.append((step, means[: len(losses)]))
        return [share > 0 for share in means[len(losses) :]]

    def take(self, wait: bool) -> tuple[int, list[float]]:
        """Return the last step and the losses read so far. ``wait`` also reads a GPU's newest."""
        step = 0
        taken: list[float] = []
        while self._pending:
            last, losses = self._pending[0]
            if isinstance(losses, tuple):
                if len(self._pending) == 1 and not wait:
                    break
                copy, arrived = losses
                arrived.synchronize()
                losses = copy.tolist()
            self._pending.popleft()
            step, taken = last, taken + losses
        for number, loss in enumerate(taken, step - len(taken) + 1):
            if not math.isfinite(loss):
                raise DivergedError(f"The loss is {loss} at step {number:,}")
        return step, taken


@dataclass(frozen=True)
class Loop:
    """Runs the plan's steps, and validates, saves and reports between them."""

    plan: TrainingPlan
    learner: Learner
    validator: Validator
    saver: Saver
    reporter: "Reporter"
    events: Events
    mllog: MLLog
    losses: Losses
    #: Set on SIGTERM.
    stopping: threading.Event = field(default_factory=threading.Event)

    def run(
        self, progress: Progress, batches: Iterator[Batch], after_step: Callable[[], None]
    ) -> Progress:
        """Train from ``progress`` until the plan ends or stops early. ``batches`` starts there."""
        plan, config = self.plan, self.plan.config
        signal.signal(signal.SIGTERM, lambda *_: self.stopping.set())
        while progress.step < plan.steps and not progress.stopped:
            self.mllog.training_from(progress.step)
            passes, within = divmod(progress.step, plan.steps_per_epoch)
            if not within and 0 < passes <= plan.rehearsals:
                self.learner.end_rehearsal(averaged=passes > 1, events=self.events)
            # The pipeline reads ahead, so it gets just the batches up to the next validation.
            validation_due = min(
                _next_multiple(progress.step, plan.steps_per_epoch),
                _next_multiple(max(progress.step, plan.rehearsal_steps), config.validate_every),
            )
            end = min(validation_due, _next_multiple(progress.step, plan.probe_every))
            count = (int(end) - progress.step) * config.micro_batches
            next_batches = self.reporter.timed(itertools.islice(batches, count))
            while (start := progress.step) < end:
                sync_due = _next_multiple(start, _SYNC_STEPS)
                stop = min(end, sync_due, _next_multiple(start, config.checkpoint_every))
                self.reporter.resume_clock()
                losses = []
                for step in range(start, int(stop)):
                    losses.append(self.learner.step(next_batches, step))
                    after_step()
                if stop == plan.first_epoch_end and plan.rehearsals > 1:
                    self.learner.average_tables()
                whole = stop >= plan.first_epoch_end and not plan.sampler.cut_short
                progress = replace(progress, step=int(stop), whole_epoch=whole)
                due = stop == validation_due and stop > plan.rehearsal_steps
                validate = due and self.validator.has_rows
                progress = self._between_steps(progress, losses, validate, stop == end)
            if plan.probe_every and end % plan.probe_every == 0 and self.validator.has_rows:
                probed = self.validator.probe()
                values = {f"val_sample_{key}": probed[key] for key in _PROBE_METRICS}
                self.events.metrics(int(end), values)
        return progress

    def _between_steps(
        self, progress: Progress, losses: list[Tensor], validate: bool, pause: bool
    ) -> Progress:
        """Report, validate and save as due. ``pause`` says that no step follows at once."""
        config, step = self.plan.config, progress.step
        overdue = time.monotonic() - self.saver.last_saved > 60 * config.checkpoint_minutes
        flags = self.stopping.is_set(), overdue, self.saver.writing
        stopping, overdue, writing = self.losses.add(step, losses, flags)
        scheduled = config.checkpoint_every is not None and step % config.checkpoint_every == 0
        save = stopping or scheduled or (overdue and not writing)
        self.reporter.record(*self.losses.take(wait=save or pause), flush=save or validate)
        if not writing:
            self.saver.commit()
        if validate:
            progress = self._validate(progress)
        if step == self.plan.steps or progress.stopped:
            self.saver.finish(progress)
        elif stopping:
            self.saver.save(progress, wait=True)
            raise Preempted(f"The job was told to stop, and saved step {step:,}.")
        elif scheduled:
            self.saver.save(progress, wait=False)
        else:
            if config.keep_best and progress.best_step == step:
                self.saver.hold_best(progress)
            if not writing:
                self.saver.save_if_due(progress, overdue)
        return progress

    def _validate(self, progress: Progress) -> Progress:
        self.mllog.validating(progress.step)
        metrics = self.validator.validate(progress.step)
        auc = metrics["auc"]
        assert auc is not None, "the features stage refuses validation rows of one class"
        conclusive = not shortage(metrics)
        self.mllog.validated(progress.step, auc, conclusive)
        values = {f"val_{key}": metrics[key] for key in _VALIDATION_METRICS}
        if (group_auc := metrics.get("group_auc")) is not None:
            values["val_group_auc"] = group_auc
        for name, label_metrics in metrics.get("labels", {}).items():
            if label_metrics["auc"] is not None:
                values[metric_key("val_labels", name, "auc")] = label_metrics["auc"]
        self.events.metrics(progress.step, values)
        self.events.info(
            f"Step {progress.step:,}: validation AUC {auc:.4f}, log loss {metrics['logloss']:.4f}."
        )
        if not conclusive:
            return replace(progress, last_auc=auc, best_step=None, best_auc=None)
        if progress.step % self.plan.steps_per_epoch and not self.plan.stored.best_within_epochs:
            return progress
        return progress.validated(auc, self.plan.config)


def _next_multiple(step: int, every: int | None) -> float:
    """The first multiple of ``every`` after the step."""
    return math.inf if every is None else (step // every + 1) * every


class Reporter:
    """Times the steps, and reports progress and the training curves."""

    def __init__(self, events: Events, plan: TrainingPlan, start: int) -> None:
        self._events, self._plan = events, plan
        self._losses: list[float] = []
        self._last_point = (start, 0.0)
        self._resumed = time.monotonic()
        #: Time spent on steps, without validation and waiting for checkpoints.
        self.seconds = 0.0
        #: The part of that time spent waiting for the reader.
        self.waited = 0.0

    def timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the batches through, adding up the time spent waiting for them."""
        asked = time.monotonic()
        for batch in batches:
            self.waited += time.monotonic() - asked
            yield batch
            asked = time.monotonic()

    def resume_clock(self) -> None:
        self._resumed = time.monotonic()

    def record(self, step: int, losses: list[float], flush: bool) -> None:
        """Record the losses up to ``step``. A curve point averages all since the last point."""
        self.seconds += time.monotonic() - self._resumed
        if not losses:
            return
        self._losses += losses
        rows = self._plan.sampler.rows_before
        self._events.progress("train", rows(step), rows(self._plan.steps))
        if flush or len(self._losses) >= self._plan.steps / _CURVE_POINTS:
            last_step, last_seconds = self._last_point
            self._events.emit("losses", step=step, values=self._losses)
            values = {
                "train_loss": sum(self._losses) / len(self._losses),
                "learning_rate": self._plan.dense_lr(step - 1),
                "rows_per_second": (rows(step) - rows(last_step)) / (self.seconds - last_seconds),
                "data_wait_share": self.waited / self.seconds,
            }
            self._events.metrics(step, values)
            self._losses, self._last_point = [], (step, self.seconds)


@contextmanager
def profiled(spec: Spec, world: World, steps_left: int) -> Iterator[Callable[[], None]]:
    """Profile ``train.profile_steps`` steps. Yields the function to call after each step."""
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

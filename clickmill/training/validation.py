"""Measuring the sharded model on held-out rows: while it trains, and once it is the result."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from clickmill.checkpoints.tensors import Checkpoint
from clickmill.core.errors import DivergedError
from clickmill.core.events import Events
from clickmill.core.manifests import EvaluateManifest
from clickmill.core.meter import Meter
from clickmill.core.metrics import Metrics, ScoreCounts
from clickmill.dataset.row_sets import RowSet
from clickmill.evaluation.device_counts import DeviceCounts
from clickmill.evaluation.sample import SCORES_FILE, held_out_sample, write_scores
from clickmill.evaluation.scoring import metric_spec, over_all_ranks
from clickmill.storage.spec import Spec
from clickmill.training.batches import validation_batches
from clickmill.training.learner import Learner

_LEAST_BATCH = 2048


class Validator:
    """Every rank must make the same calls, and gets the metrics of all rows."""

    def __init__(self, spec: Spec, learner: Learner, events: Events) -> None:
        self._spec, self._learner, self._events = spec, learner, events
        self._rows = {split: RowSet.of(spec.manifests, split) for split in ("val", "test")}
        #: A model that catches up learns the held-out rows, and is measured on none.
        self.has_rows = self._rows["val"].rows > 0
        self._size = max(-(-learner.plan.batch_size // learner.world.size), _LEAST_BATCH)
        #: By step, the validations that need no repeating if that step is the result.
        self._in_fp32: dict[int, Metrics] = {}

    def validate(self, step: int) -> Metrics:
        """In training's arithmetic, but after the last step in fp32, as the model is exported."""
        plan = self._learner.plan
        fp32 = plan.precision == "fp32" or step == plan.steps
        metrics = self._count(self._rows["val"], fp32, "val").metrics()
        if fp32:
            self._in_fp32[step] = metrics
        return metrics

    def probe(self) -> Metrics:
        """On the same few validation rows each time. It decides nothing."""
        return self._count(self._probed, fp32=True).metrics()

    @cached_property
    def _probed(self) -> RowSet:
        trained = self._learner.plan.steps * self._learner.plan.batch_size
        return self._rows["val"].sample(min(max(trained // 500, 2**11), 2**18))

    def measure_result(self, checkpoint: str, step: int, last_step: int) -> EvaluateManifest:
        """The metrics of the kept checkpoint, whose weights the learner holds afterwards."""
        compact = self._learner.plan.config.compact_checkpoint
        if compact or step != last_step:
            kept = Checkpoint.open(self._spec.path(checkpoint))
            self._learner.load(kept, with_state=False, events=self._events)
        known = None if compact else self._in_fp32.get(step)
        val = known or self._count(self._rows["val"], True, "val").metrics()
        test = self._count(self._rows["test"], True, "test")
        return EvaluateManifest(val, test.metrics(), test.curves())

    def save_sample_scores(self) -> str:
        """After ``measure_result``: store scores for later stages, and return the file's name."""
        world, by_split = self._learner.world, {}
        for split in self._rows:
            rows = held_out_sample(self._spec.manifests, split)
            scored = self._scored(rows, fp32=True)
            start, stop = rows.share(world.rank, world.size)
            mine = torch.cat([scores for _, scores, _ in scored])[: stop - start]
            by_split[split] = np.concatenate(world.gather(mine.cpu().numpy()))
        if world.rank == 0:
            write_scores(self._spec.folder, by_split)
        return SCORES_FILE

    def _count(self, rows: RowSet, fp32: bool, split: str = "") -> ScoreCounts | Meter:
        """One label's counts stay on the device. Anything more is measured on the host."""
        world = self._learner.world
        spec, scored = metric_spec(rows, self._spec.recipe), self._scored(rows, fp32, split)
        if spec.is_plain:
            counts = DeviceCounts(world.device, spec.negative_weight)
            for batch in scored:
                counts.add(*batch)
            return counts.total()
        # One rank alone must not raise, while the others wait for it.
        meter, diverged = Meter(spec), False
        mine = rows.without_features().batches(self._size, rows.share(world.rank, world.size))
        for _, scores, _ in scored:
            if real := next(mine, None):
                meter.add(real, scores[: len(real)].cpu().nan_to_num(0.5).numpy())
                diverged = diverged or not bool(scores.isfinite().all())
        if any(world.any(diverged)):
            raise DivergedError("The model's scores are not finite")
        return over_all_ranks(meter)

    def _scored(self, rows: RowSet, fp32: bool, split: str = "") -> Iterator[tuple[Tensor, ...]]:
        learner, size = self._learner, self._size
        batches = validation_batches(rows, size, learner.world, learner.targets)
        for number, batch in enumerate(learner.score(batches, fp32), 1):
            yield batch
            if split:
                done = min(number * size * learner.world.size, rows.rows)
                self._events.progress(f"measure ({split})", done, rows.rows)

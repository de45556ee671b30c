"""Measuring the sharded model on held-out rows: while it trains, and once it is the result."""

import numpy as np
import torch

from clickmill.checkpoints.tensors import Checkpoint
from clickmill.core.events import Events
from clickmill.core.manifests import EvaluateManifest
from clickmill.core.metrics import Metrics, ScoreCounts
from clickmill.dataset.splits import RowSet
from clickmill.evaluation.device_counts import DeviceCounts
from clickmill.evaluation.sample import SCORES_FILE, held_out_sample, write_scores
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
        metrics = self._count("val", fp32).metrics()
        if fp32:
            self._in_fp32[step] = metrics
        return metrics

    def measure_result(self, checkpoint: str, step: int, last_step: int) -> EvaluateManifest:
        """The metrics of the kept checkpoint, whose weights the learner holds afterwards."""
        compact = self._learner.plan.config.compact_checkpoint
        if compact or step != last_step:
            kept = Checkpoint.open(self._spec.path(checkpoint))
            self._learner.load(kept, with_state=False, events=self._events)
        known = None if compact else self._in_fp32.get(step)
        val = known or self._count("val", fp32=True).metrics()
        test = self._count("test", fp32=True)
        return EvaluateManifest(val, test.metrics(), test.curves())

    def save_sample_scores(self) -> str:
        """After ``measure_result``: store scores for later stages, and return the file's name."""
        world, by_split = self._learner.world, {}
        for split in self._rows:
            rows = held_out_sample(self._spec.manifests, split)
            scored = self._learner.score(validation_batches(rows, self._size, world), fp32=True)
            start, stop = rows.share(world.rank, world.size)
            mine = torch.cat([scores for _, scores, _ in scored])[: stop - start]
            by_split[split] = np.concatenate(world.gather(mine.cpu().numpy()))
        if world.rank == 0:
            write_scores(self._spec.folder, by_split)
        return SCORES_FILE

    def _count(self, split: str, fp32: bool) -> ScoreCounts:
        rows, world, size = self._rows[split], self._learner.world, self._size
        counts = DeviceCounts(world.device, 1 / self._spec.recipe.data.logged_negatives)
        scored = self._learner.score(validation_batches(rows, size, world), fp32)
        for number, batch in enumerate(scored, 1):
            counts.add(*batch)
            done = min(number * size * world.size, rows.rows)
            self._events.progress(f"measure ({split})", done, rows.rows)
        return counts.total()

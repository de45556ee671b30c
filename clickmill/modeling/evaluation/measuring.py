"""Scores labelled rows to measure a model, in one process or over all ranks."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.distributed as dist

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.resources import cores
from clickmill.data.shards.row_sets import RowSet
from clickmill.metrics.counts import Metrics
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import Meter, MetricSpec
from clickmill.modeling.evaluation.stored_scores import held_out_sample, read_scores
from clickmill.schema.rows import Rows
from clickmill.storage.store import Spec

#: From ``Rows.dense`` and ``Rows.ids`` to probabilities: ``[rows]``, or with several labels
#: ``[rows, labels]``. Several threads may call it at once.
Score = Callable[[np.ndarray, np.ndarray], np.ndarray]
BATCH_ROWS = 4096
#: A CPU scores blocks that fit its cache. A whole batch of ``mlperf``'s embeddings takes 450 MB.
CPU_BLOCK_ROWS = 256
#: Rows are padded to a multiple of this, since torch rounds those after its last SIMD vector
#: differently. Equal rows would lose their tie, and move a small split's AUC past the gate's limit.
_VECTOR_ROWS = 64
#: Few enough that a sample keeps 64 cores busy, and that their activations stay small.
_ROWS_PER_THREAD = 512


def scores_of(
    model: Callable[[torch.Tensor, torch.Tensor], torch.Tensor], device: str = "cpu"
) -> Score:
    """A torch model on a device as a function of numpy arrays."""

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        rows, real = CPU_BLOCK_ROWS if device == "cpu" else BATCH_ROWS, len(dense)
        if padding := -real % _VECTOR_ROWS:
            dense, ids = (np.pad(x, ((0, padding), (0, 0)), "edge") for x in (dense, ids))
        blocks = (torch.from_numpy(x).to(device).split(rows) for x in (dense, ids))
        with torch.no_grad():
            return torch.cat([*map(model, *blocks)])[:real].cpu().numpy()

    return score


@contextmanager
def scoring_on(device: str) -> Iterator[None]:
    """Refuse ``--device cuda`` where it cannot work, and explain a GPU's lack of memory."""
    if device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "--device cuda needs a GPU, and torch finds none that it can use. Run `clickmill "
            "doctor` and check CUDA_VISIBLE_DEVICES, or leave the flag out to score on the CPU."
        )
    try:
        yield
    except torch.OutOfMemoryError:
        raise UserError(
            "The model does not fit in the GPU's free memory. Leave --device cuda out to score "
            "on the CPU."
        ) from None


def metric_spec(rows: RowSet, recipe: Recipe) -> MetricSpec:
    """The labels, weights, groups and segments that a run measures on these rows."""
    return MetricSpec(rows.shards.schema, 1 / recipe.data.logged_negatives)


def _on_all_cores(score: Score, batches: Iterable[Rows]) -> Iterator[tuple[Rows, np.ndarray]]:
    """Score batches on a thread for each core. Yields each without features, with its scores."""
    waiting: deque[tuple[Rows, Iterator[np.ndarray]]] = deque()
    ahead = 2 * cores() * _ROWS_PER_THREAD // BATCH_ROWS + 1

    def drain(left: int) -> Iterator[tuple[Rows, np.ndarray]]:
        while len(waiting) > left:
            rows, parts = waiting.popleft()
            yield rows, np.concatenate([*parts])

    with one_thread_per_core() as pool:
        for rows in batches:
            cuts = range(_ROWS_PER_THREAD, len(rows), _ROWS_PER_THREAD)
            parts = pool.map(score, np.split(rows.dense, cuts), np.split(rows.ids, cuts))
            waiting.append((rows.without_features(), parts))
            yield from drain(ahead)
        yield from drain(0)


@dataclass(frozen=True)
class ScoredSample:
    """A sample of a large split, with the scores that training's ranks stored for it."""

    rows: "LabelledRows"
    scores: np.ndarray
    #: The ranks' metrics on the whole split.
    whole: Metrics


@dataclass(frozen=True)
class LabelledRows:
    """Rows to measure a model on, as batches that can be read repeatedly."""

    batches: Callable[[], Iterable[Rows]]
    spec: MetricSpec = field(default_factory=MetricSpec)
    #: Their number, for showing progress, or 0 if it is not known.
    rows: int = 0
    #: The rows in shards, unless they are read straight from files, which cannot be sampled.
    source: RowSet | None = None
    scored: ScoredSample | None = None

    @classmethod
    def of(cls, rows: RowSet, recipe: Recipe) -> Self:
        return cls(partial(rows.batches, BATCH_ROWS), metric_spec(rows, recipe), rows.rows, rows)

    @classmethod
    def of_split(cls, spec: Spec, split: str) -> Self:
        """A held-out split, with the ranks' sample if it is large."""
        rows, trained = cls.of(RowSet.of(spec.manifests, split), spec.recipe), spec.manifests.train
        if (sample := held_out_sample(spec.manifests, split)).drawn_from is None:
            return rows
        scores = read_scores(spec.manifests, split)
        scored = ScoredSample(cls.of(sample, spec.recipe), scores, getattr(trained, split))
        return replace(rows, scored=scored)

    @property
    def drawn_from(self) -> int | None:
        """If these are a sample: the number of rows that it was drawn from."""
        return self.source.drawn_from if self.source else None

    def sample(self, size: int) -> "LabelledRows":
        """A sample as ``RowSet.sample`` draws it, or all rows if they are read from files."""
        if self.source is None:
            return self
        rows = self.source.sample(size)
        return LabelledRows(partial(rows.batches, BATCH_ROWS), self.spec, rows.rows, rows)

    def first(self, count: int) -> Rows:
        """The first ``count`` rows, or all if there are fewer."""
        parts = []
        for batch in self.batches():
            parts.append(batch[:count])
            if (count := count - len(batch)) <= 0:
                break
        if not any(map(len, parts)):
            raise UserError("There is no row to measure on. Give other files with --data.")
        return Rows.concatenate(parts)

    def measure(self, score: Score, events: Events, label: str, ranks: int = 1) -> Meter:
        """Score all rows in bounded memory, and show progress under ``label``."""
        meter = Meter(self.spec)
        for rows, scores in _on_all_cores(score, self._with_progress(events, label, ranks)):
            meter.add(rows, scores)
        return meter

    def scores(self, score: Score, events: Events, label: str) -> tuple[Rows, np.ndarray]:
        """All rows, without their features, and their probabilities."""
        if not (parts := [*_on_all_cores(score, self._with_progress(events, label))]):
            none = Rows.blank(self.spec.schema, 0)
            return none.without_features(), score(none.dense, none.ids)
        rows, scores = zip(*parts, strict=True)
        return Rows.concatenate(rows), np.concatenate(scores)

    def beside(self, known: np.ndarray, score: Score, events: Events, label: str) -> Comparison:
        """Score the rows, and pair the result with another model's ``known`` scores."""
        rows, scores = self.scores(score, events, label)
        return Comparison(self.spec, rows, (known, scores), self.drawn_from)

    def _with_progress(self, events: Events, label: str, ranks: int = 1) -> Iterator[Rows]:
        done = 0
        for batch in self.batches():
            for start in range(0, len(batch), BATCH_ROWS):
                yield batch[start : start + BATCH_ROWS]
            done += len(batch)
            if self.rows:
                events.progress(label, done * ranks, self.rows * ranks)


def measure_split(score: Score, spec: Spec, split: str, events: Events) -> Meter:
    """Measure on one of the spec's splits. In a process group the ranks share the rows."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    rows = RowSet.of(spec.manifests, split)
    start, stop = rows.share(rank, ranks)
    batches = partial(rows.batches, BATCH_ROWS, (start, stop))
    share = LabelledRows(batches, metric_spec(rows, spec.recipe), stop - start)
    return over_all_ranks(share.measure(score, events, f"{spec.stage} ({split})", ranks))


def over_all_ranks(meter: Meter) -> Meter:
    """Merge the meters of all ranks. They arrive one rank at a time, to bound memory."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return meter
    total = Meter(meter.spec)
    for rank in range(dist.get_world_size()):
        carried = [meter]
        dist.broadcast_object_list(carried, src=rank)
        total.merge(carried[0])
    return total


@contextmanager
def one_thread_per_core() -> Iterator[Executor]:
    """A pool of single-threaded torch workers, which scales better than intra-op threads."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores(), initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)

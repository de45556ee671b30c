"""Scoring rows to measure a model, alone or as one rank among several."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.distributed as dist

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.metrics import ScoreCounts
from clickmill.core.resources import cores
from clickmill.core.schema import Rows
from clickmill.dataset.splits import RowSet
from clickmill.storage.spec import Spec

#: From ``Rows.dense`` and ``Rows.ids`` to probabilities.
Score = Callable[[np.ndarray, np.ndarray], np.ndarray]
BATCH_ROWS = 4096


def scores_of(model: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Score:
    """A torch model as a function of numpy arrays."""

    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return model(torch.from_numpy(dense), torch.from_numpy(ids)).numpy()

    return score


def measure(score: Score, batches: Iterable[Rows], negative_weight: float = 1.0) -> ScoreCounts:
    """Score the batches, and count the scores by label."""
    counts = ScoreCounts(negative_weight)
    for rows in batches:
        counts.add(rows.labels, score(rows.dense, rows.ids))
    return counts


@dataclass(frozen=True)
class LabelledRows:
    """Rows to measure on, which can be read again and again."""

    batches: Callable[[], Iterable[Rows]]
    negative_weight: float = 1.0
    #: For showing progress; 0 where it is not known.
    rows: int = 0

    @classmethod
    def of_split(cls, spec: Spec, split: str, rank: int = 0, ranks: int = 1) -> Self:
        """One rank's share of a split."""
        rows = RowSet.of(spec.manifests, split)
        start, stop = rows.share(rank, ranks)
        batches = partial(rows.batches, BATCH_ROWS, (start, stop))
        return cls(batches, 1 / spec.recipe.data.logged_negatives, stop - start)

    def first(self, count: int) -> Rows:
        """So many rows, or all if there are fewer."""
        parts = []
        for batch in self.batches():
            parts.append(batch[:count])
            if (count := count - len(batch)) <= 0:
                break
        if not any(map(len, parts)):
            raise UserError("There is no row to measure on. Give other files with --data.")
        return Rows.concatenate(parts)

    def measure(self, score: Score, events: Events, label: str, ranks: int = 1) -> ScoreCounts:
        """Score all rows in batches of a bounded size, and show progress under ``label``."""

        def batches() -> Iterator[Rows]:
            done = 0
            for batch in self.batches():
                for start in range(0, len(batch), BATCH_ROWS):
                    yield batch[start : start + BATCH_ROWS]
                done += len(batch)
                if self.rows:
                    events.progress(label, done * ranks, self.rows * ranks)

        return measure(score, batches(), self.negative_weight)


def measure_split(score: Score, spec: Spec, split: str, events: Events) -> ScoreCounts:
    """Measure on one of the spec's splits. In a process group the ranks share the rows."""
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    share = LabelledRows.of_split(spec, split, rank, ranks)
    return over_all_ranks(share.measure(score, events, f"{spec.stage} ({split})", ranks))


def over_all_ranks(counts: ScoreCounts) -> ScoreCounts:
    """Every rank's counts together. They arrive one rank at a time, to bound memory."""
    if not dist.is_initialized():
        return counts
    counts.compact()

    def of_rank(rank: int) -> ScoreCounts:
        carried = [counts]
        dist.broadcast_object_list(carried, src=rank)
        return carried[0]

    return ScoreCounts.merge(map(of_rank, range(dist.get_world_size())))


@contextmanager
def one_thread_per_core() -> Iterator[Executor]:
    """Whole batches side by side scale better than torch's threads within each operator."""
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(cores(), initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)

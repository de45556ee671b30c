"""Scoring rows to measure a model, alone or as one rank among several."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torch.distributed as dist

from clickmill.data.schema import Rows
from clickmill.evaluation.metrics import ScoreCounts
from clickmill.events import Events
from clickmill.features.rows import RowSet
from clickmill.spec import Spec

Score = Callable[[np.ndarray, np.ndarray], np.ndarray]
BATCH_ROWS = 4096


def scores_of(model: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> Score:
    def score(dense: np.ndarray, ids: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return model(torch.from_numpy(dense), torch.from_numpy(ids)).numpy()

    return score


def measure(score: Score, batches: Iterable[Rows], negative_weight: float = 1.0) -> ScoreCounts:
    counts = ScoreCounts(negative_weight)
    for rows in batches:
        counts.add(rows.labels, score(rows.dense, rows.ids))
    return counts


def measure_split(score: Score, spec: Spec, split: str, events: Events) -> ScoreCounts:
    """Measure on one of the spec's splits. In a process group the ranks share the rows."""
    rows = RowSet.open(spec.inputs["preprocess"], spec.inputs["features"], split)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    start, stop = rows.share(rank, ranks)

    def batches() -> Iterator[Rows]:
        label = f"{spec.stage} ({split})"
        for index, batch in enumerate(rows.batches(BATCH_ROWS, (start, stop))):
            events.progress(label, index * BATCH_ROWS * ranks, rows.rows)
            yield batch
        events.progress(label, rows.rows, rows.rows)

    return over_all_ranks(measure(score, batches(), 1 / spec.recipe.data.logged_negatives))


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

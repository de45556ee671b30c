"""Metrics on the rows whose id the vocabulary lacks, such as new items, column by column."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from clickmill.data.shards.row_sets import RowSet
from clickmill.metrics.counts import Metrics, ScoreCounts
from clickmill.modeling.evaluation.meter import MOST_SEGMENT_SCORES, MetricSpec, of_label
from clickmill.modeling.features.encoder import Encoder
from clickmill.storage.store import Spec

#: Nearly every row of a wide log has some rare id, so each column has a slice of its own. Users
#: and items are among the columns with the most ids.
_MOST_COLUMNS = 6
_FEWEST_ROWS = 20
#: Scores wait on their device until there are so many.
_ROWS_AT_ONCE = 2**15


def sliced_columns(spec: Spec) -> list[str]:
    """The sparse features with the largest vocabularies. Hashed ids have none."""
    config, features = spec.recipe.features, spec.manifests.features
    if config.ids == "hash":
        return []
    names = [name for name in features.schema.sparse if name not in features.schema.calendar]
    sizes = {name: features.tables[config.table_owners.get(name, name)] for name in names}
    return sorted(names, key=lambda name: -sizes[name])[:_MOST_COLUMNS]


class UnseenMeter:
    """Counts the main label's scores in the rows with an unseen id, for each of some columns."""

    def __init__(
        self,
        columns: list[str],
        encoder: Encoder,
        spec: MetricSpec,
        rows: RowSet,
        within: tuple[int, int],
    ) -> None:
        """It is then given the scores of the range ``within`` of the rows, in order."""
        schema = rows.shards.schema
        own = [c for c in schema.columns if c.name in columns and c not in schema.extras]
        lean = replace(schema, columns=(schema.columns[0], *own, *filter(None, [schema.weight])))
        self._batches = replace(rows, shards=replace(rows.shards, schema=lean)).batches(
            _ROWS_AT_ONCE, within
        )
        self._encoder, self._spec, self._read = encoder, spec, lean.sparse
        self._slots = [schema.layout.by_name[name].first_slot for name in lean.sparse]
        self._waiting: list[Tensor] = []
        self._waiting_rows = 0
        self._counts = {name: ScoreCounts(most_scores=MOST_SEGMENT_SCORES) for name in columns}

    def add(self, scores: Tensor) -> None:
        """Take the next rows' scores. Padding after the last row is ignored."""
        if self._counts:
            self._waiting.append(scores)
            self._waiting_rows += len(scores)
            while self._waiting_rows >= _ROWS_AT_ONCE:
                self._count()

    def counts(self) -> dict[str, ScoreCounts]:
        """By column, the counts of all scores."""
        if self._waiting_rows:
            self._count()
        return self._counts

    def _count(self) -> None:
        waiting = torch.cat(self._waiting)
        self._waiting = [waiting[_ROWS_AT_ONCE:]]
        self._waiting_rows = len(self._waiting[0])
        if not (rows := next(self._batches, None)):
            return
        ids = torch.from_numpy(rows.ids).to(waiting.device)
        indices = self._encoder.ids.of_slots(ids, ids.new_tensor(self._slots))
        unseen = ((indices == 0) & (ids >= 0)).cpu().numpy()
        # The metrics of all rows report scores that are not finite.
        scores = of_label(waiting[: len(rows)].cpu().nan_to_num(0.5).numpy())
        spec = self._spec
        weights = spec.weights(rows) if spec.schema.weight or spec.negative_weight != 1 else None
        for name, chosen in zip(self._read, unseen.T, strict=True):
            some = np.flatnonzero(chosen)
            own = None if weights is None else weights[some]
            self._counts[name].add(rows.labels[some], scores[some], own)


def unseen_metrics(by_rank: Iterable[dict[str, ScoreCounts]]) -> dict[str, Metrics]:
    """By column, the metrics of all ranks' counts, unless those have only a few rows."""
    parts = [*by_rank]
    found = {name: ScoreCounts.merge(part[name] for part in parts).metrics() for name in parts[0]}
    return {name: metrics for name, metrics in found.items() if metrics["rows"] >= _FEWEST_ROWS}

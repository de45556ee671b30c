"""The derived features by the column of ids that groups their events."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.schema.columns import Schema
from clickmill.schema.derived import HistorySpec, rate_features
from clickmill.scorer.id_rules import ID_RULES


@dataclass(frozen=True)
class Grouping:
    """One column of ids, with the histories by it and its click rate."""

    name: str
    histories: tuple[HistorySpec, ...]
    has_rate: bool
    #: By part, the shards' columns that its events are read from.
    reads: dict[str, str]
    #: The type of a category's ids in shards.
    id_type: str

    @property
    def is_fresh(self) -> bool:
        """Whether any of its histories is fresh. Its click rate then is too."""
        return any(history.fresh for history in self.histories)

    @property
    def columns(self) -> pa.Schema:
        """Its features, as shards hold them."""
        rates = [(name, pa.float32()) for name in rate_features(self.name) if self.has_rate]
        lists = pa.list_(pa.type_for_alias(self.id_type))
        return pa.schema([*rates, *((history.name, lists) for history in self.histories)])

    def events(self, rows: pa.RecordBatch) -> dict[str, np.ndarray]:
        """What the features need of some rows, under names of our own.

        ``key`` is -1 where it is missing, and ``ids_N`` where the row is no entry of history N.
        """
        found = {"key": _ids(rows[self.reads["key"]]), "time": rows[self.reads["time"]].to_numpy()}
        for number, history in enumerate(self.histories):
            ids = _ids(rows[history.of])
            for condition in history.where:
                ids = np.where(rows[condition.stored].fill_null(0).to_numpy(), ids, -1)
            found[f"ids_{number}"] = ids
        sums = (part for part in ("label", "weight") if part in self.reads)
        return found | {part: rows[self.reads[part]].to_numpy() for part in sums}

    def features(self, totals: pa.RecordBatch) -> pa.RecordBatch:
        """The features, from the lists ``ids_N`` and the sums ``impressions`` and ``clicks``."""
        columns = [totals[f"ids_{number}"] for number in range(len(self.histories))]
        if self.has_rate:
            shown, clicks = (totals[name].to_numpy() for name in ("impressions", "clicks"))
            rate = (clicks / np.where(shown > 0, shown, 1)).astype(np.float32)
            count = shown.clip(max=np.finfo(np.float32).max).astype(np.float32)
            columns = [pa.array(count), pa.array(rate, mask=shown == 0), *columns]
        return pa.record_batch(columns, self.columns.names).cast(self.columns)

    def unmatched(self) -> pa.RecordBatch:
        """One row: the features of an id without earlier events, and of a missing id."""
        values: dict[str, list] = {history.name: [[]] for history in self.histories}
        if self.has_rate:
            values |= dict(zip(rate_features(self.name), ([0], [None]), strict=True))
        return pa.record_batch(values, schema=self.columns)


def groupings_of(schema: Schema) -> tuple[Grouping, ...]:
    """The groupings of a schema that has derived features."""
    assert schema.past
    assert schema.clock
    past, found = schema.past, []
    for name in past.keys:
        histories = tuple(history for history in past.histories if history.by == name)
        reads = {"key": schema.key_column(name), "time": schema.clock.column}
        reads |= {f"of {history.of}": history.of for history in histories}
        reads |= {each.stored: each.stored for history in histories for each in history.where}
        if has_rate := name in past.click_rates:
            reads["label"] = schema.label
            reads |= {"weight": schema.weight.stored} if schema.weight else {}
        id_type = np.dtype(ID_RULES[schema.id_rule].stored_type).name
        found.append(Grouping(name, histories, has_rate, reads, id_type))
    return (*found,)


def _ids(column: pa.Array) -> np.ndarray:
    return pc.cast(column, pa.int64()).fill_null(-1).to_numpy()

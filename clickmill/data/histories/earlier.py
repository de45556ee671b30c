"""A partition's events and its summary, arranged to tell any key's past at a cut.

The cuts divide time into periods. Only a fresh feature needs to know more of an event than its
period, so a key with very many events is thinned out to a few rows for each period.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.data.histories import windows
from clickmill.data.histories.groupings import Grouping
from clickmill.data.histories.partitions import Partitions
from clickmill.data.histories.stretches import Stretches
from clickmill.data.histories.windows import SUMS, Engine, Entries


@dataclass(frozen=True)
class Moment:
    """A time at which every key is going to be asked for. Only fresh features pass its cut."""

    cut: int
    time: int


@dataclass(frozen=True)
class Seen:
    """What some rows see. Their lists are only pointed at, since they may be very long."""

    #: For each history: its length, its ids among the events, and the older ones of the summary.
    lists: list[tuple[int, Stretches, Stretches]]
    sums: dict[str, np.ndarray]

    def totals(self, rows: slice) -> pa.RecordBatch:
        """The sums and the lists of some of the rows."""
        columns = {name: pa.array(values[rows]) for name, values in self.sums.items()}
        for number, (last, newer, older) in enumerate(self.lists):
            columns[f"ids_{number}"] = newer[rows].followed_by(older[rows], last)
        return pa.record_batch(columns)


@dataclass(frozen=True)
class Earlier:
    """The past of one partition's keys."""

    engine: Engine
    grouping: Grouping
    #: By key, the totals of all that happened before the events.
    summary: pa.RecordBatch | None
    entries: list[Entries]
    sums: pa.Table | None
    #: The keys that have an event before the moment, in rising order.
    keys: np.ndarray

    @classmethod
    def of(
        cls, engine: Engine, parts: Partitions, number: int, partition: int, moment: Moment | None
    ) -> Self:
        grouping, summary = parts.groupings[number], parts.earlier(number, partition)
        keys, tables = [summary["key"] if summary else pa.array([], pa.int64())], []
        for events, is_all in parts.chunks(number, partition):
            time = events["time"]
            period = parts.cuts.of(time + parts.cuts.delay)
            if moment:
                period[(time >= moment.cut) & (period < moment.cut)] = moment.cut
                keys.append(pc.unique(events["key"][time < moment.time]))
            own = _tables(grouping, events, period)
            tables.append(own if is_all else _thinned(engine, grouping, own))
        whole = [pa.concat_tables(each) for each in zip(*tables, strict=True)]
        sums = windows.running_sums(engine, whole.pop()) if grouping.has_rate else None
        entries = [Entries.of(engine, each) for each in whole]
        return cls(
            engine, grouping, summary, entries, sums, np.sort(pa.chunked_array(keys).unique())
        )

    def seen_by(self, keys: np.ndarray, cuts: np.ndarray, times: np.ndarray) -> Seen:
        """The past of rows with these keys, cuts and times."""
        engine, summary, lists = self.engine, self.summary, []
        if summary:
            places = pc.index_in(keys, summary["key"]).fill_null(-1).to_numpy()
        for number, history in enumerate(self.grouping.histories):
            newer = self.entries[number].before(engine, keys, times if history.fresh else cuts)
            older = Stretches.empty(len(keys))
            if summary:
                older = Stretches.of_lists(summary[f"ids_{number}"], places)
            lists.append((history.last, newer, older))
        if self.sums is None:
            return Seen(lists, {})
        sums = windows.newest_before(
            engine, self.sums, keys, times if self.grouping.is_fresh else cuts
        )
        if summary:
            sums = {name: sums[name] + np.append(summary[name], 0)[places] for name in SUMS}
        return Seen(lists, sums)

    def totals_at(self, moment: Moment) -> pa.RecordBatch:
        """Every key's sums and lists, with the ``key`` itself."""
        cuts, times = (np.full(len(self.keys), each) for each in (moment.cut, moment.time))
        totals = self.seen_by(self.keys, cuts, times).totals(slice(None))
        return totals.append_column("key", pa.array(self.keys))


def _tables(
    grouping: Grouping, events: dict[str, np.ndarray], period: np.ndarray
) -> list[pa.Table]:
    """The entries of each history, and then any impressions and clicks."""
    key, tables = events["key"], []
    for number in range(len(grouping.histories)):
        ids = events[f"ids_{number}"]
        columns = {"key": key, "time": events["time"], "id": ids, "period": period}
        tables.append(pa.table(columns).filter(ids >= 0))
    if grouping.has_rate:
        shown = events["weight"].astype(np.float64) if "weight" in events else np.ones(len(key))
        sums = {"impressions": shown, "clicks": shown * events["label"]}
        start = events["time"] if grouping.is_fresh else period
        tables.append(pa.table({"key": key, "period": start} | sums))
    return tables


def _thinned(engine: Engine, grouping: Grouping, tables: list[pa.Table]) -> list[pa.Table]:
    thin = [
        entries if history.fresh else windows.last_of_periods(engine, entries, history.last)
        for history, entries in zip(grouping.histories, tables, strict=False)
    ]
    return [*thin, windows.sums_of_periods(engine, tables[-1])] if grouping.has_rate else thin

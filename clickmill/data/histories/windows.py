"""Each key's earlier events at given instants. DuckDB sorts, joins and sums them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numba
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clickmill.data.histories.groupings import Grouping

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_NEWEST_FIRST = "SELECT key, time, id FROM events WHERE id >= 0 ORDER BY key, time DESC, id DESC"
_NEWEST_SEEN = """
    SELECT asked.place, instants.first, instants.count
    FROM asked ASOF JOIN instants ON asked.key = instants.key AND asked.cut > instants.time
"""
_SUMS_SEEN = """
    SELECT asked.place, sums.impressions, sums.clicks
    FROM asked ASOF JOIN (
        SELECT key, since,
            sum(sum(weight)) OVER earlier AS impressions,
            sum(sum(weight * label)) OVER earlier AS clicks
        FROM events GROUP BY key, since
        WINDOW earlier AS (PARTITION BY key ORDER BY since ROWS UNBOUNDED PRECEDING)
    ) AS sums ON asked.key = sums.key AND asked.cut >= sums.since
"""

#: Stretches of an array of ids: the array, and for each row its first place and its length.
Stretches = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Asked:
    """Keys whose past is wanted. A fresh history ends at ``time``, and all else at ``cut``."""

    key: np.ndarray
    cut: np.ndarray
    time: np.ndarray

    @classmethod
    def at(cls, keys: np.ndarray, cut: int, time: int) -> Self:
        """All the keys at one moment."""
        return cls(keys, np.full(len(keys), cut), np.full(len(keys), time))

    def followed_by(self, other: "Asked") -> "Asked":
        pairs = (self.key, other.key), (self.cut, other.cut), (self.time, other.time)
        return Asked(*map(np.concatenate, pairs))

    def table(self, fresh: bool) -> pa.Table:
        cut = self.time if fresh else self.cut
        return pa.table({"key": self.key, "cut": cut, "place": np.arange(len(cut))})


@dataclass(frozen=True)
class Seen:
    """What each asked key sees. Its lists are only pointed at, since they may be very long."""

    #: For each history: its length, its ids among the events, and the older ones of the summary.
    lists: list[tuple[int, Stretches, Stretches]]
    sums: dict[str, np.ndarray]

    @classmethod
    def of(
        cls,
        engine: "DuckDBPyConnection",
        grouping: Grouping,
        summary: pa.RecordBatch | None,
        events: dict[str, np.ndarray],
        asked: Asked,
    ) -> Self:
        """``summary`` has the totals, by key, of all that happened before these events."""
        known, places = _find(summary, asked.key)
        lists = []
        for number, history in enumerate(grouping.histories):
            name = f"ids_{number}"
            newer = _stretches(engine, events, events[name], asked.table(history.fresh))
            older = _nothing(len(asked.key))
            if summary:
                offsets = summary[name].offsets.to_numpy().astype(np.int64)
                counts = np.diff(offsets)[places] * known
                older = summary[name].values.to_numpy(), offsets[places], counts
            lists.append((history.last, newer, older))
        sums = _sums(engine, events, asked.table(False)) if grouping.has_rate else {}
        for name in sums if summary else ():
            sums[name] += summary[name].to_numpy()[places] * known
        return cls(lists, sums)

    def totals(self, part: slice) -> pa.RecordBatch:
        """The lists and the sums of some of the asked keys."""
        columns = {name: pa.array(values[part]) for name, values in self.sums.items()}
        for number, (last, *both) in enumerate(self.lists):
            newer, older = ((ids, first[part], count[part]) for ids, first, count in both)
            offsets = np.append(0, np.cumsum(np.minimum(newer[2] + older[2], last)))
            values = np.empty(offsets[-1], np.int64)
            _concatenate(*map(_read_only, (*newer, *older)), offsets, values)
            columns[f"ids_{number}"] = pa.ListArray.from_arrays(offsets.astype(np.int32), values)
        return pa.record_batch(columns)


def every_key(
    summary: pa.RecordBatch | None, events: dict[str, np.ndarray], until: int
) -> np.ndarray:
    """The keys that have an event before a time, in rising order."""
    keys = events["key"][events["time"] < until]
    keys = np.concatenate([summary["key"].to_numpy(), keys]) if summary else keys
    return np.sort(pc.unique(pa.array(keys)))


def _find(summary: pa.RecordBatch | None, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which keys the summary has, and their rows in it."""
    if not summary:
        return np.zeros(len(keys), bool), np.zeros(len(keys), np.int64)
    places = pc.index_in(pa.array(keys), summary["key"]).fill_null(-1).to_numpy()
    return places >= 0, places.clip(0)


def _nothing(rows: int) -> Stretches:
    return np.empty(0, np.int64), np.zeros(rows, np.int64), np.zeros(rows, np.int64)


def _stretches(
    engine: "DuckDBPyConnection", events: dict[str, np.ndarray], ids: np.ndarray, asked: pa.Table
) -> Stretches:
    """The entries of a history, each key's newest first, and the stretch that each row sees."""
    _, firsts, counts = nothing = _nothing(len(asked))
    entries = pa.table({"key": events["key"], "time": events["time"], "id": ids})
    key, time, ids = _query(engine, _NEWEST_FIRST, events=entries)
    if not len(ids):
        return nothing
    # One row for each instant of a key, since an as-of join would choose freely among ties.
    is_other_key = key[1:] != key[:-1]
    first = np.flatnonzero(np.append(True, is_other_key | (time[1:] != time[:-1])))
    ends = np.append(np.flatnonzero(is_other_key) + 1, len(key))
    count = np.repeat(ends, np.diff(ends, prepend=0))[first] - first
    instants = pa.table({"key": key[first], "time": time[first], "first": first, "count": count})
    place, first, count = _query(engine, _NEWEST_SEEN, asked=asked, instants=instants)
    firsts[place], counts[place] = first, count
    return ids, firsts, counts


def _sums(
    engine: "DuckDBPyConnection", events: dict[str, np.ndarray], asked: pa.Table
) -> dict[str, np.ndarray]:
    """Each row's impressions and clicks. Events that the same cuts see are added up first."""
    cuts = np.append(np.sort(asked["cut"].unique()), np.iinfo(np.int64).max)
    since = cuts[np.searchsorted(cuts, events["time"], "right")]
    weight = events["weight"].astype(np.float64) if "weight" in events else np.ones(len(since))
    table = {"key": events["key"], "since": since, "weight": weight, "label": events["label"]}
    place, *found = _query(engine, _SUMS_SEEN, asked=asked, events=pa.table(table))
    sums = np.zeros((2, len(asked)))
    sums[:, place] = found
    return {"impressions": sums[0], "clicks": sums[1]}


def _query(engine: "DuckDBPyConnection", query: str, **tables: pa.Table) -> list[np.ndarray]:
    for name, table in tables.items():
        engine.register(name, table)
    found = engine.sql(query).to_arrow_table()
    for name in tables:
        engine.unregister(name)
    return [column.to_numpy() for column in found.columns]


def _read_only(values: np.ndarray) -> np.ndarray:
    """A view of one type for Numba, which would compile anew for each mix of writable arrays."""
    view = values.view()
    view.flags.writeable = False
    return view


@numba.njit(nogil=True, cache=True)
def _concatenate(
    newer: np.ndarray,
    newer_first: np.ndarray,
    newer_count: np.ndarray,
    older: np.ndarray,
    older_first: np.ndarray,
    older_count: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
) -> None:
    """Fill each list with its newer stretch and then its older one, as far as there is room."""
    for row in range(len(offsets) - 1):
        at, room = offsets[row], offsets[row + 1] - offsets[row]
        taken = min(newer_count[row], room)
        for step in range(taken):
            values[at + step] = newer[newer_first[row] + step]
        for step in range(min(older_count[row], room - taken)):
            values[at + taken + step] = older[older_first[row] + step]

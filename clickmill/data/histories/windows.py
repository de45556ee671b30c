"""The queries: DuckDB sorts and sums each key's events, and finds those before a given time."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import pyarrow as pa

from clickmill.data.histories.stretches import Stretches

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Engine: TypeAlias = "DuckDBPyConnection"
SUMS = ("impressions", "clicks")

_LAST_OF_PERIODS = """
    SELECT key, time, id, period FROM events
    QUALIFY row_number() OVER (PARTITION BY key, period ORDER BY time DESC, id DESC) <= {last:d}
"""
_SUMS_OF_PERIODS = """
    SELECT key, period, sum(impressions) AS impressions, sum(clicks) AS clicks
    FROM events GROUP BY key, period
"""
_RUNNING_SUMS = f"""
    SELECT key, period AS time,
        sum(impressions) OVER earlier AS impressions, sum(clicks) OVER earlier AS clicks
    FROM ({_SUMS_OF_PERIODS})
    WINDOW earlier AS (PARTITION BY key ORDER BY period ROWS UNBOUNDED PRECEDING)
"""
_NEWEST_FIRST = "SELECT key, time, id FROM events ORDER BY key, time DESC, id DESC"
_NEWEST_BEFORE = """
    SELECT asked.place, instants.* EXCLUDE (key, time)
    FROM asked ASOF JOIN instants ON asked.key = instants.key AND asked.until > instants.time
"""
#: The same, several times as fast, for rows that share one cut, as a night's do.
_NEWEST_BEFORE_ONE = """
    SELECT asked.place, newest.* EXCLUDE (key)
    FROM asked JOIN (
        SELECT key, arg_max(COLUMNS(* EXCLUDE (key, time)), time)
        FROM instants WHERE time < {until:d} GROUP BY key
    ) AS newest USING (key)
"""


@dataclass(frozen=True)
class Entries:
    """The entries of one history, each key's newest first."""

    ids: np.ndarray
    #: For each key and time, where its entries begin, and how many there are from there on. An
    #: as-of join to the entries themselves would choose freely among those that tie.
    instants: pa.Table

    @classmethod
    def of(cls, engine: Engine, events: pa.Table) -> Self:
        key, time, ids = (c.to_numpy() for c in _query(engine, _NEWEST_FIRST, events=events))
        is_other_key = key[1:] != key[:-1]
        first = np.flatnonzero(np.append(len(key) > 0, is_other_key | (time[1:] != time[:-1])))
        ends = np.append(np.flatnonzero(is_other_key) + 1, len(key))
        count = np.repeat(ends, np.diff(ends, prepend=0))[first] - first
        columns = {"key": key[first], "time": time[first], "first": first, "count": count}
        return cls(ids, pa.table(columns))

    def before(self, engine: Engine, keys: np.ndarray, until: np.ndarray) -> Stretches:
        """For each key, all its entries before its time."""
        return Stretches(self.ids, **newest_before(engine, self.instants, keys, until))


def last_of_periods(engine: Engine, events: pa.Table, last: int) -> pa.Table:
    """Only the entries that a history can hold at the end of some period."""
    return _query(engine, _LAST_OF_PERIODS.format(last=last), events=events)


def sums_of_periods(engine: Engine, events: pa.Table) -> pa.Table:
    """Each key's impressions and clicks in each period."""
    return _query(engine, _SUMS_OF_PERIODS, events=events)


def running_sums(engine: Engine, events: pa.Table) -> pa.Table:
    """Each key's impressions and clicks up to the end of each period, under the period's start."""
    return _query(engine, _RUNNING_SUMS, events=events)


def newest_before(
    engine: Engine, instants: pa.Table, keys: np.ndarray, until: np.ndarray
) -> dict[str, np.ndarray]:
    """For each key, the values of its newest instant before its time, or else zeros."""
    asked = pa.table({"key": keys, "until": until, "place": np.arange(len(keys))})
    query = _NEWEST_BEFORE
    if len(until) and until.min() == until.max():
        query = _NEWEST_BEFORE_ONE.format(until=int(until[0]))
    found = _query(engine, query, asked=asked, instants=instants)
    places, values = found["place"].to_numpy(), {}
    for field in [*found.schema][1:]:
        values[field.name] = np.zeros(len(keys), field.type.to_pandas_dtype())
        values[field.name][places] = found[field.name].to_numpy()
    return values


def _query(engine: Engine, query: str, **tables: pa.Table) -> pa.Table:
    for name, table in tables.items():
        engine.register(name, table)
    found = engine.sql(query).to_arrow_table()
    for name in tables:
        engine.unregister(name)
    return found

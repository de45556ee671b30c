"""The queries on keys and times. They give numbers of rows, so no values pass through DuckDB."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from clickmill.data.joins.engine import connected
from clickmill.data.joins.spreading import KeyPart, by_key
from clickmill.data.shards.blocks import Shards
from clickmill.formats.manifests import PreprocessManifest, Shard
from clickmill.schema.columns import Schema

#: The number of the side row of an event that has none.
NO_MATCH = -1


def blocks_of(folder: str, shards: Sequence[Shard]) -> Shards:
    """The blocks of these shards, to be read by column."""
    return Shards.listed(folder, PreprocessManifest(Schema.of(""), 0, 0, 0, [], [*shards]))


@dataclass(frozen=True)
class KeyedRows:
    """Shards whose rows are numbered from 0, with the columns of their keys and their time."""

    folder: str
    shards: Sequence[Shard]
    keys: Sequence[str]
    time: str | None

    def __len__(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def key_names(self) -> list[str]:
        """The keys' names in queries."""
        return [f"key{place}" for place in range(len(self.keys))]

    def table(self, part: KeyPart) -> pa.Table:
        """The number ``n``, the keys and the time ``t`` of the rows with a key of the part."""
        names = ["n", *self.key_names, *(["t"] if self.time else [])]
        stored = [*self.keys, *filter(None, [self.time])]
        blocks, first, kept = blocks_of(self.folder, self.shards), 0, []
        for block in blocks.walk(range(len(blocks)), all_columns=False):
            batch = blocks.columns(block, stored)
            arrays = (batch[name].cast(pa.int64()).fill_null(-1).to_numpy() for name in stored)
            values = np.array([np.arange(first, first + blocks.block_rows[block]), *arrays])
            has_key = (values[1 : 1 + len(self.keys)] >= 0).all(axis=0)
            kept.append(values[:, has_key & part.holds(values[1])])
            first += blocks.block_rows[block]
        return pa.table([*np.concatenate(kept, axis=1)], names)


def match(events: KeyedRows, side: KeyedRows) -> np.ndarray:
    """For each event, the number of its side row. With times, that is the newest before it."""
    found = np.full(len(events), NO_MATCH)
    for pairs in by_key(partial(_match, events, side), max(len(events), len(side))):
        found[pairs[0]] = pairs[1]
    return found


def repeats(side: KeyedRows) -> np.ndarray:
    """Two rows of numbers: side rows whose key and time an earlier one has, and that one."""
    both = ", ".join([*side.key_names, *(["t"] if side.time else [])])
    query = (
        f"SELECT n, first FROM side JOIN (SELECT {both}, min(n) AS first FROM side GROUP BY ALL "
        f"HAVING count(*) > 1) USING ({both}) WHERE n > first"
    )
    pairs = np.concatenate([*by_key(partial(_ask, side, query), len(side))], axis=1)
    return pairs[:, np.argsort(pairs[0])]


def newest(side: KeyedRows, until: int) -> np.ndarray:
    """The number of each key's newest row before a time, or else its first, in rising order."""
    keys = ", ".join(side.key_names)
    chosen = f"arg_max(n, t) FROM side WHERE t < {int(until)}" if side.time else "min(n) FROM side"
    query = f"SELECT {chosen} GROUP BY {keys}"
    return np.sort(np.concatenate([*by_key(partial(_ask, side, query), len(side))], axis=1)[0])


def _match(events: KeyedRows, side: KeyedRows, part: KeyPart) -> np.ndarray:
    equal = " AND ".join(f"events.{name} = side.{name}" for name in side.key_names)
    how = (
        f"ASOF JOIN side ON {equal} AND events.t > side.t" if side.time else f"JOIN side ON {equal}"
    )
    query = f"SELECT events.n, side.n FROM events {how}"
    return _numbers(query, events=events.table(part), side=side.table(part))


def _ask(side: KeyedRows, query: str, part: KeyPart) -> np.ndarray:
    return _numbers(query, side=side.table(part))


def _numbers(query: str, **tables: pa.Table) -> np.ndarray:
    """A query's result as int64 [columns, rows]."""
    with connected() as connection:
        for name, table in tables.items():
            # The engine's threads take a batch each.
            connection.register(name, pa.Table.from_batches(table.to_batches(2**17), table.schema))
        result = connection.sql(query).to_arrow_table()
    return np.array([column.to_numpy() for column in result.columns], np.int64)

"""After the joins: applying ``data.where`` to joined columns, and counting a joined label."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from clickmill import storage
from clickmill.core import workers
from clickmill.core.errors import UserError
from clickmill.core.hashing import fingerprint
from clickmill.data.joins.added import LogFile
from clickmill.data.joins.matching import blocks_of
from clickmill.data.joins.planning import JoinPlan
from clickmill.data.joins.sides import JOIN_VERSION
from clickmill.data.shards.blocks import BLOCK_ROWS, write_shard
from clickmill.data.shards.file_shards import days_in
from clickmill.data.shards.timeline import add_up, count_days
from clickmill.formats.manifests import Shard
from clickmill.schema.columns import Role, Schema
from clickmill.schema.derived import Condition
from clickmill.storage.store import Output, Spec, Store


def settled(spec: Spec, plan: JoinPlan, logs: list[LogFile]) -> list[LogFile]:
    """The files with the rows that the filters keep. Raises if one lacks its label or weight."""
    required = {
        column.stored: (join.name, column)
        for join in plan.joins
        for column in join.columns
        if column.role in (Role.LABEL, Role.WEIGHT)
    }
    if not (required or plan.filters):
        return logs
    settler = _Settler(spec.store, spec.folder, spec.redo, plan.whole, plan.filters)
    with workers.executor() as pool:
        results = [*pool.map(settler.settle, logs)]
    for log, missing in results:
        for table, column in (required[name] for name in required if missing[name]):
            value = "0" if column.role == Role.LABEL else "1"
            raise UserError(
                f"{missing[column.stored]:,} rows of {log.file.path} have no match in {table}, and "
                f"so no {column.role}. If it is {value} for them, give the join fill = "
                f"{{ {column.name} = {value} }}."
            )
    return [log for log, _ in results]


@dataclass(frozen=True)
class _Settler:
    """Filters and counts a file's shards, in any process."""

    store: str
    folder: str
    redo: str | None
    schema: Schema
    filters: tuple[Condition, ...]

    def settle(self, log: LogFile) -> tuple[LogFile, dict[str, int]]:
        """The file as it is left, and by column how many of its rows lack a label or a weight."""
        paths = [[shard.path, *shard.added] for shard in log.shards]
        weight = self.schema.weight and self.schema.weight.stored
        key = fingerprint([JOIN_VERSION, paths, self.schema.label, weight, str(self.filters)])
        output = Store(self.store).produce("kept", key, lambda _: self._count(log), self.redo)
        counts, uses, shards, rows = output.manifest, [*log.uses, output], [], 0
        for shard, part in zip(log.shards, counts["shards"], strict=True):
            if 0 < part["rows"] < shard.rows:
                copies = {
                    p: self._filtered(shard, p, part["mask"]) for p in (shard.path, *shard.added)
                }
                uses += copies.values()
                path, *added = (
                    f"{storage.relative(copy.path, self.folder)}/{path.rpartition('/')[2]}"
                    for path, copy in copies.items()
                )
                shard = replace(shard, path=path, added=(*added,))
            if part["rows"]:
                times = tuple(part["times"]) or None
                shards.append(replace(shard, rows=part["rows"], position=rows, times=times))
                rows += part["rows"]
        file = replace(log.file, rows=rows, clicks=counts["clicks"], days=days_in(counts))
        if dropped := log.file.rows - rows:
            kept = fingerprint([file.kept, [part["mask"] for part in counts["shards"]]])
            file = replace(file, dropped=file.dropped + dropped, kept=kept)
        return LogFile(file, shards, (*uses,)), counts["missing"]

    def _count(self, log: LogFile) -> dict[str, Any]:
        schema, shards, days, clicks = self.schema, [], [], 0
        missing = dict.fromkeys(
            [schema.label, *([schema.weight.stored] if schema.weight else [])], 0
        )
        for shard in log.shards:
            mask, times = self._mask(shard), []
            labels = self._column(shard, schema.label)[mask]
            clicks += int(np.count_nonzero(labels == 1))
            missing[schema.label] += int(np.count_nonzero(labels < 0))
            if weight := schema.weight:
                missing[weight.stored] += int(
                    np.isnan(self._column(shard, weight.stored)[mask]).sum()
                )
            if (clock := schema.clock) and len(labels):
                own = self._column(shard, clock.column)[mask]
                days.append(count_days(own, labels, clock.timezone))
                times = [int(own.min()), int(own.max())]
            shards.append(
                {"rows": len(labels), "mask": xxhash.xxh3_128_hexdigest(mask.data), "times": times}
            )
        by_day = {date: asdict(day) for date, day in add_up(days).items()}
        return {"shards": shards, "clicks": clicks, "days": by_day, "missing": missing}

    def _mask(self, shard: Shard) -> np.ndarray:
        met = [self._column(shard, each.stored) == 1 for each in self.filters]
        return np.all([np.ones(shard.rows, bool), *met], axis=0)

    def _column(self, shard: Shard, name: str) -> np.ndarray:
        blocks = blocks_of(self.folder, [shard])
        each = blocks.walk(range(len(blocks)), all_columns=False)
        return np.concatenate([blocks.column(block, name) for block in each])

    def _filtered(self, shard: Shard, path: str, mask: str) -> Output:
        """A copy of one of the shard's files, with only the rows that are kept."""
        build = partial(self._copy, shard, path)
        key = fingerprint([JOIN_VERSION, path, mask])
        return Store(self.store).produce("joined", key, build, self.redo)

    def _copy(self, shard: Shard, path: str, folder: str) -> dict[str, Any]:
        mask, blocks = (
            self._mask(shard),
            blocks_of(self.folder, [replace(shard, path=path, added=())]),
        )
        kept = (
            blocks.read(block).filter(mask[block * BLOCK_ROWS :][:BLOCK_ROWS])
            for block in blocks.walk(range(len(blocks)))
        )
        write_shard(storage.join(folder, path.rpartition("/")[2]), _in_whole_blocks(kept))
        return {}


def _in_whole_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Batches of at most one block each, regrouped so that all but the last fill one."""
    rest: list[pa.RecordBatch] = []
    for batch in batches:
        if sum(map(len, rest := [*rest, batch])) >= BLOCK_ROWS:
            both = pa.concat_batches(rest)
            yield both[:BLOCK_ROWS]
            rest = [both[BLOCK_ROWS:]]
    yield pa.concat_batches(rest)

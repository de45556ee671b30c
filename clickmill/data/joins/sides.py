"""Parsing a side table, and checking that each event can have only one of its rows."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.joins.matching import repeats
from clickmill.data.joins.planning import Join, about_side_table
from clickmill.data.joins.side_rows import SideRows
from clickmill.data.readers.layout import UNLABELLED, Layout
from clickmill.data.readers.parsing import Parser
from clickmill.data.readers.reader import open_log
from clickmill.data.readers.text import Fields
from clickmill.data.shards.blocks import BLOCK_ROWS, write_shard
from clickmill.data.shards.days import local_time
from clickmill.data.shards.preprocess import FileShards, parse_files, shards_in
from clickmill.data.shards.time_checks import refuse_ambiguous_times
from clickmill.data.sources.digests import local_source
from clickmill.formats.manifests import SideTable, Source
from clickmill.schema.columns import Column, Role, Schema
from clickmill.storage.store import Output, Spec, Store

#: Raise this when the same files would give other joined rows.
JOIN_VERSION = 1
#: A task holds about so many bytes of a side table's rows at a time.
_PICKED_BYTES = 2**27
_FEWEST_PICKS, _MOST_PICKS = 4 * BLOCK_ROWS, 2**20


@dataclass(frozen=True)
class Side:
    """A join whose table is parsed and checked."""

    join: Join
    rows: SideRows
    parsed: list[FileShards]
    check: Output
    #: So many events' rows may be picked at once. It is a power of two.
    most_picks: int


def _parse(spec: Spec, join: Join, events: Events) -> list[FileShards]:
    """Each of a side table's files with its shards."""
    recipe = spec.recipe.model_copy(update={"data": join.config})
    with about_side_table():
        parsed = parse_files(
            replace(spec, recipe=recipe, sources=join.sources), join.schema, events
        )
        if not any(manifest["rows"] for _, _, manifest in parsed):
            path = join.settings.paths[0]
            raise UserError(f"The side table {path} has no rows. Fill it, or remove its join.")
        refuse_ambiguous_times(join.schema.clock, [manifest for _, _, manifest in parsed])
    return parsed


def prepare_side(spec: Spec, join: Join, events: Events) -> Side:
    """Parse a side table, and raise if one of its keys has two rows that an event could get."""
    defaults = [_defaults(join, is_matched) for is_matched in (False, True)]
    unmatched, name = pa.concat_batches(defaults), f"unmatched-{join.name}.arrow"
    write_shard(spec.path(name), unmatched)
    parsed = _parse(spec, join, events)
    read = [column for column in join.columns if column.name != join.settings.matched]
    own = {column.stored_text: join.own(column).stored_text for column in read}
    own |= {column.stored: join.own(column).stored for column in read}
    table = SideTable(
        name=join.name,
        shards=[shard for each in parsed for shard in shards_in(each, spec.folder)],
        keys=tuple(key.stored for key in join.keys),
        time=join.schema.clock.column if join.schema.clock else None,
        columns={column: own.get(column, "") for column in unmatched.schema.names},
        unmatched=name,
    )
    rows = SideRows(spec.folder, table)

    def check(folder: str) -> dict[str, Any]:
        size = sum(storage.size(spec.path(shard.path)) for shard in table.shards)
        fitting = _MOST_PICKS if size <= _PICKED_BYTES else len(rows.keyed) * _PICKED_BYTES // size
        most = 2 ** int(np.log2(np.clip(fitting, _FEWEST_PICKS, _MOST_PICKS)))
        if read:  # For ``matched`` alone, any of a key's rows will do.
            _refuse_repeats(join, rows, parsed, most)
        return {"most_picks": most}

    key = fingerprint([JOIN_VERSION, [output.id for _, output, _ in parsed], table.keys])
    output = Store(spec.store).produce("side", key, check, spec.redo)
    return Side(join, rows, parsed, output, output.manifest["most_picks"])


def _defaults(join: Join, is_matched: bool) -> pa.RecordBatch:
    """One row with each column's ``fill`` or else a missing value, and with ``matched``."""
    arrays: dict[str, pa.Array] = {}
    for column in join.columns:
        value = join.settings.fill.get(column.name)
        if column.name == join.settings.matched:
            value = int(is_matched)
        if value is None and column.role == Role.WEIGHT:
            arrays[column.stored] = pa.array([np.nan], pa.float32())
        elif value is None and column.role == Role.LABEL:
            arrays[column.stored] = pa.array([-1], pa.int8())
            arrays |= {column.stored_text: pa.array([""])} if join.config.positive else {}
        else:
            arrays |= _converted(join, column, value)
    return pa.record_batch(arrays)


def _converted(join: Join, column: Column, value: object) -> dict[str, pa.Array]:
    """One value as shards hold it in this column."""
    label = () if column.role == Role.LABEL else (Column(UNLABELLED, Role.LABEL),)
    schema, place = Schema((*label, column), join.id_rule), f"The fill of {join.name}"
    parser = Parser(place, Layout({column.name: 0}, 1), join.config, schema, training=True)
    cell = pa.nulls(1, pa.string()) if value is None else pa.array([value])
    parsed = parser.convert(Fields(pa.table({column.name: cell}), np.zeros(1, int)))
    if parsed.rejects:
        raise UserError(f"{place}, column {column.name}: {parsed.rejects[0].reason}. Correct it.")
    batch = parsed.batch
    return {name: batch[name] for name in batch.schema.names if name != UNLABELLED}


def _refuse_repeats(join: Join, side: SideRows, parsed: Sequence[FileShards], most: int) -> None:
    pairs = repeats(side.keyed)
    if side.table.time:
        pairs = _first_that_differ(side, pairs, most)
    if not pairs.size:
        return
    ends = [*accumulate(manifest["rows"] for _, _, manifest in parsed)]
    second, first = (parsed[bisect_right(ends, row)][0] for row in pairs[:, 0])
    stored = [*side.table.keys, *filter(None, [side.table.time])]
    found = next(side.scan(pairs[0, :1], {name: name for name in stored})).to_pylist()[0]
    key = _as_written(join, second, found)
    files = first.path if first == second else f"{first.path} and {second.path}"
    if time := side.table.time:
        moment = local_time(found[time], join.form.timezone).isoformat(" ")
        raise UserError(
            f"In {files}, two rows with {key} have the same {time}, {moment}, and other values. "
            "Keep one of them, or give them their own times."
        )
    advice = "add a column to the join's on, or set its time to the column that says since when"
    advice = f"Keep one row for each key, {advice} a row holds."
    if join.schema.label != UNLABELLED:
        advice = "Keep one row for each event. If any match is a click, use the join's matched."
    more = f" In all, {pairs.shape[1]:,} rows repeat a key." if pairs.shape[1] > 1 else ""
    raise UserError(f"In {files}, the key {key} occurs twice.{more} {advice}")


def _first_that_differ(side: SideRows, pairs: np.ndarray, most: int) -> np.ndarray:
    """The first of these pairs of rows that do not have the same values, if there is one."""
    for start in range(0, pairs.shape[1], most):
        some = pairs[:, start : start + most]
        batch, places = side.pick(some.ravel(), [*side.table.columns])
        if (place := _first_difference(batch, places.reshape(2, -1))) is not None:
            return some[:, place : place + 1]
    return pairs[:, :0]


def _first_difference(batch: pa.RecordBatch, pairs: np.ndarray) -> int | None:
    def differ(count: int) -> bool:  # As bytes, because NaN equals nothing.
        ones, others = (batch.take(rows[:count]).serialize() for rows in pairs)
        return not ones.equals(others)

    count = pairs.shape[1]
    return bisect_right(range(1, count + 1), False, key=differ) if differ(count) else None


def _as_written(join: Join, source: Source, ids: dict[str, int]) -> str:
    """A key as the file spells it. Shards hold only its ids, so the file is read again."""
    texts = [Column(key.name, Role.SEGMENT) for key in join.keys]
    schema = Schema.of(UNLABELLED, id_rule=join.id_rule, extras=[*join.keys, *texts])
    config = join.config.model_copy(update={"label": UNLABELLED, "positive": None})
    with (
        local_source(source, config) as path,
        open_log(path, source.path, config, schema, training=True) as log,
    ):
        for piece, _ in log.pieces:
            batch = log.parser.parse(piece).batch
            same = [batch[k.stored].fill_null(-1).to_numpy() == ids[k.stored] for k in join.keys]
            for row in np.flatnonzero(np.all(same, axis=0))[:1]:
                values = ((each.name, batch[each.stored_text][row].as_py()) for each in texts)
                return ", ".join(f"{name} = {value[:60]!r}" for name, value in values)
    return ", ".join(key.name for key in join.keys)

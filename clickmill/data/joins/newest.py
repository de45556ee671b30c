"""The side tables as they stand at the end of a run, for its export."""

from collections.abc import Iterator
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc

from clickmill.data.joins.lookup import Lookup
from clickmill.data.joins.matching import newest
from clickmill.data.joins.side_rows import SideRows
from clickmill.storage.store import Spec


def newest_side_rows(spec: Spec, until: int) -> list[Lookup]:
    """The side tables that the model needs, in order, as they stood just before a time."""
    manifest, folder = spec.manifests.preprocess, spec.inputs["preprocess"]
    schema = manifest.schema
    keys = {*(schema.past.keys if schema.past else ())}
    lookups: list[Lookup] = []
    for joined, table in reversed([*zip(schema.joined, manifest.sides, strict=True)]):
        names = [name for name in joined.columns if name in schema.features or name in keys]
        # A key that is also a feature of another kind needs its ids beside its values.
        ids = {name: schema.key_column(name) for name in names if name in keys}
        added = {name: name if name in schema.features else ids[name] for name in names}
        added |= {stored: stored for stored in ids.values() if stored not in added.values()}
        if names:
            keys |= {*joined.on}
            lookups.insert(0, _lookup(SideRows(folder, table), joined.on, names, added, until))
    return lookups


def _lookup(
    side: SideRows, on: tuple[str, ...], names: list[str], added: dict[str, str], until: int
) -> Lookup:
    """``added`` has the joined shards' column for each of the lookup's."""
    table = side.table
    ends = [shard.times[1] + 1 for shard in table.shards if shard.times]
    return Lookup(
        name=table.name,
        keys=on,
        columns=(*names,),
        batches=partial(_batches, side, on, added, until),
        unmatched=side.unmatched.select([*added.values()]).rename_columns([*added]),
        until=min(until, max(ends)) if ends else None,
    )


def _batches(
    side: SideRows, on: tuple[str, ...], added: dict[str, str], until: int
) -> Iterator[pa.RecordBatch]:
    table, keys = side.table, [f"on({name})" for name in on]
    columns = dict(zip(keys, table.keys, strict=True))
    columns |= {stored: table.columns[stored] for stored in added.values()}
    may_repeat = table.time or not any(table.columns.values())
    for batch in side.scan(newest(side.keyed, until) if may_repeat else None, columns):
        has_key = reduce(pc.and_, (batch[key].is_valid() for key in keys))
        yield batch.filter(has_key).rename_columns([*on, *added])

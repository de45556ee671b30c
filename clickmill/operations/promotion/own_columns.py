"""A run's rows with the columns of another model, made as that model's own run made them."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.config.joins import JoinConfig
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.learnt import joined_columns
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.sources.discovery import find_sources
from clickmill.formats.manifests import Source, to_record
from clickmill.modeling.features.parent import has_other_calendar, redefined, shared_features
from clickmill.operations.dask_cluster import cluster_for
from clickmill.operations.run import Run, sources_with_past
from clickmill.schema.columns import LABEL_KINDS, Schema
from clickmill.scorer.feature_layout import is_missing
from clickmill.scorer.kinds import KINDS
from clickmill.storage.store import Manifests, Spec, Store

_PROBED_ROWS = 4096
#: Ends the names of columns that were parsed again, which the run may have in another role.
_OWN = "\0own"
_SILENT = Events()


def with_columns(run: Run, rows: RowSet, schema: Schema, joins: Sequence[JoinConfig]) -> RowSet:
    """The same rows with the features of a model, which was trained with these joins.

    Those that the run lacks, or defines otherwise, are made from its files. A column that neither
    those nor the model's side tables have is missing.
    """
    shards, ours = rows.shards, rows.shards.schema
    features = [column for column in schema.columns[1:] if column not in schema.extras]
    others = [ours.columns[0], *ours.extras]
    if _lacks_values(ours, schema) and rows.rows:
        parsed = _made_again(run, rows, schema, joins)
        own = [replace(column, name=column.name + _OWN) for column in features]
        blocks = shards.shard_of, shards.index_in_shard, shards.block_rows
        joined = replace(ours, columns=(*others, *own))
        return replace(rows, shards=_Joined(shards.folder, joined, *blocks, parsed))
    return replace(rows, shards=replace(shards, schema=replace(ours, columns=(*others, *features))))


def absent_columns(
    run: Run, rows: RowSet, schema: Schema, joins: Sequence[JoinConfig]
) -> list[str]:
    """A model's features that the run lacks, and that have no value in its rows."""
    ours = rows.shards.schema
    dropped = {*schema.features}.difference(ours.features).union(redefined(ours, schema))
    if not (dropped and rows.rows):
        return []
    with_own = with_columns(run, rows.sample(_PROBED_ROWS), schema, joins)
    (some,) = with_own.batches(_PROBED_ROWS)
    read = with_own.shards.schema.layout.features
    empty = [is_missing(some.of(feature)[:, 0]).all() for feature in read]
    return [n for n, gone in zip(schema.features, empty, strict=True) if gone and n in dropped]


def _lacks_values(run: Schema, model: Schema) -> bool:
    """Whether a run's shards lack any values of a model's features."""
    shared = shared_features(run, model)
    if redefined(run, model) or (model.slots and run.id_rule != model.id_rule):
        return True
    # Shards hold one end of a long list, and lists of a fixed length in that length.
    parsed = {c.name: c for c in run.as_parsed().columns if c.role in KINDS}
    in_both = [c for c in model.as_parsed().columns if c.role in KINDS and c.name in shared]
    if any(column != parsed[column.name] for column in in_both):
        return True
    return has_other_calendar(run, model) or shared != {*model.features}


def _made_again(run: Run, rows: RowSet, schema: Schema, joins: Sequence[JoinConfig]) -> Shards:
    """Shards with the model's columns, of at least the files that hold the rows."""
    own, data, store = rows.shards.schema, run.recipe.data, run.journal.store
    if "torchrec" in (schema.format, own.format):
        raise UserError("it takes other values than these files hold, as data.format tells")
    both, files = _both_schemas(own, schema), Manifests({"preprocess": rows.shards.folder})
    digests = {shard.digest for shard in rows.shards.shard_of[rows.counts > 0]}
    wanted = {file.digest: file for file in files.preprocess.files if file.digest in digests}
    theirs, ours = (each.to_read().with_clock(None) for each in (both, own))
    unread = {*theirs.features}.difference(ours.features) | {*theirs.names}.difference(ours.names)
    recipe = run.recipe.changed("data", optional_columns=sorted({*data.optional_columns, *unread}))
    sources, made = sources_with_past(run, both.past), None
    if unread & joined_columns(schema):
        with suppress(UserError):  # Its side tables may be gone, and then their columns are absent.
            made = shards_with(store, both, *_with_joins(recipe, sources, joins, store))
    if made is None:
        if is_plain(recipe, both):
            sources = [
                replace(s, times=wanted[s.digest].times) for s in sources if s.digest in wanted
            ]
        made = shards_with(store, both, recipe, sources)
    found = {file.digest: (file.rows, file.kept) for file in made.preprocess.files}
    if any(found.get(digest) != (file.rows, file.kept) for digest, file in wanted.items()):
        raise UserError("its own columns have bad values in rows that this run keeps")
    return Shards.of(made)


def _with_joins(
    recipe: Recipe, sources: Sequence[Source], joins: Sequence[JoinConfig], store: Store
) -> tuple[Recipe, Sequence[Source]]:
    """The recipe and its files, with those of the joins that it lacks."""
    own = recipe.data.joins
    if not (others := [join for join in joins if all(join.paths != each.paths for each in own)]):
        return recipe, sources
    recipe = recipe.changed("data", joins=[*own, *others])
    sides = (each for each in find_sources(recipe.data, store.root) if each.role == "join")
    return recipe, (*sources, *(each for each in sides if each.day >= len(own)))


def is_plain(recipe: Recipe, schema: Schema) -> bool:
    """Whether each file's shards need nothing but parsing it."""
    return not (schema.past or recipe.data.joins or recipe.data.where)


def shards_with(
    store: Store,
    schema: Schema,
    recipe: Recipe,
    sources: Sequence[Source],
    events: Events = _SILENT,
) -> Manifests:
    """The preprocess stage's result for another schema than the recipe's. The store keeps it."""
    data = recipe.data

    def build(folder: str) -> dict[str, Any]:
        from clickmill.data.preprocessing import rows_with
        from clickmill.data.shards.preprocess import list_shards, parse_files

        spec = Spec("preprocess", recipe, store.root, folder, sources=(*sources,))
        with cluster_for("preprocess", key, False, recipe, store, sources):
            if not is_plain(recipe, schema):
                return to_record(rows_with(spec, schema, events))
            return to_record(list_shards(spec, schema, parse_files(spec, schema, events), events))

    files = [[source.content, source.role, source.day] for source in sources]
    settings = [data.keyed()[name] for name in ("max_bad_rows", "joins", "where")]
    key = fingerprint(["columns", files, data.parse_key(schema), schema.to_json(), settings])
    return Manifests({"preprocess": store.produce("columns", key, build).path})


def _both_schemas(run: Schema, model: Schema) -> Schema:
    """A model's features, and the run's other columns, so that the same rows are rejected."""
    past, taken = model.past, {*model.inputs, *model.features}
    run, model = run.with_past(None), model.with_past(None)
    features = [c for c in model.with_clock(None).columns if c.role in KINDS]
    features += (c for c in run.with_clock(None).columns if c.role in KINDS and c.name not in taken)
    read = {column.name for column in features}
    # The model's feature may be a label now, and shards hold one column of a name.
    extras = (
        c for c in run.with_clock(None).extras if c.role not in LABEL_KINDS or c.name not in read
    )
    clock = run.clock and replace(run.clock, calendar=())
    if model.clock and (model.calendar or past):
        same_column = clock and clock.column == model.clock.column
        clock = replace(model.clock, format=clock.format) if clock and same_column else model.clock
    elif clock and clock.column in read:
        clock = None
    both = Schema((run.columns[0], *features, *extras), model.id_rule).with_clock(clock)
    return both.with_past(past) if past else both


@dataclass(eq=False)
class _Joined(Shards):
    """A run's blocks, with the columns of another parse of their files beside their own."""

    other: Shards
    #: By file, the numbers of the other's blocks and the position that each ends at.
    _ends: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    def read(self, block: int) -> pa.RecordBatch:
        batch = super().read(block)
        if batch.schema.names[-1].endswith(_OWN):  # It was fetched ahead, and joined then.
            return batch
        digest, positions = self.origin(block)
        start, stop = int(positions[0]), int(positions[-1]) + 1
        blocks, ends = self._blocks_of(digest)
        first, last = np.searchsorted(ends, start, "right"), np.searchsorted(ends, stop)
        table = pa.Table.from_batches([*map(self.other.read, blocks[first : last + 1])])
        begin = int(ends[first - 1]) if first else 0
        # Taking copies, and the reader of rows accepts no slices.
        (own,) = table.take(positions - begin).combine_chunks().to_batches()
        names = [*batch.schema.names, *(name + _OWN for name in own.schema.names)]
        return pa.record_batch([*batch.columns, *own.columns], names)

    def _blocks_of(self, digest: str) -> tuple[np.ndarray, np.ndarray]:
        if digest not in self._ends:
            blocks = np.array(self.other.blocks_by_file[digest])
            self._ends[digest] = blocks, np.cumsum(self.other.block_rows[blocks])
        return self._ends[digest]

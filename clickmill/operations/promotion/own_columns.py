"""Scoring a run's rows with any model, on that model's own columns and by its own id rule."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.learnt import perhaps_learnt
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import ExportManifest, TrainManifest, to_record
from clickmill.metrics.counts import Metrics
from clickmill.metrics.differences import Comparison
from clickmill.metrics.meter import MetricSpec
from clickmill.modeling.checkpoints.index import read_index
from clickmill.modeling.export.damage import damage_named
from clickmill.modeling.features.parent import shared_features
from clickmill.operations.dask_cluster import cluster_for
from clickmill.operations.run import Run
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.scorer.integrity import INPUTS_FILE
from clickmill.storage.spec import Spec
from clickmill.storage.store import Manifests, load_manifest

if TYPE_CHECKING:  # It imports torch.
    from clickmill.modeling.evaluation.measuring import Score

_PROBED_ROWS = 4096
#: Ends the names of columns that were parsed again, which the run may have in another role.
_OWN = "\0own"


@dataclass(frozen=True)
class Model:
    """A quantized model. It is loaded for each use, because two may not fit in memory at once."""

    schema: Schema
    trained_on: RowRule
    load: Callable[[], "Score"]

    @classmethod
    def exported(cls, folder: str) -> Self:
        """The model that ships."""

        def load() -> "Score":
            from clickmill.scorer.scorer import FORMAT_VERSION, Scorer

            storage.read_required(storage.join(folder, INPUTS_FILE), FORMAT_VERSION)
            with storage.local_copy(folder) as path, damage_named(folder):
                return Scorer(path, torchscript=True).score

        manifest = load_manifest(folder, ExportManifest)
        return cls(manifest.schema, manifest.trained_on, load)

    @classmethod
    def measured(cls, train: str, quantize: str | None) -> Self:
        """The model before it caught up, given these outputs' folders. Without one: as trained."""
        folder = storage.join(train, load_manifest(train, TrainManifest).checkpoint)

        def load() -> "Score":
            from clickmill.modeling.checkpoints.tensors import Checkpoint
            from clickmill.modeling.evaluation.measuring import scores_of
            from clickmill.modeling.evaluation.trained import load_model
            from clickmill.modeling.quantization.quantized_model import load_quantized

            checkpoint = Checkpoint.open(folder)
            return scores_of(
                load_quantized(checkpoint, quantize) if quantize else load_model(checkpoint)
            )

        index = read_index(folder)
        return cls(Schema.from_json(index.schema), RowRule.from_json(index.trained_on), load)

    def unseen(self, rows: RowSet) -> RowSet:
        """Those of the rows that it has not learnt, even from an earlier export of their files."""
        manifests = Manifests({"preprocess": rows.shards.folder})
        return rows.without(perhaps_learnt(manifests, self.trained_on))

    def scores(self, run: Run, rows: RowSet, spec: MetricSpec) -> tuple[Rows, np.ndarray]:
        """The rows, and the probabilities of ``spec``'s labels.

        Raises ``UserError`` if its columns cannot be read.
        """
        from clickmill.modeling.evaluation.measuring import LabelledRows

        own = LabelledRows.of(with_columns(run, rows, self.schema), run.recipe)
        scored, scores = own.scores(self.load(), Events(), "")
        return scored, spec.outputs_of(self.schema, scores)

    def metrics(self, run: Run, rows: RowSet) -> Metrics:
        """Those of the run that it has the labels for."""
        spec = MetricSpec(rows.shards.schema, 1 / run.recipe.data.logged_negatives)
        spec = spec.shared_with(self.schema)
        return spec.metrics(*self.scores(run, rows, spec))


def compare_models(run: Run, rows: RowSet, first: Model, second: Model) -> Comparison:
    """On the labels that both have. Neither should have learnt the rows."""
    spec = MetricSpec(rows.shards.schema, 1 / run.recipe.data.logged_negatives)
    spec = spec.shared_with(first.schema).shared_with(second.schema)
    (scored, before), (_, after) = (model.scores(run, rows, spec) for model in (first, second))
    return Comparison(spec, scored, (before, after), rows.drawn_from)


def with_columns(run: Run, rows: RowSet, schema: Schema) -> RowSet:
    """The same rows with a model's features. Their files are parsed again for any that they lack.

    A column that the run does not read, and that a file does not have, is missing in its rows.
    """
    shards, ours = rows.shards, rows.shards.schema
    features = [column for column in schema.columns[1:] if column not in schema.extras]
    others = [ours.columns[0], *ours.extras]
    if _lacking(ours, schema) and rows.rows:
        parsed = _parse_again(run, rows, schema)
        own = [replace(column, name=column.name + _OWN) for column in features]
        blocks = shards.shard_of, shards.index_in_shard, shards.block_rows
        joined = replace(ours, columns=(*others, *own))
        return replace(rows, shards=_Joined(shards.folder, joined, *blocks, parsed))
    return replace(rows, shards=replace(shards, schema=replace(ours, columns=(*others, *features))))


def absent_columns(run: Run, rows: RowSet, schema: Schema) -> list[str]:
    """A model's features that the run does not read, and that have no value in its rows."""
    dropped = [name for name in schema.features if name not in rows.shards.schema.features]
    if not (dropped and rows.rows):
        return []
    (some,) = with_columns(run, rows.sample(_PROBED_ROWS), schema).batches(_PROBED_ROWS)
    firsts = np.cumsum([0, *schema.slots.values()])[:-1]
    empty = [
        column.all() for column in np.hstack([np.isnan(some.dense), some.ids[:, firsts] < 0]).T
    ]
    return [
        name for name, gone in zip(schema.features, empty, strict=True) if gone and name in dropped
    ]


def _lacking(ours: Schema, theirs: Schema) -> bool:
    """Whether shards of our columns lack any of their features' values."""
    shared = shared_features(ours, theirs)
    if theirs.slots and ours.id_rule != theirs.id_rule:
        return True
    if shared & ({*ours.keep_last} ^ {*theirs.keep_last}):  # Shards hold one end of a long list.
        return True
    if theirs.calendar and ours.clock and theirs.clock:
        return ours.clock.timezone != theirs.clock.timezone or shared != {*theirs.features}
    return shared != {*theirs.features}


def _parse_again(run: Run, rows: RowSet, schema: Schema) -> Shards:
    """Shards with the model's columns, of just the files that hold the rows."""
    if "torchrec" in (schema.format, rows.shards.schema.format):
        raise UserError("it takes other values than these files hold, as data.format tells")
    digests = {shard.digest for shard in rows.shards.shard_of[rows.counts > 0]}
    files = Manifests({"preprocess": rows.shards.folder}).preprocess.files
    limits = {file.digest: file.times for file in files}
    sources = tuple(replace(s, times=limits[s.digest]) for s in run.sources if s.digest in digests)
    recipe, store = _reading(run.recipe, rows.shards.schema, schema), run.workspace.store

    def build(folder: str) -> dict[str, Any]:
        from clickmill.data.shards.preprocess import list_shards, parse_files

        with cluster_for("preprocess", key, False, recipe, store, sources):
            spec = Spec("preprocess", recipe, store.root, folder, sources=sources)
            return to_record(list_shards(spec, parse_files(spec, Events()), Events()))

    contents = sorted(source.content for source in sources)
    key = fingerprint(["columns", contents, recipe.parse_settings(), recipe.data.max_bad_rows])
    run.journal.claim("columns", key)
    manifests = Manifests({"preprocess": store.produce("columns", key, build).path})
    totals = dict.fromkeys(digests, 0)
    for shard, count in zip(rows.shards.shard_of, rows.shards.block_rows, strict=True):
        if shard.digest in totals:
            totals[shard.digest] += int(count)
    if {file.digest: file.rows for file in manifests.preprocess.files} != totals:
        raise UserError("its own columns have bad values in rows that this run keeps")
    return Shards.of(manifests)


def _reading(recipe: Recipe, ours: Schema, theirs: Schema) -> Recipe:
    """Both schemas' columns, so that the rows that this run rejected are rejected again."""
    taken = {*theirs.inputs, *theirs.calendar, *ours.calendar}
    lists = {name: slots for name, slots in ours.multi_hot if name not in taken}
    update: dict[str, Any] = {
        "label": ours.label,
        "numbers": [*theirs.dense, *(name for name in ours.dense if name not in taken)],
        "categories": [name for name in theirs.sparse if name not in theirs.calendar]
        + [name for name in ours.sparse if name not in taken],
        "lists": dict(theirs.multi_hot) | lists,
        "keep_last": [*theirs.keep_last, *(name for name in ours.keep_last if name in lists)],
        "id_rule": theirs.id_rule,
    }
    read = [*update["numbers"], *update["categories"], *update["lists"]]
    required = {*ours.features} - {*recipe.data.optional_columns}
    spare = [name for name in recipe.data.optional_columns if name not in ours.features]
    update["optional_columns"] = [*(name for name in read if name not in required), *spare]
    # A feature of theirs may be a label now, and shards hold one column of a name.
    update["other_labels"] = [name for name in ours.labels[1:] if name not in read]
    clock = theirs.clock if theirs.calendar else None
    if clock and clock.column == recipe.data.time:
        update["timezone"] = clock.timezone
    elif clock:
        update |= {"time": clock.column, "time_format": clock.format, "timezone": clock.timezone}
    elif recipe.data.time in read:
        update |= {"time": None, "time_format": None}
    features = recipe.features.model_copy(update={"calendar": [*theirs.calendar.values()]})
    data = recipe.data.model_copy(update=update)
    return recipe.model_copy(update={"data": data, "features": features})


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

"""Finds other versions' files, and scores a run's rows with any model, on its own columns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa

from clickmill import storage
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.learnt import perhaps_learnt
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import ExportManifest, Header, TrainManifest, to_record
from clickmill.metrics.counts import Metrics
from clickmill.modeling.checkpoints.index import read_index
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.modeling.features.parent import has_other_calendar, shared_features
from clickmill.operations.dask_cluster import cluster_for
from clickmill.operations.registry import artifacts, references, versions
from clickmill.operations.run import Run
from clickmill.schema.columns import LABEL_KINDS, Schema
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.scorer.feature_layout import is_missing
from clickmill.scorer.integrity import INPUTS_FILE
from clickmill.scorer.kinds import KINDS
from clickmill.scorer.scorer import FORMAT_VERSION, Scorer
from clickmill.serving.loading import damage_named, verify_stored
from clickmill.storage.store import Manifests, Spec, load_manifest

if TYPE_CHECKING:  # It imports torch.
    from clickmill.modeling.evaluation.measuring import Score

_PROBED_ROWS = 4096
#: Ends the names of columns that were parsed again, which the run may have in another role.
_OWN = "\0own"
#: Part of the cache keys. Raise it when the same rows would give other results.
_VERSION = 2
#: The size of the sample that another version is measured on.
_REPORT_ROWS = 2**20


@dataclass(frozen=True)
class Model:
    """A quantized model. It is loaded for each use, because two may not fit in memory at once."""

    schema: Schema
    trained_on: RowRule
    load: Callable[[], "Score"]

    @classmethod
    def exported(cls, folder: str) -> Self:
        """The model of an export."""

        def load() -> "Score":
            storage.read_required(storage.join(folder, INPUTS_FILE), FORMAT_VERSION)
            with storage.local_copy(folder) as path, damage_named(folder):
                return Scorer(path, torchscript=True).score

        manifest = load_manifest(folder, ExportManifest)
        return cls(manifest.schema, manifest.trained_on, load)

    @classmethod
    def measured(cls, train: str, quantize: str | None) -> Self:
        """The model before it caught up, from these outputs. Without ``quantize``: in fp32."""
        folder = storage.join(train, load_manifest(train, TrainManifest).checkpoint)

        def load() -> "Score":
            from clickmill.modeling.checkpoints.tensors import Checkpoint
            from clickmill.modeling.evaluation.measuring import scores_of
            from clickmill.modeling.evaluation.trained import load_model
            from clickmill.modeling.quantization.quantized_model import load_quantized

            checkpoint = Checkpoint.open(folder)
            model = load_quantized(checkpoint, quantize) if quantize else load_model(checkpoint)
            return scores_of(model)

        index = read_index(folder)
        return cls(Schema.from_json(index.schema), RowRule.from_json(index.trained_on), load)

    def unseen(self, rows: RowSet) -> RowSet:
        """The rows that the model has not learnt, even from an earlier version of their files."""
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


def compare_models(run: Run, rows: RowSet, first: Model, second: Model) -> Comparison:
    """Compare two models on the labels that both have. Neither should have learnt the rows."""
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
    if _lacks_values(ours, schema) and rows.rows:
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
    with_own = with_columns(run, rows.sample(_PROBED_ROWS), schema)
    (some,) = with_own.batches(_PROBED_ROWS)
    read = with_own.shards.schema.layout.features
    empty = [is_missing(some.of(feature)[:, 0]).all() for feature in read]
    return [n for n, gone in zip(schema.features, empty, strict=True) if gone and n in dropped]


def _lacks_values(run: Schema, model: Schema) -> bool:
    """Whether a run's shards lack any values of a model's features."""
    shared = shared_features(run, model)
    if model.slots and run.id_rule != model.id_rule:
        return True
    # Shards hold one end of a long list, and lists of a fixed length in that length.
    parsed = {c.name: c for c in run.as_parsed().columns if c.role in KINDS}
    in_both = [c for c in model.as_parsed().columns if c.role in KINDS and c.name in shared]
    if any(column != parsed[column.name] for column in in_both):
        return True
    return has_other_calendar(run, model) or shared != {*model.features}


def _parse_again(run: Run, rows: RowSet, schema: Schema) -> Shards:
    """Shards with the model's columns, of just the files that hold the rows."""
    if "torchrec" in (schema.format, rows.shards.schema.format):
        raise UserError("it takes other values than these files hold, as data.format tells")
    digests = {shard.digest for shard in rows.shards.shard_of[rows.counts > 0]}
    files = Manifests({"preprocess": rows.shards.folder}).preprocess.files
    limits = {file.digest: file.times for file in files}
    sources = tuple(replace(s, times=limits[s.digest]) for s in run.sources if s.digest in digests)
    own, data, store = rows.shards.schema, run.recipe.data, run.journal.store
    both = _both_schemas(own, schema)
    optional = {*data.optional_columns} | ({*both.with_clock(None).features} - {*own.features})
    recipe = run.recipe.changed("data", optional_columns=sorted(optional))

    def build(folder: str) -> dict[str, Any]:
        from clickmill.data.shards.preprocess import list_shards, parse_files

        with cluster_for("preprocess", key, False, recipe, store, sources):
            spec = Spec("preprocess", recipe, store.root, folder, sources=sources)
            return to_record(list_shards(spec, both, parse_files(spec, both, Events()), Events()))

    contents = sorted(source.content for source in sources)
    key = fingerprint(["columns", contents, recipe.data.parse_key(both), data.max_bad_rows])
    manifests = Manifests({"preprocess": store.produce("columns", key, build).path})
    totals = dict.fromkeys(digests, 0)
    for shard, count in zip(rows.shards.shard_of, rows.shards.block_rows, strict=True):
        if shard.digest in totals:
            totals[shard.digest] += int(count)
    if {file.digest: file.rows for file in manifests.preprocess.files} != totals:
        raise UserError("its own columns have bad values in rows that this run keeps")
    return Shards.of(manifests)


def _both_schemas(run: Schema, model: Schema) -> Schema:
    """A model's features, and the run's other columns, so that the same rows are rejected."""
    taken = {*model.inputs, *model.calendar}
    features = [c for c in model.with_clock(None).columns if c.role in KINDS]
    features += (c for c in run.with_clock(None).columns if c.role in KINDS and c.name not in taken)
    read = {column.name for column in features}
    # The model's feature may be a label now, and shards hold one column of a name.
    extras = (c for c in run.for_metrics if c.role not in LABEL_KINDS or c.name not in read)
    clock = run.clock and replace(run.clock, calendar=())
    if model.clock and model.calendar:
        same_column = clock and clock.column == model.clock.column
        clock = replace(model.clock, format=clock.format) if clock and same_column else model.clock
    elif clock and clock.column in read:
        clock = None
    return Schema((run.columns[0], *features, *extras), model.id_rule).with_clock(clock)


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


def stand_in(run: Run, export: str, rows: RowSet) -> tuple[Model, str]:
    """The model that represents an export on held-out rows, and a note on the choice.

    A champion that caught up on some of the rows may leave none to compare on. It is then
    represented by its model from before the catch-up, as the run's own model is.
    """
    shipped = Model.exported(export)
    caught_up = load_manifest(export, ExportManifest).caught_up_rows
    if not caught_up or shipped.unseen(rows).rows == rows.rows:
        return shipped, ""
    inputs, store = load_manifest(export, Header).inputs, run.journal.store
    train, quantize = (store.locate(stage, inputs[stage]) for stage in ("train", "quantize"))
    if train is None or quantize is None:
        return shipped, "; the champion caught up on some of these rows, which are left out"
    return Model.measured(train, quantize), "; the champion as it was before its catch-up"


def rival_of(run: Run, number: int, rows: RowSet) -> tuple[Model, RowSet, str]:
    """A version's ``stand_in``, the rows that it has not learnt, and a note on the comparison."""
    model, note = stand_in(run, export_folder(run, number), rows)
    unseen = model.unseen(rows)
    if absent := absent_columns(run, unseen, model.schema):
        note += f"; the champion was scored without {', '.join(absent)}, which the rows lack"
    return model, unseen, note


def measure_version(run: Run, number: int, rows: RowSet) -> Metrics:
    """A version's metrics on those of the rows that it has not learnt, or on a sample of them.

    Raises ``UserError`` if its files are gone, or its columns cannot be read.
    """
    weight = 1 / run.recipe.data.logged_negatives

    def score() -> dict[str, Any]:
        model = Model.exported(export_folder(run, number))
        unseen = model.unseen(rows).sample(_REPORT_ROWS)
        spec = MetricSpec(unseen.shards.schema, weight).shared_with(model.schema)
        return {"metrics": spec.metrics(*model.scores(run, unseen, spec))}

    export = versions.get_version(run.client, run.recipe.name, number).tags.get(versions.EXPORT)
    inputs = [export or number, rows.shards.folder, to_record(rows.selection.rule), weight]
    return cached(run, "comparison", inputs, score)["metrics"]


def cached(run: Run, kind: str, inputs: list[Any], work: Callable[[], dict]) -> dict[str, Any]:
    """The result of ``work``, which the store keeps under a key of these inputs."""
    key = fingerprint([kind, _VERSION, inputs])
    return run.journal.store.produce(kind, key, lambda folder: work()).manifest


def export_folder(run: Run, number: int) -> str:
    """The folder of a version's export: in the stage store, or else fetched from MLflow."""
    target = references.of_version(run.client, run.recipe.name, number)
    assert target.version is not None
    if stored := run.journal.store.locate("export", target.version.tags[versions.EXPORT]):
        return stored
    folder = run.journal.folder / "downloads" / f"version-{number}"
    if not folder.exists():
        artifacts.download(run.client, *references.export_place(run.client, target), folder)
    try:
        verify_stored(str(folder))
        load_manifest(str(folder), ExportManifest)
    except DamagedError as error:
        raise UserError(str(artifacts.damaged_copy(error, folder, f"version {number}"))) from None
    return str(folder)

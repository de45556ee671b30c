"""Finds other versions' files, and scores a run's rows with any model, on its own columns."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from clickmill import storage
from clickmill.config.joins import JoinConfig
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.learnt import perhaps_learnt
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import ExportManifest, Header, TrainManifest, to_record
from clickmill.metrics.counts import Metrics
from clickmill.modeling.checkpoints.index import read_index
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.operations.promotion.own_columns import absent_columns, with_columns
from clickmill.operations.registry import artifacts, lineage, references, versions
from clickmill.operations.run import Run
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.schema.rules import RowRule
from clickmill.scorer.integrity import INPUTS_FILE
from clickmill.scorer.scorer import FORMAT_VERSION, Scorer
from clickmill.serving.loading import damage_named, verify_stored
from clickmill.storage.store import Manifests, load_manifest

if TYPE_CHECKING:  # It imports torch.
    from clickmill.modeling.evaluation.measuring import Score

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
    #: Those of its recipe, for the columns that another run lacks.
    joins: Sequence[JoinConfig] = ()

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

        own = LabelledRows.of(with_columns(run, rows, self.schema, self.joins), run.recipe)
        scored, scores = own.scores(self.load(), Events(), "")
        return scored, spec.outputs_of(self.schema, scores)


def compare_models(run: Run, rows: RowSet, first: Model, second: Model) -> Comparison:
    """Compare two models on the labels that both have. Neither should have learnt the rows."""
    spec = MetricSpec(rows.shards.schema, 1 / run.recipe.data.logged_negatives)
    spec = spec.between(first.schema, second.schema)
    (scored, before), (_, after) = (model.scores(run, rows, spec) for model in (first, second))
    return Comparison(spec, scored, (before, after), rows.drawn_from)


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
    model, unseen = _with_joins(run, number, model), model.unseen(rows)
    if absent := absent_columns(run, unseen, model.schema, model.joins):
        note += f"; the champion was scored without {', '.join(absent)}, which the rows lack"
    return model, unseen, note


def _with_joins(run: Run, number: int, model: Model) -> Model:
    """A version's model, with the joins of its recipe if that can be read."""
    with suppress(UserError):
        if model.schema.joined:
            theirs = references.of_version(run.client, run.recipe.name, number).run
            return replace(model, joins=lineage.read_data(run.client, theirs).data.joins)
    return model


def measure_version(run: Run, number: int, rows: RowSet) -> Metrics:
    """A version's metrics on those of the rows that it has not learnt, or on a sample of them.

    Raises ``UserError`` if its files are gone, or its columns cannot be read.
    """
    weight = 1 / run.recipe.data.logged_negatives

    def score() -> dict[str, Any]:
        model = _with_joins(run, number, Model.exported(export_folder(run, number)))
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

"""Finds the files of other registered versions, and scores those versions on a run's rows."""

from collections.abc import Callable
from typing import Any

from clickmill.core.errors import DamagedError, UserError
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import ExportManifest, Header, to_record
from clickmill.metrics.counts import Metrics
from clickmill.operations.promotion.own_columns import Model, absent_columns
from clickmill.operations.registry import artifacts, references, versions
from clickmill.operations.run import Run
from clickmill.serving.loading import verify_stored
from clickmill.storage.store import load_manifest

#: Part of the cache keys. Raise it when the same rows would give other results.
_VERSION = 1
#: The size of the sample that another version is measured on.
_REPORT_ROWS = 2**20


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

    def score() -> dict[str, Any]:
        model = Model.exported(export_folder(run, number))
        unseen = model.unseen(rows).sample(_REPORT_ROWS)
        return {"metrics": model.metrics(run, unseen)}

    export = versions.get_version(run.client, run.recipe.name, number).tags.get(versions.EXPORT)
    weight = 1 / run.recipe.data.logged_negatives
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

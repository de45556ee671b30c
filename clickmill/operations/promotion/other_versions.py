"""Other versions beside a run: finding their files, and scoring them on its rows."""

from collections.abc import Callable
from typing import Any

from clickmill.core.errors import DamagedError, UserError
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import ExportManifest, Header, to_record
from clickmill.metrics.counts import Metrics
from clickmill.modeling.export.damage import verify_stored
from clickmill.operations.promotion.own_columns import Model, absent_columns
from clickmill.operations.registry import artifacts, references, versions
from clickmill.operations.run import Run
from clickmill.storage.store import Store, load_manifest

#: Raise this when the same rows would now give other figures.
_VERSION = 1
#: Other versions are measured on a sample of so many rows.
_REPORT_ROWS = 2**20


def stand_in(run: Run, export: str, rows: RowSet) -> tuple[Model, str]:
    """The model that stands for the champion on held-out rows, and a note on it.

    A champion that caught up on some of them has learnt later rows than the run's model, and may
    leave none to compare on. It is then taken as it was before, like the run's own.
    """
    shipped = Model.exported(export)
    caught_up = load_manifest(export, ExportManifest).caught_up_rows
    if not caught_up or shipped.unseen(rows).rows == rows.rows:
        return shipped, ""
    inputs = load_manifest(export, Header).inputs
    train, quantize = (
        run.journal.store.locate(stage, inputs[stage]) for stage in ("train", "quantize")
    )
    if train is None or quantize is None:
        return shipped, "; the champion caught up on some of these rows, which are left out"
    return Model.measured(train, quantize), "; the champion as it was before its catch-up"


def without_values(run: Run, rows: RowSet, champion: Model) -> str:
    absent = absent_columns(run, rows, champion.schema)
    return f"; the champion was scored without {', '.join(absent)}, which the rows lack" * bool(
        absent
    )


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
    return once(run, "comparison", inputs, score)["metrics"]


def once(run: Run, kind: str, inputs: list[Any], work: Callable[[], dict]) -> dict[str, Any]:
    """A figure that the store keeps for these inputs."""
    key = fingerprint([kind, _VERSION, inputs])
    return run.journal.store.produce(kind, key, lambda folder: work()).manifest


def export_folder(run: Run, number: int) -> str:
    """A version's export: in the stage store, or else fetched from MLflow."""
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


def stored_output(store: Store, stage: str, output_id: str) -> str | None:
    return store.locate(stage, output_id)

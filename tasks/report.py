"""The task that writes a run's report, with a baseline and the champion beside the model."""

from collections.abc import Callable, Mapping
from typing import Any

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import ExportManifest
from clickmill.registry import runs, versions
from clickmill.registry.lineage import REPORT
from clickmill.registry.promotion import changed_inputs
from clickmill.runtime.result import highlights, result_of
from clickmill.runtime.run import Run, export_folder, measure_unseen
from clickmill.storage.store import Manifests, Output, load_manifest
from tasks.base import retrying_task
from tasks.inputs import PROFILE

#: Raise this when the same rows would now give other figures.
_VERSION = 1


@retrying_task
def report(run: Run, outputs: Mapping[str, Output], failure: str | None = None) -> None:
    from clickmill.report.page import Contender, render_report

    baseline = _baseline(run, outputs)
    runs.log_metrics(run.client, run.mlflow_run_id, {"baseline_test_auc": baseline["test"]["auc"]})
    note = f"one pass over {baseline['train_rows']:,} rows"
    others = [
        Contender("Logistic regression", baseline["test"], note),
        Contender("Champion", *_champion(run, outputs)),
    ]
    facts = highlights(result_of(run)) | ({"Failed": failure} if failure else {})
    facts = {title: fact for title, fact in facts.items() if title not in ("Test", "Exported")}
    page = render_report(
        run.recipe, outputs, others, facts, _data(run, outputs), _charts(run, outputs)
    )
    location = str(run.journal.folder / REPORT)
    storage.write_bytes(location, page.encode())
    run.client.log_artifact(run.mlflow_run_id, location)


def _charts(run: Run, outputs: Mapping[str, Output]) -> dict[str, list[str]]:
    def draw() -> dict[str, Any]:
        from clickmill.report.charts import draw_charts

        return {"svg": draw_charts(outputs)}

    return once(run, "charts", [output.id for output in outputs.values()], draw)["svg"]


def _data(run: Run, outputs: Mapping[str, Output]) -> dict[str, Any]:
    """The data checks' record, with each day's share of unseen ids."""
    shares = unseen(run, outputs)
    record = storage.read_json(str(run.journal.folder / PROFILE))
    return record | {
        "days": [day | {"unseen": shares.get(day["digest"])} for day in record["days"]]
    }


def _champion(run: Run, outputs: Mapping[str, Output]) -> tuple[dict[str, Any] | None, str]:
    """The metrics of the version that served when the run began, and a note on them."""
    number = run.champion
    if number is None:
        return None, "there was none when this run began"

    def score() -> dict[str, Any]:
        folder = export_folder(run, number)
        if changed_inputs(
            load_manifest(folder, ExportManifest).schema, Manifests.of(outputs).preprocess.schema
        ):
            raise UserError("it takes other input columns")
        return {"test": measure_unseen(run, folder, outputs, "test", unseen_by=folder)}

    try:
        theirs = versions.get_version(run.client, run.recipe.name, number).tags.get(versions.EXPORT)
        if "export" in outputs and theirs == outputs["export"].id:
            return outputs["export"].manifest["test"], f"version {number}, this same model"
        metrics = once(run, "comparison", [outputs["features"].id, theirs], score)["test"]
    except UserError as error:
        return None, f"version {number} cannot be scored: {error}"
    if not metrics["rows"]:
        return None, f"version {number} was trained on all of these test rows"
    return metrics, f"version {number}, on the rows it was not trained on"


def _baseline(run: Run, outputs: Mapping[str, Output]) -> dict[str, Any]:
    def fit() -> dict[str, Any]:
        from clickmill.report.figures import measure_baseline

        weight = 1 / run.recipe.data.logged_negatives
        return measure_baseline(outputs["preprocess"].path, outputs["features"].path, weight)

    return once(run, "baseline", [outputs["features"].id], fit)


def unseen(run: Run, outputs: Mapping[str, Output]) -> dict[str, Any]:
    """Each day's share of ids that the vocabulary lacks, by the day's digest."""

    def count() -> dict[str, Any]:
        from clickmill.report.figures import unseen_shares

        return {"shares": unseen_shares(outputs["preprocess"].path, outputs["features"].path)}

    if run.recipe.features.ids != "vocabulary":
        return {}
    return once(run, "unseen", [outputs["features"].id], count)["shares"]


def once(run: Run, kind: str, inputs: list[Any], work: Callable[[], dict]) -> dict[str, Any]:
    key = fingerprint([kind, _VERSION, inputs])
    run.journal.claim(kind, key)
    return run.workspace.store.produce(kind, key, lambda folder: work()).manifest

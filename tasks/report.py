"""The task that writes a run's report, with a baseline and the champion beside the model."""

from collections.abc import Mapping
from typing import Any

from clickmill import storage
from clickmill.errors import UserError
from clickmill.operations.verdict import changed_inputs
from clickmill.store import Output, read_manifest
from clickmill.tracking import registry, runs
from tasks import figures
from tasks.checks import PROFILE
from tasks.comparison import export_folder, measure_unseen
from tasks.context import Run
from tasks.publishing.lineage import REPORT
from tasks.results import highlights
from tasks.retries import patient_task
from tasks.summary import result_of


@patient_task
def report(run: Run, outputs: Mapping[str, Output], failure: str | None = None) -> None:
    from clickmill.report.page import Contender, render_report

    baseline = figures.baseline(run, outputs)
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

    return figures.once(run, "charts", [output.id for output in outputs.values()], draw)["svg"]


def _data(run: Run, outputs: Mapping[str, Output]) -> dict[str, Any]:
    """The data checks' record, with each day's share of unseen ids."""
    shares = figures.unseen(run, outputs)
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
            read_manifest(folder)["schema"], outputs["preprocess"].manifest["schema"]
        ):
            raise UserError("it takes other input columns")
        return {"test": measure_unseen(run, folder, outputs, "test", unseen_by=folder)}

    try:
        theirs = registry.get_version(run.client, run.recipe.name, number).tags.get(registry.EXPORT)
        if "export" in outputs and theirs == outputs["export"].id:
            return outputs["export"].manifest["test"], f"version {number}, this same model"
        metrics = figures.once(run, "comparison", [outputs["features"].id, theirs], score)["test"]
    except UserError as error:
        return None, f"version {number} cannot be scored: {error}"
    if not metrics["rows"]:
        return None, f"version {number} was trained on all of these test rows"
    return metrics, f"version {number}, on the rows it was not trained on"

"""The tasks that open and close a flow run's records in MLflow and Prefect."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import date
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Dataset, DatasetInput, InputTag
from prefect import get_run_logger
from prefect.artifacts import create_markdown_artifact
from prefect.runtime import flow_run
from prefect.settings import get_current_settings

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.errors import ClickmillError
from clickmill.core.findings import Finding, describe_finding, findings_of
from clickmill.core.hashing import fingerprint
from clickmill.data.shards.days import split_days
from clickmill.formats.manifests import FeaturesManifest, Source
from clickmill.operations import environment
from clickmill.operations.promotion import registration
from clickmill.operations.registry import lineage, pages, runs, versions
from clickmill.operations.registry.client import connect
from clickmill.operations.registry.database import back_up
from clickmill.operations.registry.pages import as_text
from clickmill.operations.registry.versions import CHAMPION
from clickmill.operations.report.page import write_report
from clickmill.operations.result import highlights, result_of
from clickmill.operations.run import Run, Trigger
from clickmill.storage.workspace import Journal, Workspace, without_password
from tasks.base import collected, collecting, events_for, is_transient, notify, retrying_task
from tasks.wording import as_shown

_CONTEXTS = {"train": "training", "val": "validation", "test": "test"}
_logger = logging.getLogger(__name__)


@retrying_task
def open_record(
    journal: Journal,
    recipe: Recipe,
    sources: Sequence[Source],
    trigger: Trigger,
    tags: Mapping[str, str] | None = None,
    previous: int | None = None,
) -> Run:
    """Open the MLflow run and the journal, or reopen those of an earlier try.

    In a backfill, ``previous`` is the previous night's version, which stands in for the champion.
    """
    client, moment = connect(journal.workspace), recipe.data.as_of_time
    link = f"{ui_address(journal.workspace)}/runs/flow-run/{journal.flow_run_id}"
    tags = {
        runs.FLOW_RUN: journal.flow_run_id,
        runs.FLOW_RUN_LINK: link,
        runs.TRIGGER: trigger,
        runs.DATA: fingerprint([source.digest for source in sources]),
        "mlflow.source.name": "clickmill",
        **({runs.AS_OF: repr(moment.timestamp())} if moment else {}),
        **(tags or {}),
    }
    title, suffix = _run_name(client, journal, recipe, tags.get(runs.PARENT))
    info = runs.open_run(client, journal.workspace, recipe, title, tags, suffix).info
    if journal.read().get("mlflow_run_id", info.run_id) != info.run_id:
        journal.start_over()  # The earlier try had other files.
    if trigger == "backfill":
        champion = previous
    elif "champion" in (known := journal.read()):
        champion = known["champion"]
    elif moment:
        champion = lineage.holder_as_of(client, recipe.name, CHAMPION, moment.timestamp())
    else:
        champion = versions.aliases(client, recipe.name).get(CHAMPION)
    journal.write(
        name=recipe.name,
        trigger=trigger,
        state="running",
        sources=[asdict(source) for source in sources],
        experiment_id=info.experiment_id,
        mlflow_run_id=info.run_id,
        champion=champion,
    )
    pages.describe_run(client, recipe.name, info.run_id)
    lineage.write_recipe(client, info.run_id, recipe.to_toml())
    lineage.write_lineage(client, info.run_id, sources, journal.outputs())
    return Run(journal, recipe, tuple(sources), info.run_id, trigger, champion)


def _run_name(
    client: MlflowClient, journal: Journal, recipe: Recipe, parent: str | None
) -> tuple[str, str]:
    """What tells the run apart, and the rest of its name. MLflow's table shows 20 characters."""
    if parent:
        return journal.day, f" of {client.get_run(parent).info.run_name}"
    name = flow_run.name or f"{recipe.name} {date.today()}"  # A crashed run's hook has none.
    ours = re.fullmatch(
        rf"({re.escape(recipe.name)}(?: sweep| backfill)?) (\d{{4}}-\d\d-\d\d)", name
    )
    return (ours[2], f" {ours[1]}") if ours else (name, "")


@retrying_task
def close_record(run: Run, settled: str | None = None) -> None:
    """Mark the run finished. Later scheduled runs skip the settings that ``settled`` hashes."""
    lineage.write_lineage(run.client, run.mlflow_run_id, run.sources, run.journal.outputs())
    _record_findings(run, collected())
    if reason := run.journal.read().get("nothing_new"):
        run.client.set_tag(run.mlflow_run_id, runs.DECISION, f"nothing new: {reason}")
    run.client.set_terminated(run.mlflow_run_id, "FINISHED")
    _update_pages(run)
    if settled:  # Last, because a schedule that skips its runs would repair none.
        run.client.set_tag(run.mlflow_run_id, runs.SETTLED, settled)
    run.journal.write(state="finished")
    if run.trigger != "sweep":
        back_up(run.workspace)
    for downloads in (str(run.journal.folder / "downloads"), run.journal.shared_downloads):
        storage.remove(downloads)


@contextmanager
def recorded(
    journal: Journal, recipe: Recipe, sources: Sequence[Source], trigger: Trigger, **options: Any
) -> Iterator[Run]:
    """Call ``open_record``, and record any failure of the block. The block closes the record."""
    run = open_record(journal, recipe, sources, trigger, **options)
    try:
        if not journal.day:  # The flow's own run, and not one of its nights or trials.
            get_run_logger().info("MLflow run: %s", run.link())
        if trigger != "sweep":
            _complete_killed_runs(run)
        yield run
    except BaseException as error:
        _record_failure(run, error)
        raise


def _complete_killed_runs(run: Run) -> None:
    """Give the recipe's runs that were killed while they registered a report, and finish them."""
    events = events_for("report")
    for journal in registration.interrupted(run.workspace, run.recipe.name):
        with journal.if_idle() as idle, collecting():
            if not idle or journal.read()["state"] != "killed":  # It is being retried.
                continue
            try:
                if killed := registration.resume(journal):
                    collected().extend(registration.findings_so_far(journal))
                    write_report(killed, journal.outputs(), collected())
                    close_record.fn(killed)
                    events.info(f"The killed run {killed.mlflow_run_id} now has its report.")
                    continue
            except Exception as error:  # Tonight's model matters more than an earlier report.
                where = f"The killed run in {journal.folder}"
                events.note("damage", f"{where} cannot be given a report: {_explain(error)}")
                if is_transient(error):
                    continue
            journal.write(state="abandoned")


def _update_pages(run: Run) -> None:
    """Rewrite the pages in MLflow that the run's end changes."""
    client, record, facts = run.client, run.journal.read(), []
    if (made := record.get("registration")) and not made["reused"]:
        lines = {key: line for key, line in highlights(result_of(run)).items() if key != "Version"}
        if parent := lineage.read_lineage(client, client.get_run(run.mlflow_run_id))["parent"]:
            lines = {"Parent": lineage.describe_parent(parent), **lines}
        facts = [*map(describe_finding, record["findings"]), *map(": ".join, lines.items())]
    pages.close_run(client, run.recipe.name, run.mlflow_run_id, facts, _logger.warning)


def _record_failure(run: Run, error: BaseException) -> None:
    """Mark the MLflow run failed, or killed if it was interrupted."""
    status = "FAILED" if isinstance(error, Exception) else "KILLED"
    try:
        if isinstance(error, Exception):
            runs.set_tags(run.client, run.mlflow_run_id, {runs.ERROR: _explain(error)})
        run.client.set_terminated(run.mlflow_run_id, status)
        run.journal.write(state=status.lower())
        lineage.write_lineage(run.client, run.mlflow_run_id, run.sources, run.journal.outputs())
        if isinstance(error, Exception):
            _record_findings(run, [*collected(), *findings_of(error)])
            _update_pages(run)
        else:  # There is no time to wait for the model's lock.
            pages.describe_run(run.client, run.recipe.name, run.mlflow_run_id)
    except Exception as second:
        # The journal still says "running", so a later run will close this one.
        _logger.warning("Could not record the failure in MLflow: %s", second)


@contextmanager
def failure_announced(name: str) -> Iterator[None]:
    """Collect the block's findings, and emit ``clickmill.run.failed`` if it raises."""
    with collecting():
        try:
            yield
        except Exception as error:
            found = (*collected(), *findings_of(error))
            findings = [each.to_json() | {"message": as_shown(each.message)} for each in found]
            notify("run.failed", name, _explain(error), flow_run_id=flow_run.id, findings=findings)
            raise


@contextmanager
def early_failure_recorded(
    journal: Journal, recipe: Recipe, tags: Mapping[str, str] | None = None
) -> Iterator[None]:
    """Record a scheduled run that fails before it has its files, so that ``status`` counts it."""
    try:
        yield
    except Exception as error:
        with suppress(MlflowException, OSError):
            _record_failure(open_record.fn(journal, recipe, (), "schedule", tags), error)
        raise


def log_datasets(run: Run, features: FeaturesManifest) -> None:
    """Log each split and side table as a dataset, by which MLflow finds the runs that share it."""
    days, inputs = split_days(features, run.sources), []
    for split, context in _CONTEXTS.items():
        span = " to ".join(dict.fromkeys(days.get(split) or ()))
        profile = {"num_rows": features.rows[split], "clicks": features.clicks[split]}
        dataset = Dataset(
            name=f"{split} {span}".strip(),
            digest=fingerprint(features.splits[split].to_json())[:8],
            source_type="local",
            source=json.dumps({"uri": ", ".join(run.recipe.data.paths)[:2000]}),
            profile=json.dumps(profile),
        )
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", context)]))
    for number, join in enumerate(run.recipe.data.joins):
        files = [each for each in run.sources if (each.role, each.day) == ("join", number)]
        dataset = Dataset(
            name=f"side table {number}",
            digest=fingerprint([file.content for file in files])[:8],
            source_type="local",
            source=json.dumps({"uri": ", ".join(join.paths)[:2000]}),
            profile=json.dumps({"files": len(files), "bytes": sum(file.size for file in files)}),
        )
        inputs.append(DatasetInput(dataset, [InputTag("mlflow.data.context", "join")]))
    run.client.log_inputs(run.mlflow_run_id, inputs)


def _record_findings(run: Run, findings: Sequence[Finding]) -> None:
    run.journal.write(findings=[finding.to_json() for finding in findings])
    lineage.write_findings(run.client, run.mlflow_run_id, findings)


def _explain(error: Exception) -> str:
    is_ours = isinstance(error, ClickmillError)
    return as_shown(str(error) if is_ours else findings_of(error)[0].message)


def ui_address(workspace: Workspace) -> str:
    """The base of links into Prefect's UI."""
    if environment.uses_embedded_prefect(workspace):
        return f"{workspace.address('prefect')}/v2"
    address = without_password(str(get_current_settings().ui_url)).rstrip("/")
    # Prefect's own server has its current UI under /v2; Prefect Cloud has only one.
    return address if "/account/" in address or address.endswith("/v2") else f"{address}/v2"


def post_summary(run: Run, result: dict[str, Any]) -> None:
    """Show the result among the flow run's artifacts in Prefect."""
    links = [f"[Open the run in MLflow]({run.link()})"]
    if "report" in result:
        links.append(f"[Open the report]({run.link('/artifacts/report.html')})")
    findings = [f"- {as_text(as_shown(describe_finding(f)))}" for f in result["findings"]]
    table = [("Result", ""), *highlights(result).items()]
    post_table(run, "summary", [" · ".join(links), "", *findings], table)


def post_table(run: Run, key: str, heading: Sequence[str], table: Sequence[Sequence[str]]) -> None:
    """Post a Prefect artifact: Markdown lines, then a table whose first row holds the titles."""
    titles, *rows = ([as_text(as_shown(cell)) for cell in row] for row in table)
    lines = [f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows)]
    markdown = "\n".join([*heading, "", *lines])
    create_markdown_artifact(markdown, key=key, description=as_text(run.recipe.name))

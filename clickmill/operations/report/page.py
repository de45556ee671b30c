"""Measures what a run's report shows, and writes its page. Costly results are cached."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.findings import Finding
from clickmill.core.resources import describe_bytes
from clickmill.data.shards.row_sets import RowSet
from clickmill.metrics.counts import describe_figure, metric_key
from clickmill.metrics.evidence import FEWEST, Z95, shortage
from clickmill.modeling.evaluation.differences import describe_interval, in_words
from clickmill.operations.experiments.origins import Origin, changes, describe_changes
from clickmill.operations.promotion.other_versions import Model, cached
from clickmill.operations.registry import lineage, references, runs, series
from clickmill.operations.registry.lineage import Chain
from clickmill.operations.report import summary
from clickmill.operations.report.rivals import against_champion, against_regression
from clickmill.operations.result import highlights, result_of
from clickmill.operations.run import Outputs, Run
from clickmill.schema.rows import Rows
from clickmill.scorer.integrity import encode_record
from clickmill.storage.store import Manifests

#: The lines of the terminal summary that the report's own tables replace.
_IN_TABLES = ("Test", "Exported", "Version")
_GRAVEST_FIRST = ("stop", "hold", "note")


def write_report(run: Run, outputs: Outputs, findings: Sequence[Finding]) -> None:
    """Write ``report.html`` and upload it, with the baseline's metrics and the importances."""
    manifests, chain = (
        Manifests.of(outputs),
        Chain.of(run.client, run.mlflow_run_id, run.sources, outputs),
    )
    regression, importance = against_regression(run, outputs, chain), _importance(run, outputs)
    features = importance["features"].items()
    losses = {metric_key("importance", name): each["auc_loss"] for name, each in features}
    runs.log_metrics(run.client, run.mlflow_run_id, losses)
    run.attach(lineage.IMPORTANCE, encode_record({"format_version": 1, **importance}).decode())

    champion, data, result = against_champion(run, outputs), _data(run, outputs), result_of(run)
    points = _champion_days(run, data["days"])
    warnings = summary.data_warnings(data["days"], manifests.preprocess.files, findings)
    doubts = summary.doubts_of(findings)
    lines = {
        "Data": "" if warnings else summary.describe_checks(data["days"]),
        "The champion": summary.describe_champion(run, points, findings),
        f"Against version {run.champion}": summary.describe_rival(champion, doubts)
        if run.champion
        else "",
        "Against logistic regression": summary.describe_rival(regression, doubts),
        "Lineage": summary.describe_chain(chain),
        f"Since version {run.champion}": _changes(run, chain),
    }
    started = run.client.get_run(run.mlflow_run_id).info.start_time / 1000
    zone = ZoneInfo(run.recipe.schedule.timezone)
    page = _render(
        _charts(run, outputs, points),
        recipe=run.recipe,
        date=f"{datetime.fromtimestamp(started, zone):%Y-%m-%d %H:%M %Z}",
        doubts=doubts,
        decision=summary.describe_decision(result, findings),
        findings=sorted(findings, key=lambda finding: _GRAVEST_FIRST.index(finding.effect)),
        warnings=warnings,
        summary={title: text for title, text in lines.items() if text},
        facts={k: v for k, v in highlights(result).items() if not k.startswith(_IN_TABLES)},
        champion=champion,
        baseline=regression,
        chain=chain,
        data=data,
        importance=importance,
        outputs=outputs,
        manifests=manifests,
    )
    run.attach(lineage.REPORT, page)


def _champion_days(run: Run, days: Sequence[summary.Day]) -> list[series.Point]:
    """The last weeks of the champion's series, up to the run's newest day."""
    if run.champion is None:
        return []
    dates = [day["date"] for day in days if day["date"] and day["role"] == "data"]
    return series.last_weeks(series.read(run.client, run.recipe.name), max(dates, default=None))


def _importance(run: Run, outputs: Outputs) -> dict[str, Any]:
    manifests = Manifests.of(outputs)

    def permute() -> dict[str, Any]:
        from clickmill.modeling.evaluation.measuring import BATCH_ROWS, metric_spec
        from clickmill.operations.report.figures import importance, rows_to_permute

        train, rows = manifests.train, RowSet.of(manifests, "val")
        features = len(rows.shards.schema.features)
        size = rows_to_permute(train.steps * train.batch_size, features, manifests.evaluate.val)
        sample = Rows.concatenate([*rows.sample(size).batches(BATCH_ROWS)])
        score = Model.measured(outputs["train"].path, None).load()
        found = importance(score, sample, metric_spec(rows, run.recipe))
        return {"rows": len(sample), "features": found}

    measured = cached(run, "importance", [outputs["train"].id], permute)
    sizes = {table["table"]: 4 * table["rows"] * table["dim"] for table in manifests.train.plan}
    features = {
        name: figures | {"table_bytes": sizes.get(name)}
        for name, figures in measured["features"].items()
    }
    return {"split": "val", "rows": measured["rows"], "features": features}


def _changes(run: Run, chain: Chain) -> str:
    """The settings, files and packages that differ from the champion's."""
    if run.champion is None:
        return ""
    record = {"files": chain.files, "packages": lineage.packages()}
    ours = Origin.of(run.recipe.model_dump(mode="json"), record)
    try:
        target = references.of_version(run.client, run.recipe.name, run.champion)
        found = describe_changes(changes(Origin.of_run(run.client, target.run), ours))
    except UserError as error:
        return f"Not known: {error}"
    return " ".join(f"{kind}: {what}." for kind, what in found.items())


def _charts(run: Run, outputs: Outputs, points: Sequence[series.Point]) -> dict[str, list[str]]:
    limits = run.recipe.schedule

    def draw() -> dict[str, Any]:
        from clickmill.operations.report.charts import draw_champion, draw_charts

        champion = draw_champion(points, limits) if points else []
        return {"svg": draw_charts(outputs) | {"champion": champion}}

    inputs: list[Any] = [*(output.id for output in outputs.values()), [*map(asdict, points)]]
    inputs += [limits.min_champion_auc, limits.max_champion_calibration_error]
    return cached(run, "charts", inputs, draw)["svg"]


def _data(run: Run, outputs: Outputs) -> dict[str, Any]:
    """The data checks' record, with each day's share of ids that the vocabulary lacks."""

    def count() -> dict[str, Any]:
        from clickmill.operations.report.figures import unseen_shares

        folders = outputs["preprocess"].path, outputs["features"].path
        return {"shares": unseen_shares(*folders, run.recipe.data)}

    shares = {}
    if run.recipe.features.ids == "vocabulary":
        shares = cached(run, "unseen", [outputs["features"].id], count)["shares"]
    record = storage.read_json(str(run.journal.folder / lineage.PROFILE))
    days = [day | {"unseen": shares.get(day["digest"])} for day in record["days"]]
    return record | {"days": summary.with_sizes(days, Manifests.of(outputs).preprocess.files)}


def _render(charts: Mapping[str, Sequence[str]], **values: Any) -> str:
    """Fill the page's template. Everything but the charts is escaped."""
    # Imported here, because a run with nothing to do writes no report.
    import jinja2
    from markupsafe import Markup

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("clickmill.operations.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "bytes": describe_bytes,
        "share": lambda value: "–" if value is None else f"{value:.1%}",
        "count": "{:,}".format,
        "figure": partial(describe_figure, absent="–"),
        "signed": "{:+.4f}".format,
        "in_words": in_words,
        "interval": describe_interval,
        "shortage": shortage,
        "verdict": summary.check_of,
    }
    templates.globals |= {"FEWEST": FEWEST, "Z95": Z95, "SMALL_DAY": summary.SMALL_DAY}
    drawn = {section: [*map(Markup, svgs)] for section, svgs in charts.items()}
    return templates.get_template("report.html.jinja").render(values, charts=drawn)

"""Measures what a run's report shows, and writes its page. Costly results are cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.findings import Finding, brief_decision, verdict_of
from clickmill.core.resources import describe_bytes
from clickmill.data.shards.row_sets import RowSet
from clickmill.metrics.counts import describe_figure, metric_key
from clickmill.metrics.evidence import FEWEST, Z95, shortage
from clickmill.modeling.evaluation.differences import Comparison, describe_interval, in_words
from clickmill.modeling.evaluation.meter import MetricSpec, of_label
from clickmill.operations.promotion.other_versions import Model, cached, compare_models, rival_of
from clickmill.operations.registry import lineage, references, runs, versions
from clickmill.operations.registry.lineage import Origin, changes, describe_changes, settings_of
from clickmill.operations.result import highlights, result_of
from clickmill.operations.run import Outputs, Run
from clickmill.schema.rows import Rows
from clickmill.scorer.integrity import encode_record
from clickmill.storage.store import Manifests

#: The size of the sample of test rows on which the model is compared with the champion.
_COMPARED_ROWS = 2**18
_DOUBTFUL = ("broken", "accepted", "held")
#: The lines of the terminal summary that the report's own tables replace.
_IN_TABLES = ("Test", "Exported", "Version")


@dataclass(frozen=True)
class Rival:
    """Another model's ``Comparison.lines`` with this one. If there are none, the note says why."""

    title: str
    note: str
    lines: Sequence[Mapping[str, Any]] = ()


def write_report(run: Run, outputs: Outputs, findings: Sequence[Finding]) -> None:
    """Write ``report.html`` and upload it, with the baseline's metrics and the importances."""
    baseline, importance = _baseline(run, outputs), _importance(run, outputs)
    run.log_metrics("baseline_test", baseline["test"], only=("auc", "auc_stderr", "rows"))
    features = importance["features"].items()
    losses = {metric_key("importance", name): each["auc_loss"] for name, each in features}
    runs.log_metrics(run.client, run.mlflow_run_id, losses)
    run.attach(lineage.IMPORTANCE, encode_record({"format_version": 1, **importance}).decode())

    note = f"one pass over {baseline['train_rows']:,} training rows"
    regression = Rival("Logistic regression", note, baseline["lines"])
    champion, changed, data = _champion(run, outputs), _changes(run), _data(run, outputs)
    charts, result = _charts(run, outputs), result_of(run)
    started = run.client.get_run(run.mlflow_run_id).info.start_time / 1000
    zone = ZoneInfo(run.recipe.schedule.timezone)
    summary = {
        "This run's decision": _decision(result, findings),
        "Against the champion": _against(champion),
        "Against logistic regression": _against(regression),
        "Since the champion": " ".join(f"{kind}: {what}." for kind, what in changed.items()),
        "Data": _health(data["days"]),
    }
    page = _render(
        charts,
        recipe=run.recipe,
        date=f"{datetime.fromtimestamp(started, zone):%Y-%m-%d %H:%M %Z}",
        state=_state(run, result),
        summary={title: text for title, text in summary.items() if text},
        facts={k: v for k, v in highlights(result).items() if not k.startswith(_IN_TABLES)},
        findings=findings,
        champion=champion,
        baseline=regression,
        data=data,
        importance=importance,
        outputs=outputs,
        manifests=Manifests.of(outputs),
    )
    run.attach(lineage.REPORT, page)


def _baseline(run: Run, outputs: Outputs) -> dict[str, Any]:
    """The trained model against a logistic regression, on the stored sample of test rows."""

    def fit() -> dict[str, Any]:
        from clickmill.modeling.evaluation.measuring import LabelledRows
        from clickmill.modeling.evaluation.stored_scores import held_out_sample, read_scores
        from clickmill.operations.report.figures import fit_baseline

        manifests, weight = Manifests.of(outputs), 1 / run.recipe.data.logged_negatives
        score, used = fit_baseline(manifests, weight)
        rows = LabelledRows.of(held_out_sample(manifests, "test"), run.recipe)
        schema = rows.spec.schema
        spec = MetricSpec(schema.with_extras(filter(None, [schema.weight, schema.group])), weight)
        scored, baseline = rows.scores(score, Events(), "")
        trained = of_label(read_scores(manifests, "test"))
        paired = Comparison(spec, scored, (baseline, trained), rows.drawn_from)
        return {"train_rows": used, "test": paired.before, "lines": paired.lines()}

    return cached(run, "baseline", [outputs["train"].id], fit)


def _champion(run: Run, outputs: Outputs) -> Rival:
    """The trained model against the version that was the champion when the run began."""
    if (number := run.champion) is None:
        return Rival("Champion", "there was none when this run began")

    def score() -> dict[str, Any]:
        model, rows, note = rival_of(run, number, RowSet.of(Manifests.of(outputs), "test"))
        trained = Model.measured(outputs["train"].path, None)
        paired = compare_models(run, rows.sample(_COMPARED_ROWS), model, trained)
        return {"lines": paired.lines(), "note": note}

    try:
        export = versions.get_version(run.client, run.recipe.name, number).tags.get(versions.EXPORT)
        if "export" in outputs and export == outputs["export"].id:
            return Rival("Champion", f"version {number} is this same model")
        measured = cached(run, "comparison", [outputs["train"].id, export or number], score)
    except UserError as error:
        return Rival("Champion", f"version {number} cannot be scored: {error}")
    if not measured["lines"]:
        return Rival("Champion", f"version {number} was trained on all of these test rows")
    note = f"version {number}, on the rows it was not trained on{measured['note']}"
    return Rival("Champion", note, measured["lines"])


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


def _changes(run: Run) -> dict[str, str]:
    if run.champion is None:
        return {}
    files = {source.path: source.digest for source in run.sources}
    origin = Origin(settings_of(run.recipe.model_dump(mode="json")), files, lineage.packages())
    try:
        target = references.of_version(run.client, run.recipe.name, run.champion)
        return describe_changes(changes(Origin.of_run(run.client, target.run), origin))
    except UserError as error:
        return {"Not known": str(error)}


def _charts(run: Run, outputs: Outputs) -> dict[str, list[str]]:
    def draw() -> dict[str, Any]:
        from clickmill.operations.report.charts import draw_charts

        return {"svg": draw_charts(outputs)}

    return cached(run, "charts", [output.id for output in outputs.values()], draw)["svg"]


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
    return record | {"days": days}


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
        "verdict": _check_of,
    }
    templates.globals |= {"FEWEST": FEWEST, "Z95": Z95}
    drawn = {section: [*map(Markup, svgs)] for section, svgs in charts.items()}
    return templates.get_template("report.html.jinja").render(values, charts=drawn)


def _check_of(day: Mapping[str, Any]) -> Mapping[str, Any]:
    """A day's ``verdict`` and ``problems``, from the run that checked it."""
    return day.get("earlier", day)


def _state(run: Run, result: Mapping[str, Any]) -> str:
    """What the run's version is now. The rest of the page is about the time of the run."""
    if not (uri := result["model_uri"]):
        return ""
    number, held = int(uri.rpartition("/")[2]), versions.aliases(run.client, run.recipe.name)
    if (champion := held.get(versions.CHAMPION)) == number:
        return f"Version {number} is the champion."
    serves = "There is no champion" if champion is None else f"The champion is version {champion}"
    return f"Version {number} is not the champion. {serves}."


def _decision(result: Mapping[str, Any], findings: Sequence[Finding]) -> str:
    if verdict_of(findings) == "stopped":
        return "The run failed, and registered nothing."
    if not (uri := result["model_uri"]):
        return "The run was told to stop before it registered a version."
    decision = brief_decision(result["decision"])
    split = " These figures are from validation rows." if "AUC" in decision else ""
    return f"Version {uri.rpartition('/')[2]}: {decision}.{split}"


def _against(rival: Rival) -> str:
    line = next((line for line in rival.lines if line["metric"] == "auc"), None)
    if line is None:
        return f"No comparison: {rival.note}."
    if why := line["shortage"]:
        return f"No verdict: the {line['rows']:,} test rows cannot rank the two ({why})."
    return (
        f"This model is {in_words(line)}. On {line['rows']:,} test rows its AUC is "
        f"{line['second']:.4f} against {line['first']:.4f}, a difference of "
        f"{line['difference']:+.4f} ({describe_interval(line)})."
    )


def _health(days: Sequence[Mapping[str, Any]]) -> str:
    if doubtful := [day for day in days if _check_of(day)["verdict"] in _DOUBTFUL]:
        found = _check_of(doubtful[-1])
        return (
            f"{len(doubtful)} of {len(days)} days differ from those before them. The latest is "
            f"{doubtful[-1]['name']} ({found['verdict']}): {'; '.join(found['problems'])}."
        )
    if not (passed := sum(_check_of(day)["verdict"] == "passed" for day in days)):
        return "It could not be checked, because there is no earlier day to compare with."
    text = f"Healthy: {passed} of {len(days)} days passed the checks."
    if passed < len(days):
        text += " The others had no earlier day to compare with, or too few rows."
    return text

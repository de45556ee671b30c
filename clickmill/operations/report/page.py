"""The report's page: its opening sentences, and the filling of its template."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from clickmill.core.findings import Finding, brief_decision, verdict_of
from clickmill.core.resources import describe_bytes
from clickmill.modeling.evaluation.differences import in_words
from clickmill.operations.result import highlights, result_of
from clickmill.operations.run import Outputs, Run
from clickmill.storage.store import Manifests

_DOUBTFUL = ("broken", "accepted", "held")
#: The lines of the terminal summary that the report's own tables replace.
_IN_TABLES = ("Test", "Exported", "Version")


@dataclass(frozen=True)
class Rival:
    """Another model's ``Comparison.lines`` with this one. If there are none, the note says why."""

    title: str
    note: str
    lines: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Contents:
    """What a report shows, beyond the run's result and its stages' manifests."""

    findings: Sequence[Finding]
    champion: Rival
    baseline: Rival
    #: The settings, files and packages that have changed since the champion's run.
    changes: Mapping[str, str]
    data: Mapping[str, Any]
    importance: Mapping[str, Any]
    charts: Mapping[str, Sequence[str]]


def render_report(run: Run, outputs: Outputs, contents: Contents) -> str:
    """The report as HTML. The run must have finished ``evaluate``."""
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
        "figure": _figure,
        "signed": "{:+.4f}".format,
        "in_words": in_words,
        "verdict": _check_of,
    }
    result, zone = result_of(run), ZoneInfo(run.recipe.schedule.timezone)
    started = run.client.get_run(run.mlflow_run_id).info.start_time / 1000
    summary = {
        "Decision": _decision(result, contents.findings),
        "Against the champion": _against(contents.champion),
        "Against logistic regression": _against(contents.baseline),
        "Since the champion": " ".join(f"{k}: {what}." for k, what in contents.changes.items()),
        "Data": _health(contents.data["days"]),
    }
    return templates.get_template("report.html.jinja").render(
        vars(contents),
        recipe=run.recipe,
        date=f"{datetime.fromtimestamp(started, zone):%Y-%m-%d %H:%M %Z}",
        summary={title: text for title, text in summary.items() if text},
        facts={k: v for k, v in highlights(result).items() if not k.startswith(_IN_TABLES)},
        charts={section: [*map(Markup, drawn)] for section, drawn in contents.charts.items()},
        outputs=outputs,
        manifests=Manifests.of(outputs),
    )


def _figure(value: float | None, digits: int = 4) -> str:
    return "–" if value is None else f"{value:.{digits}f}"


def _check_of(day: Mapping[str, Any]) -> Mapping[str, Any]:
    """A day's ``verdict`` and ``problems``, from the run that checked it."""
    return day.get("earlier", day)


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
    low, high = line["interval"]
    return (
        f"This model is {in_words(line)}. On {line['rows']:,} test rows its AUC is "
        f"{line['second']:.4f} against {line['first']:.4f}, a difference of "
        f"{line['difference']:+.4f} ({low:+.4f} to {high:+.4f})."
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

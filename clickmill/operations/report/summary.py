"""The sentences with which a report opens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clickmill.core.findings import Finding, brief_decision, verdict_of
from clickmill.modeling.evaluation.differences import in_words

_DOUBTFUL = ("broken", "accepted", "held")


@dataclass(frozen=True)
class Rival:
    """Another model's ``Comparison.lines`` with this one. If there are none, the note says why."""

    title: str
    note: str
    lines: Sequence[Mapping[str, Any]] = ()


@dataclass(frozen=True)
class Contents:
    """What a report shows, beyond its stages' manifests."""

    #: In Unix seconds.
    started: float
    #: What ``run --json`` prints, and the lines of its terminal summary that no table repeats.
    result: Mapping[str, Any]
    facts: Mapping[str, str]
    findings: Sequence[Finding]
    champion: Rival
    baseline: Rival
    #: The settings, files and packages that have changed since the champion's run.
    changes: Mapping[str, str]
    data: Mapping[str, Any]
    importance: Mapping[str, Any]


def summary(contents: Contents) -> dict[str, str]:
    """The report's opening paragraphs, by title."""
    answers = {
        "Decision": _decision(contents),
        "Against the champion": _against(contents.champion),
        "Against logistic regression": _against(contents.baseline),
    }
    if contents.changes:
        lines = (f"{kind}: {what}." for kind, what in contents.changes.items())
        answers["Since the champion"] = " ".join(lines)
    return answers | {"Data": _health(contents.data["days"])}


def check_of(day: Mapping[str, Any]) -> Mapping[str, Any]:
    """A day's ``verdict`` and ``problems``, from the run that checked it."""
    return day.get("earlier", day)


def _decision(contents: Contents) -> str:
    if verdict_of(contents.findings) == "stopped":
        return "The run failed, and registered nothing."
    if not (uri := contents.result["model_uri"]):
        return "The run was told to stop before it registered a version."
    decision = brief_decision(contents.result["decision"])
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
    if doubtful := [day for day in days if check_of(day)["verdict"] in _DOUBTFUL]:
        found = check_of(doubtful[-1])
        return (
            f"{len(doubtful)} of {len(days)} days differ from those before them. The latest is "
            f"{doubtful[-1]['name']} ({found['verdict']}): {'; '.join(found['problems'])}."
        )
    if not (passed := sum(check_of(day)["verdict"] == "passed" for day in days)):
        return "It could not be checked, because there is no earlier day to compare with."
    text = f"Healthy: {passed} of {len(days)} days passed the checks."
    if passed < len(days):
        text += " The others had no earlier day to compare with, or too few rows."
    return text

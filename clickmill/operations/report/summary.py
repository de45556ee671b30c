"""The sentences at the top of the report, each about the time of the run."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, timedelta
from statistics import median
from typing import Any, get_args

from clickmill.core.findings import DataSubject, Finding, brief_decision, verdict_of
from clickmill.formats.manifests import ParsedFile
from clickmill.modeling.evaluation.differences import describe_interval, in_words
from clickmill.operations.registry import series
from clickmill.operations.registry.lineage import Chain, describe_parent
from clickmill.operations.report.rivals import Rival
from clickmill.operations.run import Run

Day = Mapping[str, Any]
#: A day with fewer rows than this share of the usual ones is named, although it passes the checks.
SMALL_DAY = 0.85
#: A file is named if it lost this share of its rows as bad rows.
_MANY_REJECTED = 0.01
_DOUBTFUL = ("broken", "accepted", "held")
#: After a finding on one of these, a higher AUC on the test rows need not mean a better model.
_SPOIL_METRICS = (
    *("leak", "lost signal", "late labels", "broken day"),
    *("repeated rows", "repeated held-out rows"),
)
_MOST_NAMED = 3
#: A day's AUC is called low if it is under the earlier days' by this much, and by so many errors.
_LOW_AUC, _SIGMAS = 0.02, 3


def describe_decision(result: Mapping[str, Any], findings: Sequence[Finding]) -> str:
    """What the run did with its model."""
    if not (uri := result["model_uri"]):
        if verdict_of(findings) == "stopped":
            return "The run failed, and registered nothing."
        return "The run was told to stop before it registered a version."
    decision = brief_decision(result["decision"]).rstrip(".")
    split = " These figures are from validation rows." if "AUC" in decision else ""
    return f"Version {uri.rpartition('/')[2]}: {decision}.{split}"


def doubts_of(findings: Sequence[Finding]) -> str:
    """The subjects of the findings that put the run's metrics in doubt, or ""."""
    return ", ".join(dict.fromkeys(f.subject for f in findings if f.subject in _SPOIL_METRICS))


def describe_rival(rival: Rival, doubts: str) -> str:
    """How the model's test AUC compares with a rival's, or why it was not compared."""
    line = next((line for line in rival.lines if line["metric"] == "auc"), None)
    if line is None:
        return f"No comparison: {'the test rows have no AUC' if rival.lines else rival.note}."
    if why := line["shortage"]:
        return f"No verdict: the {line['rows']:,} test rows cannot rank the two ({why})."
    verdict = f"This model is {in_words(line)}"
    if doubts:
        verdict = f"No verdict, as the rows are in doubt ({doubts})"
    return (
        f"{verdict}. On {line['rows']:,} test rows its AUC is "
        f"{line['second']:.4f} against {line['first']:.4f}, a difference of "
        f"{line['difference']:+.4f} ({describe_interval(line)})."
    )


def describe_champion(run: Run, points: Sequence[series.Point], findings: Sequence[Finding]) -> str:
    """Which version was the champion, and how the newest point of its series compares."""
    if run.champion is None:
        return "There was none when this run began."
    parts = [f"Version {run.champion} was the champion when this run began."]
    if run.trigger == "backfill":
        parts = [f"In this backfill, version {run.champion} stands in for it."]
    if not points:
        return f"{parts[0]} It had not been scored on a new day."
    *earlier, last = points
    parts.append(f"Last scored: {last.describe()}.")
    aucs = [point.auc for point in earlier[-7:] if point.auc is not None and not point.shortage]
    if aucs and last.auc is not None and last.auc_stderr is not None:
        usual = median(aucs)
        is_low = usual - last.auc > max(_LOW_AUC, _SIGMAS * last.auc_stderr)
        before = (
            f"median AUC of the {len(aucs)} days before" if aucs[1:] else "AUC of the day before"
        )
        if is_low:
            parts.append(f"That is well below the {before}, {usual:.4f}.")
        else:
            parts.append(f"The {before} was {usual:.4f}.")
    # An earlier run may have scored the day, and so have the finding.
    if not any(finding.subject == "degraded" for finding in findings):
        parts += series.standing(run.client, run.recipe, points)
    return " ".join(parts)


def describe_chain(chain: Chain) -> str:
    """Where training started, and how many files the model has learnt."""
    learnt = [file for file in chain.files if file["learnt"]]
    if chain.parent is None:
        return f"Trained from scratch, on rows of {len(learnt):,} file(s)."
    text = f"A warm start from {describe_parent(chain.parent)}. "
    text += f"The model has learnt rows of {len(learnt):,} file(s)"
    if inherited := sum(not file["read"] for file in learnt):
        text += f", of which {inherited:,} were read only by earlier runs"
    return f"{text}."


def with_sizes(days: Sequence[Day], files: Sequence[ParsedFile]) -> list[Day]:
    """The days, each with its ``delivered`` rows and their ``share`` of the usual ones, or None.

    Rows that wait for their labels count as delivered. A day that the checks had nothing to compare
    with is compared with the days after it.
    """
    by_date: Counter[str] = Counter()
    for file in (file for file in files if file.role == "data"):
        by_date.update({name: day.rows for name, day in file.days.items()})
    sized: list[Day] = []
    for number, day in enumerate(days):
        later = [each["rows"] for each in days[number + 1 : number + 8] if each["role"] == "data"]
        usual = day["usual_rows"] or round(median(later or [0]))
        rows = by_date.get(day["digest"], day["rows"])
        share = rows / usual if usual and day["role"] == "data" else None
        sizes = {"delivered": rows, "waits": rows > day["rows"], "usual_rows": usual}
        sized.append({**day, **sizes, "share": share})
    return sized


def check_of(day: Day) -> Mapping[str, Any]:
    """A day's ``verdict`` and ``problems``, from the run that checked it."""
    return day.get("earlier", day)


def data_warnings(
    days: Sequence[Day], files: Sequence[ParsedFile], findings: Sequence[Finding]
) -> list[str]:
    """A sentence for each thing about the data that an operator should look at."""
    warnings = [*_lost_rows(days, files)]
    subjects = dict.fromkeys(f.subject for f in findings if f.subject in get_args(DataSubject))
    if doubtful := [day for day in days if check_of(day)["verdict"] in _DOUBTFUL]:
        day, found = doubtful[-1], check_of(doubtful[-1])
        has_finding = day["verdict"] in ("broken", "held")
        problems = "" if has_finding else f": {'; '.join(found['problems'])}"
        warnings.append(
            f"{len(doubtful)} of {len(days)} days did not pass the checks. The latest is "
            f"{day['name']} ({found['verdict']}){problems}."
        )
    if subjects:
        warnings.append(f"See the findings above: {', '.join(subjects)}.")
    return warnings


def describe_checks(days: Sequence[Day]) -> str:
    """How many days passed the checks, for data without a warning."""
    if not (passed := sum(check_of(day)["verdict"] == "passed" for day in days)):
        return "It could not be checked, because there is no earlier day to compare with."
    text = f"{passed} of {len(days)} days passed the checks."
    if passed < len(days):
        text += " The others had no earlier day to compare with, or too few rows."
    return text


def _lost_rows(days: Sequence[Day], files: Sequence[ParsedFile]) -> Iterator[str]:
    """Small days, days without a row, and files with many bad rows, each newest first."""
    small = [_small(day) for day in reversed(days) if (day["share"] or 1) < SMALL_DAY]
    rejected = [
        f"{os.path.basename(file.path)} lost {share:.0%} of its rows as bad rows"
        for file in reversed(files)
        if (share := file.rejected / (file.rows + file.rejected)) >= _MANY_REJECTED
    ]
    gaps = [f"{day} has no rows" for day in _gaps(days)]
    for found, kind in ((small, "small days"), (rejected, "such files"), (gaps, "such days")):
        if found:
            more = len(found) - _MOST_NAMED
            rest = f"; and there are {more:,} more {kind}" if more > 0 else ""
            yield f"{'; '.join(found[:_MOST_NAMED])}{rest}."


def _small(day: Day) -> str:
    text = f"{day['name']} has {day['delivered']:,} rows, {1 - day['share']:.0%} fewer than the "
    text += f"usual {day['usual_rows']:,}"
    if day["passed"] < SMALL_DAY and not day["waits"]:
        text += f", and they end {day['passed']:.0%} into the day"
    return text


def _gaps(days: Sequence[Day]) -> list[date]:
    """The dates that a daily feed skips, newest first. A feed that skips most is not daily."""
    dates = {date.fromisoformat(d["date"]) for d in days if d["date"] and d["role"] == "data"}
    span = (max(dates) - min(dates)).days if dates else 0
    if span >= 2 * len(dates):
        return []
    return [day for n in range(span) if (day := max(dates) - timedelta(n)) not in dates]

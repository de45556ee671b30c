"""Going through a run's days in order, each against the week before it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from clickmill.checks.comparison import problems_of, shift
from clickmill.checks.config import ChecksConfig
from clickmill.checks.profile import Day, Profile, days_of, median_of, profile_of, usual
from clickmill.data.shards import Shards
from clickmill.errors import UserError
from clickmill.store import Store

FORMAT_VERSION = 1
USUAL_DAYS = 7
_MOST_PROBLEMS = 8

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Review:
    #: What the report shows, and what a later run compares its new days with.
    record: dict[str, Any]
    warnings: list[str]
    #: Why the run must stop, if it must.
    error: str | None


def review(
    store: Store, preprocess: str, limits: ChecksConfig, champion: Record | None, scheduled: bool
) -> Review:
    """``champion`` is the record of the champion's run, if there is one."""
    shards, days = Shards(preprocess), days_of(preprocess)
    schema = shards.schema.to_json()
    if unknown := set(limits.ignore_columns) - set(shards.schema.columns):
        raise UserError(f"checks.ignore_columns: the data has no column {min(unknown)!r}.")
    if champion and champion["schema"] != schema:
        champion = None
    profiles = {day: profile_of(store, shards, day) for day in days}
    warnings: list[str] = []
    if champion and not (scheduled or _same_feed(days, champion)):
        # An experiment on other data is no broken day, and promotion has its own gate.
        theirs = usual([Profile.from_json(profile) for profile in champion["recent"]])
        if found := problems_of(profiles[days[-1]], theirs, limits, whole_day=False):
            warnings.append(f"{days[-1].name} is unlike the champion's data: {found[0]}.")
        champion = None

    known = set(champion["digests"]) if champion else set()
    recent = [Profile.from_json(profile) for profile in champion["recent"]] if champion else []
    source = "the champion's data" if champion else "the days before it"
    entries, broken, baseline = [], [], None
    for day in sorted(days, key=lambda day: day.role != "data"):
        profile, problems, verdict = profiles[day], [], "known to the champion"
        if not known.issuperset(day.digests):
            baseline = usual(recent) if recent else None
            if baseline:
                problems = problems_of(profile, baseline, limits, day.role == "data")
            verdict = "broken" if problems else "passed" if baseline else "nothing to compare with"
            if problems and _is_accepted(day, limits.accept):
                verdict, recent = "accepted", [] if day.role == "data" else recent
            if verdict == "broken":
                broken.append((day, problems))
            elif day.role == "data":
                recent = [*recent, profile][-USUAL_DAYS:]
        entries.append(_entry(day, profile, verdict, problems))

    record = {
        "format_version": FORMAT_VERSION,
        "schema": schema,
        "digests": [digest for day in days for digest in day.digests],
        "days": entries,
        "columns": _columns(profiles[day], baseline),
        "recent": [profile.to_json() for profile in recent],
    }
    if not limits.enabled:
        warnings += [f"{day.name} looks broken: {problems[0]}." for day, problems in broken]
    error = _explain(broken, source) if broken and limits.enabled else None
    return Review(record, warnings, error)


def _same_feed(days: Sequence[Day], champion: Record) -> bool:
    """Whether a file is the champion's, or named like one of them but for its digits."""
    if set(champion["digests"]).intersection(d for day in days for d in day.digests):
        return True
    patterns = {re.sub(r"\d+", "#", day["path"]) for day in champion["days"]}
    return any(re.sub(r"\d+", "#", day.path) in patterns for day in days)


def _is_accepted(day: Day, patterns: Sequence[str]) -> bool:
    return any(
        pattern == day.name or fnmatchcase(day.path, os.path.join("*", pattern))
        for pattern in patterns
    )


def _entry(day: Day, profile: Profile, verdict: str, problems: list[str]) -> dict[str, Any]:
    missing = [column.missing for column in profile.columns.values()]
    return {
        "path": day.path,
        "digest": day.digests[0],
        "name": day.name,
        "rows": day.rows,
        "click_rate": day.clicks / day.rows,
        "missing": sum(missing) / len(missing),
        "verdict": verdict,
        "problems": problems,
    }


def _columns(last: Profile, baseline: Profile | None) -> list[dict[str, Any]]:
    """The last day's columns, beside the usual ones."""
    rows = []
    for name, new in last.columns.items():
        old = baseline.columns[name] if baseline else None
        rows.append(
            {
                "name": name,
                "missing": new.missing,
                "median": median_of(new) if new.is_number else None,
                "top_share": None if new.is_number else max(new.shares.values(), default=0),
                "usual_missing": old.missing if old else None,
                "shift": shift(new, old) if old else None,
            }
        )
    return rows


def _explain(broken: Sequence[tuple[Day, list[str]]], source: str) -> str:
    day, problems = broken[0]
    lines = [f"{day.path} looks broken, compared with {source}:"]
    lines += [f"  - {problem}" for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        lines.append(f"  - and {len(problems) - _MOST_PROBLEMS} more")
    if len(broken) > 1:
        lines.append(f"So do {len(broken) - 1} later day(s), from {broken[1][0].name} on.")
    lines.append(
        f'Repair it or leave it out. If the change is real, add "{day.name}" to checks.accept.'
    )
    return "\n".join(lines)

"""The data checks: each of a run's days against a baseline made of the week before it."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import date
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import Any

import numpy as np

from clickmill.config.checks import ChecksConfig
from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import from_record
from clickmill.core.schema import Schema
from clickmill.dataset.anomalies import column_problem, coming_or_going, problems_of, shift
from clickmill.dataset.profiles import (
    Day,
    Profile,
    baseline_profile,
    days_of,
    median_of,
    profile_of,
)
from clickmill.dataset.shards import Shards
from clickmill.dataset.timeline import add_up, now_of
from clickmill.storage.store import Manifests, Store

FORMAT_VERSION = 1
BASELINE_DAYS = 7
_MOST_PROBLEMS = 8
#: Shares of a day. Below the first its rows are not counted, and below the second it cannot fail.
_WHOLE, _JUST_BEGUN = 0.9, 0.25

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Review:
    """What the checks found."""

    #: What the report shows, and what a later run compares its new days with.
    record: dict[str, Any]
    warnings: list[str]
    #: Why the run must stop, if it must.
    error: str | None
    #: What is worth saying, and no cause for concern.
    notes: list[str]


def review(
    store: Store,
    preprocess: str,
    limits: ChecksConfig,
    champion: Record | None,
    scheduled: bool,
    data: DataConfig,
) -> Review:
    """Check a preprocess output's days. ``champion`` is the record of the champion's run."""
    manifests = Manifests({"preprocess": preprocess})
    shards, days = Shards.of(manifests), days_of(manifests, data)
    optional = data.optional_columns
    if unknown := set(limits.ignore_columns) - set(shards.schema.names):
        raise UserError(f"checks.ignore_columns: the data has no column {min(unknown)!r}.")
    champion = champion and _on_shared_columns(champion, shards.schema)
    profiles = {day: profile_of(store, shards, day) for day in days}
    recent = from_record(list[Profile], champion["recent"]) if champion else []
    warnings = _strays(manifests, data, limits)
    if champion and not (scheduled or _same_feed(days, champion)):
        # An experiment on other data is no broken day, and promotion has its own gate.
        if found := problems_of(profiles[days[-1]], baseline_profile(recent), limits, False):
            warnings.append(f"{days[-1].name} is unlike the champion's data: {found[0]}.")
        champion, recent = None, []

    known = set(champion["digests"]) if champion else set()
    theirs = {day["digest"]: day for day in champion["days"]} if champion else {}
    judged_to = max((key for key, day in theirs.items() if day.get("whole")), default="")
    source = "the champion's data" if champion else "the days before it"
    entries, broken, baseline = [], [], None
    changes: dict[str, str] = {}
    scraps = _scraps(days, limits)
    # Late rows change days that the champion's baseline has left behind. These are theirs.
    preceding: list[Profile] = []
    for day in sorted(days, key=lambda day: day.role != "data"):
        profile, problems, verdict = profiles[day], [], "known to the champion"
        entry, is_old = theirs.get(day.key, {}), day.by_time and day.key <= judged_to
        whole = day.role == "data" and day.passed >= _WHOLE and day not in scraps
        shifted = bool(entry.get("shifted"))
        if day in scraps:
            verdict = "too few rows to judge"
        elif not (known.issuperset(day.digests) and _unchanged(day, profile, entry)):
            before = preceding if is_old else recent
            baseline = baseline_profile(before) if before else None
            if baseline:
                problems = problems_of(profile, baseline, limits, whole, optional)
                for name in coming_or_going(profile, baseline, limits, optional):
                    if change := column_problem(name, profile, baseline, limits):
                        changes.setdefault(name, f"In {day.name}, {change}.")
            verdict = "broken" if problems else "passed" if baseline else "nothing to compare with"
            if problems and (shifted or any(_names(day, pattern) for pattern in limits.accept)):
                verdict, shifted = "accepted", day.by_time
                recent = [] if whole and not is_old else recent
            elif problems and day.passed < _JUST_BEGUN:
                verdict = "just begun"
                warnings.append(f"{day.name} has only just begun, and so far {problems[0]}.")
            if verdict == "broken":
                broken.append((day, problems))
            elif whole and not is_old:
                recent = [*recent, profile][-BASELINE_DAYS:]
        if whole and verdict != "broken":
            preceding = [profile] if shifted else [*preceding, profile][-BASELINE_DAYS:]
        marks: dict[str, Any] = {"whole": whole, "shifted": shifted} if day.by_time else {}
        if verdict == "known to the champion" and entry:
            marks["earlier"] = entry.get("earlier") or {
                k: entry[k] for k in ("verdict", "problems")
            }
        entries.append(_entry(day, profile, verdict, problems) | marks)

    record = {
        "format_version": FORMAT_VERSION,
        "schema": shards.schema.to_json(),
        "digests": [*dict.fromkeys(digest for day in days for digest in day.digests)],
        "days": entries,
        "columns": [_column_entry(name, profile, baseline) for name in profile.columns],
        "recent": [asdict(profile) for profile in recent],
    }
    warnings += [
        f"{change} It is new or optional, so the run goes on." for change in changes.values()
    ]
    if not limits.enabled:
        warnings += [f"{day.name} looks broken: {problems[0]}." for day, problems in broken]
    error = _explain(broken, source) if broken and limits.enabled else None
    early = (day.name for day in days if day.passed < _WHOLE)
    notes = [f"The rows of {name} end early, so its size is not checked." for name in early]
    return Review(record, warnings, error, notes)


def _unchanged(day: Day, profile: Profile, entry: Record) -> bool:
    """Whether a day in the champion's files has the values that its record describes."""
    if day.by_time and entry.get("rows") != day.rows:
        return False
    # Other parse settings make other values of the same files. Release 0.1.0 stored no such hash.
    return entry.get("hash") in (None, fingerprint(asdict(profile)))


def _scraps(days: Sequence[Day], limits: ChecksConfig) -> set[Day]:
    """The days before the logs really begin, which hold only a few late rows."""
    timed = [day for day in days if day.by_time]
    if not timed:
        return set()
    least = limits.min_rows_share * _typical([day.rows for day in timed])
    return {*takewhile(lambda day: day.rows < least, timed)}


def _strays(manifests: Manifests, config: DataConfig, limits: ChecksConfig) -> list[str]:
    """A warning of a few rows that lie days after the logs really end, as wrong clocks make."""
    files = (file for file in manifests.preprocess.files if file.role == "data")
    days = add_up(file.days for file in files)
    days = {name: each for name, each in days.items() if each.first < now_of(config)}
    if not days:
        return []
    least = limits.min_rows_share * _typical([each.rows for each in days.values()])
    last, end = max(name for name, each in days.items() if each.rows >= least), max(days)
    if (date.fromisoformat(end) - date.fromisoformat(last)).days <= 1:
        return []
    rows = sum(each.rows for name, each in days.items() if name > last)
    return [
        f"The logs seem to end on {last}, but {rows:,} row(s) are dated as late as {end}. "
        "data.last_days, data.label_delay_hours and promotion count from the newest row, so remove "
        "them if their times are wrong, or give --as-of."
    ]


def _typical(sizes: Sequence[int]) -> int:
    """The size of the median row's day, as days of a few stray rows may outnumber the others."""
    ordered = np.sort(sizes)
    return int(ordered[np.searchsorted(np.cumsum(ordered), ordered.sum() / 2)])


def _on_shared_columns(champion: Record, schema: Schema) -> Record | None:
    """The champion's record without the columns that this run lacks, or reads in another way."""
    theirs = Schema.from_json(champion["schema"])
    if theirs == schema:
        return champion
    alike = {*theirs.columns} & {*schema.columns}
    shared = {column.name for column in alike} & {*schema.features}
    if theirs.id_rule != schema.id_rule:
        shared &= {*schema.dense}
    times = [each.clock and each.clock.column for each in (theirs, schema)]
    if not shared or theirs.label != schema.label or times[0] != times[1]:
        return None
    recent = [
        day | {"columns": {name: each for name, each in day["columns"].items() if name in shared}}
        for day in champion["recent"]
    ]
    # A day's hash covers all its columns, so it would differ for every day that the champion knows.
    days = [day | {"hash": None} for day in champion["days"]]
    return {**champion, "recent": recent, "days": days}


def _same_feed(days: Sequence[Day], champion: Record) -> bool:
    """Whether a file is the champion's, or named like one of them but for its digits."""
    if set(champion["digests"]).intersection(d for day in days for d in day.digests):
        return True
    patterns = {re.sub(r"\d+", "#", day["path"]) for day in champion["days"]}
    return any(re.sub(r"\d+", "#", day.path) in patterns for day in days)


def _names(day: Day, pattern: str) -> bool:
    by_date = day.date is not None and fnmatchcase(day.date, pattern)
    return by_date or pattern == day.name or fnmatchcase(day.path, os.path.join("*", pattern))


def _entry(day: Day, profile: Profile, verdict: str, problems: list[str]) -> dict[str, Any]:
    missing = [column.missing for column in profile.columns.values()]
    return {
        "path": day.path,
        "digest": day.key,
        "hash": fingerprint(asdict(profile)),
        "name": day.name,
        "rows": day.rows,
        "click_rate": day.clicks / day.rows,
        "missing": sum(missing) / len(missing),
        "verdict": verdict,
        "problems": problems,
    }


def _column_entry(name: str, day: Profile, baseline: Profile | None) -> dict[str, Any]:
    new, old = day.columns[name], baseline.columns.get(name) if baseline else None
    return {
        "name": name,
        "missing": new.missing,
        "median": median_of(new) if new.is_number else None,
        "top_share": None if new.is_number else max(new.shares.values(), default=0),
        "usual_missing": old.missing if old else None,
        "shift": shift(new, old) if old else None,
    }


def _explain(broken: Sequence[tuple[Day, list[str]]], source: str) -> str:
    day, problems = broken[0]
    place = day.path if day.path.endswith(f"/{day.name}") else f"{day.name} in {day.path}"
    lines = [f"{place} looks broken, compared with {source}:"]
    lines += [f"  - {problem}" for problem in problems[:_MOST_PROBLEMS]]
    if len(problems) > _MOST_PROBLEMS:
        lines.append(f"  - and {len(problems) - _MOST_PROBLEMS} more")
    if len(broken) > 1:
        lines.append(f"So do {len(broken) - 1} later day(s), from {broken[1][0].name} on.")
    lines.append(
        f'Repair it or leave it out. If the change is real, add "{day.name}" to checks.accept.'
    )
    return "\n".join(lines)

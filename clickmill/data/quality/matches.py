"""The check that each side table keeps matching its usual share of the log's rows."""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from clickmill.config.operations import ChecksConfig
from clickmill.core.findings import Finding
from clickmill.data.quality.checked_days import CheckedDay
from clickmill.data.quality.day_checks import BASELINE_DAYS, History
from clickmill.schema.columns import Schema
from clickmill.schema.derived import Joined

#: A share has fallen if it is below this much of the usual one, by so many standard errors.
_LEAST_KEPT, _STANDARD_ERRORS = 0.9, 4
#: A day's rows, and those with a match.
Counts = Sequence[int]
#: By its key, the counts of each night's newest day, as that night found them.
Nights = Mapping[str, Counts]


def falling_matches(
    schema: Schema, days: Sequence[CheckedDay], history: History, limits: ChecksConfig
) -> tuple[list[Finding], dict[str, Nights]]:
    """A finding for each table whose share of matches has fallen, and each one's record.

    The newest day and held-out files are compared with the newest days of the champion's nights,
    if there are any. Tonight's older days are a worse baseline: a snapshot has caught up with
    their new ids, and if it is cut short, it is so for them too. The matches of a label's table
    are its clicks, which the checks of days judge.
    """
    findings, record = [], {}
    accepted = (day for day in days if day.is_named(limits.accept) and day.role == "data")
    starts_anew = any(day.key not in history.entries for day in accepted)
    for joined in schema.joined:
        if {*joined.columns}.isdisjoint(schema.labels):
            key = f"{joined.name} on {', '.join(joined.on)}"
            nights = {} if starts_anew else history.matches.get(key, {})
            finding, record[key] = _check(joined, days, nights, limits)
            findings += [finding] if finding else []
    return findings, record


def _check(
    joined: Joined, days: Sequence[CheckedDay], nights: Nights, limits: ChecksConfig
) -> tuple[Finding | None, Nights]:
    """The finding on a table's last fall, which is a note if that has mended, and its record."""
    newest = [day for day in days if day.role == "data"][-1]
    finding, record = None, nights
    before: list[Counts] = []
    for day in days:
        counts, is_current = _counts(day, joined.name), day is newest or day.role != "data"
        if day.is_named(limits.accept):
            before, nights = [], {} if is_current else nights
        baseline = [*nights.values()] if is_current and nights else before
        if usual := _fallen_from(baseline, counts, max(_swing(baseline), _swing(before))):
            source = "the days before" if baseline is before else "the champion's nights"
            evidence = (
                f"Of the rows of {day.place}, {counts[1] / counts[0]:.1%} have a match in the side "
                f"table {joined.name}, against {usual:.1%} on {source}."
            )
            remedy = (
                f"Bring the table up to date, and check how both spell {' and '.join(joined.on)}. "
                f'If the change is real, add "{day.name}" to checks.accept.'
            )
            finding = Finding("matches", "hold" if is_current else "note", evidence, remedy)
        else:
            before = [*before, counts][-BASELINE_DAYS:]
        if day is newest:  # A version that is promoted in spite of a fall sets the new level.
            both = {day.key: counts} if usual else {**nights, day.key: nights.get(day.key, counts)}
            record = dict([*both.items()][-BASELINE_DAYS:])
    return finding, record


def _counts(day: CheckedDay, table: str) -> Counts:
    own = (file.matches[table] for file in day.source.files.values())
    counts = (
        n for dates in own for date, n in dates.items() if not day.by_time or date == day.date
    )
    return [sum(each) for each in zip(*counts, strict=True)]


def _swing(days: Sequence[Counts]) -> float:
    """The median absolute deviation of the days' shares."""
    shares = [matched / rows for rows, matched in days] or [0]
    return median(abs(each - median(shares)) for each in shares)


def _fallen_from(baseline: Sequence[Counts], counts: Counts, swing: float) -> float | None:
    """The usual share, if this one lies too far below it for chance or the days' own swings."""
    if not baseline:
        return None
    (rows, matched), earlier = counts, sum(count for count, _ in baseline)
    usual = median(found / count for count, found in baseline)
    pooled = (usual * earlier + matched) / (earlier + rows)
    chance = math.sqrt(pooled * (1 - pooled) * (1 / rows + 1 / earlier))
    least = min(_LEAST_KEPT * usual, usual - _STANDARD_ERRORS * max(chance, swing))
    return usual if matched / rows < least else None

"""The check that each side table keeps matching its usual share of the log's rows."""

import math
from collections.abc import Iterator, Sequence
from statistics import median

from clickmill.config.operations import ChecksConfig
from clickmill.core.findings import Finding
from clickmill.data.quality.checked_days import CheckedDay
from clickmill.formats.manifests import PreprocessManifest

_USUAL_DAYS = 7
#: A share has fallen if it is below this much of the usual one, by so many standard errors.
_LEAST_KEPT, _STANDARD_ERRORS = 0.9, 4


def falling_matches(
    manifest: PreprocessManifest, days: Sequence[CheckedDay], limits: ChecksConfig
) -> list[Finding]:
    """A hold for each table whose share of matches is low on the newest day or in held-out files.

    A fall that has mended is a note. The matches of a label's table are its clicks, which the
    checks of days judge.
    """
    schema, findings = manifest.schema, []
    newest = [day for day in days if day.role == "data"][-1]
    for joined in schema.joined:
        if {*joined.columns} & {*schema.labels}:
            continue
        if falls := [*_falls(manifest, joined.name, days, limits)]:
            day, share, usual = falls[-1]
            evidence = (
                f"Of the rows of {day.place}, {share:.1%} have a match in the side table "
                f"{joined.name}, against {usual:.1%} on the days before."
            )
            remedy = (
                f"Bring the table up to date, and check how both spell {' and '.join(joined.on)}. "
                f'If the change is real, add "{day.name}" to checks.accept.'
            )
            is_current = day is newest or day.role != "data"
            findings.append(Finding("matches", "hold" if is_current else "note", evidence, remedy))
    return findings


def _falls(
    manifest: PreprocessManifest, table: str, days: Sequence[CheckedDay], limits: ChecksConfig
) -> Iterator[tuple[CheckedDay, float, float]]:
    """Each day whose share has fallen, that share, and the usual one, in which it has no part."""
    before: list[tuple[int, int]] = []
    for day in days:
        own = [file.matches[table] for file in day.source.files.values()]
        counts = [
            n for dates in own for date, n in dates.items() if not day.by_time or date == day.date
        ]
        rows, matched = (sum(each) for each in zip(*counts, strict=True))
        if day.is_named(limits.accept):
            before = []
        if before and (usual := _fallen_from(before[-_USUAL_DAYS:], rows, matched)):
            yield day, matched / rows, usual
        else:
            before.append((rows, matched))


def _fallen_from(before: Sequence[tuple[int, int]], rows: int, matched: int) -> float | None:
    """The usual share, if this one lies too far below it for chance or the days' own swings."""
    shares = [found / count for count, found in before]
    usual, share = median(shares), matched / rows
    earlier = sum(count for count, _ in before)
    pooled = (usual * earlier + matched) / (earlier + rows)
    chance = math.sqrt(pooled * (1 - pooled) * (1 / rows + 1 / earlier))
    swing = median(abs(each - usual) for each in shares)
    has_fallen = share < min(_LEAST_KEPT * usual, usual - _STANDARD_ERRORS * max(chance, swing))
    return usual if has_fallen else None

"""The data checks, which run on the parsed rows before anything is fitted or trained."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from clickmill.config.data import DataConfig
from clickmill.config.file_form import label_meaning
from clickmill.config.joins import table_names
from clickmill.config.operations import ChecksConfig
from clickmill.core.errors import UserError
from clickmill.core.findings import Finding
from clickmill.data.quality.anomalies import feature_for, shift
from clickmill.data.quality.checked_days import CheckedDay, days_of
from clickmill.data.quality.day_checks import BASELINE_DAYS, DayChecks, History, Record
from clickmill.data.quality.matches import falling_matches
from clickmill.data.quality.profiles import Profile, Profiles, median_of, profiles_of
from clickmill.data.quality.repeats import SketchedFile, find_repeats, sketches_of
from clickmill.data.shards.days import RunDays
from clickmill.data.sources.digests import rewritten_folders
from clickmill.formats.manifests import ParsedFile, Sources
from clickmill.schema.columns import Schema
from clickmill.storage.store import Manifests, Store

FORMAT_VERSION = 1
#: A feature is at the champion's strength if its own AUC is at most this much higher.
_SAME_STRENGTH = 0.03


@dataclass(frozen=True)
class Review:
    """The result of the data checks."""

    #: What the report shows, and what a later run compares its new days with.
    record: dict[str, Any]
    findings: list[Finding]
    #: The strong features that need no further finding, as ``feature_for`` names them: the
    #: champion had them at their present strength, or a day is held for them already.
    judged: set[str]


def review(
    store: Store,
    preprocess: str,
    limits: ChecksConfig,
    champion: Record | None,
    scheduled: bool,
    data: DataConfig,
    continued: Sources = (),
) -> Review:
    """Check a preprocess output. ``champion`` is the record of the champion's run.

    A run that warm-starts from the champion gives its sources as ``continued``.
    """
    manifests = Manifests({"preprocess": preprocess})
    run = RunDays.of(manifests, data)
    shards, days = run.data.shards, days_of(run)
    for setting in ("ignore_columns", "trusted_columns"):
        if unknown := {*getattr(limits, setting)} - {*shards.schema.names}:
            raise UserError(f"checks.{setting}: the data has no column {min(unknown)!r}.")
    profiles = profiles_of(store, shards, days, data.decimal)
    schema = shards.schema.with_past(None)
    history = History.of(champion, schema, data, [*profiles.values()])
    judged, findings = _known_strengths(profiles, history), []
    if history.recent and not (scheduled or history.has_feed_of(days)):
        findings += _unlike_champion(DayChecks(profiles, history, limits, data))
        history = History()
    checks = DayChecks(profiles, history, limits, data)
    findings += checks.run()
    judged |= checks.leaks if limits.enabled else set()

    if history.recent and len(days) == 1 and not any(day.labels for day in history.recent):
        evidence = "The champion's record has no profile of the labels to compare this day with."
        findings.append(Finding("unchecked data", "note", evidence))

    used = dict.fromkeys(digest for day in days for digest in day.source.files)
    files = [file for file in manifests.preprocess.files if file.digest in used]
    # With event times, a warm start recognises its learnt rows itself, and a single file can be
    # checked for repeats within it.
    keeps_sketches = bool(continued) and not run.data.by_time
    can_repeat = files[1:] or continued or run.data.by_time
    sketches = sketches_of(store, shards, files) if can_repeat else []
    removed = _removed_files(history.sketches, continued) if keeps_sketches else []
    findings += find_repeats(sketches, removed)
    falls, matches = falling_matches(schema, days, history, limits)
    findings += [*falls, *_snapshots_of_today(schema, data)]
    if run.unfinished:
        evidence = f"{run.unfinished} has only just begun, so its rows wait until it is whole."
        findings.append(Finding("unfinished day", "note", evidence))

    last = profiles[max(reversed(days), key=lambda day: day.role != "data")]
    record = {
        "format_version": FORMAT_VERSION,
        "schema": schema.to_json(),
        "positive": label_meaning(data.positive),
        "digests": [*used],
        "days": checks.entries,
        "columns": [_column_entry(name, last, checks.baseline) for name in last.columns],
        "recent": [*map(asdict, checks.recent)],
        "values": checks.values,
        "sketches": [*map(asdict, _newest(sketches, files))] if keeps_sketches else [],
        "matches": matches,
    }
    return Review(record, [enforced(finding, limits) for finding in findings], judged)


def enforced(finding: Finding, limits: ChecksConfig) -> Finding:
    """The finding as it applies: with ``checks.enabled = false``, it is only a note."""
    return finding if limits.enabled else replace(finding, effect="note")


def _known_strengths(profiles: dict[CheckedDay, Profile], history: History) -> set[str]:
    """The features that are no stronger than they were in the champion's data."""

    def strongest(days: Profiles, names: frozenset[str]) -> dict[str, float]:
        found: dict[str, float] = {}
        for label, own in (each for day in days for each in day.labels.items()):
            for name in own.strengths.keys() & names:
                pair = feature_for(name, label)
                found[pair] = max(own.strengths[name], found.get(pair, 0))
        return found

    known = {day: profile for day, profile in profiles.items() if history.knows(day, profile)}
    # A side table may have changed since, and have given the champion's days a leak that it lacked.
    theirs = strongest([*known.values()], history.features - history.joined)
    for pair, strength in strongest(history.recent, history.features).items():
        theirs[pair] = max(strength, theirs.get(pair, 0))
    ours = strongest([*profiles.values()], history.features)
    return {pair for pair, own in ours.items() if own <= theirs.get(pair, 0) + _SAME_STRENGTH}


def _unlike_champion(checks: DayChecks) -> list[Finding]:
    """A hold if an experiment's data is unlike the champion's: it may train, but not replace it."""
    day = [day for day in checks.profiles if day.role == "data"][-1]
    found = [each for own in checks.symptoms(day, checks.recent).values() for each in own]
    found = [symptom for symptom in found if symptom.measure != "rows"]
    if not found or day.is_named(checks.limits.accept):
        return []
    evidence = f"{day.name} is unlike the champion's data: {found[0].text}."
    remedy = f'If its model should serve, add "{day.name}" to checks.accept.'
    return [Finding("other data", "hold", evidence, remedy)]


def _snapshots_of_today(schema: Schema, data: DataConfig) -> list[Finding]:
    """A note if a run as of a past time takes features from side tables that have no past."""
    timeless = {
        name for name, j in zip(table_names(data.joins), data.joins, strict=True) if not j.time
    }
    used = (join.name for join in schema.joined if {*join.columns} & {*schema.features})
    if not (data.as_of and (names := [name for name in used if name in timeless])):
        return []
    evidence = (
        f"Without a time, the side table(s) {', '.join(names)} are joined as they are today, and "
        f"not as of {data.as_of}."
    )
    remedy = "If their values follow from later clicks, the metrics are too good."
    return [Finding("files", "note", evidence, remedy)]


def _column_entry(name: str, day: Profile, baseline: Profile | None) -> dict[str, Any]:
    """A column's line in the record."""
    new, old = day.columns[name], baseline.columns.get(name) if baseline else None
    return {
        "name": name,
        "missing": new.missing,
        "median": median_of(new) if new.is_number else None,
        "top_share": None if new.is_number else max(new.shares.values(), default=0),
        "usual_missing": old.missing if old else None,
        "shift": shift(new, old) if old else None,
    }


def _removed_files(sketches: Sequence[SketchedFile], sources: Sources) -> list[SketchedFile]:
    """The champion's files that this run neither reads nor has in a corrected form."""
    present = {name for source in sources for name in (source.path, source.digest)}
    absent = [each for each in sketches if not present & {each.path, each.digest}]
    replaced = rewritten_folders((each.path for each in absent), sources)
    return [each for each in absent if not each.path.startswith(replaced)]


def _newest(sketches: Sequence[SketchedFile], files: Sequence[ParsedFile]) -> list[SketchedFile]:
    """The sketches of the last days, for the next run to compare with."""
    days = sorted({file.day for file in files if file.role == "data"})[-BASELINE_DAYS:]
    return [sketch for sketch, file in zip(sketches, files, strict=True) if file.day in days]

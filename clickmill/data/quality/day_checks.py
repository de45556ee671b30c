"""The comparison of each of a run's days with the week before it, and with the champion's."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, Self

from clickmill.config.data import DataConfig
from clickmill.config.file_form import label_meaning
from clickmill.config.operations import ChecksConfig
from clickmill.core.findings import Finding, Subject
from clickmill.data.quality import anomalies, label_checks
from clickmill.data.quality.anomalies import FEWEST_DAYS, Symptom, Variation
from clickmill.data.quality.checked_days import CheckedDay
from clickmill.data.quality.profiles import Profile, Profiles, baseline_profile
from clickmill.data.quality.repeats import SketchedFile
from clickmill.data.shards.learnt import joined_columns
from clickmill.data.shards.timeline import typical_day
from clickmill.data.sources.file_days import WHOLE_DAY
from clickmill.formats.manifests import from_record
from clickmill.schema.columns import Schema

#: The data checks' record of a run. The report shows it, and later runs compare with it.
Record = Mapping[str, Any]
BASELINE_DAYS = 7
#: Among this many of the newest days, one with late labels stays out of the hourly baseline.
_LATE_DAYS = 60
_MOST_SYMPTOMS = 8
_MOST_VALUES = 256
_ACCEPT = 'If the change is real, add "{day}" to checks.accept.'
#: The symptoms that hold a version back, and what to do about each.
_HOLDS: dict[Subject, str] = {
    "leak": "If it is known only after the impression, repair the logs or take it out of the "
    "recipe. If it is known before, add it to checks.trusted_columns.",
    "lost signal": f"Check that it and the labels belong to their rows. {_ACCEPT}",
    "late labels": "If labels arrive late, set data.label_delay_hours to the time that they take. "
    + _ACCEPT,
}

SymptomsBySubject = dict[Subject, list[Symptom]]


@dataclass(frozen=True)
class History:
    """The champion's record, as far as it applies to a run. Without a champion, it is empty."""

    #: Its files' digests, and the entry of each of its days by ``CheckedDay.key``.
    digests: frozenset[str] = frozenset()
    entries: Mapping[str, Record] = field(default_factory=dict)
    #: Its last days that passed, on the features that it reads as the run does.
    recent: Profiles = ()
    features: frozenset[str] = frozenset()
    #: Each value of the label, with its largest share of a day.
    values: Mapping[str, float] = field(default_factory=dict)
    sketches: Sequence[SketchedFile] = ()
    #: The run's columns from side tables, which may change on the champion's days too.
    joined: frozenset[str] = frozenset()
    #: By join and day, the rows and the matches of its nights' newest days.
    matches: Mapping[str, Mapping[str, Sequence[int]]] = field(default_factory=dict)

    @classmethod
    def of(cls, record: Record | None, schema: Schema, data: DataConfig, days: Profiles) -> Self:
        """Read a record. It is ignored if the label's meaning or the time column has changed."""
        if record is None:
            return cls()
        theirs, meaning = Schema.from_json(record["schema"]), label_meaning(data.positive)
        shared = {column.name for column in {*theirs.columns} & {*schema.columns}}
        shared &= {*(schema.features if theirs.id_rule == schema.id_rule else schema.dense)}
        times = [each.clock and each.clock.column for each in (theirs, schema)]
        same_label = (theirs.label, record["positive"]) == (schema.label, meaning)
        if not (shared and same_label and times[0] == times[1]):
            return cls()
        recent = [
            day | {"columns": {name: c for name, c in day["columns"].items() if name in shared}}
            for day in record["recent"]
        ]
        # The run's own profile of the same day also has the labels that the champion's lacks.
        own = {profile.digest: profile for profile in days}
        # A day's hash covers all its columns, so with other columns it would differ for every day.
        unhashed = {} if theirs == schema else {"hash": None}
        return cls(
            digests=frozenset(record["digests"]),
            entries={day["digest"]: day | unhashed for day in record["days"]},
            recent=[own.get(day.digest, day) for day in from_record(list[Profile], recent)],
            features=frozenset(shared),
            values=record["values"],
            sketches=[SketchedFile(**each) for each in record["sketches"]],
            joined=frozenset(joined_columns(schema)),
            matches=record.get("matches", {}),
        )

    def knows(self, day: CheckedDay, profile: Profile) -> bool:
        """Whether the champion's run had this day, with the same values in the log's columns."""
        entry = self.entries.get(day.key, {})
        same_files = self.digests.issuperset(day.source.files)
        same_rows = not day.by_time or entry.get("rows") == day.rows
        # Other parse settings make other values of the same files. Not every entry has a hash.
        same_values = entry.get("hash") in (None, profile.digest)
        return same_files and same_rows and (same_values or self.is_rejoined(day, profile))

    def is_rejoined(self, day: CheckedDay, profile: Profile) -> bool:
        """Whether the day differs from the champion's only in its columns from side tables."""
        entry = self.entries.get(day.key, {})
        if not self.joined or entry.get("hash") in (None, profile.digest):
            return False
        return entry.get("log_hash") == profile.without(self.joined).digest

    def has_feed_of(self, days: Sequence[CheckedDay]) -> bool:
        """Whether a file is the champion's, or named like one of them but for its digits."""
        if self.digests.intersection(digest for day in days for digest in day.source.files):
            return True
        patterns = {re.sub(r"\d+", "#", entry["path"]) for entry in self.entries.values()}
        return any(re.sub(r"\d+", "#", day.path) in patterns for day in days)


def _day_entry(
    day: CheckedDay, profile: Profile, verdict: str, problems: list[str]
) -> dict[str, Any]:
    """A day's line in the record."""
    missing = [column.missing for column in profile.columns.values()]
    return {
        "path": day.path,
        "digest": day.key,
        "hash": profile.digest,
        "name": day.name,
        "date": day.date,
        "role": day.role,
        "rows": day.rows,
        "passed": day.passed,
        "click_rate": day.source.clicks / day.rows,
        "missing": sum(missing) / len(missing),
        "verdict": verdict,
        "problems": problems,
    }


@dataclass
class DayChecks:
    """Checks a run's days in order. Each one that passes joins the baseline."""

    profiles: dict[CheckedDay, Profile]
    history: History
    limits: ChecksConfig
    data: DataConfig
    #: The record's line for each day, and the last baseline that a day was compared with.
    entries: list[dict[str, Any]] = field(default_factory=list)
    baseline: Profile | None = None

    def __post_init__(self) -> None:
        self._days = [day for day in self.profiles if day.role == "data"]
        self._partial_days = _partial_days(self._days, self.limits)
        self._schema = self._days[0].source.shards.schema
        self._joined = joined_columns(self._schema)
        #: What a later run starts from, as in ``History``.
        self.recent, self.values = [*self.history.recent], dict(self.history.values)
        self._on_time = [*self.history.recent]
        # The baseline for a day that late rows have changed since the champion's run checked it.
        self._preceding: list[Profile] = []
        whole = (key for key, entry in self.history.entries.items() if entry.get("whole"))
        self._checked_until = max(whole, default="")
        self._found: dict[Subject, list[tuple[CheckedDay, list[Symptom]]]] = {}
        self._changed_columns: dict[str, str] = {}
        self._explained: set[CheckedDay] = set()

    def run(self) -> list[Finding]:
        """Check every day. Each cause gives one finding, however many days show it."""
        for day in sorted(self.profiles, key=lambda day: day.role != "data"):
            self._check(day)
        findings = [self._finding(subject, days) for subject, days in self._found.items()]
        if changes := " ".join(self._changed_columns.values()):
            remedy = "It is new or optional, so the run goes on."
            findings.append(Finding("columns", "note", changes, remedy))
        if self._explained:
            evidence = (
                f"In this feed {self._variation.describe()}. That explains how "
                f"{len(self._explained):,} day(s) differ from the days before them."
            )
            findings.append(Finding("uneven days", "note", evidence))
        return findings

    @property
    def leaks(self) -> set[str]:
        """The features that have been found to follow a label, as ``feature_for`` names them."""
        return {symptom.name for _, symptoms in self._found.get("leak", ()) for symptom in symptoms}

    def days_with(self, *subjects: Subject) -> dict[CheckedDay, list[Symptom]]:
        """The days that ``run`` has found to show one of the subjects, with their symptoms."""
        return dict(each for subject in subjects for each in self._found.get(subject, ()))

    def symptoms(self, day: CheckedDay, before: Profiles) -> SymptomsBySubject:
        """A day's symptoms beyond the feed's normal variation. A broken day gets no others."""
        profile, limits, optional = self.profiles[day], self.limits, self.data.optional_columns
        baseline = self.baseline = baseline_profile(before)

        def unusual(symptoms: list[Symptom]) -> list[Symptom]:
            left = [s for s in symptoms if not self._variation.explains(s, profile, baseline)]
            if len(left) < len(symptoms):
                self._explained.add(day)
            return left

        changing = anomalies.added_or_dropped(profile, baseline, limits, optional)
        for name in changing:
            if change := anomalies.column_symptom(name, profile, baseline, limits):
                self._changed_columns.setdefault(name, f"In {day.name}, {change.text}.")
        trusted, ignored = {*changing, *limits.trusted_columns}, {*changing, *limits.ignore_columns}
        passed = day.passed if day.role == "data" else 0  # Held-out files may be of any size.
        broken = [
            *anomalies.size_symptoms(profile, baseline, limits, passed),
            *label_checks.value_symptoms(profile, baseline, self.values, self.data),
            *label_checks.rate_symptoms(profile, baseline, before, limits, optional),
            *anomalies.column_symptoms(profile, baseline, limits, ignored),
        ]
        # A side table with times has few rows at first, and matches more events as it fills.
        filling = {
            name
            for name in self._joined & profile.columns.keys() & baseline.columns.keys()
            if profile.columns[name].missing < baseline.columns[name].missing
        }
        broken = [each for each in broken if each.measure != "missing" or each.name not in filling]
        if broken := unusual(broken):
            return {"broken day": broken}
        found: SymptomsBySubject = {
            "leak": [*label_checks.strength_symptoms(profile, before, trusted, 1)],
            "lost signal": [*label_checks.strength_symptoms(profile, before, ignored, -1)],
        }
        if day is self._days[-1]:
            found["late labels"] = [*label_checks.late_symptoms(profile, before, self._on_time)]
        return {subject: left for subject, own in found.items() if (left := unusual(own))}

    def _check(self, day: CheckedDay) -> None:
        profile, entry = self.profiles[day], self.history.entries.get(day.key, {})
        is_old, shifted = day.by_time and day.key <= self._checked_until, bool(entry.get("shifted"))
        whole = day.role == "data" and day.passed >= WHOLE_DAY and day not in self._partial_days
        verdict, found = "known to the champion", SymptomsBySubject()
        usual_rows = entry.get("usual_rows")
        # A broken snapshot breaks all days alike, so it shows only beside the champion's record.
        is_rejoined = day is self._days[-1] and self.history.is_rejoined(day, profile)
        if day in self._partial_days:
            verdict = "too few rows to judge"
        elif is_rejoined or not self.history.knows(day, profile):
            before = self._preceding if is_old and not is_rejoined else self.recent
            found = self.symptoms(day, before) if before else {}
            usual_rows = self.baseline.rows if before and self.baseline else None
            verdict = "passed" if before else "nothing to compare with"
            if found and (shifted or day.is_named(self.limits.accept)):
                verdict, shifted = "accepted", day.by_time
                if whole and not is_old:
                    self.recent, self._on_time = [], []
            elif found:
                verdict = "broken" if "broken day" in found else "held"
                for subject, symptoms in found.items():
                    self._found.setdefault(subject, []).append((day, symptoms))
            if whole and not is_old and verdict != "broken":
                self._add_to_baseline(day)
        if verdict != "broken":
            self.values |= {v: s for v, s in profile.values.items() if s > self.values.get(v, 0)}
            self.values = dict(Counter(self.values).most_common(_MOST_VALUES))
            if whole:
                earlier = [] if shifted else self._preceding
                self._preceding = [*earlier, profile][-BASELINE_DAYS:]
        marks: dict[str, Any] = {"whole": whole, "shifted": shifted} if day.by_time else {}
        marks["usual_rows"] = usual_rows
        if self._joined:
            marks["log_hash"] = profile.without(self._joined).digest
        if verdict == "known to the champion" and entry:
            own = {"verdict": entry["verdict"], "problems": entry["problems"]}
            marks["earlier"] = entry.get("earlier") or own
        problems = [symptom.text for symptoms in found.values() for symptom in symptoms]
        self.entries.append(_day_entry(day, profile, verdict, problems) | marks)

    def _add_to_baseline(self, day: CheckedDay) -> None:
        profile = self.profiles[day]
        self.recent = [*self.recent, profile][-BASELINE_DAYS:]
        is_long_ago = day not in self._days[-_LATE_DAYS:]
        if is_long_ago or not any(label_checks.late_symptoms(profile, (), self._on_time)):
            self._on_time = [*self._on_time, profile][-BASELINE_DAYS:]

    @cached_property
    def _variation(self) -> Variation:
        """The feed's variation, from the champion's days if possible, so faults stay unusual."""
        days = [day for day in self._days if day not in self._partial_days]
        known = [self.profiles[day] for day in days if self.history.knows(day, self.profiles[day])]
        theirs = max(known, [*self.history.recent], key=len)
        if len(theirs) >= FEWEST_DAYS:
            return Variation.of(theirs)
        new = (day for day in days if not self.history.knows(day, self.profiles[day]))
        return Variation.of([*theirs, *(self.profiles[day] for day in new)])

    def _finding(self, subject: Subject, days: list[tuple[CheckedDay, list[Symptom]]]) -> Finding:
        (day, symptoms), later = days[0], len(days) - 1
        texts = [symptom.text for symptom in symptoms[:_MOST_SYMPTOMS]]
        if rest := symptoms[_MOST_SYMPTOMS:]:
            texts.append(f"and {len(rest)} more")
        others = f"So do {later:,} later day(s), from {days[1][0].name} on." if later else ""
        if subject in _HOLDS:
            evidence = f"{day.place} looks wrong: {'; '.join(texts)}. {others}".strip()
            return Finding(subject, "hold", evidence, _HOLDS[subject].format(day=day.name))
        source = "the champion's data" if self.history.digests else "the days before it"
        lines = [f"{day.place} looks broken, compared with {source}:", *(f"  - {t}" for t in texts)]
        remedy = f"Repair it or leave it out. {_ACCEPT.format(day=day.name)}"
        for join in self._schema.joined:
            if names := [symptom.name for symptom in symptoms if symptom.name in join.columns]:
                remedy = f"The side table {join.name} gives {', '.join(names)}. {remedy}"
        if any(symptom.measure in ("ids", "shift") for symptom in symptoms):
            remedy += " List a column that is meant to change every day in checks.ignore_columns."
        return Finding(subject, "stop", "\n".join([*lines, others]).strip(), remedy)


def _partial_days(days: Sequence[CheckedDay], limits: ChecksConfig) -> set[CheckedDay]:
    """The days before the logs really begin, which hold only a few late rows."""
    if not days[0].by_time:
        return set()
    least = limits.min_rows_share * typical_day([day.rows for day in days])
    return {*takewhile(lambda day: day.rows < least, days)}

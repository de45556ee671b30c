"""The data checks' record of a run. The report shows it, and later runs compare with it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from clickmill.config.data import DataConfig
from clickmill.config.file_form import label_meaning
from clickmill.data.quality.anomalies import shift
from clickmill.data.quality.checked_days import CheckedDay
from clickmill.data.quality.profiles import Profile, Profiles, median_of
from clickmill.data.quality.repeats import SketchedFile
from clickmill.formats.manifests import from_record
from clickmill.schema.columns import Schema

FORMAT_VERSION = 1

Record = Mapping[str, Any]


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
        )

    def knows(self, day: CheckedDay, profile: Profile) -> bool:
        """Whether the champion's run had this day, with the same values."""
        entry = self.entries.get(day.key, {})
        same_files = self.digests.issuperset(day.source.files)
        same_rows = not day.by_time or entry.get("rows") == day.rows
        # Other parse settings make other values of the same files. Not every entry has a hash.
        return same_files and same_rows and entry.get("hash") in (None, profile.digest)

    def has_feed_of(self, days: Sequence[CheckedDay]) -> bool:
        """Whether a file is the champion's, or named like one of them but for its digits."""
        if self.digests.intersection(digest for day in days for digest in day.source.files):
            return True
        patterns = {re.sub(r"\d+", "#", entry["path"]) for entry in self.entries.values()}
        return any(re.sub(r"\d+", "#", day.path) in patterns for day in days)


def day_entry(
    day: CheckedDay, profile: Profile, verdict: str, problems: list[str]
) -> dict[str, Any]:
    """A day's line in the record."""
    missing = [column.missing for column in profile.columns.values()]
    return {
        "path": day.path,
        "digest": day.key,
        "hash": profile.digest,
        "name": day.name,
        "rows": day.rows,
        "click_rate": day.source.clicks / day.rows,
        "missing": sum(missing) / len(missing),
        "verdict": verdict,
        "problems": problems,
    }


def column_entry(name: str, day: Profile, baseline: Profile | None) -> dict[str, Any]:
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

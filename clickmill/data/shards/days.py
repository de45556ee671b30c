"""A run's rows by day. Only this module chooses between event times and the files' paths."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Self
from zoneinfo import ZoneInfo

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.row_sets import RowSet, Selection, count_rows
from clickmill.data.shards.timeline import Chronology, FileOrder, Timeline
from clickmill.formats.manifests import FeaturesManifest, ParsedFile, Source, Sources
from clickmill.schema.rules import END
from clickmill.storage.store import Manifests

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
#: The newest day is left out while at most this share of it has passed.
_JUST_BEGUN = 0.25
#: A gap after a log, in days, that is too long to be an outage.
YEAR_AHEAD = 300
_TITLES = {"train": "Training", "val": "Validation", "test": "Test"}


@dataclass(frozen=True)
class RunDays:
    """The rows that a run may use, in order and by day."""

    #: The rows of ``data.paths``, and by split those of ``data.val_paths`` and ``test_paths``.
    data: Chronology
    held_out: Mapping[str, Chronology]
    #: The share of the last day that had passed by its last row.
    passed: float = 1.0
    #: The number of later rows, which wait for their labels or for the rest of their day.
    waiting: int = 0
    #: The date of a day that is left out because it has only just begun.
    unfinished: str | None = None
    #: The time of the newest row before ``data.as_of``, if rows have times.
    newest: int | None = None

    @classmethod
    def of(cls, manifests: Manifests, config: DataConfig, sources: Sources = ()) -> Self:
        """The days of a preprocess output, which has the dates of the paths that it was made from.

        Give the run's ``sources`` for the dates of files that may have been renamed since.
        """
        dates = {source.digest: source.date for source in sources}
        by_role: dict[str, list[ParsedFile]] = {}
        for file in manifests.preprocess.files:
            dated = replace(file, date=dates.get(file.digest, file.date))
            by_role.setdefault(file.role, []).append(dated)
        shards, files = Shards.of(manifests), by_role.pop("data")
        if not config.time:
            # ``find_sources`` has applied as_of, label_delay_hours and last_days to whole files.
            orders = {role: FileOrder.of(shards, own) for role, own in by_role.items()}
            return cls(FileOrder.of(shards, files), orders)
        now = now_of(config)
        held_out = {role: Timeline.of(shards, own).between(0, now) for role, own in by_role.items()}
        return cls._by_time(Timeline.of(shards, files), held_out, config)

    @classmethod
    def _by_time(cls, every: Timeline, held_out: dict[str, Timeline], config: DataConfig) -> Self:
        """Apply ``as_of``, ``label_delay_hours`` and ``last_days`` to the rows' times."""
        until = now_of(config)
        past = every.between(0, until)
        if not past.rows:
            first = local_time(every.span[0], config.timezone)
            raise UserError(
                f"No row is earlier than {config.as_of}: the first is of {first:%Y-%m-%d %H:%M}. "
                "Give a later --as-of."
            )
        if config.label_delay_hours:
            # Labels are as they were when the logs were written, however long ago that is.
            until = until if config.as_of else past.span[1] + 1
            until -= round(config.label_delay_hours * 3600e6)
        ready = past.between(0, until)
        if not ready.rows:
            raise UserError(
                f"All {past.rows:,} rows are younger than data.label_delay_hours = "
                f"{config.label_delay_hours:g}, and wait for their labels. Give older data too."
            )
        unfinished = None
        if _share_passed(ready) < _JUST_BEGUN:
            *_, (_, before), (date, newest) = ready.days.items()
            if 2 * newest.rows < before.rows:
                unfinished, until = date, newest.first
                ready = ready.between(0, until)
        since = [*ready.days.values()][-(config.last_days or 0) :][0].first
        data, waiting = ready.between(since, until), past.rows - ready.rows
        return cls(data, held_out, _share_passed(data), waiting, unfinished, newest=past.span[1])

    def row_set(self, date: str | None) -> RowSet:
        """The rows of one of ``data.dates``, or with None, those of the last file or partition."""
        day = self.data.day(date) if date else self.data.by_day()[-1]
        return count_rows(day.shards, {"day": Selection(day.rule)}, Events())["day"]


def now_of(config: DataConfig) -> int:
    """``data.as_of`` in microseconds. A run does not see rows from that time on."""
    moment = config.as_of_time
    return (moment - _EPOCH) // timedelta(microseconds=1) if moment else END


def local_time(time: int, timezone: str) -> datetime:
    """Microseconds since 1970 as a datetime in the time zone."""
    return (_EPOCH + timedelta(microseconds=time)).astimezone(ZoneInfo(timezone))


def _share_passed(rows: Timeline) -> float:
    """How much of the newest day had passed by its last row.

    It is measured against the day before, because logs may have office hours, or only dates.
    """
    last_two = [*rows.days.values()][-2:]
    hours = [local_time(day.last, rows.shards.timezone).hour + 1 for day in last_two]
    return min(hours[-1] / hours[0], 1)


def split_days(features: FeaturesManifest, sources: Sources) -> dict[str, list[str] | None]:
    """Each split's first and last day, or None where its rows have no dates."""
    ends = {name: _ends(features, name, sources) for name in _TITLES}
    return {name: [end.split()[0] for end in both] or None for name, both in ends.items()}


def describe_splits(features: FeaturesManifest, sources: Sources) -> list[str]:
    """Lines that say where each split begins and ends: in times, or else days, or else files."""
    lines = []
    if (clock := features.schema.clock) and (times := features.times):
        days, waiting = times.days, times.waiting
        lines.append(f"The rows are of {len(days):,} day(s), {_span(days)}, in {clock.timezone}.")
        if waiting:
            note = f"{waiting:,} younger rows wait for their labels, or for their day to end."
            lines.append(note)
    for name, title in _TITLES.items():
        paths = [source.path for source in _files(features, name, sources)]
        ends = _ends(features, name, sources) or paths
        where = f", {_span(ends)}" if ends and features.rows[name] else ""
        lines.append(f"{title}: {features.rows[name]:,} rows{where}.")
    return lines


def _ends(features: FeaturesManifest, split: str, sources: Sources) -> list[str]:
    """A split's first and last time, or else its first and last date, if it has either."""
    if (clock := features.schema.clock) and features.times:
        times = features.times.splits.get(split, ())
        return [f"{local_time(time, clock.timezone):%Y-%m-%d %H:%M:%S}" for time in times]
    dates = [source.date for source in _files(features, split, sources) if source.date]
    return [min(dates), max(dates)] if dates else []


def _files(features: FeaturesManifest, split: str, sources: Sources) -> list[Source]:
    return [source for source in sources if source.digest in features.splits[split].ranges]


def _span(ends: Sequence[str]) -> str:
    return " to ".join(dict.fromkeys([ends[0], ends[-1]]))

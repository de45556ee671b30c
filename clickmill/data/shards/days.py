"""A run's rows by day, whether the days come from a time column or from the files' paths."""

from collections.abc import Sequence

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.core.events import Events
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.row_sets import RowSet, Selection, count_rows
from clickmill.data.shards.splits import SPLITS, whole_files
from clickmill.data.shards.timeline import TimeWindow, local_time
from clickmill.formats.manifests import FeaturesManifest, RowCounts, Source
from clickmill.schema.rules import RowRule
from clickmill.storage.store import Manifests

_TITLES = dict(zip(SPLITS, ("Training", "Validation", "Test"), strict=True))


def days_covered(manifests: Manifests, config: DataConfig, sources: Sequence[Source]) -> list[str]:
    """The days of the rows that a run may use, oldest first. Undated files have none."""
    if config.time:
        return [*TimeWindow.of(manifests, config).timeline.days]
    filled = {file.digest for file in manifests.preprocess.files if file.role == "data"}
    return sorted({source.date for source in sources if source.date and source.digest in filled})


def rows_of_days(
    manifests: Manifests,
    config: DataConfig,
    sources: Sequence[Source],
    first: str,
    last: str | None = None,
) -> tuple[RowSet, RowCounts]:
    """The rows of some of ``days_covered``, the last one included. Needs only preprocess."""
    last = last or first
    if config.time:
        timeline = TimeWindow.of(manifests, config).timeline
        days = [day for date, day in timeline.days.items() if first <= date <= last]
        rule = timeline.rule_between(days[0].first, days[-1].last + 1) if days else RowRule({})
    else:
        own = {s.digest for s in sources if s.role == "data" and first <= (s.date or "") <= last}
        rule = whole_files(file for file in manifests.preprocess.files if file.digest in own)
    return _counted(Shards.of(manifests), rule)


def newest_day(
    manifests: Manifests, config: DataConfig, sources: Sequence[Source]
) -> tuple[str | None, RowSet]:
    """The last of ``days_covered`` with its rows. Without dates, the last file or partition."""
    if days := days_covered(manifests, config, sources):
        return days[-1], rows_of_days(manifests, config, sources, days[-1])[0]
    files = [file for file in manifests.preprocess.files if file.role == "data"]
    rule = whole_files(file for file in files if file.day == files[-1].day)
    return None, _counted(Shards.of(manifests), rule)[0]


def _counted(shards: Shards, rule: RowRule) -> tuple[RowSet, RowCounts]:
    counted = count_rows(shards, {"days": Selection(rule)}, Events())["days"]
    rows = RowSet(shards, Selection(rule), counted.rows.astype(np.int64))
    return rows, RowCounts(rows.rows, counted.clicks)


def split_days(
    features: FeaturesManifest, sources: Sequence[Source]
) -> dict[str, list[str] | None]:
    """Each split's first and last day, or None where its rows have no dates."""
    found: dict[str, list[str] | None] = {}
    for name in SPLITS:
        if (clock := features.schema.clock) and features.times:
            times = features.times.splits.get(name, ())
            dates = [f"{local_time(time, clock.timezone):%Y-%m-%d}" for time in times]
        else:
            dates = [source.date for source in _files(features, name, sources) if source.date]
        found[name] = [min(dates), max(dates)] if dates else None
    return found


def describe_splits(features: FeaturesManifest, sources: Sequence[Source]) -> list[str]:
    """Where each split begins and ends: in times, or else in days, or else in files."""
    clock, times, lines = features.schema.clock, features.times, []
    if clock and times:
        lines.append(
            f"The rows are of {len(times.days):,} day(s), {_span(times.days)}, in {clock.timezone}."
        )
        if times.waiting:
            lines.append(
                f"{times.waiting:,} younger rows wait for their labels, or for their day to end."
            )
    for name, days in split_days(features, sources).items():
        ends = days or [source.path for source in _files(features, name, sources)]
        if clock and times:
            moments = (local_time(time, clock.timezone) for time in times.splits.get(name, ()))
            ends = [f"{moment:%Y-%m-%d %H:%M:%S}" for moment in moments]
        where = f", {_span(ends)}" if ends else ""
        lines.append(f"{_TITLES[name]}: {features.rows[name]:,} rows{where}.")
    return lines


def _files(features: FeaturesManifest, split: str, sources: Sequence[Source]) -> list[Source]:
    return [source for source in sources if source.digest in features.splits[split].ranges]


def _span(ends: Sequence[str]) -> str:
    return " to ".join(dict.fromkeys([ends[0], ends[-1]]))

"""The record of the rows that a model has learnt: adding to it, and finding them in new files.

Rows are known by their file's digest, so rewriting a file would make all its rows new. With a time
column, the record also has a tally for each day: its counts and checksums. If the rows of new
files add up to what a day's tally is missing, they are the rows that were learnt.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.core.hashing import fingerprint, scramble
from clickmill.data.shards.blocks import Shards, to_rows
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.timeline import Chosen, Timeline, add_up, group_by_day
from clickmill.schema.columns import Schema
from clickmill.schema.rules import END, DayRows, DayTally, RowRule
from clickmill.storage.store import Manifests

#: With a larger share of a day's clicks missing, the model has learnt too low a rate.
_FEW_LATE_CLICKS = 0.1


@dataclass(frozen=True)
class Recalled:
    """The rows that a model has learnt, as found in a run's files."""

    rule: RowRule
    #: The paths of files that hold different rows in place of learnt ones.
    corrected: tuple[str, ...] = ()
    #: Clicks that reached rows after they had been learnt.
    late_clicks: int = 0


def learn(manifests: Manifests, learnt: RowRule, added: RowRule) -> RowRule:
    """Add rows to the record of a model's learnt rows. Only rows with times are tallied."""
    both = learnt.together_with(added)
    every = Timeline.of(Shards.of(manifests), manifests.preprocess.files)
    uncounted = added.without(learnt) if learnt.tallies else both
    return replace(both, tallies=add_up([learnt.tallies, _tallies(every, uncounted)]))


def recall(
    manifests: Manifests, config: DataConfig, learnt: RowRule, replaced: Mapping[str, str]
) -> Recalled:
    """Find learnt rows in files that were exported again, renamed, merged or appended to.

    ``replaced`` maps the digest of each file that has changed to the digest that was learnt.
    """
    files = [file for file in manifests.preprocess.files if file.role == "data"]
    if learnt.ranges.keys() <= {file.digest for file in files}:
        return Recalled(learnt)
    every = Timeline.of(Shards.of(manifests), files)
    new = [file.digest for file in files if file.digest not in learnt.ranges]
    new_dates = {date for digest in new for date in every.counted[digest]}
    spans = {date: learnt.tallies[date] for date in new_dates & learnt.tallies.keys()}
    kept = _tallies(every, _during(every, [*every.files], spans).within(learnt))
    spans = {d: each for d, each in spans.items() if d not in kept or kept[d].rows < each.rows}

    in_place = {digest: learnt.ranges[old] for digest, old in replaced.items() if digest in new}
    guesses = (
        RowRule(in_place, learnt.hashes),  # The same rows in the same places, perhaps with more.
        every.rule.of_files(in_place),  # In another order.
        every.rule.of_files(new),  # In other files.
    )
    rule, late_clicks, found = learnt, 0, {}
    for guess in guesses:
        found = _tallies(every, _during(every, [*guess.ranges], spans).within(guess))
        now = {date: kept[date] + each if date in kept else each for date, each in found.items()}
        same = {d: each for d, each in now.items() if _same_rows(spans[d], each, config)}
        late_clicks += sum(each.clicks - spans[date].clicks for date, each in same.items())
        rule = rule.together_with(_during(every, [*guess.ranges], same).within(guess))
        rule = replace(rule, tallies=rule.tallies | same)
        spans = {date: each for date, each in spans.items() if date not in same}

    # What is left are corrections, or late rows of days whose own files have been deleted.
    corrected = []
    for date in sorted(found.keys() & spans.keys()):
        own = [digest for digest in new if date in every.counted[digest]]
        changed = [digest for digest in own if digest in in_place]
        missing = spans[date].rows - (kept[date].rows if date in kept else 0)
        if changed or 2 * found[date].rows >= missing:
            corrected.append((date, every.files[(changed or own)[0]].path))
    if corrected:
        first_day = RunDays.of(manifests, config).data.dates[0]
        corrected = [(date, path) for date, path in corrected if date >= first_day]
    return Recalled(rule, tuple(path for _, path in corrected), late_clicks)


def perhaps_learnt(manifests: Manifests, learnt: RowRule) -> RowRule:
    """The rows to leave out of an evaluation: learnt rows, and new files' rows of their times."""
    if not learnt.tallies:
        return learnt
    files = manifests.preprocess.files
    new = [file for file in files if file.role == "data" and file.digest not in learnt.ranges]
    every = Timeline.of(Shards.of(manifests), new)
    return learnt.together_with(_during(every, [*every.files], learnt.tallies))


def _same_rows(then: DayTally, now: DayTally, config: DataConfig) -> bool:
    """Whether two tallies are of the same rows. With a label delay, a few clicks may be new."""
    gained = now.clicks - then.clicks
    matured = config.label_delay_hours > 0 and 0 < gained <= _FEW_LATE_CLICKS * now.clicks
    return (
        (then.rows, then.times) == (now.rows, now.times)
        and (then.values == now.values or then.columns != now.columns)
        and (then.labels == now.labels or matured)
    )


def _during(every: Timeline, digests: list[str], spans: Mapping[str, DayTally]) -> RowRule:
    """The files' rows from the first to the last time of each of these days."""
    ranges: dict[str, list[list[Any]]] = {}
    for digest in digests:
        file = every.files[digest]
        # A whole day reaches up to the next, so that the days of a file join into one range.
        edges = [0, *(day.first for day in [*file.days.values()][1:]), END]
        for n, (date, day) in enumerate(file.days.items()):
            if (span := spans.get(date)) and span.first <= day.last and day.first <= span.last:
                since = edges[n] if span.first <= day.first else span.first
                until = edges[n + 1] if day.last <= span.last else span.last + 1
                ranges.setdefault(digest, []).append([0, file.rows, since, until])
    return RowRule({}).together_with(RowRule(ranges))


def _tallies(every: Timeline, rule: RowRule) -> dict[str, DayTally]:
    work = partial(_tally, every.shards.schema, every.shards.timezone)
    return add_up(every.reached_by(rule).scan(work))


def _tally(schema: Schema, timezone: str, blocks: Iterator[Chosen]) -> dict[str, DayTally]:
    layout = [schema.dense, [*schema.slots.items()], schema.id_rule, *schema.keep_last]
    layout += [f"{feature.name} {feature.slots}" for feature in schema.layout.own_layer_features]
    columns = fingerprint(layout)[:8]
    factors = scramble(np.arange(sum(schema.layout.widths.values())), "columns") | np.uint64(1)
    parts = []
    for _, batch, picks, times in blocks:
        rows, stamps = to_rows(batch, schema, picks), scramble(times, "times")
        values = np.hstack([rows.dense.view(np.uint32), rows.ids.view(np.uint64)]) @ factors
        of_clicks = stamps * (rows.labels == 1)
        hashes = {"times": stamps, "labels": of_clicks, "values": scramble(stamps + values)}
        for date, own in group_by_day(times, timezone):
            sums = {name: int(each[own].sum()) % 2**48 for name, each in hashes.items()}
            counts = vars(DayRows.of(times[own], rows.labels[own]))
            parts.append({date: DayTally(**counts, **sums, columns=columns)})
    return add_up(parts)

"""The record of the rows that a model has learnt: adding to it, and finding them in new files.

Rows are known by their file's digest, so rewriting a file would make all its rows new. With a time
column, the record also has a tally for each day: its counts and checksums. If the rows of new
files add up to what a day's tally is missing, they are the rows that were learnt.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.core.hashing import fingerprint, scramble
from clickmill.data.shards.blocks import Shards, to_rows
from clickmill.data.shards.days import RunDays
from clickmill.data.shards.timeline import Chosen, Timeline, add_up, group_by_day
from clickmill.formats.manifests import ParsedFile
from clickmill.schema.columns import Column, Schema
from clickmill.schema.rows import Rows
from clickmill.schema.rules import END, Box, DayRows, DayTally, RowRule
from clickmill.scorer.kinds import KINDS, sparse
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
    #: The paths of files in which learnt rows may lie among new ones of the same times.
    mixed: tuple[str, ...] = ()
    #: The days whose labels a side table has changed by more than a few late clicks.
    relabelled: tuple[str, ...] = ()


def joined_columns(schema: Schema) -> set[str]:
    """The names of the columns that come from side tables."""
    return {name for join in schema.joined for name in join.columns}


def as_logged(schema: Schema) -> Schema:
    """The schema whose features are the log's own, and its keys into side tables.

    These identify a row. Joined and derived features can change while the log stays the same.
    """
    if not (schema.joined or schema.past):
        return schema
    own, joined = schema.with_past(None), joined_columns(schema)
    keys = sorted({key for join in schema.joined for key in join.on} - joined - {*own.sparse})
    columns = [c for c in own.columns if c.role not in KINDS or c.name not in joined]
    columns += (Column(schema.key_column(key), sparse.KIND.name) for key in keys)
    return replace(own, columns=(*columns,), joined=())


def refiltered(learnt: RowRule, files: Sequence[ParsedFile]) -> list[ParsedFile]:
    """The learnt files of which ``data.where`` now keeps other rows, at other positions."""
    known = (file for file in files if file.digest in learnt.ranges)
    return [file for file in known if learnt.kept.get(file.digest, "") != file.kept]


def aligned(learnt: RowRule, files: Sequence[ParsedFile]) -> RowRule:
    """The record for these files. In a refiltered one, it has every row of the learnt times."""
    for file in refiltered(learnt, files):
        others = {digest: boxes for digest, boxes in learnt.ranges.items() if digest != file.digest}
        boxes, kept = learnt.ranges[file.digest], learnt.kept | {file.digest: file.kept}
        learnt = replace(learnt, ranges=others, kept=kept)
        for box in boxes:
            learnt = learnt.together_with(RowRule({file.digest: [[0, file.rows, *box[2:4]]]}))
    return learnt


def learn(manifests: Manifests, learnt: RowRule, added: RowRule) -> RowRule:
    """Add rows to the record of a model's learnt rows. Only rows with times are tallied."""
    both, files = learnt.together_with(added), manifests.preprocess.files
    every = Timeline.of(Shards.of(manifests), files)
    uncounted = added.without(learnt) if learnt.tallies else both
    tallies = add_up([learnt.tallies, _tallies(every, uncounted)])
    kept = {file.digest: file.kept for file in files if file.kept and file.digest in both.ranges}
    return replace(both, tallies=tallies, kept=learnt.kept | kept)


def recall(
    manifests: Manifests,
    config: DataConfig,
    learnt: RowRule,
    replaced: Mapping[str, str],
    rewritten: Collection[str],
) -> Recalled:
    """Find learnt rows in files that were exported again, renamed, merged or appended to.

    ``replaced`` maps the digest of each file that has changed to the digest that was learnt.
    ``rewritten`` has the digests of a table's files that may hold the rows of its former files.
    """
    files = [file for file in manifests.preprocess.files if file.role == "data"]
    learnt = _retallied(manifests, learnt, files, {*replaced, *rewritten})
    before = _with_joined_labels(manifests, config, learnt, files)
    if before.relabelled or learnt.ranges.keys() <= {file.digest for file in files}:
        return before
    learnt, matures = before.rule, _labels_mature(manifests.preprocess.schema, config)
    every = Timeline.of(Shards.of(manifests), files)
    # Restoring a table brings back files of which the record knows only a part.
    new = [digest for digest in every.files if digest not in learnt.ranges or digest in rewritten]
    unknown = every.reached_by(_during(every, new, learnt.tallies).without(learnt))
    spans = {date: learnt.tallies[date] for date in unknown.days.keys() & learnt.tallies.keys()}
    kept = _tallies(every, _during(every, [*every.files], spans).within(learnt))
    spans = {d: each for d, each in spans.items() if d not in kept or kept[d].rows < each.rows}
    rule, late_clicks = learnt, before.late_clicks

    def recognise(guess: RowRule) -> dict[str, DayTally]:
        """Take the guess for the days that it completes. Returns the tallies of its rows."""
        nonlocal rule, late_clicks, spans
        guess = guess.within(unknown.rule)
        found = _tallies(every, _during(every, [*guess.ranges], spans).within(guess))
        now = {date: kept[date] + each if date in kept else each for date, each in found.items()}
        same = {d: each for d, each in now.items() if _same_rows(spans[d], each, matures)}
        late_clicks += sum(each.clicks - spans[date].clicks for date, each in same.items())
        rule = rule.together_with(_during(every, [*guess.ranges], same).within(guess))
        rule = replace(rule, tallies=rule.tallies | same)
        spans = {date: each for date, each in spans.items() if date not in same}
        return found

    in_place = {digest: learnt.ranges[old] for digest, old in replaced.items() if digest in new}
    recognise(RowRule(in_place, learnt.hashes))  # The same rows in their places, perhaps with more.
    recognise(every.rule.of_files(in_place))  # In another order.
    found = recognise(every.rule.of_files(new))  # In other files.

    corrected: list[tuple[str, str]] = []
    mixed: list[tuple[str, str]] = []
    for date in sorted(found.keys() & spans.keys()):
        then, now = spans[date], kept[date] + found[date] if date in kept else found[date]
        if (late := now.rows - then.rows) > 0:  # In other files, beside late rows.
            rows = every.reached_by(_during(every, new, {date: then}).within(unknown.rule))
            recognise(_without_run(rows, then, now))
        # What is left are corrections, or late rows of days whose own files have been deleted.
        own = [digest for digest, days in unknown.counted.items() if date in days]
        changed = [digest for digest in own if digest in in_place or digest in rewritten]
        if date in spans and (changed or found[date].rows >= -late):
            (mixed if late > 0 else corrected).append((date, every.files[(changed or own)[0]].path))
    first_day = RunDays.of(manifests, config).data.dates[0] if corrected or mixed else ""
    paths = [tuple(path for day, path in each if day >= first_day) for each in (corrected, mixed)]
    return Recalled(rule, corrected=paths[0], late_clicks=late_clicks, mixed=paths[1])


def _retallied(
    manifests: Manifests, learnt: RowRule, files: Sequence[ParsedFile], changed: Collection[str]
) -> RowRule:
    """The ``aligned`` record, with new tallies for the days that only the filter has changed.

    With ``data.where`` on a snapshot's column, that happens on most nights.
    """
    own, learnt = refiltered(learnt, files), aligned(learnt, manifests.preprocess.files)
    dropped: Counter[str] = Counter()
    for file in own:
        dropped.update(dict.fromkeys(file.days, file.dropped))
    corrected = {date for file in files if file.digest in changed for date in file.days}
    spans = {d: learnt.tallies[d] for d in dropped.keys() & learnt.tallies.keys() - corrected}
    if not spans:
        return learnt
    every = Timeline.of(Shards.of(manifests), files)
    found = _tallies(every, _during(every, [*every.files], spans).within(learnt))
    explained = {
        date: now
        for date, now in found.items()
        if (then := spans.get(date)) and then.times != now.times
        if then.rows - now.rows <= dropped[date]
    }
    return replace(learnt, tallies=learnt.tallies | explained)


def _with_joined_labels(
    manifests: Manifests, config: DataConfig, learnt: RowRule, files: Sequence[ParsedFile]
) -> Recalled:
    """Find what has become of the learnt rows' labels, if those come from a side table."""
    schema = manifests.preprocess.schema
    if schema.label not in joined_columns(schema):
        return Recalled(learnt)
    every = Timeline.of(Shards.of(manifests), files)
    spans = {
        date: then
        for date in RunDays.of(manifests, config).data.dates
        if (then := learnt.tallies.get(date))
        and (then.rows, then.clicks) != (every.days[date].rows, every.days[date].clicks)
    }
    found = _tallies(every, _during(every, [*every.files], spans).within(learnt))
    same_rows = {d: now for d, now in found.items() if d in spans and now.times == spans[d].times}
    late = {d: now for d, now in same_rows.items() if _same_rows(spans[d], now, matures=True)}
    return Recalled(
        replace(learnt, tallies=learnt.tallies | late),
        late_clicks=sum(now.clicks - spans[date].clicks for date, now in late.items()),
        relabelled=(*sorted(same_rows.keys() - late.keys()),),
    )


def _labels_mature(schema: Schema, config: DataConfig) -> bool:
    """Whether late clicks are to be expected: with a label delay, or from a table of their own."""
    return config.label_delay_hours > 0 or schema.label in joined_columns(schema)


def _without_run(rows: Timeline, then: DayTally, now: DayTally) -> RowRule:
    """The rows but for consecutive ones that account for the tally's growth, if any do.

    Late rows are appended, and compaction joins whole files, so they tend to stay together. The run
    may wrap around from the last row to the first.
    """
    shards, length, picked, hashes = rows.shards, now.rows - then.rows, [], []
    schema = as_logged(shards.schema)
    for block in shards.walk(rows.blocks().tolist(), all_columns=False):
        if len(picks := np.flatnonzero(shards.inside(rows.rule, block))):
            digest, positions = shards.origin(block)
            picked.append((digest, positions[picks]))
            own_rows = to_rows(shards.read(block), schema, picks)
            hashes.append(_row_hashes(own_rows, shards.times(block)[picks]))

    def matches(name: str) -> np.ndarray:
        """For each row, whether the run that follows it adds up to this checksum's growth."""
        column = np.concatenate([each[name] for each in hashes])
        sums = np.cumsum(np.concatenate([column, column[:length]]))
        growth = getattr(now, name) - getattr(then, name)
        return (sums[length:] - sums[:-length]) % 2**48 == growth % 2**48

    # Where times are tied, several runs have the right ones, and only the features tell them apart.
    comparable = then.columns == now.columns
    fits = matches("values" if comparable else "times")
    if not fits.any() or (not comparable and fits.sum() > 1):
        return RowRule({})
    exact = fits & matches("labels")  # None is, if late clicks have arrived.
    start = int(np.argmax(exact if exact.any() else fits)) + 1
    # The run as ranges of the rows' numbers, and then as ranges of positions in each file.
    runs, before = [(start, start + length), (0, start + length - len(fits))], 0
    late: dict[str, list[Box]] = {}
    for digest, own in groupby(picked, key=lambda each: each[0]):
        positions = np.concatenate([each[1] for each in own])
        parts = (positions[max(low - before, 0) : max(high - before, 0)] for low, high in runs)
        late[digest] = [[int(part[0]), int(part[-1]) + 1] for part in parts if len(part)]
        before += len(positions)
    return rows.rule.without(RowRule(late))


def perhaps_learnt(manifests: Manifests, learnt: RowRule) -> RowRule:
    """The rows to leave out of an evaluation: learnt rows, and new files' rows of their times."""
    files = manifests.preprocess.files
    if not (learnt := aligned(learnt, files)).tallies:
        return learnt
    new = [file for file in files if file.role == "data" and file.digest not in learnt.ranges]
    every = Timeline.of(Shards.of(manifests), new)
    return learnt.together_with(_during(every, [*every.files], learnt.tallies))


def _same_rows(then: DayTally, now: DayTally, matures: bool) -> bool:
    """Whether two tallies are of the same rows. With ``matures``, a few clicks may be new."""
    gained = now.clicks - then.clicks
    matured = matures and 0 < gained <= _FEW_LATE_CLICKS * now.clicks
    return (
        (then.rows, then.times) == (now.rows, now.times)
        and (then.values == now.values or then.columns != now.columns)
        and (then.labels == now.labels or matured)
    )


def _during(every: Timeline, digests: list[str], spans: Mapping[str, DayTally]) -> RowRule:
    """The files' rows from the first to the last time of each of these days."""
    ranges: dict[str, list[Box]] = {}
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
    work = partial(_tally, as_logged(every.shards.schema), every.shards.timezone)
    return add_up(every.reached_by(rule).scan(work))


def _tally(schema: Schema, timezone: str, blocks: Iterator[Chosen]) -> dict[str, DayTally]:
    layout = [schema.dense, [*schema.slots.items()], schema.id_rule, *schema.keep_last]
    layout += [f"{feature.name} {feature.slots}" for feature in schema.layout.own_layer_features]
    columns = fingerprint(layout)[:8]
    parts = []
    for _, batch, picks, times in blocks:
        rows = to_rows(batch, schema, picks)
        hashes = _row_hashes(rows, times)
        for date, own in group_by_day(times, timezone):
            sums = {name: int(each[own].sum()) % 2**48 for name, each in hashes.items()}
            counts = vars(DayRows.of(times[own], rows.labels[own]))
            parts.append({date: DayTally(**counts, **sums, columns=columns)})
    return add_up(parts)


def _row_hashes(rows: Rows, times: np.ndarray) -> dict[str, np.ndarray]:
    """Each row's share in the checksums of a ``DayTally``, by their names."""
    features = np.hstack([rows.dense.view(np.uint32), rows.ids.view(np.uint64)])
    factors = scramble(np.arange(features.shape[1]), "columns") | np.uint64(1)
    stamps = scramble(times, "times")
    values = scramble(stamps + features @ factors)
    return {"times": stamps, "labels": stamps * (rows.labels == 1), "values": values}

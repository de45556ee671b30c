"""A day's profile: exact counts, and each column's distribution in a bounded sample."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from clickmill.config.data import DataConfig
from clickmill.core.hashing import fingerprint, permutation
from clickmill.core.manifests import DayRows, ParsedFile, from_record
from clickmill.core.schema import Rows, Schema
from clickmill.dataset.shards import BLOCK_ROWS, Shards, to_rows
from clickmill.dataset.timeline import Timeline, Window, local_time, now_of
from clickmill.storage.store import Manifests, Store

VERSION = 1
SAMPLE_BLOCKS = 16
_MOST_BLOCKS = 256
_FREQUENT_IDS = 128
_BINS_PER_OCTAVE = 4
#: Moves the bins of all positive float32 values above 0, and those of negative ones below.
_BIN_OFFSET = 1000


@dataclass(frozen=True)
class ColumnProfile:
    #: Whether the feature is dense. Stored profiles have this name for it.
    is_number: bool
    missing: float
    #: Shares of the values that are present: by bin if dense, or else of the frequent ids.
    shares: dict[int, float]
    #: Whether all values that are present are the same.
    constant: bool


@dataclass(frozen=True)
class Profile:
    rows: int
    clicks: int
    sampled: int
    columns: dict[str, ColumnProfile]


@dataclass(frozen=True)
class Day:
    """A file, the files of one partition, or the rows whose times lie in one day."""

    path: str
    name: str
    role: str
    digests: tuple[str, ...]
    #: The ids of its files' parse outputs. Unlike digests, they change with the parse settings.
    outputs: tuple[str, ...]
    rows: int
    clicks: int
    date: str | None
    #: Without a time column: evenly spaced blocks of its shards. With one: its rows.
    sample: tuple[int, ...] = ()
    timeline: Timeline | None = None
    #: How much of the day has passed by its last row. Only the newest can be unfinished.
    passed: float = 1.0

    @property
    def by_time(self) -> bool:
        """Whether it is a day of the rows' times, and so may share its files with other days."""
        return self.timeline is not None and self.role == "data"

    @property
    def key(self) -> str:
        """What records know it by."""
        return self.name if self.by_time else self.digests[0]


def days_of(manifests: Manifests, config: DataConfig) -> list[Day]:
    """The days in the order of the data. A file of validation or test rows is one too."""
    manifest = manifests.preprocess
    grouped: dict[tuple[str, int], list[ParsedFile]] = {}
    for file in manifest.files:
        grouped.setdefault((file.role, file.day), []).append(file)
    if config.time:
        return _days_by_time(Window.of(manifests, config).timeline, grouped.values(), config)
    blocks: dict[str, list[int]] = {}
    end = 0
    for shard in manifest.shards:
        start, end = end, end - (-shard.rows // BLOCK_ROWS)
        blocks.setdefault(shard.digest, []).extend(range(start, end))
    days = []
    for files in grouped.values():
        own = [block for file in files for block in blocks[file.digest]]
        picks = np.unique(np.linspace(0, len(own) - 1, SAMPLE_BLOCKS).round().astype(int))
        days.append(replace(_day(files, files), sample=tuple(own[n] for n in picks)))
    # Where days lie below regions, or side by side in a folder, their path is the whole table's.
    paths = Counter(day.path for day in days)
    return [replace(d, name=d.date) if d.date and paths[d.path] > 1 else d for d in days]


def _days_by_time(
    data: Timeline, groups: Iterable[list[ParsedFile]], config: DataConfig
) -> list[Day]:
    def of(rows: Timeline) -> Day:
        return replace(_day([*rows.files.values()], [*rows.days.values()]), timeline=rows)

    days = [replace(of(data.day(date)), name=date, date=date) for date in data.days]
    if len(days) > 1:
        # Against the day before, because logs may have office hours, or dates without a time.
        ends = (local_time(day.last, config.timezone) for day in [*data.days.values()][-2:])
        before, newest = (end.hour + 1 for end in ends)
        days[-1] = replace(days[-1], passed=min(newest / before, 1))
    held_out = (Timeline.of(data.shards, files) for files in groups if files[0].role != "data")
    seen = (rows.between(0, now_of(config)) for rows in held_out)
    return [*days, *(of(rows) for rows in seen if rows.rows)]


def _day(files: Sequence[ParsedFile], counts: Sequence[ParsedFile | DayRows]) -> Day:
    digests, outputs = zip(*((file.digest, file.output) for file in files), strict=True)
    rows, clicks = sum(each.rows for each in counts), sum(each.clicks for each in counts)
    path, first = os.path.commonpath([file.path for file in files]), files[0]
    return Day(path, os.path.basename(path), first.role, digests, outputs, rows, clicks, first.date)


def sample_of(shards: Shards, day: Day) -> Rows:
    """The rows that the day's profile describes."""
    if day.timeline is None:
        shards.prefetch(day.sample)
        batches = map(shards.read, day.sample)
        return Rows.concatenate([to_rows(b, shards.schema, np.arange(len(b))) for b in batches])
    # A block may hold few of the day's rows or none, so blocks are drawn until there are enough.
    blocks = day.timeline.blocks()
    blocks, parts, rows = blocks[permutation(len(blocks), "profile")], [], 0
    for start in range(0, len(blocks), SAMPLE_BLOCKS):
        shards.prefetch(some := blocks[start : start + SAMPLE_BLOCKS])
        for block in some:
            picks = np.flatnonzero(shards.inside(day.timeline.rule, block))
            parts.append(to_rows(shards.read(block), shards.schema, picks))
            rows += len(picks)
        if rows >= SAMPLE_BLOCKS * BLOCK_ROWS // 2 or (rows and len(parts) >= _MOST_BLOCKS):
            break
    return Rows.concatenate(parts)


def profile_of(store: Store, shards: Shards, day: Day) -> Profile:
    """The day's profile, which the store keeps for as long as its rows stay the same."""

    def build(folder: str) -> dict[str, Any]:
        rows = sample_of(shards, day)
        profile = Profile(day.rows, day.clicks, len(rows), dict(_columns(shards.schema, rows)))
        return {"profile": asdict(profile)}

    # A parse output holds whole multi-hot lists. The schema says how many of their ids count.
    span = day.timeline.span if day.timeline else ()
    key = fingerprint([VERSION, day.outputs, shards.schema.to_json(), *span])
    return from_record(Profile, store.produce("profile", key, build).manifest["profile"])


def baseline_profile(profiles: Sequence[Profile]) -> Profile:
    """Several days as one: the median day's rows, and the mean of everything else."""
    columns = {}
    for name in dict.fromkeys(name for profile in profiles for name in profile.columns):
        # A column may have been added in these days. Those before it say nothing about it.
        days = [profile for profile in profiles if name in profile.columns]
        days = [day for day in days if day.columns[name].missing < 1] or days
        each, weights = [day.columns[name] for day in days], np.array([d.sampled for d in days])
        present = weights * [1 - column.missing for column in each]
        shares: Counter[int] = Counter()
        for column, weight in zip(each, present / max(present.sum(), 1), strict=True):
            shares.update({value: share * weight for value, share in column.shares.items()})
        missing = float(1 - present.sum() / weights.sum())
        constant = any(column.constant for column in each)
        columns[name] = ColumnProfile(each[0].is_number, missing, dict(shares), constant)
    rows = int(np.median([profile.rows for profile in profiles]))
    rate = sum(p.clicks for p in profiles) / sum(p.rows for p in profiles)
    return Profile(rows, round(rate * rows), sum(p.sampled for p in profiles), columns)


def median_of(column: ColumnProfile) -> float | None:
    """A dense feature's median, to within its bin."""
    seen = 0.0
    for key, share in sorted(column.shares.items()):
        if (seen := seen + share) >= 0.5:
            return float(np.sign(key) * 2 ** ((abs(key) - _BIN_OFFSET) / _BINS_PER_OCTAVE))
    return None


def _columns(schema: Schema, rows: Rows) -> Iterator[tuple[str, ColumnProfile]]:
    for name, values in zip(schema.dense, rows.dense.T, strict=True):
        present = values[~np.isnan(values)].astype(np.float64)
        # Bins that depend on no data, so that any two profiles can be compared.
        octaves = np.log2(np.abs(present), where=present != 0, out=np.zeros_like(present))
        bins = np.sign(present) * (np.round(octaves * _BINS_PER_OCTAVE) + _BIN_OFFSET)
        missing = 1 - len(present) / len(values)
        yield name, ColumnProfile(True, missing, _shares(bins, None), _is_constant(present))
    start = 0
    for name, width in schema.slots.items():
        slots, start = rows.ids[:, start : start + width], start + width
        if name in schema.calendar:  # It follows from the time, and differs from day to day.
            continue
        present, missing = slots[slots >= 0], float(np.mean(slots[:, 0] < 0))
        shares = _shares(present, _FREQUENT_IDS)
        yield name, ColumnProfile(False, missing, shares, _is_constant(present))


def _shares(values: np.ndarray, most: int | None) -> dict[int, float]:
    keys, counts = np.unique(values, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    # An id that a sample holds once or twice is not frequent, whatever its rank.
    kept = order if most is None else order[counts[order] >= 3]
    return {int(keys[i]): round(float(counts[i] / len(values)), 6) for i in kept}


def _is_constant(values: np.ndarray) -> bool:
    return bool(len(values) and (values == values[0]).all())

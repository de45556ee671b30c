"""A day's profile: exact counts, and each column's distribution in a bounded sample."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import ParsedFile, PreprocessManifest, from_record
from clickmill.core.schema import Rows, Schema
from clickmill.dataset.shards import BLOCK_ROWS, Shards, to_rows
from clickmill.storage.store import Store

VERSION = 1
SAMPLE_BLOCKS = 16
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
    """A file, or the files of one partition."""

    path: str
    role: str
    digests: tuple[str, ...]
    #: The ids of its files' parse outputs. Unlike digests, they change with the parse settings.
    outputs: tuple[str, ...]
    rows: int
    clicks: int
    #: Evenly spaced blocks of its shards.
    sample: tuple[int, ...]

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def days_of(manifest: PreprocessManifest) -> list[Day]:
    """The days in the order of the data. A file of validation or test rows is one too."""
    blocks: dict[str, list[int]] = {}
    end = 0
    for shard in manifest.shards:
        start, end = end, end - (-shard.rows // BLOCK_ROWS)
        blocks.setdefault(shard.digest, []).extend(range(start, end))
    grouped: dict[tuple[str, int], list[ParsedFile]] = {}
    for file in manifest.files:
        grouped.setdefault((file.role, file.day), []).append(file)
    days = []
    for (role, _), files in grouped.items():
        own = [block for file in files for block in blocks[file.digest]]
        picks = np.unique(np.linspace(0, len(own) - 1, SAMPLE_BLOCKS).round().astype(int))
        digests, outputs = zip(*((file.digest, file.output) for file in files), strict=True)
        rows, clicks = sum(file.rows for file in files), sum(file.clicks for file in files)
        path, sample = os.path.commonpath([f.path for f in files]), tuple(own[n] for n in picks)
        days.append(Day(path, role, digests, outputs, rows, clicks, sample))
    return days


def sample_of(shards: Shards, day: Day) -> Rows:
    """The rows that the day's profile describes."""
    shards.prefetch(day.sample)
    batches = map(shards.read, day.sample)
    return Rows.concatenate([to_rows(b, shards.schema, np.arange(len(b))) for b in batches])


def profile_of(store: Store, shards: Shards, day: Day) -> Profile:
    """The day's profile, which the store keeps for as long as its rows stay the same."""

    def build(folder: str) -> dict[str, Any]:
        rows = sample_of(shards, day)
        profile = Profile(day.rows, day.clicks, len(rows), dict(_columns(shards.schema, rows)))
        return {"profile": asdict(profile)}

    # A parse output holds whole multi-hot lists. The schema says how many of their ids count.
    key = fingerprint([VERSION, day.outputs, shards.schema.to_json()])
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

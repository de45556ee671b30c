"""A day's profile: exact counts, and each column's distribution in a bounded sample."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from clickmill.core.hashing import fingerprint
from clickmill.core.schema import Rows, Schema
from clickmill.dataset.shards import BLOCK_ROWS, Shards, to_rows
from clickmill.storage.store import Store, read_manifest

VERSION = 1
SAMPLE_BLOCKS = 16
_FREQUENT_IDS = 128
_BINS_PER_OCTAVE = 4
#: Moves the bins of all positive float32 values above 0, and those of negative ones below.
_BIN_OFFSET = 1000


@dataclass(frozen=True)
class ColumnProfile:
    is_number: bool
    missing: float
    #: Shares of the values that are present: by bin for a number, and of the frequent ids.
    shares: dict[int, float]
    #: Whether all values that are present are the same.
    constant: bool


@dataclass(frozen=True)
class Profile:
    rows: int
    clicks: int
    sampled: int
    columns: dict[str, ColumnProfile]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Self:
        columns = {
            name: ColumnProfile(
                **column | {"shares": {int(k): v for k, v in column["shares"].items()}}
            )
            for name, column in record["columns"].items()
        }
        return cls(record["rows"], record["clicks"], record["sampled"], columns)


@dataclass(frozen=True)
class Day:
    """A file, or the files of one partition."""

    path: str
    role: str
    digests: tuple[str, ...]
    rows: int
    clicks: int
    #: Evenly spaced blocks of its shards.
    sample: tuple[int, ...]

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


def days_of(preprocess: str) -> list[Day]:
    manifest = read_manifest(preprocess)
    blocks: dict[str, list[range]] = {}
    end = 0
    for shard in manifest["shards"]:
        start, end = end, end - (-shard["rows"] // BLOCK_ROWS)
        blocks.setdefault(shard["digest"], []).append(range(start, end))
    grouped: dict[tuple[str, int], list[dict[str, Any]]] = {}
    for number, file in enumerate(manifest["files"]):
        if file["rows"]:
            grouped.setdefault((file.get("role", "data"), file.get("day", number)), []).append(file)
    days = []
    for (role, _), files in grouped.items():
        own = [block for file in files for span in blocks[file["digest"]] for block in span]
        picks = np.unique(np.linspace(0, len(own) - 1, SAMPLE_BLOCKS).round().astype(int))
        path = os.path.commonpath([file["path"] for file in files])
        rows, clicks = (sum(file[key] for file in files) for key in ("rows", "clicks"))
        digests = tuple(file["digest"] for file in files)
        days.append(Day(path, role, digests, rows, clicks, tuple(own[pick] for pick in picks)))
    return days


def sample_of(shards: Shards, day: Day) -> Rows:
    shards.prefetch(day.sample)
    batches = map(shards.read, day.sample)
    return Rows.concatenate([to_rows(b, shards.schema, np.arange(b.num_rows)) for b in batches])


def profile_of(store: Store, shards: Shards, day: Day) -> Profile:
    def build(folder: str) -> dict[str, Any]:
        rows = sample_of(shards, day)
        profile = Profile(day.rows, day.clicks, len(rows), dict(_columns(shards.schema, rows)))
        return {"profile": profile.to_json()}

    key = fingerprint([VERSION, day.digests, day.rows, day.clicks, shards.schema.to_json()])
    return Profile.from_json(store.produce("profile", key, build).manifest["profile"])


def baseline_profile(profiles: Sequence[Profile]) -> Profile:
    """Several days as one: the median day's rows, and the mean of everything else."""
    weights = np.array([profile.sampled for profile in profiles], float)
    columns = {}
    for name, first in profiles[0].columns.items():
        each = [profile.columns[name] for profile in profiles]
        present = weights * [1 - column.missing for column in each]
        shares: Counter[int] = Counter()
        for column, weight in zip(each, present / max(present.sum(), 1), strict=True):
            shares.update({value: share * weight for value, share in column.shares.items()})
        missing = float(1 - present.sum() / weights.sum())
        constant = any(column.constant for column in each)
        columns[name] = ColumnProfile(first.is_number, missing, dict(shares), constant)
    rows = int(np.median([profile.rows for profile in profiles]))
    rate = sum(p.clicks for p in profiles) / sum(p.rows for p in profiles)
    return Profile(rows, round(rate * rows), int(weights.sum()), columns)


def median_of(column: ColumnProfile) -> float | None:
    """A number's median, to within its bin."""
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
        yield (
            name,
            ColumnProfile(False, missing, _shares(present, _FREQUENT_IDS), _is_constant(present)),
        )


def _shares(values: np.ndarray, most: int | None) -> dict[int, float]:
    keys, counts = np.unique(values, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    # An id that a sample holds once or twice is not frequent, whatever its rank.
    kept = order if most is None else order[counts[order] >= 3]
    return {int(keys[i]): round(float(counts[i] / len(values)), 6) for i in kept}


def _is_constant(values: np.ndarray) -> bool:
    return bool(len(values) and (values == values[0]).all())

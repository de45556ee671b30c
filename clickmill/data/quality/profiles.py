"""A day's profile: exact counts of its labels, and each column's distribution in a sample."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

import numpy as np

from clickmill.core.hashing import fingerprint
from clickmill.data.quality.checked_days import CheckedDay, label_counts, samples_of
from clickmill.data.quality.strength import FEWEST_OF_A_CLASS, feature_values, strength_of
from clickmill.data.shards.blocks import Shards
from clickmill.formats.manifests import from_record
from clickmill.labels.binary import label_value
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from clickmill.scorer.feature_layout import is_missing
from clickmill.storage.store import Store

VERSION = 2
_STRENGTH_ROWS = 2**15
_LABEL_VALUES = 64
_FREQUENT_IDS = 128
#: So many of a vector's values stand for all of them.
_VECTOR_SLOTS = 16
_BINS_PER_OCTAVE = 4
#: Moves the bins of all positive float32 values above 0, and those of negative ones below.
_BIN_OFFSET = 1000


@dataclass(frozen=True)
class ColumnProfile:
    """A feature's distribution in a day's sample."""

    #: Whether the feature is dense. Stored profiles have this name for it.
    is_number: bool
    missing: float
    #: Shares of the values that are present: by bin if dense, or else of the frequent ids.
    shares: dict[int, float]
    #: Whether all values that are present are the same.
    constant: bool


@dataclass(frozen=True)
class LabelProfile:
    """A label's counts on one day, and how well each feature predicts it."""

    #: By hour, the rows in which the label is known, and those in which it is 1.
    known: list[int]
    ones: list[int]
    #: The AUC that each feature has alone, and the sample's rows of the rarer class.
    strengths: dict[str, float]
    rarer_rows: int

    @property
    def rate(self) -> float:
        return sum(self.ones) / max(sum(self.known), 1)


@dataclass(frozen=True)
class Profile:
    """The statistics of a day, or of a baseline of several days."""

    rows: int
    clicks: int
    sampled: int
    columns: dict[str, ColumnProfile]
    #: The main label comes first. A baseline has none.
    labels: dict[str, LabelProfile] = field(default_factory=dict)
    #: With ``data.positive``: the shares of the main label's commonest values.
    values: dict[str, float] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """A hash of its counts and columns, which identifies it in stored records."""
        columns = {name: vars(column) for name, column in self.columns.items()}
        counts = {"rows": self.rows, "clicks": self.clicks, "sampled": self.sampled}
        return fingerprint(counts | {"columns": columns})

    def without(self, names: Container[str]) -> "Profile":
        """The profile without the distributions of these columns."""
        return replace(self, columns={n: c for n, c in self.columns.items() if n not in names})


Profiles = Sequence[Profile]


def profiles_of(
    store: Store, shards: Shards, days: Sequence[CheckedDay], decimal: str
) -> dict[CheckedDay, Profile]:
    """The days' profiles. The store keeps each for as long as its rows stay the same.

    Histories and click rates are left out. They start empty and grow, and what they are computed
    from is checked.
    """
    shards = replace(shards, schema=shards.schema.with_past(None))
    added = shards_added(shards) if shards.schema.joined else {}

    def key(day: CheckedDay) -> str:
        # Unlike its digest, a file's parse output changes with the parse settings.
        outputs = [file.output + file.kept for file in day.source.files.values()]
        outputs += (path for digest in day.source.files for path in added.get(digest, ()))
        # A parse output holds whole multi-hot lists. The schema says how many of their ids count.
        return fingerprint([VERSION, outputs, shards.schema.to_json(), *day.source.span])

    def keep(day: CheckedDay, profile: Profile) -> Profile:
        store.produce("profile", key(day), lambda folder: {"profile": asdict(profile)})
        return profile

    stored = ((day, store.find("profile", key(day))) for day in days)
    found = {day: from_record(Profile, kept.manifest["profile"]) for day, kept in stored if kept}
    lacking = [day for day in days if day not in found]
    counts = label_counts(shards, lacking)
    for day, sample in samples_of(shards, lacking):
        found[day] = keep(day, _profile(shards.schema, day, sample, counts[day], decimal))
    return {day: found[day] for day in days}


def shards_added(shards: Shards) -> dict[str, list[str]]:
    """By file, the paths of its added shards, which name the outputs that hold them."""
    found: dict[str, list[str]] = {}
    for shard in shards.shard_of[shards.index_in_shard == 0]:
        found.setdefault(shard.digest, []).extend(shard.added)
    return found


def baseline_profile(profiles: Profiles) -> Profile:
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


def _profile(
    schema: Schema, day: CheckedDay, rows: Rows, counts: np.ndarray, decimal: str
) -> Profile:
    some, labels = rows[:: -(-len(rows) // _STRENGTH_ROWS)], {}
    for place, (name, values) in enumerate(some.by_label(schema).items()):
        known, ones = counts[place].tolist()
        rarer = int(min(np.count_nonzero(values == 0), np.count_nonzero(values == 1)))
        strengths: dict[str, float] = {}
        for feature, own in feature_values(schema, some) if rarer >= FEWEST_OF_A_CLASS else ():
            strength = round(strength_of(values[values >= 0], own[values >= 0]), 4)
            strengths[feature] = max(strength, strengths.get(feature, 0.5))
        labels[name] = LabelProfile(known, ones, strengths, rarer)
    written: Counter[str] = Counter()
    for text, count in Counter(rows.extras.get(schema.columns[0].stored_text, ())).items():
        value = label_value(text, decimal)
        written[value if isinstance(value, str) else f"{value:g}"] += count
    shares = {value: count / len(rows) for value, count in written.most_common(_LABEL_VALUES)}
    columns = dict(_columns(schema, rows))
    return Profile(day.rows, day.source.clicks, len(rows), columns, labels, shares)


def _columns(schema: Schema, rows: Rows) -> Iterator[tuple[str, ColumnProfile]]:
    for name, feature in schema.layout.by_name.items():
        if name in schema.calendar:  # It follows from the time, and differs from day to day.
            continue
        step = -(-feature.slots // _VECTOR_SLOTS) if feature.kind.layer else 1
        absent = is_missing(slots := rows.of(feature)[:, ::step])
        present, missing = slots[~absent], float(absent[:, 0].mean())
        if numeric := feature.kind.tensor == "dense":
            # A stored ``Profile.digest`` covers this float, so its rounding must stay the same.
            missing = 1 - int(np.count_nonzero(~absent[:, 0])) / len(slots)
            # Bins that depend on no data, so that any two profiles can be compared.
            present = present.astype(np.float64)
            octaves = np.log2(np.abs(present), where=present != 0, out=np.zeros_like(present))
            bins = np.sign(present) * (np.round(octaves * _BINS_PER_OCTAVE) + _BIN_OFFSET)
        shares = _shares(bins, None) if numeric else _shares(present, _FREQUENT_IDS)
        constant = bool(len(present) and (present == present[0]).all())
        yield name, ColumnProfile(numeric, missing, shares, constant)


def _shares(values: np.ndarray, most: int | None) -> dict[int, float]:
    keys, counts = np.unique(values, return_counts=True)
    order = np.argsort(-counts, kind="stable")[:most]
    # An id that a sample holds once or twice is not frequent, whatever its rank.
    kept = order if most is None else order[counts[order] >= 3]
    return {int(keys[i]): round(float(counts[i] / len(values)), 6) for i in kept}

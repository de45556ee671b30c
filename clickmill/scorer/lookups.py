"""An export's lookup tables: side rows and histories by key, for callers who send only the keys."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from .feature_layout import FeatureLayout
from .integrity import verify_export
from .kinds import sparse

#: The key in ``inputs.json``, and the folder of the tables' files.
LOOKUPS = "lookups"
#: Some of a batch's rows: their indices, or ``ALL_ROWS``.
Picks = np.ndarray | slice
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class LookupEntry:
    """What ``inputs.json`` says of one lookup table."""

    name: str
    folder: str
    keys: Sequence[str]
    rows: int
    #: The columns in its files ``dense.npy`` and ``ids.npy``, and its lists of ids.
    dense: Sequence[str]
    ids: Sequence[str]
    lists: Sequence[str]
    #: The features that callers should send, because training saw them up to each event.
    fresh: Sequence[str]
    #: If it goes by time: it holds what had happened before this time, in microseconds.
    until: int | None

    @classmethod
    def all_of(cls, inputs: Mapping[str, Any]) -> list[Self]:
        """An export's tables, in the order in which they apply."""
        return [cls(**entry) for entry in inputs.get(LOOKUPS, {}).get("tables", ())]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return (*dict.fromkeys([*self.dense, *self.ids, *self.lists]),)

    @property
    def files(self) -> dict[str, str]:
        """Each array's path in the export."""
        lists = (f"{part}_{n}" for n in range(len(self.lists)) for part in ("starts", "items"))
        names = ["keys", *(name for name in ("dense", "ids") if getattr(self, name)), *lists]
        return {name: f"{self.folder}/{name}.npy" for name in names}


@dataclass(frozen=True)
class GivenRows:
    """A caller's rows as a model's arrays, with gaps where the lookup tables give the values."""

    dense: np.ndarray
    ids: np.ndarray
    #: The ids of each key that is no sparse feature.
    keys: dict[str, np.ndarray] = field(default_factory=dict)
    #: By column, the rows that take the stored value.
    gaps: Mapping[str, Picks] = field(default_factory=dict)
    #: The columns that have one value in all rows.
    shared: Collection[str] = ()


@dataclass
class LookupCounts:
    """The rows that took stored values."""

    #: By table: the rows that were looked up, and those of them whose key it lacks.
    rows: dict[str, int] = field(default_factory=dict)
    misses: dict[str, int] = field(default_factory=dict)
    #: By fresh feature, the rows that did not send it.
    fallbacks: dict[str, int] = field(default_factory=dict)

    def merge(self, other: "LookupCounts") -> None:
        for own, more in zip(vars(self).values(), vars(other).values(), strict=True):
            own |= {name: own.get(name, 0) + count for name, count in more.items()}

    def fallback_warning(self) -> str | None:
        if not self.fallbacks:
            return None
        return (
            f"Rows without {', '.join(self.fallbacks)} got the stored values, which lack the "
            "events since the model was made. It learnt from fresh ones, so send them, and a "
            "history newest first."
        )


class KeyNeeds:
    """Which keys a caller must send, given the stored columns that the caller leaves out."""

    def __init__(self, inputs: Mapping[str, Any], layout: FeatureLayout) -> None:
        self.tables, self._features = LookupEntry.all_of(inputs), layout.by_name
        self.stored = dict.fromkeys(name for table in self.tables for name in table.columns)
        self.keys = dict.fromkeys(key for table in self.tables for key in table.keys)
        #: The keys whose ids have no slot in ``ids``.
        self.apart = [key for key in self.keys if _slot(layout, key) is None]
        #: The log's other columns, which are no misspellings however like a stored one they look.
        self.log_columns = {*inputs.get(LOOKUPS, {}).get("log_columns", ())}

    def of(self, left_out: Collection[str]) -> tuple[list[str], dict[str, list[str]]]:
        """The columns to look up, and each key with the features that are found through it."""
        looked_up, keys = [], dict[str, list[str]]()
        for table in reversed(self.tables):
            features = []
            for name in table.columns:
                if name in left_out and (name in self._features or name in keys):
                    looked_up.append(name)
                    features += [name] if name in self._features else keys[name]
            for key in table.keys if features else ():
                keys[key] = [*features, *keys.get(key, ())]
        return looked_up, keys


def absent_key(key: str, features: Sequence[str]) -> str:
    """Why a key is needed, and what to do without it."""
    names = ", ".join(features[:6]) + (", …" if features[6:] else "")
    return f"The model looks up {names} by it. Add it, or give {'those' if features[1:] else names}"


def sortable(keys: Sequence[np.ndarray]) -> np.ndarray:
    """One value for each row of the keys' ids, which sorts as the ids do in turn."""
    if len(keys) == 1:
        return keys[0]
    return np.stack(keys, axis=1).astype(">i8").view(f"S{8 * len(keys)}")[:, 0]


class LookupTables:
    """An export's tables, mapped from their files, so that all its processes share the memory."""

    def __init__(self, folder: str, inputs: Mapping[str, Any], layout: FeatureLayout) -> None:
        self.entries = LookupEntry.all_of(inputs)
        self._tables = [_Table(folder, entry, layout) for entry in self.entries]

    def fill(self, given: GivenRows) -> LookupCounts:
        """Write the stored values into the rows' gaps."""
        counts, shared = LookupCounts(), {*given.shared}
        for table in self._tables if len(given.ids) else ():
            table.fill(given, shared, counts)
        return counts


class _Table:
    """One table. Its rows are sorted by key, and a last one is for every key that it lacks."""

    def __init__(self, folder: str, entry: LookupEntry, layout: FeatureLayout) -> None:
        verify_export(folder, entry.files.values())
        self._entry = entry
        self._arrays = {
            name: np.asarray(np.load(os.path.join(folder, path), mmap_mode="r"))
            for name, path in entry.files.items()
        }
        self._slots = {name: _slot(layout, name) for name in (*entry.keys, *entry.ids)}
        starts = np.cumsum([0, *(layout.by_name[name].slots for name in entry.dense)]).tolist()
        #: Each column's slots in the model's tensor, and in the table's own array.
        self._dense = [
            (name, layout.by_name[name].place, slice(*starts[at : at + 2]))
            for at, name in enumerate(entry.dense)
        ]
        self._lists = [
            (layout.by_name[name], self._arrays[f"starts_{at}"], self._arrays[f"items_{at}"])
            for at, name in enumerate(entry.lists)
        ]

    def fill(self, given: GivenRows, shared: set[str], counts: LookupCounts) -> None:
        """Fill this table's columns in. ``shared`` gains those that are alike in all rows."""
        entry, size = self._entry, len(given.ids)
        if not (gaps := {name: given.gaps[name] for name in entry.columns if name in given.gaps}):
            return
        is_whole = all(isinstance(picks, slice) for picks in gaps.values())
        keys = [self._ids_of(given, key) for key in entry.keys]
        if is_whole and (size == 1 or shared.issuperset(entry.keys)):
            row = self._find_one(sortable([ids[:1] for ids in keys])[0])
            self._copy_one(given, gaps, row)
            shared.update(gaps)
            rows, misses = size, size if row == entry.rows else 0
        else:
            found = self._find(sortable(keys))
            self._copy(given, gaps, found)
            used = found if is_whole else found[_union(gaps.values(), size)]
            rows, misses = len(used), int(np.count_nonzero(used == entry.rows))
        counts.rows[entry.name] = counts.rows.get(entry.name, 0) + rows
        counts.misses[entry.name] = counts.misses.get(entry.name, 0) + misses
        for name in entry.fresh:
            if name in gaps:
                counts.fallbacks[name] = len(keys[0][gaps[name]])

    def _find(self, wanted: np.ndarray) -> np.ndarray:
        """The table's row for each key."""
        known = self._arrays["keys"]
        rows = known[:-1].searchsorted(wanted)
        rows[known.take(rows) != wanted] = self._entry.rows
        return rows

    def _find_one(self, wanted: np.generic) -> int:
        known = self._arrays["keys"]
        row = int(known[:-1].searchsorted(wanted))
        return row if known[row] == wanted else self._entry.rows

    def _copy(self, given: GivenRows, gaps: Mapping[str, Picks], found: np.ndarray) -> None:
        """Copy the found rows' values into the gaps."""
        dense = self._arrays["dense"].take(found, axis=0) if self._dense else found
        for name, target, source in self._dense:
            if (picks := gaps.get(name)) is not None:
                given.dense[picks, target] = dense[picks, source]
        ids = self._arrays["ids"].take(found, axis=0) if self._entry.ids else found
        for place, name in enumerate(self._entry.ids):
            if (picks := gaps.get(name)) is not None:
                self._ids_of(given, name)[picks] = ids[picks, place]
        for feature, starts, items in self._lists:
            if (picks := gaps.get(feature.name)) is not None:
                rows = found[picks]
                places = starts.take(rows)[:, None] + np.arange(feature.slots)
                places[places >= starts[1:].take(rows)[:, None]] = -1  # The last item is -1.
                given.ids[picks, feature.place] = items.take(places)

    def _copy_one(self, given: GivenRows, names: Collection[str], row: int) -> None:
        """Copy one row's values into all rows, as a user's go to each candidate."""
        for name, target, source in self._dense:
            if name in names:
                given.dense[:, target] = self._arrays["dense"][row, source]
        for place, name in enumerate(self._entry.ids):
            if name in names:
                self._ids_of(given, name)[:] = self._arrays["ids"][row, place]
        for feature, starts, items in self._lists:
            if feature.name in names:
                own = items[starts[row] : starts[row + 1]]
                end = feature.first_slot + len(own)
                given.ids[:, feature.first_slot : end] = own
                given.ids[:, end : feature.place.stop] = -1

    def _ids_of(self, given: GivenRows, name: str) -> np.ndarray:
        slot = self._slots[name]
        return given.keys[name] if slot is None else given.ids[:, slot]


def _slot(layout: FeatureLayout, name: str) -> int | None:
    feature = layout.by_name.get(name)
    return feature.first_slot if feature and feature.kind is sparse.KIND else None


def _union(all_picks: Collection[Picks], size: int) -> np.ndarray:
    picked = np.zeros(size, bool)
    for picks in all_picks:
        picked[picks] = True
    return picked

"""Writing an export's lookup tables, already encoded, as ``scorer/lookups.py`` reads them."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.data.joins.lookup import Lookup
from clickmill.schema.columns import Schema
from clickmill.scorer.integrity import verify_export
from clickmill.scorer.kinds.kind import Feature
from clickmill.scorer.lookups import LOOKUPS, LookupEntry, sortable

#: Writes the tables into an export's folder, and returns their record for ``inputs.json``.
WriteLookups = Callable[[str], dict[str, Any] | None]
_SLOTS_AT_ONCE = 2**21


def write_lookups(lookups: Sequence[Lookup], schema: Schema, export: str) -> dict[str, Any] | None:
    """Write each lookup, sorted by key. Only the keys and their order are held in memory."""
    entries: list[LookupEntry] = []
    for number, lookup in enumerate(lookups):
        later_keys = {key for later in lookups[number + 1 :] for key in later.keys}
        table = _TableWriter(lookup, schema, later_keys)
        if table.dense or table.ids or table.lists:
            entries.append(table.write(export, f"{LOOKUPS}/{len(entries)}"))
    if not entries:
        return None
    conditions = (each.column for each in (schema.past.conditions if schema.past else ()))
    record = {
        "tables": [*map(asdict, entries)],
        "log_columns": sorted({*schema.names, *conditions} - {*schema.features}),
    }
    return record | ({"clock": schema.to_json()["clock"]} if schema.clock else {})


def copy_lookups(source: str, export: str) -> dict[str, Any] | None:
    """Copy the tables of another export of the same model."""
    entries = LookupEntry.all_of(verify_export(source, []))
    names = [name for entry in entries for name in entry.files.values()]
    inputs = verify_export(source, names)
    for name in names:
        os.makedirs(os.path.dirname(os.path.join(export, name)), exist_ok=True)
        shutil.copyfile(os.path.join(source, name), os.path.join(export, name))
    return inputs.get(LOOKUPS)


class _TableWriter:
    """Spills a lookup's encoded rows as they come, and then copies them in the keys' order."""

    def __init__(self, lookup: Lookup, schema: Schema, later_keys: set[str]) -> None:
        self._lookup, self._schema = lookup, schema
        features = [f for f in schema.layout.features if f.name in lookup.columns]
        self.dense = [f for f in features if f.kind.tensor == "dense"]
        self.lists = [f for f in features if f.kind.tensor == "ids" and f.kind.is_list]
        self.ids = [name for name in lookup.columns if name in {*schema.sparse, *later_keys}]
        slots = sum(feature.slots for feature in features) + len(self.ids)
        self._step = max(_SLOTS_AT_ONCE // max(slots, 1), 1)

    def write(self, export: str, folder: str) -> LookupEntry:
        lookup, past = self._lookup, self._schema.past
        os.makedirs(os.path.join(export, folder))
        fresh = past.fresh if past else ()
        with tempfile.TemporaryDirectory(dir=export) as scratch:
            spilled = self._spill(scratch)
            order = np.append(np.argsort(spilled["keys"][:-1]), len(spilled["keys"]) - 1)
            entry = LookupEntry(
                name=lookup.name,
                folder=folder,
                keys=[*lookup.keys],
                rows=len(order) - 1,
                dense=[feature.name for feature in self.dense],
                ids=self.ids,
                lists=[feature.name for feature in self.lists],
                fresh=[name for name in fresh if name in lookup.columns],
                until=lookup.until,
            )
            paths = {name: os.path.join(export, path) for name, path in entry.files.items()}
            parts = [order[at : at + self._step] for at in range(0, len(order), self._step)]
            for name in paths.keys() & {"keys", "dense", "ids"}:
                rows = spilled[name]
                _save(paths[name], rows.dtype, rows.shape, (rows[part] for part in parts))
            for n in range(len(self.lists)):
                lists = spilled[f"lengths_{n}"], spilled[f"items_{n}"]
                _save_lists(paths[f"starts_{n}"], paths[f"items_{n}"], *lists, parts)
        return entry

    def _spill(self, scratch: str) -> dict[str, np.ndarray]:
        """Every encoded row, and last the one for unknown keys, mapped from files."""
        missing = [np.full(1, -1)] * len(self._lookup.keys)
        last = self._encode(self._lookup.unmatched, missing)
        for number in range(len(self.lists)):  # An empty file cannot be mapped.
            last[f"items_{number}"] = np.append(last[f"items_{number}"], -1)
        with ExitStack() as stack:
            files = {n: stack.enter_context(open(os.path.join(scratch, n), "wb")) for n in last}
            for arrays in self._batches(last):
                for name, values in arrays.items():
                    files[name].write(np.ascontiguousarray(values).data)
        return {
            name: np.memmap(os.path.join(scratch, name), like.dtype, "r").reshape(
                -1, *like.shape[1:]
            )
            for name, like in last.items()
        }

    def _batches(self, last: dict[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
        for whole in self._lookup.batches():
            for start in range(0, len(whole), self._step):
                batch = whole[start : start + self._step]
                yield self._encode(batch, [self._ids(batch, key) for key in self._lookup.keys])
        yield last

    def _encode(self, batch: pa.RecordBatch, keys: list[np.ndarray]) -> dict[str, np.ndarray]:
        arrays = {"keys": sortable(keys)}
        if self.dense:
            arrays["dense"] = np.hstack([_floats(batch[f.name], f) for f in self.dense])
        if self.ids:
            arrays["ids"] = np.stack([self._ids(batch, name) for name in self.ids], axis=1)
        for number, feature in enumerate(self.lists):
            assert feature.kind.to_slots
            lists = batch[feature.name].cast(pa.list_(pa.int64()))
            slots = feature.kind.to_slots(lists.fill_null([]), feature)
            arrays[f"lengths_{number}"] = (slots >= 0).sum(axis=1, dtype=np.int16)
            arrays[f"items_{number}"] = slots[slots >= 0]
        return arrays

    def _ids(self, batch: pa.RecordBatch, name: str) -> np.ndarray:
        """A column's ids. A key that is also a dense feature has them under a name of its own."""
        apart = self._schema.key_column(name)
        column = batch[apart if apart in batch.schema.names else name]
        return column.cast(pa.int64()).fill_null(-1).to_numpy()


def _floats(column: pa.Array, feature: Feature) -> np.ndarray:
    if feature.kind.to_slots:
        return feature.kind.to_slots(column, feature).astype(np.float32, copy=False)
    return column.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)[:, None]


def _save_lists(
    starts_path: str,
    items_path: str,
    lengths: np.ndarray,
    items: np.ndarray,
    parts: Sequence[np.ndarray],
) -> None:
    """Write lists in the order of ``parts``: where each starts, and all items with a last -1."""
    spilled_ends = np.cumsum(lengths, dtype=np.int64)

    def starts() -> Iterator[np.ndarray]:
        yield (ends := np.zeros(1, np.int64))
        for part in parts:
            yield (ends := ends[-1] + np.cumsum(lengths[part], dtype=np.int64))

    def in_order() -> Iterator[np.ndarray]:
        for part in parts:
            shifts = np.repeat(spilled_ends[part] - np.cumsum(lengths[part]), lengths[part])
            yield items[shifts + np.arange(len(shifts))]
        yield items[-1:]

    _save(starts_path, items.dtype, (len(lengths) + 1,), starts())
    _save(items_path, items.dtype, items.shape, in_order())


def _save(path: str, dtype: np.dtype, shape: tuple[int, ...], parts: Iterable[np.ndarray]) -> None:
    """Write a NumPy file from consecutive parts of its array."""
    with open(path, "wb") as file:
        header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        for part in parts:
            file.write(np.ascontiguousarray(part).data)

"""Finding repeated rows: between files, within a file given event times, and across the splits.

To compare files, each day gets a bottom-k sketch: for each class of the label, the rows with the
smallest hashes. A row and its copy have one hash, so both are in their sketches or neither is.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np

from clickmill.core.findings import Finding
from clickmill.core.hashing import fingerprint, permutation, scramble
from clickmill.core.workers import executor
from clickmill.data.quality.profiles import shards_added
from clickmill.data.shards.blocks import BLOCK_ROWS, Shards, copy_rows, to_rows
from clickmill.data.shards.learnt import as_logged, joined_columns
from clickmill.data.shards.row_sets import RowSet, Selection, evenly_spaced
from clickmill.formats.manifests import ParsedFile
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests, Store

#: Raise this when the same rows would give another sketch.
_VERSION = 1
_SKETCH_ROWS = 1024
_BLOCKS_AT_ONCE = 64
#: Hashes lie below this, so that any reader of JSON holds them exactly.
_HASHES = 2**53
_FEWEST_COPIES = 10
#: Times are fine if a sketch has this share of distinct ones, and more than a few days' hours.
_DISTINCT_TIMES, _FEWEST_TIMES = 0.25, 100
#: Real logs hold a few rows twice.
_LEAST_REPEATED_SHARE = 0.02
#: Copies have the same label. Rows that are alike by chance often have another.
_LEAST_AGREEMENT = 0.85
_PROBES_PER_BLOCK = 128
_FEWEST_REPEATS = 20
_MOSTLY_DISTINCT = 0.9


@dataclass(frozen=True)
class SketchedFile:
    """A file's part of its day's sketch. Each list has non-clicks first, and then clicks."""

    path: str
    digest: str
    rows: list[int]
    hashes: list[list[int]]
    #: The share of all hashes that the sketch covers.
    covered: list[float]
    #: Whether the rows have times so fine that no two are alike by chance.
    is_timed: bool = False


def _row_hashes(rows: Rows) -> np.ndarray:
    """A 64-bit hash of each row's features."""
    return _hashes(_values(rows))


def _values(rows: Rows) -> np.ndarray:
    return np.hstack([rows.dense.view(np.int32), rows.ids]).view(np.uint64)


def _hashes(values: np.ndarray) -> np.ndarray:
    """Hash each row of a matrix, which is overwritten."""
    # Small values are spread over all bits first, so that differences do not cancel in the sum.
    values *= scramble(np.arange(values.shape[1]), "columns") | np.uint64(1)
    values ^= values >> np.uint64(32)
    return values.sum(axis=1)


def sketches_of(store: Store, shards: Shards, files: Sequence[ParsedFile]) -> list[SketchedFile]:
    """The files' sketches. The store keeps each day's for as long as its files stay the same."""
    added = shards_added(shards) if shards.schema.label in joined_columns(shards.schema) else {}
    shards, found = replace(shards, schema=as_logged(shards.schema)), []
    for _, group in groupby(files, key=lambda file: file.day):
        own = [*group]
        outputs = [file.output + file.kept for file in own]
        outputs += (path for file in own for path in added.get(file.digest, ()))
        key = fingerprint([_VERSION, outputs, shards.schema.to_json()])
        build = partial(_sketch, shards, [shards.blocks_by_file[file.digest] for file in own])
        sketch = store.produce("sketch", key, build).manifest
        covered, is_timed = sketch["covered"], sketch["is_timed"]
        for file, hashes in zip(own, sketch["hashes"], strict=True):
            rows = [file.rows - file.clicks, file.clicks]
            found.append(SketchedFile(file.path, file.digest, rows, hashes, covered, is_timed))
    return found


def find_repeats(files: Sequence[SketchedFile], learnt: Sequence[SketchedFile]) -> list[Finding]:
    """A stop if one of the files repeats another, or one that a warm start has ``learnt``."""
    every = [*learnt, *files]
    pairs = [(a, b, rows) for a, b, rows in _copies(every) if b >= len(learnt)]
    if not pairs:
        return []
    first, second, rows = max(pairs, key=lambda pair: (pair[1], pair[0] != pair[1], pair[2]))
    source = "the same file" if first == second else every[first].path
    evidence = f"About {rows:,} rows of {every[second].path} repeat rows of {source}"
    remedy = "Give each row once: export the file again, or leave one out with data.exclude."
    if first < len(learnt):
        evidence += ", which the champion has learnt"
        remedy = "Give each row once, or run once without train.warm_start."
    others = len({pair[1] for pair in pairs}) - 1
    more = f" {others:,} more file(s) repeat others." if others else ""
    evidence += f", and would be learnt twice.{more}"
    return [Finding("repeated rows", "stop", evidence, remedy)]


def _sketch(shards: Shards, blocks: list[list[int]], folder: str) -> dict[str, Any]:
    """The sketch of a day, given the blocks of each of its files."""
    parts = shards.parts(np.concatenate(blocks), _BLOCKS_AT_ONCE)
    owners = np.repeat(np.arange(len(blocks)), [*map(len, blocks)])
    owners_by_part = np.split(owners, range(_BLOCKS_AT_ONCE, len(owners), _BLOCKS_AT_ONCE))
    kept = np.empty((0, 4), np.int64)
    with executor() as pool:
        for found in pool.map(_of_blocks, parts, owners_by_part):
            kept = _smallest(np.concatenate([kept, found]))
    hashes: list[list[list[int]]] = [[[], []] for _ in blocks]
    for value, label, file, _ in kept.tolist():
        hashes[file][label].append(value)
    classes = (kept[kept[:, 1] == label, 0] for label in (0, 1))
    covered = [(int(own.max()) + 1) / _HASHES if len(own) == _SKETCH_ROWS else 1 for own in classes]
    is_timed = len(np.unique(kept[:, 3])) > max(_DISTINCT_TIMES * len(kept), _FEWEST_TIMES)
    return {"hashes": hashes, "covered": covered, "is_timed": is_timed}


def _of_blocks(shards: Shards, owners: np.ndarray) -> np.ndarray:
    """[rows, 4]: the smallest hashes, each with its label, its file and its time."""
    parts = []
    for block, owner in zip(shards.walk(range(len(shards))), owners, strict=True):
        rows = Rows.blank(shards.schema, shards.block_rows[block])
        copy_rows(shards.read(block), shards.schema, each := np.arange(len(rows)), rows, each)
        times = shards.times(block)
        hashes = _row_hashes(rows) + scramble(times, "times")
        hashes = (scramble(hashes, "sketch") % np.uint64(_HASHES)).astype(np.int64)
        parts.append(np.stack([hashes, rows.labels, np.full(len(rows), owner), times], axis=1))
    return _smallest(np.concatenate(parts))


def _smallest(entries: np.ndarray) -> np.ndarray:
    kept = []
    for own in (entries[entries[:, 1] == label] for label in (0, 1)):
        if len(own) > _SKETCH_ROWS:
            own = own[np.argpartition(own[:, 0], _SKETCH_ROWS - 1)[:_SKETCH_ROWS]]
        kept.append(own)
    return np.concatenate(kept)


def _copies(files: Sequence[SketchedFile]) -> Iterator[tuple[int, int, int]]:
    """The indices of each pair of files that share rows, with an estimate of how many."""
    parts = [(own, n, label) for n, f in enumerate(files) for label, own in enumerate(f.hashes)]
    sizes = [len(own) for own, _, _ in parts]
    hashes = np.fromiter((value for own, _, _ in parts for value in own), np.int64)
    order = np.argsort(hashes, kind="stable")
    places = np.repeat([place for _, *place in parts], sizes, axis=0)[order]
    matches = np.flatnonzero(np.diff(hashes[order]) == 0)
    # By the first file and its row's label, then by the second and its row's.
    counts = Counter(map(tuple, np.hstack([places[matches], places[matches + 1]]).tolist()))
    rare = int(2 * sum(file.rows[1] for file in files) <= sum(sum(file.rows) for file in files))

    def estimate(a: int, label_a: int, b: int, label_b: int) -> float:
        covered = min(files[a].covered[label_a], files[b].covered[label_b])
        return counts[a, label_a, b, label_b] / covered

    for (a, label_a, b, label_b), count in [*counts.items()]:
        is_timed = files[a].is_timed and files[b].is_timed
        if count < _FEWEST_COPIES or not label_a == label_b == rare or (a == b and not is_timed):
            continue
        agree, common = estimate(a, rare, b, rare), estimate(a, 1 - rare, b, 1 - rare)
        # Another export, with later clicks, disagrees in one direction only.
        directions = estimate(a, rare, b, 1 - rare), estimate(a, 1 - rare, b, rare)
        disagree = max(directions) if a == b else min(directions)
        # Where features have few values, a row has matches in its own file as often as in another.
        alike = max(estimate(n, rare, n, rare) / files[n].rows[rare] for n in (a, b))
        share = agree / min(files[n].rows[rare] for n in (a, b))
        shares = agree / files[a].rows[rare], common / max(files[a].rows[1 - rare], 1)
        if (
            share > _LEAST_REPEATED_SHARE + (0 if is_timed else 4 * alike)
            and agree >= _LEAST_AGREEMENT * (agree + disagree)
            and 2 * shares[0] >= shares[1]
        ):
            rows = min(agree + common, *(sum(files[n].rows) for n in (a, b)))
            yield a, b, int(float(f"{rows:.2g}"))


def repeated_share(manifests: Manifests) -> float:
    """Estimate the share of held-out rows that are copies of training rows. 0 if few are.

    A few rows from each of many training blocks, the probes, are looked up in whole held-out
    blocks. That finds a copied range as surely as scattered copies, at a cost that grows with the
    square root of the rows, up to a limit. Probes have the rarer label, because a row whose
    features match only by chance seldom has that label too.
    """
    features, val = manifests.features, RowSet.of(manifests, "val")
    root = math.isqrt(len(val.shards))
    clicks, others = features.window.clicks, features.window.rows - features.window.clicks
    rare = int(clicks <= others)
    # Not the training split, which lacks the rows that a warm start has learnt before.
    learnt = Selection(features.trained_on)
    probed = _probes(val.shards, learnt, rare, min(max(8 * root, 512), 4096))
    if not len(probes := np.sort(_row_hashes(probed))):
        return 0.0

    matches, agree, held_out = [], [], []
    for split in (val, RowSet.of(manifests, "test")):
        for rows in _whole_blocks(split, min(max(root, 16), 1024)).batches(4 * BLOCK_ROWS):
            hashes = _row_hashes(rows)
            matched = probes[np.searchsorted(probes, hashes) % len(probes)] == hashes
            matches.append(hashes[matched])
            agree.append(rows.labels[matched] == rare)
            held_out.append(hashes[rows.labels == rare])
    distinct, group = np.unique(np.concatenate(matches), return_inverse=True)
    copies = np.count_nonzero(np.bincount(group, ~np.concatenate(agree)) == 0)
    if copies < max(_FEWEST_REPEATS, _LEAST_AGREEMENT * len(distinct)):
        return 0.0
    theirs = np.concatenate(held_out)
    # Where a few popular items get most clicks, rows are alike by chance and in their label too.
    if copies < 2 * len(np.intersect1d(_recombined(probed), theirs)):
        return 0.0
    share = copies / len(theirs) * max(min(clicks, others) / len(probes), 1)
    return min(share, 1.0) if share >= _LEAST_REPEATED_SHARE else 0.0


def _probes(shards: Shards, learnt: Selection, label: int, most_blocks: int) -> Rows:
    """Some learnt rows with this label, from all over the shards."""
    blocks, parts = evenly_spaced(np.arange(len(shards)), most_blocks), []
    # The fewer blocks there are, the more rows each one gives.
    most = _PROBES_PER_BLOCK * most_blocks // len(blocks)
    for batch, picks in learnt.read(shards, blocks):
        picks = picks[batch[shards.schema.label].to_numpy()[picks] == label]
        parts.append(to_rows(batch, shards.schema, evenly_spaced(picks, most)))
    return Rows.concatenate(parts)


def _recombined(rows: Rows) -> np.ndarray:
    """The hashes of rows that are no copies: each has one row's user, say, and another's item.

    The slot with the most values is shuffled, together with all that follow from it.
    """
    values = _values(rows)
    distinct = values[np.unique(_row_hashes(rows), return_index=True)[1]]
    key = max(distinct.T, key=lambda slot: len(np.unique(slot)))
    _, first, ranks = np.unique(key, return_index=True, return_inverse=True)
    # A slot that differs in nearly every row, such as a measurement, leaves nothing to chance.
    if len(first) > _MOSTLY_DISTINCT * len(key) and values.shape[1] > 1:
        return np.empty(0, np.uint64)
    follows = (distinct == distinct[first[ranks]]).all(axis=0)
    return _hashes(np.where(follows, values[permutation(len(values), "recombined")], values))


def _whole_blocks(split: RowSet, full_blocks: int) -> RowSet:
    """Evenly spaced blocks that together hold about as many of the split's rows as full ones."""
    blocks = np.flatnonzero(split.counts)
    wanted = full_blocks * BLOCK_ROWS * len(blocks) // max(split.rows, 1)
    chosen, counts = evenly_spaced(blocks, min(wanted, 4096)), np.zeros_like(split.counts)
    counts[chosen] = split.counts[chosen]
    return replace(split, counts=counts)

"""Finding leakage: features that give a label away, and held-out copies of training rows."""

import math
from dataclasses import replace

import numpy as np

from clickmill.data.quality.profiles import feature_values
from clickmill.data.quality.repeats import LEAST_AGREEMENT, LEAST_REPEATED_SHARE, row_hashes
from clickmill.data.quality.strength import leak_of
from clickmill.data.shards.blocks import BLOCK_ROWS, Shards, to_rows
from clickmill.data.shards.row_sets import RowSet, Selection, evenly_spaced
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests

_SAMPLE_ROWS = 2**15
_PROBES_PER_BLOCK = 128
_FEWEST_REPEATS = 20


def leaking_features(manifests: Manifests, split: str) -> list[tuple[str, str, str]]:
    """Each feature that alone gives a label away in a split, with the label and the evidence."""
    chosen = RowSet.of(manifests, split).sample(_SAMPLE_ROWS)
    rows, schema = Rows.concatenate([*chosen.batches(_SAMPLE_ROWS)]), chosen.shards.schema
    return [
        (name, label, evidence)
        for label, labels in rows.by_label(schema).items()
        for name, values in feature_values(schema, rows)
        if (evidence := leak_of(labels[labels >= 0], values[labels >= 0]))
    ]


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
    probes = _probes(val.shards, learnt, rare, min(max(8 * root, 512), 4096))
    if not len(probes):
        return 0.0

    matches, agree, held_out = [], [], 0
    for split in (val, RowSet.of(manifests, "test")):
        for rows in _whole_blocks(split, min(max(root, 16), 1024)).batches(4 * BLOCK_ROWS):
            hashes = row_hashes(rows)
            matched = probes[np.searchsorted(probes, hashes) % len(probes)] == hashes
            matches.append(hashes[matched])
            agree.append(rows.labels[matched] == rare)
            held_out += int(np.count_nonzero(rows.labels == rare))
    distinct, group = np.unique(np.concatenate(matches), return_inverse=True)
    copies = np.count_nonzero(np.bincount(group, ~np.concatenate(agree)) == 0)
    if copies < max(_FEWEST_REPEATS, LEAST_AGREEMENT * len(distinct)):
        return 0.0
    share = copies / held_out * max(min(clicks, others) / len(probes), 1)
    return min(share, 1.0) if share >= LEAST_REPEATED_SHARE else 0.0


def _probes(shards: Shards, learnt: Selection, label: int, most_blocks: int) -> np.ndarray:
    """The sorted hashes of some learnt rows with this label, from all over the shards."""
    blocks, hashes = evenly_spaced(np.arange(len(shards)), most_blocks), []
    # The fewer blocks there are, the more rows each one gives.
    most = _PROBES_PER_BLOCK * most_blocks // len(blocks)
    for batch, picks in learnt.read(shards, blocks):
        picks = picks[batch[shards.schema.label].to_numpy()[picks] == label]
        hashes.append(row_hashes(to_rows(batch, shards.schema, evenly_spaced(picks, most))))
    return np.sort(np.concatenate(hashes))


def _whole_blocks(split: RowSet, full_blocks: int) -> RowSet:
    """Evenly spaced blocks that together hold about as many of the split's rows as full ones."""
    blocks = np.flatnonzero(split.counts)
    wanted = full_blocks * BLOCK_ROWS * len(blocks) // max(split.rows, 1)
    chosen, counts = evenly_spaced(blocks, min(wanted, 4096)), np.zeros_like(split.counts)
    counts[chosen] = split.counts[chosen]
    return replace(split, counts=counts)

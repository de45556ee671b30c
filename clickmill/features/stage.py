"""The features stage: split the rows, and fit the encoder on the training ones."""

from typing import Any

import numpy as np
import safetensors.numpy
import xxhash

from clickmill import storage
from clickmill.data.shards import Shards
from clickmill.errors import UserError
from clickmill.events import Events
from clickmill.features import ENCODER_FILE
from clickmill.features.fitting import fit_encoder
from clickmill.features.rows import COUNTS_FILE, SAMPLED, RowSet, Selection
from clickmill.features.split import SPLITS, split_rules
from clickmill.spec import Spec
from clickmill.store import fingerprint

_BLOCKS_AT_ONCE = 256
_NAMES = {"train": "training", "val": "validation", "test": "test"}


def run(spec: Spec, events: Events) -> dict[str, Any]:
    recipe, shards = spec.recipe, Shards(spec.inputs["preprocess"])
    files = {file["digest"]: file["rows"] for file in spec.manifest("preprocess")["files"]}
    rules = split_rules(recipe.data, files)
    sampling: dict[str, Any] = {}
    if recipe.train.keep_negatives < 1:
        sampling = {"keep_negatives": recipe.train.keep_negatives, "seed": recipe.seed}
    selections = {name: Selection(rule) for name, rule in rules.items()}
    selections[SAMPLED] = Selection(rules["train"], **sampling)

    counts, clicks = _count(shards, selections, events)
    rows = {name: int(counts[name].sum()) for name in selections}
    _check(rows, clicks, events)
    training = RowSet(shards, selections["train"], counts["train"])
    tensors, tables = fit_encoder(recipe.features, training, events)

    checksums = []
    for name, content in ((ENCODER_FILE, tensors), (COUNTS_FILE, counts)):
        saved = safetensors.numpy.save(content)
        storage.write_bytes(spec.path(name), saved)
        checksums.append(xxhash.xxh3_128_hexdigest(saved))
    splits = {name: rule.to_json() for name, rule in rules.items()}
    return {
        "schema": shards.schema.to_json(),
        "rows": {name: rows[name] for name in SPLITS},
        "clicks": {name: clicks[name] for name in SPLITS},
        "splits": splits,
        "sampling": sampling,
        "tables": tables,
        "encoder_checksum": checksums[0],
        # Unlike the output's id, this is the same in any work folder.
        "content": fingerprint([[*files], splits, sampling, checksums]),
    }


def _count(
    shards: Shards, selections: dict[str, Selection], events: Events
) -> tuple[dict[str, np.ndarray], dict[str, int]]:
    """For each selection, its rows in every block, and its clicks."""
    blocks = len(shards.block_rows)
    counts = {name: np.zeros(blocks, np.int32) for name in selections}
    clicks = dict.fromkeys(selections, 0)
    ends = np.cumsum(shards.block_rows)
    for block in range(blocks):
        if block % _BLOCKS_AT_ONCE == 0:
            shards.prefetch(range(block, min(block + _BLOCKS_AT_ONCE, blocks)))
        labels = shards.read(block)[shards.schema.label].to_numpy()
        for name, selection in selections.items():
            mask = selection.mask(shards, block)
            counts[name][block] = np.count_nonzero(mask)
            clicks[name] += int(np.count_nonzero(labels & mask))
        events.progress("split", int(ends[block]), int(ends[-1]))
    return counts, clicks


def _check(rows: dict[str, int], clicks: dict[str, int], events: Events) -> None:
    total_rows, total_clicks = (sum(each[name] for name in SPLITS) for each in (rows, clicks))
    if total_clicks in (0, total_rows):
        kind = "clicks" if total_clicks == 0 else "rows without a click"
        raise UserError(
            f"There are no {kind} in the data's {total_rows:,} rows, so there is nothing to learn. "
            "Check that the first column holds real labels."
        )
    for name in SPLITS:
        if 0 < clicks[name] < rows[name]:
            continue
        problem = f"The {_NAMES[name]} split has {rows[name]:,} rows with {clicks[name]:,} clicks"
        if name == "test" and rows[name]:
            events.warn(f"{problem}, so it will have no AUC.")
        else:
            raise UserError(
                f"{problem}, and needs both clicks and other rows. Give more data, or change "
                "data.val_fraction and data.test_fraction."
            )

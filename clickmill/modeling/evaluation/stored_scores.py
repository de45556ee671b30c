"""The sample of a held-out split that training's ranks score for the stages after them.

Those stages set their own scores beside the ranks', so they need to score no other rows, and need
no further pass over the checkpoint.
"""

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.data.shards.row_sets import RowSet
from clickmill.storage.checksums import read_checked, write_checked
from clickmill.storage.store import Manifests

SCORES_FILE = "sample_scores.safetensors"
# Stored scores belong to the rows that these choose, so other values need another file.
_WHOLE_UP_TO, _FEWEST_ROWS, _MOST_ROWS = 2**16, 2**15, 2**21
_OF_EACH_LABEL = 1024


def held_out_sample(manifests: Manifests, split: str) -> RowSet:
    """The whole split where it is small. Where clicks are rare, the sample is larger."""
    rows, clicks = RowSet.of(manifests, split), manifests.features.clicks[split]
    if rows.rows <= _WHOLE_UP_TO:
        return rows
    needed = _OF_EACH_LABEL * rows.rows // max(min(clicks, rows.rows - clicks), 1)
    return rows.sample(min(max(needed, _FEWEST_ROWS), _MOST_ROWS))


def write_scores(folder: str, by_split: dict[str, np.ndarray]) -> None:
    """Store the trained model's probabilities for each split's sample, in the order of its rows."""
    write_checked(storage.join(folder, SCORES_FILE), safetensors.numpy.save(by_split))


def read_scores(manifests: Manifests, split: str) -> np.ndarray:
    """The trained model's probabilities for a split's sample."""
    stored = read_checked(storage.join(manifests.folders["train"], SCORES_FILE))
    return safetensors.numpy.load(stored)[split]

"""The sample of a held-out split that training's ranks score for the stages after them.

Later stages pair their own scores with the stored ones, so they need neither score other rows nor
read the checkpoint again.
"""

import numpy as np
import safetensors.numpy

from clickmill import storage
from clickmill.data.shards.row_sets import RowSet
from clickmill.storage.store import Manifests

SCORES_FILE = "sample_scores.safetensors"
# These choose the rows that stored scores belong to, so changing them needs a new file name.
_WHOLE_UP_TO, _FEWEST_ROWS, _MOST_ROWS = 2**16, 2**15, 2**21
_OF_EACH_CLASS = 1024


def held_out_sample(manifests: Manifests, split: str) -> RowSet:
    """A split's fixed sample: all of a small split, and more rows where clicks are rare."""
    rows, clicks = RowSet.of(manifests, split), manifests.features.clicks[split]
    if rows.rows <= _WHOLE_UP_TO:
        return rows
    needed = _OF_EACH_CLASS * rows.rows // max(min(clicks, rows.rows - clicks), 1)
    return rows.sample(min(max(needed, _FEWEST_ROWS), _MOST_ROWS))


def write_scores(folder: str, by_split: dict[str, np.ndarray]) -> None:
    """Store the trained model's probabilities for each split's sample, in the order of its rows."""
    storage.write_checked(storage.join(folder, SCORES_FILE), safetensors.numpy.save(by_split))


def read_scores(manifests: Manifests, split: str) -> np.ndarray:
    """The trained model's probabilities for a split's sample."""
    stored = storage.read_checked(storage.join(manifests.folders["train"], SCORES_FILE))
    return safetensors.numpy.load(stored)[split]

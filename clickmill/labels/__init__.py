"""The kinds of label. Each is a module here with a ``KIND``."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from clickmill.metrics.counts import ScoreCounts

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class LabelKind:
    """All that is particular to one kind of label: its values, its loss and its metrics."""

    #: The type of its values in shards and in ``Rows``.
    dtype: type
    #: Converts a column of any type. Raises ``BadValues`` for wrong rows.
    convert: Callable[[pa.Array], np.ndarray]
    #: Which converted values are not missing.
    is_known: Callable[[np.ndarray], np.ndarray]
    #: The network's output that predicts a given mean. Training starts from that of the data.
    link: Callable[[float], float]
    #: These two build torch modules: from outputs to predictions, and from outputs and labels to
    #: each one's loss.
    activation: Callable[[], "nn.Module"]
    loss: Callable[[], "nn.Module"]
    #: Builds what accumulates its metrics, given the weight of a non-click and a limit on its size.
    counts: Callable[[float, int], ScoreCounts]

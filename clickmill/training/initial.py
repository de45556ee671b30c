"""Initial table values, from (seed, table, row) alone, so that sharding cannot change them."""

import math

import numpy as np
import torch

from clickmill.checkpoints.writing import TablePart
from clickmill.hashing import salt

_STD = 0.01
_VALUES_AT_ONCE = 2**22


def initialise(part: TablePart, dim: int, seed: int) -> None:
    """Fill a rectangle of a table that is ``dim`` wide, and clear its optimizer state."""
    if part.state is not None:
        part.state.zero_()
    stream = np.random.PCG64(salt("table", seed, part.table)).advance(part.first_row * dim)
    for block in part.weight.split(max(_VALUES_AT_ONCE // dim, 1)):
        # numpy keeps the raw stream the same in every release, but not its distributions.
        bits = stream.random_raw(len(block) * dim).view(np.int32)[1::2].reshape(-1, dim)
        values = bits[:, slice(*part.columns)].astype(np.float32)
        block.copy_(torch.from_numpy(values).mul_(_STD * math.sqrt(3) / 2**31))

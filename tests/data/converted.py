"""Files as TorchRec's own converters write them."""

import contextlib
import io

import numpy as np

from clickmill import fbgemm
from clickmill.data.sources.synthetic import write_criteo

MULTI_HOT_SIZES = [3, 2, 1, 4] + [1] * 22


def convert(folder, rows):
    """``raw``, ``npy``, ``contiguous`` and ``multi_hot`` folders, with a day for each of rows."""
    fbgemm.prepare()
    from torchrec.datasets.criteo import BinaryCriteoUtils

    raw, npy, contiguous, multi_hot = (
        folder / n for n in ("raw", "npy", "contiguous", "multi_hot")
    )
    for each in (npy, contiguous, multi_hot):
        each.mkdir(parents=True)
    for day, count in enumerate(rows):
        write_criteo(raw / f"day_{day}", count, day=day)
        targets = [npy / f"day_{day}_{part}.npy" for part in ("dense", "sparse", "labels")]
        BinaryCriteoUtils.tsv_to_npys(str(raw / f"day_{day}"), *map(str, targets))
        for target in (targets[0], targets[2]):
            (contiguous / target.name).symlink_to(target)
            (multi_hot / target.name).symlink_to(target)
        ids = np.load(targets[1])
        bags = {
            str(column): ((ids[:, column, None] + 7 * np.arange(size)) % 500).astype(np.int32)
            for column, size in enumerate(MULTI_HOT_SIZES)
        }
        np.savez(multi_hot / f"day_{day}_sparse_multi_hot.npz", **bags)
    with contextlib.redirect_stdout(io.StringIO()):
        files = sorted(map(str, npy.glob("*_sparse.npy")))
        BinaryCriteoUtils.sparse_to_contiguous(files, str(contiguous), frequency_threshold=3)
    return folder

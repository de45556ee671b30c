"""The names of the files that TorchRec's converters write.

A day is three files: ids, numbers and labels. It goes by the name of its file of ids.
"""

import os
import re
from collections.abc import Sequence

from clickmill.errors import UserError

MULTI_HOT = "_sparse_multi_hot.npz"
#: Where a day has several, the first is read.
_IDS = ("_sparse.npy", "_sparse_contig_freq.npy", MULTI_HOT)
_OTHERS = ("_dense.npy", "_labels.npy")
_NAME = re.compile(f"(.*)({'|'.join(map(re.escape, (*_IDS, *_OTHERS)))})", re.DOTALL)


def is_array(path: str) -> bool:
    return _NAME.fullmatch(path) is not None


def members(path: str) -> list[str]:
    """The files behind a source: itself, or ids, numbers and labels."""
    if not (match := _NAME.fullmatch(path)):
        return [path]
    others = [match[1] + suffix for suffix in _OTHERS]
    for other in others:
        if os.path.exists(path) and not os.path.exists(other):
            raise UserError(f"{path} needs {os.path.basename(other)} beside it. Copy or link it.")
    return [path, *others]


def one_for_each_day(files: Sequence[str]) -> list[str]:
    """The local files, with one name in place of each day's arrays."""
    given = {*files}

    def name(file: str) -> str:
        if not (match := _NAME.fullmatch(file)):
            return file
        choices = [match[1] + suffix for suffix in _IDS]
        found = [each for each in choices if each in given] or [*filter(os.path.exists, choices)]
        # One that is not there yet is reported like any other missing file.
        return (found or choices)[0]

    return [*dict.fromkeys(map(name, files))]

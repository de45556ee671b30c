"""Scores tables of raw columns with the export in a folder: ``Scorer(folder).predict(table)``.

Every export has a copy of this file. The code is in the package ``scorer`` beside it, and needs
only numpy, pyarrow, and torch or onnxruntime.
"""

import hashlib
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType


def _load_scorer() -> ModuleType:
    """Import the package under a hash of its code, so that several releases can share a process."""
    folder = Path(__file__).absolute().with_name("scorer")
    if not folder.is_dir():
        raise ImportError(f"{__file__} needs the export's folder {folder}. Copy that too.")
    code = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    spec = ModuleSpec(f"clickmill_scorer_{hashlib.sha256(code).hexdigest()[:16]}", None)
    spec.submodule_search_locations = [str(folder)]
    sys.modules.setdefault(spec.name, module_from_spec(spec))
    return import_module(".scorer", spec.name)


_scorer = _load_scorer()
score_columns = _scorer.score_columns


class Scorer(_scorer.Scorer):  # type: ignore[name-defined]
    """The model of an export's folder. It is defined here, so that pickle can find it by name."""

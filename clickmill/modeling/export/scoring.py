"""Scores tables of raw columns with the export in a folder: ``Scorer(folder).predict(table)``.

Every export has a copy of this file. The code is in the package ``scorer`` beside it, and needs
only numpy, pyarrow, and torch or onnxruntime.
"""

import sys
import uuid
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType


def _load_scorer() -> ModuleType:
    """Import the package under a name of its own, so that several exports can share a process."""
    folder = Path(__file__).resolve().with_name("scorer")
    if not folder.is_dir():
        raise ImportError(f"{__file__} needs the export's folder {folder}. Copy that too.")
    spec = ModuleSpec(f"clickmill_scorer_{uuid.uuid4().hex}", None, is_package=True)
    spec.submodule_search_locations = [str(folder)]
    sys.modules[spec.name] = module_from_spec(spec)
    return import_module(".scorer", spec.name)


_scorer = _load_scorer()
Scorer, score_columns = _scorer.Scorer, _scorer.score_columns

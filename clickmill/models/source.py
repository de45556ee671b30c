"""Reading a custom model's source into the recipe.

The recipe then carries the code to wherever it is needed: stage keys, workers on other nodes and
checkpoints. So the user's folder never has to be on an import path.
"""

import importlib.util
import os
import tokenize
from pathlib import Path
from typing import Any

from clickmill.errors import UserError


def anchor_import_path(model: Any, folder: Path) -> None:
    """Make the file in a ``[model]`` section's import path absolute, if it names one."""
    module, name = _parts(model)
    if not module:
        return
    file = module if module.endswith(".py") else module.replace(".", "/") + ".py"
    path = os.path.abspath(folder / os.path.expanduser(file))
    if file == module or os.path.isfile(path):
        model["import_path"] = f"{path}:{name}"


def read_source(model: Any) -> None:
    """Fill in ``source_code``. A recorded recipe has its own, and so outlives the file."""
    module, _ = _parts(model)
    if not module:
        return
    file = module if module.endswith(".py") else _installed(module)
    if not os.path.isfile(file):
        if "source_code" in model:
            return
        raise UserError(
            f"model.import_path: there is no {module}. Name a Python file, relative to the "
            "recipe, or an installed module, then ':' and the class."
        )
    try:
        with tokenize.open(file) as text:
            code = text.read()
        compile(code, file, "exec", dont_inherit=True)
    except (OSError, SyntaxError, ValueError) as error:
        raise UserError(f"model.import_path: cannot read {file} as Python: {error}.") from None
    if model.setdefault("source_code", code) != code:
        raise UserError(
            f"{file} differs from the recipe's model.source_code. Remove that key to train the "
            "file, or move the file away to train the recorded code."
        )


def _parts(model: Any) -> tuple[str, str]:
    """The module and the class. Values of the wrong form are left for validation to report."""
    path = model.get("import_path") if isinstance(model, dict) else None
    module, _, name = path.rpartition(":") if isinstance(path, str) else ("", "", "")
    return module, name


def _installed(module: str) -> str:
    try:
        found = importlib.util.find_spec(module)
    except (ImportError, ValueError):
        return ""
    return (found and found.origin) or ""

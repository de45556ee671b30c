"""Raw click logs in; a registered, quantized click-through-rate model out."""

import os
from typing import TYPE_CHECKING

from clickmill.core import __version__ as __version__

if TYPE_CHECKING:
    from clickmill.export.scoring import Scorer

__all__ = ["load"]


def load(
    uri: str | os.PathLike[str], /, *, workdir: str | os.PathLike[str] | None = None
) -> "Scorer":
    """A model whose ``predict(table)`` and ``rank(shared, candidates)`` score raw columns.

    ``uri`` is an export's folder, or an MLflow URI such as ``models:/criteo@champion``. That is
    looked up at ``MLFLOW_TRACKING_URI``, or else in the work folder: ``workdir``,
    ``CLICKMILL_WORKDIR`` or ``.clickmill``.
    """
    from clickmill.registry.locating import export_at
    from clickmill.serving.loading import open_export
    from clickmill.storage.workspace import Workspace

    with export_at(os.fspath(uri), Workspace.current(workdir)) as folder:
        return open_export(folder)

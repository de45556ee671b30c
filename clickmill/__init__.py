"""Raw click logs in; a registered, quantized click-through-rate model out."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from clickmill.core import __version__ as __version__

if TYPE_CHECKING:
    from clickmill.scorer.scorer import Scorer

__all__ = ["load", "run"]


def load(
    uri: str | os.PathLike[str], /, *, workdir: str | os.PathLike[str] | None = None
) -> "Scorer":
    """A model whose ``predict(table)`` and ``rank(shared, candidates)`` score raw columns.

    ``uri`` is an export's folder, or an MLflow URI such as ``models:/criteo@champion``. That is
    looked up at ``MLFLOW_TRACKING_URI``, or else in the work folder: ``workdir``,
    ``CLICKMILL_WORKDIR`` or ``.clickmill``.
    """
    from clickmill.operations.registry.locating import export_at
    from clickmill.serving.loading import open_export
    from clickmill.storage.workspace import Workspace

    with export_at(os.fspath(uri), Workspace.current(workdir)) as folder:
        return open_export(folder)


def run(
    recipe: str | os.PathLike[str] | None = None,
    *,
    data: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None = None,
    settings: Mapping[str, Any] | Sequence[str] | None = None,
    promote: bool = False,
    workdir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Do what ``clickmill run --json`` does, show its progress, and return its object.

    ``settings`` are ``{"train.epochs": 2}`` or ``["train.epochs=2"]``. A failed run raises its
    message: as a ``ValueError`` if the input is wrong. An interrupt stops the run's workers.
    """
    from clickmill.operations.calling import call_run

    return call_run(recipe, data, settings, promote, workdir)

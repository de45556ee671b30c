"""Resolves a user's reference, such as ``NAME@champion``, to a run, a version and their files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion

from clickmill.core.errors import DamagedError, UserError
from clickmill.modeling.checkpoints.index import INDEX_FILE
from clickmill.operations.registry import artifacts, versions
from clickmill.operations.registry.client import VERSION_FORMAT, check_format, equals, ignoring
from clickmill.operations.registry.versions import CHALLENGER, CHAMPION
from clickmill.scorer.integrity import INPUTS_FILE
from clickmill.scorer.runtimes import MODEL_FILE

#: Where in a run the export's own files are. The folder above them is the MLflow model.
EXPORT_FILES = "export/artifacts"
_RUN = re.compile(r"(?:runs:/)?([0-9a-f]{32})(?:/(.*))?")
_MODEL = re.compile(r"(?:models:/)?(\w[\w.-]*)(?:@([\w-]+)|/v?([0-9]{1,9})|/(latest))?/?")


@dataclass(frozen=True)
class Target:
    """What a reference resolves to: an MLflow run, and the model version if it named one."""

    run: Run
    version: ModelVersion | None = None
    #: The artifact path that a ``runs:/`` URI ended with.
    path: str | None = None

    @property
    def run_id(self) -> str:
        return self.run.info.run_id

    @property
    def number(self) -> int | None:
        return int(self.version.version) if self.version else None


def resolve(client: MlflowClient, reference: str, default_alias: str = CHAMPION) -> Target:
    """Resolve ``RUN_ID``, ``NAME`` (its champion), ``NAME/3``, ``NAME@alias``, or their URIs."""
    if match := _RUN.fullmatch(reference):
        return Target(get_run(client, match[1]), path=(match[2] or "").strip("/") or None)
    if not (match := _MODEL.fullmatch(reference)):
        raise UserError(
            f"{reference!r} names no run or model. Write a run's id, NAME, NAME/VERSION or "
            "NAME@ALIAS, or an MLflow URI such as models:/NAME@champion."
        )
    name, alias, number, latest = match.groups()
    if latest:
        number = newest_version(client, name).version
    elif number is None:
        number = version_with_alias(client, name, alias or default_alias).version
    return of_version(client, name, int(number))


def version_with_alias(client: MlflowClient, name: str, alias: str) -> ModelVersion:
    """The version that has an alias. Raises ``UserError`` if there is none."""
    with ignoring("DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
        if alias != CHALLENGER or alias in versions.aliases(client, name):
            return client.get_model_version_by_alias(name, alias)
    newest_version(client, name)  # The model itself may be unknown.
    raise UserError(f"No version of {name} has the alias {alias}.")


def newest_version(client: MlflowClient, name: str) -> ModelVersion:
    """A model's newest version. Raises ``UserError`` if it has none."""
    if found := client.search_model_versions(equals("name", name), 1, ["version_number DESC"]):
        return found[0]
    raise UserError(f"There is no registered model {name}. `clickmill runs` lists them.")


def alias_of(reference: str) -> tuple[str, str] | None:
    """The model's name and the alias, unless the reference names a run or a version."""
    match = None if _RUN.fullmatch(reference) else _MODEL.fullmatch(reference)
    return (match[1], match[2] or CHAMPION) if match and not (match[3] or match[4]) else None


def of_version(client: MlflowClient, name: str, number: int) -> Target:
    """A version, with the run that holds its files."""
    version = versions.get_version(client, name, number)
    check_format(version.tags, f"Version {number} of {name}", VERSION_FORMAT)
    return Target(get_run(client, str(version.run_id)), version)


def get_run(client: MlflowClient, run_id: str) -> Run:
    """An MLflow run. Raises ``UserError`` unless it exists and this release can read it."""
    with ignoring("DOES_NOT_EXIST"):
        run = client.get_run(run_id)
        check_format(run.data.tags, f"Run {run_id}")
        return run
    raise UserError(f"There is no run {run_id}. `clickmill runs` lists them.")


def export_place(client: MlflowClient, target: Target) -> tuple[str, str]:
    """The run that holds an export, and the path of its files there."""
    if target.path not in (None, "export", EXPORT_FILES):
        raise UserError(f"{target.path!r} is not an export. Use runs:/{target.run_id}/export.")
    # A version outlives the deletion of its run in MLflow's UI, which hides the run from searches.
    holder = target.run
    source = _RUN.fullmatch(target.version.source or "") if target.version else None
    if source and source[1] != target.run_id:
        with ignoring("DOES_NOT_EXIST"):
            holder = client.get_run(source[1])
    if artifacts.HOLDS + "export" in holder.data.tags:
        return holder.info.run_id, EXPORT_FILES
    return artifacts.locate(client, target.run, "export"), EXPORT_FILES


def check_whole(folder: Path, path: str, of: str) -> None:
    """Raise unless the artifact at ``path``, now in ``folder``, has its main files."""
    names = (INPUTS_FILE, MODEL_FILE) if path == EXPORT_FILES else (INDEX_FILE,)
    missing = [folder / name for name in names if not (folder / name).is_file()]
    if not missing:
        return
    if path not in (EXPORT_FILES, "checkpoint"):
        hint = "`clickmill show` lists a run's artifacts."
        raise UserError(f"{of} is not a complete checkpoint. {hint}")
    raise artifacts.damaged_copy(DamagedError.missing(str(missing[0])), folder, of)


@contextmanager
def whole_copy(folder: Path, path: str, of: str) -> Iterator[None]:
    """Guard the reading of a folder from MLflow, so that damage is reported as MLflow's."""
    check_whole(folder, path, of)
    try:
        yield
    except DamagedError as error:
        if str(folder) not in str(error):
            raise
        raise artifacts.damaged_copy(error, folder, of) from None


def checkpoint_place(client: MlflowClient, target: Target) -> tuple[str, str]:
    """The run that holds a checkpoint, and its path there."""
    if target.path is None or target.path == "checkpoint":
        return artifacts.locate(client, target.run, "checkpoint"), "checkpoint"
    return target.run_id, target.path

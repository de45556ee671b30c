"""The files behind a run's model: the run's own, and those that its warm starts have learnt."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill import storage
from clickmill.core.errors import DamagedError, UserError
from clickmill.formats import upgrade
from clickmill.formats.manifests import Source
from clickmill.modeling.checkpoints.index import INDEX_FILE, read_index
from clickmill.operations.registry import artifacts, references, runs
from clickmill.storage.store import Manifests, Output

LINEAGE = "lineage.json"
_WARM_START = runs.STARTED_FROM["warm_start"]
#: What is known of a file that only a checkpoint names.
_UNKNOWN = dict.fromkeys(["path", "digest", "bytes", "modified", "rows"])


@dataclass(frozen=True)
class Chain:
    """The part of ``lineage.json`` that says what a model was made from."""

    #: The files that only its ancestors read, then the run's own. Each says whether this run has
    #: ``read`` it, and whether the model has ``learnt`` any of its rows.
    files: list[dict[str, Any]]
    #: In a warm start: ``checkpoint`` as the recipe names it, and its ``mlflow_run_id``, ``name``
    #: and ``version`` where it has them.
    parent: dict[str, Any] | None = None
    #: Each value that ``train.keep_negatives`` has had in the chain.
    keep_negatives: list[float] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        client: MlflowClient,
        run_id: str,
        sources: Sequence[Source],
        outputs: Mapping[str, Output],
    ) -> Self:
        """The chain of a run that has these outputs so far."""
        manifests = Manifests.of(outputs)
        parsed = manifests.preprocess.files if "preprocess" in outputs else []
        rows, run = {file.digest: file.rows for file in parsed}, client.get_run(run_id)
        learnt: Mapping[str, Any] = {}
        if "train" in outputs:
            caught_up = {"catch_up", "export"} <= outputs.keys()
            learnt = (manifests.held_out if caught_up else manifests.features).trained_on.ranges
        own = [
            _entry(source, rows.get(source.digest), source.digest in learnt) for source in sources
        ]
        if not learnt or manifests.features.warm_start is None:
            return cls(own, None, _kept(run) if learnt else [])

        parent, earlier = _parent(client, run)
        known = {file["digest"]: file for file in earlier.files}
        absent = learnt.keys() - {source.digest for source in sources}
        if absent - known.keys():
            with suppress(DamagedError):  # The record of a failure must still be written.
                index = read_index(storage.join(outputs["train"].path, manifests.train.checkpoint))
                known = _named(index.sources) | known
        files = _inherited([file for digest, file in known.items() if digest in absent])
        return cls([*files, *own], parent, sorted({*_kept(run), *earlier.keep_negatives}))


def read_lineage(client: MlflowClient, run: Run) -> dict[str, Any]:
    """A run's ``lineage.json``. Raises ``UserError`` if it cannot be read."""

    def from_checkpoint() -> dict[str, Any]:
        paths: dict[str, str] = {}
        with suppress(UserError, ValueError):  # It may have been freed.
            holder = artifacts.locate(client, run, "checkpoint")
            index = artifacts.read(client, holder, f"checkpoint/{INDEX_FILE}")
            paths = json.loads(index)["sources"]
        parent = _named_parent(client, run)[0] if _WARM_START in run.data.tags else None
        return vars(Chain(_inherited([*_named(paths).values()]), parent, _kept(run)))

    return upgrade.lineage(artifacts.read_record(client, run.info.run_id, LINEAGE), from_checkpoint)


def describe_parent(parent: Mapping[str, Any]) -> str:
    """A warm start's parent in words."""
    if parent["version"]:
        return f"version {parent['version']} of {parent['name']}"
    return f"run {parent['mlflow_run_id']}" if parent["mlflow_run_id"] else parent["checkpoint"]


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def _entry(source: Source, rows: int | None, learnt: bool) -> dict[str, Any]:
    return {
        "path": source.path,
        "digest": source.digest,
        "bytes": source.size,
        "modified": iso(source.mtime_ns / 1e9),
        "rows": rows,
        "read": True,
        "learnt": learnt,
    }


def _named(digests: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """By digest, the entries of a checkpoint's files, of which it has only the paths."""
    return {digest: _UNKNOWN | {"path": path, "digest": digest} for path, digest in digests.items()}


def _inherited(files: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [file | {"read": False, "learnt": True} for file in files]


def _kept(run: Run) -> list[float]:
    return [float(run.data.params.get("train.keep_negatives", 1))]


def _named_parent(client: MlflowClient, run: Run) -> tuple[dict[str, Any], Run | None]:
    """``Chain.parent``, and the parent's run if MLflow has it."""
    run_id, named = run.data.tags.get(_WARM_START), run.data.params.get("train.warm_start")
    parent = {"checkpoint": named, "mlflow_run_id": run_id, "name": None, "version": None}
    if run_id:
        with suppress(UserError):
            theirs = references.get_run(client, run_id)
            name = client.get_experiment(theirs.info.experiment_id).name
            version = int(theirs.data.tags.get(runs.VERSION, 0)) or None
            return parent | {"name": name, "version": version}, theirs
    return parent, None


def _parent(client: MlflowClient, run: Run) -> tuple[dict[str, Any], Chain]:
    """``Chain.parent``, and the parent's own chain, which is empty if it cannot be read."""
    parent, theirs = _named_parent(client, run)
    if theirs:
        with suppress(UserError):
            record = read_lineage(client, theirs)
            return parent, Chain(record["files"], record["parent"], record["keep_negatives"])
    return parent, Chain([])

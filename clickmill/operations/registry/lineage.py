"""A model's lineage: a run's records in MLflow, with the files its warm starts have learnt."""

import json
import platform
import re
import time
import tomllib
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from operator import itemgetter
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill import storage
from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.findings import Finding, verdict_of
from clickmill.formats import upgrade
from clickmill.formats.manifests import Source
from clickmill.modeling.checkpoints.index import INDEX_FILE, read_index
from clickmill.operations.registry import artifacts, references, runs, versions
from clickmill.operations.registry.client import FORMAT, every
from clickmill.operations.registry.references import Target
from clickmill.storage.store import Manifests, Output

RECIPE = "recipe.toml"
REPORT = "report.html"
FINDINGS = "findings.json"
PROFILE = "data_profile.json"
IMPORTANCE = "importance.json"
_RECIPE_CRC = "clickmill.recipe_crc32"
_PACKAGES = (
    "clickmill torch torchrec fbgemm-gpu fbgemm-gpu-cpu torchx prefect mlflow mlflow-skinny "
    "pyarrow numpy duckdb"
)
LINEAGE = "lineage.json"
_WARM_START = runs.STARTED_FROM["warm_start"]
#: What is known of a file that only a checkpoint names.
_UNKNOWN = dict.fromkeys(["path", "digest", "bytes", "modified", "rows"])


@dataclass(frozen=True)
class Chain:
    """The part of ``lineage.json`` that says what a model was made from."""

    #: The files that only its ancestors read, then the run's own. Each says whether this run has
    #: ``read`` it, and whether the model has ``learnt`` any of its rows. A side table's
    #: file has the ``role`` "join", and one that only histories have read has "past".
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
        **({"role": source.role} if source.role in ("join", "past") else {}),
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
            return parent | {"name": name, "version": runs.version_of(theirs)}, theirs
    return parent, None


def _parent(client: MlflowClient, run: Run) -> tuple[dict[str, Any], Chain]:
    """``Chain.parent``, and the parent's own chain, which is empty if it cannot be read."""
    parent, theirs = _named_parent(client, run)
    if theirs:
        with suppress(UserError):
            record = read_lineage(client, theirs)
            return parent, Chain(record["files"], record["parent"], record["keep_negatives"])
    return parent, Chain([])


def write_lineage(
    client: MlflowClient, run_id: str, sources: Sequence[Source], outputs: Mapping[str, Output]
) -> None:
    """Store the run's ``Chain``, stage outputs and package versions as its ``lineage.json``."""
    stages = {
        stage: {"id": output.id, "reused": output.reused, "seconds": output.header.seconds}
        for stage, output in outputs.items()
    }
    record = vars(Chain.of(client, run_id, sources, outputs))
    artifacts.write_record(
        client, run_id, LINEAGE, record | {"stages": stages, "packages": packages()}
    )


def write_recipe(client: MlflowClient, run_id: str, text: str) -> None:
    """Store the recipe, with its checksum as a tag: a cut-off recipe may still be valid TOML."""
    client.log_text(run_id, text, RECIPE)
    client.set_tag(run_id, _RECIPE_CRC, f"{zlib.crc32(text.encode()):08x}")


def read_recipe(client: MlflowClient, run: Run) -> str:
    """A run's whole recipe as TOML, verified."""
    content = artifacts.read(client, run.info.run_id, RECIPE)
    if run.data.tags.get(_RECIPE_CRC) not in (None, f"{zlib.crc32(content):08x}"):
        raise UserError(
            f"runs:/{run.info.run_id}/{RECIPE} is damaged: it does not match its checksum. The "
            "run's parameters in MLflow hold the same settings."
        )
    return content.decode()


def read_data(client: MlflowClient, run: Run) -> Recipe:
    """A recipe with only the ``[data]`` of a run's."""
    return parse_recipe({"data": tomllib.loads(read_recipe(client, run))["data"]})


def write_findings(client: MlflowClient, run_id: str, findings: Sequence[Finding]) -> None:
    """Store the run's findings as its ``findings.json``, and its verdict as a tag."""
    artifacts.write_record(client, run_id, FINDINGS, {"findings": [f.to_json() for f in findings]})
    client.set_tag(run_id, runs.VERDICT, verdict_of(findings))


def read_findings(client: MlflowClient, run: Run) -> list[dict[str, Any]]:
    """A run's findings in their JSON form. A run that has not ended has none."""
    if runs.VERDICT not in run.data.tags:
        return []
    return artifacts.read_record(client, run.info.run_id, FINDINGS)["findings"]


def list_runs(client: MlflowClient, name: str | None, limit: int) -> list[dict[str, Any]]:
    """The newest runs of one name, or of all."""
    names = {e.experiment_id: e.name for e in every(client.search_experiments)}
    wanted = [key for key, known in names.items() if name in (None, known)]
    if name is not None and not wanted:
        raise UserError(f"There are no runs named {name}. Leave the name out to list all.")
    if not wanted:
        return []
    # Every format has this tag, so that a record from a later release is listed too.
    found = client.search_runs(wanted, f"tags.`{FORMAT}` != ''", max_results=limit)
    named = [(run, names[run.info.experiment_id]) for run in found]
    held = {each: versions.aliases(client, each) for each in {each for _, each in named}}
    return [_outline(run, each, held[each]) for run, each in named]


def describe(client: MlflowClient, target: Target) -> dict[str, Any]:
    """What ``show --json`` prints of a run or a version."""
    run, run_id = target.run, target.run_id
    name = client.get_experiment(run.info.experiment_id).name
    record = _outline(run, name, versions.aliases(client, name), target.version)
    present = {entry.path for entry in artifacts.listing(client, run_id)}
    uris = {path: f"runs:/{run_id}/{path}" for path in sorted(present - {"resume"})}
    for entry in artifacts.listing(client, run_id, "resume") if "resume" in present else []:
        uris["resume"] = f"runs:/{run_id}/{entry.path}"
    for kind in ("checkpoint", "export"):
        used = run.data.tags.get(artifacts.USES + kind)
        if used and (held_by := artifacts.holder(client, name, kind, used)):
            uris[kind] = f"runs:/{held_by}/{kind}"
    lineage = read_lineage(client, run) if LINEAGE in present else {}
    recipe = read_recipe(client, run) if RECIPE in present else ""
    number, log = record["version"], versions.history(client, name)
    metrics = upgrade.comparable_metrics(run.data.metrics, bool(lineage.get("parent")))
    return record | {
        "flow_run_url": run.data.tags.get(runs.FLOW_RUN_LINK),
        "data_fingerprint": run.data.tags.get(runs.DATA),
        "parent": lineage.get("parent"),
        "files": lineage.get("files", []),
        "recipe": tomllib.loads(recipe),
        "packages": lineage.get("packages", {}),
        "stages": lineage.get("stages", {}),
        "metrics": dict(sorted(upgrade.logged_metrics(metrics).items())),
        "findings": read_findings(client, run),
        "artifacts": uris,
        "moves": [describe_move(m) for m in log if number and number in (m.version, m.previous)],
    }


def serving_at(client: MlflowClient, reference: str, when: float) -> Target:
    """The version that ``NAME`` or ``NAME@ALIAS`` meant at a time."""
    name, _, alias = reference.removeprefix("models:/").partition("@")
    if "/" in name or re.fullmatch("[0-9a-f]{32}", name):
        raise UserError("--at looks up an alias, so give NAME or NAME@ALIAS, not a run or version.")
    alias = alias or versions.CHAMPION
    log = versions.history(client, name, alias)
    before = [move for move in log if move.time <= when]
    if not before or (number := before[-1].version) is None:
        first = f" Its log begins at {iso(log[0].time)}." if log else ""
        raise UserError(f"No version of {name} had the alias {alias} at {iso(when)}.{first}")
    move, after = before[-1], log[len(before) :]
    next_known = after[0].previous if after else versions.aliases(client, name).get(alias)
    if next_known != number or (after and after[0].user is None):
        raise UserError(
            f"{name}@{alias} became version {number} at {iso(move.time)}, but was later "
            "moved outside clickmill, or a version was deleted, so the log cannot say what it "
            f"was at {iso(when)}."
        )
    return references.of_version(client, name, number)


def holder_as_of(client: MlflowClient, name: str, alias: str, when: float) -> int | None:
    """The version that an alias named at a time, for a run with ``--as-of``.

    A move by an earlier ``--as-of`` run counts as made at that run's simulated time, and so does
    a move by hand that follows it. A replay of past nights thus has a history of its own.
    """
    replayed = runs.search(client, name, f"tags.`{runs.AS_OF}` != ''")
    times = {run.info.run_id: float(run.data.tags[runs.AS_OF]) for run in replayed}
    moves: list[tuple[float, int | None]] = []
    simulated = None
    for move in versions.history(client, name, alias):
        simulated = times.get(move.run_id) if move.run_id else simulated
        moves.append((simulated or move.time, move.version))
    present = versions.aliases(client, name).get(alias)
    if present != (moves[-1][1] if moves else None):  # It was moved outside clickmill.
        moves.append((simulated or time.time(), present))
    earlier = sorted((move for move in moves if move[0] < when), key=itemgetter(0))
    return earlier[-1][1] if earlier else None


def describe_move(move: versions.Move) -> dict[str, Any]:
    """A move as ``--json`` prints it."""
    return vars(move) | {"time": iso(move.time)}


def _outline(run: Run, name: str, held: Mapping[str, int], known: Any = None) -> dict[str, Any]:
    tags = run.data.tags
    number = int(known.version) if known else runs.version_of(run)
    return {
        "name": name,
        "mlflow_run_id": run.info.run_id,
        "run_name": run.info.run_name,
        "status": run.info.status,
        "started": iso(run.info.start_time / 1000),
        "trigger": tags.get(runs.TRIGGER),
        "user": tags.get("mlflow.user"),
        "version": number,
        "aliases": sorted(alias for alias, holder in held.items() if holder == number),
        "decision": known.tags.get(versions.DECISION) if known else tags.get(runs.DECISION),
        "error": tags.get(runs.ERROR),
        "test_auc": run.data.metrics.get("test_auc"),
    }


def packages() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found

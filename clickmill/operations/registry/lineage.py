"""A model's lineage: a run's records in MLflow, and what differs between those of two runs."""

import json
import os
import platform
import re
import time
import tomllib
import zlib
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from operator import itemgetter
from typing import Any, Self

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill.config import dotted_keys
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.core.findings import Finding, verdict_of
from clickmill.formats import upgrade
from clickmill.formats.manifests import Source
from clickmill.operations.registry import artifacts, references, runs, versions
from clickmill.operations.registry.chain import LINEAGE, Chain, iso, read_lineage
from clickmill.operations.registry.client import FORMAT, every
from clickmill.operations.registry.references import Target
from clickmill.storage.store import Output

RECIPE = "recipe.toml"
REPORT = "report.html"
FINDINGS = "findings.json"
PROFILE = "data_profile.json"
IMPORTANCE = "importance.json"
_RECIPE_CRC = "clickmill.recipe_crc32"
_PACKAGES = (
    "clickmill torch torchrec fbgemm-gpu fbgemm-gpu-cpu torchx prefect mlflow mlflow-skinny "
    "pyarrow numpy"
)
_MOST_NAMED = 4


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
    number = int(known.version if known else tags.get(runs.VERSION, 0)) or None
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
        "decision": versions.record_of(known).decision if known else tags.get(runs.DECISION),
        "error": tags.get(runs.ERROR),
        "test_auc": run.data.metrics.get("test_auc"),
    }


def packages() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@dataclass(frozen=True)
class Origin:
    """The settings, files and packages that a model was made from. Unknown ones are empty."""

    settings: Mapping[str, Any]
    #: Each file's digest, by its path.
    files: Mapping[str, str]
    packages: Mapping[str, str]
    #: The digests of the files that the model has learnt, of which ``files`` may lack some.
    learnt: Container[str] = ()

    @classmethod
    def of(cls, recipe: Mapping[str, Any], lineage: Mapping[str, Any]) -> Self:
        """From a recipe's values, and a ``lineage.json``."""
        files = {file["path"]: file["digest"] for file in lineage["files"]}
        learnt = {file["digest"] for file in lineage["files"] if file["learnt"]}
        return cls(settings_of(recipe), files, lineage["packages"], learnt)

    @classmethod
    def of_run(cls, client: MlflowClient, run: Run) -> Self:
        return cls.of(tomllib.loads(read_recipe(client, run)), read_lineage(client, run))


def settings_of(values: Mapping[str, Any]) -> dict[str, Any]:
    """A recipe's values by dotted key, with the defaults of any settings that it lacks."""
    return dict(dotted_keys(Recipe().model_dump(mode="json"))) | dict(dotted_keys(values))


def changes(first: Origin, second: Origin) -> dict[str, Any]:
    """The settings and packages that differ, and the files that only one of the runs has.

    A kind is None unless it is known for both runs.
    """
    files = {"only_first": _only_in(first, second), "only_second": _only_in(second, first)}
    return {
        "settings": _differing(first.settings, second.settings),
        "files": files if first.files and second.files else None,
        "packages": _differing(first.packages, second.packages),
    }


def _differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, list[Any]] | None:
    pairs = {key: [first.get(key), second.get(key)] for key in {**first, **second}}
    return {key: [a, b] for key, (a, b) in pairs.items() if a != b} if first and second else None


def _only_in(origin: Origin, other: Origin) -> list[str]:
    digests = {*other.files.values()}
    return [p for p, d in origin.files.items() if d not in digests and d not in other.learnt]


def describe_changes(found: Mapping[str, Any]) -> dict[str, str]:
    """A line each for the settings, the files and the packages."""
    lines = {}
    for kind in ("settings", "files", "packages"):
        if (changed := found[kind]) is None:
            parts = ["not known"]
        elif kind == "files":
            verbs = {"adds": changed["only_second"], "drops": changed["only_first"]}
            parts = [f"{verb} {_named(paths)}" for verb, paths in verbs.items() if paths]
        else:
            parts = [f"{key} from {_shown(a)} to {_shown(b)}" for key, (a, b) in changed.items()]
        lines[kind.capitalize()] = "; ".join(parts) or "the same"
    return lines


def _shown(value: Any) -> str:
    """A setting's value, short enough for a line."""
    text = "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= 80 else f"…{text[-79:]}"


def _named(paths: Sequence[str]) -> str:
    names = ["/".join(p.split("/")[-2:]) if "=" in p else os.path.basename(p) for p in paths]
    named, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    return f"{named} and {more:,} more" if more > 0 else named

"""What a collection must leave alone."""

from dataclasses import dataclass, field
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill.tracking import aliases, artifacts, registry, runs
from clickmill.tracking.client import FORMAT, check_format, every
from clickmill.workspace import Workspace
from tasks.journal import journals

KINDS = ("checkpoint", "export")


@dataclass(frozen=True)
class Policy:
    #: What was last used before this time is old.
    cutoff: float
    champions: int
    #: Free only what runs of this name alone have used. None: all names.
    name: str | None = None


@dataclass
class Needs:
    outputs: set[str] = field(default_factory=set)
    #: Stage keys whose every attempt stays, finished or not.
    keys: set[tuple[str, str]] = field(default_factory=set)
    #: The keys that runs of the policy's name have used.
    own_keys: set[tuple[str, str]] = field(default_factory=set)
    #: A run is parsing, and which files' shards it has found is not known yet.
    parsing: bool = False
    #: MLflow runs that are old and in scope, with their names, so their copies may go.
    old_runs: list[tuple[str, Run]] = field(default_factory=list)
    #: Folders of old flow runs that can be removed.
    leftovers: list[str] = field(default_factory=list)


def find_needs(client: MlflowClient, workspace: Workspace, policy: Policy) -> Needs:
    needs = Needs()
    records = [(j, record, j.is_running()) for j in journals(workspace) if (record := j.read())]
    compared = {(r["name"], r["champion"]) for _, r, running in records if running}
    serving = _from_mlflow(client, policy, needs, compared)

    newest: dict[tuple[str, bool], dict[str, Any]] = {}
    for journal, record, running in sorted(records, key=lambda entry: entry[1]["written"]):
        ids = {stage: entry["id"] for stage, entry in record.get("outputs", {}).items()}
        keys = set(record.get("keys", {}).items())
        in_scope = policy.name in (None, record["name"])
        if in_scope:
            needs.own_keys |= keys
        if running or not in_scope or record["written"] >= policy.cutoff:
            needs.outputs |= set(ids.values())
            needs.keys |= {(stage, key) for stage, key in keys if running or stage not in ids}
            needs.parsing |= running and "preprocess" not in ids
        else:
            needs.leftovers.append(str(journal.folder / "downloads"))
        if ids.get("export") in serving:
            # Its shards are not among these: a model can serve and be compared without them.
            needs.outputs |= {id for stage, id in ids.items() if stage != "preprocess"}
        if "preprocess" in ids:
            # An experiment on other files must not cost the schedule its shards.
            newest[record["name"], record["trigger"] == "schedule"] = ids
    needs.outputs |= {ids["preprocess"] for ids in newest.values()}
    return needs


def protected_versions(client: MlflowClient, name: str, champions: int) -> set[int]:
    return {*registry.aliases(client, name).values(), *aliases.champions(client, name)[:champions]}


def _from_mlflow(
    client: MlflowClient, policy: Policy, needs: Needs, compared: set[tuple[str, int | None]]
) -> set[str]:
    """Note what MLflow's runs and versions need. Returns the protected versions' outputs."""
    serving: set[str] = set()
    started_from: set[str | None] = set()
    for experiment in every(client.search_experiments):
        name = experiment.name
        ours = [run for run in runs.search(client, name) if FORMAT in run.data.tags]
        for run in ours:
            check_format(run.data.tags, f"Run {run.info.run_id}")
            running = run.info.status == "RUNNING"
            if running:
                started_from |= {run.data.tags.get(tag) for tag in runs.STARTED_FROM.values()}
            recent = (run.info.end_time or run.info.start_time) / 1000 >= policy.cutoff
            if running or recent or policy.name not in (None, name):
                needs.outputs |= _used_by(run)
            else:
                needs.old_runs.append((name, run))
        if ours:
            kept = protected_versions(client, name, policy.champions)
            for version in registry.versions(client, name):
                number = int(version.version)
                if version.run_id and (number in kept or (name, number) in compared):
                    serving |= _used_by(client.get_run(version.run_id))
    for _, run in needs.old_runs:
        if run.info.run_id in started_from:
            needs.outputs |= _used_by(run)
    needs.old_runs = [(n, run) for n, run in needs.old_runs if run.info.run_id not in started_from]
    needs.outputs |= serving
    return serving


def _used_by(run: Run) -> set[str]:
    return {run.data.tags[tag] for kind in KINDS if (tag := artifacts.USES + kind) in run.data.tags}

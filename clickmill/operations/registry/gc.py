"""Garbage collection of the stage store and of MLflow's artifacts, by mark and sweep.

Journals, runs and versions mark what is needed, and other old outputs are freed. Lineage stays.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill import storage
from clickmill.config.operations import RetentionConfig
from clickmill.core.errors import DamagedError
from clickmill.core.stage_names import ALL_STAGES
from clickmill.formats.manifests import PreprocessManifest
from clickmill.operations.registry import aliases, artifacts, runs, versions
from clickmill.operations.registry.client import FORMAT, Denied, check_format, every, tag_equals
from clickmill.operations.registry.database import back_up
from clickmill.operations.registry.lock import locked
from clickmill.operations.registry.uploads import RESUME
from clickmill.storage.store import LISTS_SHARDS, Store, load_manifest
from clickmill.storage.workspace import Workspace, journals

KINDS = ("checkpoint", "export")
_FREEABLE = (*KINDS, RESUME, "profile")
SHARED_STORE = (
    "The stage store that CLICKMILL_STORE names was left alone, because other work folders may "
    "be using it. Only MLflow's copies are freed."
)


@dataclass(frozen=True)
class Policy:
    """What may be freed."""

    #: What was last used before this time is old.
    cutoff: float
    champions: int
    #: Free only what runs of this name alone have used. None: all names.
    name: str | None = None


@dataclass
class Needs:
    """What the mark phase found."""

    #: The ids of the outputs that stay.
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


@dataclass(frozen=True)
class Freed:
    """One item that was freed, or that a dry run would free."""

    what: str
    location: str
    bytes: int


def collect(
    client: MlflowClient,
    workspace: Workspace,
    retention: RetentionConfig,
    name: str | None = None,
    dry_run: bool = False,
) -> list[Freed]:
    """Free what runs of one name, or of all, no longer need. ``retention.days`` must be set."""
    assert retention.days is not None
    # A run takes this lock to claim a key, so none can find an output that is about to go.
    with storage.lock(workspace.lock("gc")):
        policy = Policy(time.time() - retention.days * 86_400, retention.champions, name)
        needs = _find_needs(client, workspace, policy)
        freed: list[Freed] = []
        denied = None
        try:
            freed += _sweep_mlflow(client, policy, needs, dry_run)
        except Denied as error:
            denied = error
        if freed and not dry_run:
            back_up(workspace)
        if workspace.owns_store:
            freed += _sweep_store(workspace.store, policy, needs, dry_run)
        for folder in filter(storage.exists, needs.leftovers):
            freed.append(Freed("download", folder, storage.size(folder)))
            if not dry_run:
                storage.remove(folder)
    if denied:
        raise denied
    return freed


def _find_needs(client: MlflowClient, workspace: Workspace, policy: Policy) -> Needs:
    needs = Needs()
    # A command's journal has only claims, and a damaged one has lost its fields.
    blank: dict[str, Any] = {"name": None, "champion": None, "trigger": None, "written": 0}
    records = [(j, blank | j.read(), j.is_running()) for j in journals(workspace)]
    compared = {(r["name"], r["champion"]) for _, r, running in records if running}
    serving = _from_mlflow(client, policy, needs, compared)

    newest: dict[tuple[str, bool], dict[str, Any]] = {}
    for journal, record, running in sorted(records, key=lambda entry: entry[1]["written"]):
        outputs = record.get("outputs", {})
        ids = {stage: entry["id"] for stage, entry in outputs.items()}
        keys = journal.claims()
        in_scope = policy.name in (None, record["name"])
        if in_scope:
            needs.own_keys |= keys
        if running or not in_scope or record["written"] >= policy.cutoff:
            needs.outputs |= set(ids.values())
            # Where a run that has ended noted its output, the key's other attempts may go.
            noted = {(stage, entry["key"]) for stage, entry in outputs.items()}
            needs.keys |= keys if running else keys - noted
            needs.parsing |= running and ("preprocess" not in ids or _is_parsing(workspace, keys))
        else:
            needs.leftovers.append(str(journal.folder / "downloads"))
        if ids.get("export") in serving:
            # Its shards need not stay: a model can serve and be compared without them.
            needs.outputs |= {id for stage, id in ids.items() if stage != "preprocess"}
        if "preprocess" in ids:
            # An experiment on other files must not cost the schedule its shards.
            newest[record["name"], record["trigger"] == "schedule"] = ids
    needs.outputs |= {ids["preprocess"] for ids in newest.values()}
    return needs


def _is_parsing(workspace: Workspace, keys: set[tuple[str, str]]) -> bool:
    """Whether any of a run's keys is for a list of shards that is not written yet."""
    try:
        return any(
            stage in LISTS_SHARDS and not workspace.store.find(stage, key) for stage, key in keys
        )
    except DamagedError:  # The run makes it again.
        return True


def _protected_versions(client: MlflowClient, name: str, champions: int) -> set[int]:
    held = versions.aliases(client, name)
    kept = {*held.values(), *aliases.champions(client, name)[:champions]}
    if champion := held.get(aliases.CHAMPION):
        kept.add(versions.best_before(client, name, champion))
    return kept


def _from_mlflow(
    client: MlflowClient, policy: Policy, needs: Needs, compared: set[tuple[str, int | None]]
) -> set[str]:
    """Note what MLflow's runs and versions need. Returns the protected versions' outputs."""
    serving: set[str] = set()
    started_from: set[str | None] = set()
    for experiment in every(client.search_experiments):
        name = experiment.name
        ours = f"tags.`{FORMAT}` IS NOT NULL"
        for run in runs.search(client, name, ours, f"tags.`{runs.SWEPT}` IS NULL"):
            check_format(run.data.tags, f"Run {run.info.run_id}")
            running = run.info.status == "RUNNING"
            if running:
                started_from |= {run.data.tags.get(tag) for tag in runs.STARTED_FROM.values()}
            recent = (run.info.end_time or run.info.start_time) / 1000 >= policy.cutoff
            if running or recent or policy.name not in (None, name):
                needs.outputs |= _used_by(run)
            else:
                needs.old_runs.append((name, run))
        if client.search_runs([experiment.experiment_id], ours, max_results=1):
            kept = _protected_versions(client, name, policy.champions)
            for version in versions.list_versions(client, name):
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


def _sweep_mlflow(
    client: MlflowClient, policy: Policy, needs: Needs, dry_run: bool
) -> Iterator[Freed]:
    for name, run in needs.old_runs:
        run_id = run.info.run_id
        present = {entry.path for entry in artifacts.listing(client, run_id)}
        left = present.intersection(_FREEABLE)
        for kind in (kind for kind in _FREEABLE if kind in present):
            held = run.data.tags.get(artifacts.HOLDS + kind)
            if held in needs.outputs:
                continue
            size = artifacts.size(client, run_id, kind)
            if not dry_run:
                artifacts.check_writable(client, run_id)
                artifacts.check_deletable(client, run_id)
                if held and kind == "export" and not _retire(client, name, held, policy):
                    continue
                if held:
                    client.delete_tag(run_id, artifacts.HOLDS + kind)
                artifacts.delete(client, run_id, kind)
                left.remove(kind)
            yield Freed(f"MLflow {kind}", f"runs:/{run_id}/{kind}", size)
        if not (left or dry_run):
            client.set_tag(run_id, runs.SWEPT, "true")


def _retire(client: MlflowClient, name: str, export_id: str, policy: Policy) -> bool:
    """Tag an export's versions as freed. Returns False if one has just been promoted."""
    with locked(client, name) as lock:
        found = versions.list_versions(client, name, tag_equals(versions.EXPORT, export_id))
        if _protected_versions(client, name, policy.champions) & {int(v.version) for v in found}:
            return False
        lock.renew()
        for version in found:
            client.set_model_version_tag(name, version.version, versions.FREED, "true")
    return True


def _sweep_store(store: Store, policy: Policy, needs: Needs, dry_run: bool) -> list[Freed]:
    """Free outputs of every kind in the store, and then the shards that no output lists."""
    shards = {}
    for output in (output for stage in LISTS_SHARDS for output in store.outputs(stage)):
        with suppress(DamagedError):  # The run that needs it makes it again.
            files = load_manifest(output.path, PreprocessManifest).files
            shards[output.path] = {file.output for file in files}
    freed = []
    others = sorted({*storage.names(store.root)} - {*ALL_STAGES, "parse"})
    # Later stages first, so that a sweep which is cut short leaves no output without its inputs.
    for stage in (*others, *reversed(ALL_STAGES)):
        for key in store.keys(stage):
            in_scope = policy.name is None or (stage, key) in needs.own_keys
            if in_scope and (stage, key) not in needs.keys:
                freed += _sweep_key(store, stage, key, needs.outputs, policy.cutoff, dry_run)
    if needs.parsing:
        return freed
    gone = {item.location for item in freed}
    kept = {id for path, ids in shards.items() if path not in gone for id in ids}
    released = {id for path, ids in shards.items() if path in gone for id in ids}
    for key in storage.names(storage.join(store.root, "parse")):
        attempts = storage.names(storage.join(store.root, "parse", key))
        if policy.name is None or released.intersection(attempts):
            freed += _sweep_key(store, "parse", key, kept, policy.cutoff, dry_run)
    return freed


def _sweep_key(
    store: Store, stage: str, key: str, kept: set[str], cutoff: float, dry_run: bool
) -> list[Freed]:
    """Free a key's old attempts. Its lock and pointer stay: a process may be opening them."""
    freed = []
    with storage.try_lock(store.lock_path(stage, key)) as idle:
        for attempt in storage.names(storage.join(store.root, stage, key)) if idle else []:
            folder = storage.join(store.root, stage, key, attempt)
            if attempt in kept or not os.path.isdir(folder) or os.path.getmtime(folder) >= cutoff:
                continue
            freed.append(Freed(stage, folder, storage.size(folder)))
            if not dry_run:
                store.delete(stage, key, attempt)
    return freed

"""Garbage collection of the stage store and of MLflow's artifacts, by mark and sweep.

Journals, runs and versions mark what is needed, and other old outputs are freed. Lineage stays.
"""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from clickmill import storage
from clickmill.config.operations import RetentionConfig
from clickmill.core.errors import DamagedError
from clickmill.core.stage_names import ALL_STAGES
from clickmill.operations.registry import aliases, artifacts, pages, runs, versions
from clickmill.operations.registry.client import FORMAT, Denied, check_format, every, tag_equals
from clickmill.operations.registry.database import back_up
from clickmill.operations.registry.lock import locked
from clickmill.operations.registry.uploads import RESUME
from clickmill.storage.store import FORMAT_VERSION, LISTED, LISTS_SHARDS, MANIFEST
from clickmill.storage.workspace import Journal, Workspace, journals

KINDS = ("checkpoint", "export")
_FREEABLE = (*KINDS, RESUME, "profile")
SHARED_STORE = (
    "The stage store that CLICKMILL_STORE names was left alone, because other work folders may "
    "be using it. Only MLflow's copies are freed."
)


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
    # A run takes this lock to claim a key, so none can find an output that is about to go.
    with storage.lock(workspace.lock("gc")):
        return _Collector(client, workspace, name, retention, dry_run).run()


def collect_nights(
    client: MlflowClient, retention: RetentionConfig, name: str, nights: Sequence[Journal]
) -> list[Freed]:
    """Free the stage outputs that only these past nights of a running backfill have used.

    Their versions stay whole in MLflow, from which the backfill can resume.
    """
    workspace = nights[0].workspace
    with storage.lock(workspace.lock("gc")):
        return _Collector(client, workspace, name, retention, False, nights).run()


@dataclass
class _Collector:
    """One collection: what it may free, what the mark phase found, and what it has freed."""

    client: MlflowClient
    workspace: Workspace
    #: Free only what runs of this name alone have used. None: all names.
    name: str | None
    retention: RetentionConfig
    dry_run: bool
    #: If any, only the outputs of these nights of a backfill may go, however recent they are.
    nights: Sequence[Journal] = ()
    #: What was last used before this time is old.
    cutoff: float = field(init=False)
    #: The ids of the outputs that stay.
    outputs: set[str] = field(default_factory=set)
    #: Stage keys whose every attempt stays, finished or not.
    keys: set[tuple[str, str]] = field(default_factory=set)
    #: The keys that runs of ``name`` have used.
    own_keys: set[tuple[str, str]] = field(default_factory=set)
    #: A run is parsing, and which files' shards it has found is not known yet.
    parsing: bool = False
    #: MLflow runs that are old and in scope, with their names, so their copies may go.
    old_runs: list[tuple[str, Run]] = field(default_factory=list)
    #: Folders of old flow runs that can be removed.
    leftovers: list[str] = field(default_factory=list)
    freed: list[Freed] = field(default_factory=list)

    def run(self) -> list[Freed]:
        self.cutoff = self.retention.cutoff()
        self._mark()
        denied = None
        try:
            for name, run in self.old_runs:
                self._sweep_run(name, run)
        except Denied as error:
            denied = error
        if self.freed and not self.dry_run:
            back_up(self.workspace)
        if self.workspace.owns_store:
            self._sweep_store()
        for folder in filter(storage.exists, self.leftovers):
            self.freed.append(Freed("download", folder, storage.size(folder)))
            if not self.dry_run:
                storage.remove(folder)
        if denied:
            raise denied
        return self.freed

    def _mark(self) -> None:
        # A command's journal has only claims, and a damaged one has lost its fields.
        blank: dict[str, Any] = {"name": None, "champion": None, "trigger": None, "written": 0}
        records = [(j, blank | j.read(), j.is_running()) for j in journals(self.workspace)]
        if self.nights:
            # The backfill's own journal has what it used between nights, and is done with.
            backfill = Journal(self.workspace, self.nights[0].flow_run_id)
            self.own_keys = {key for each in (backfill, *self.nights) for key in each.claims()}
            records = [entry for entry in records if entry[0] != backfill]
        compared = {(r["name"], r["champion"]) for _, r, running in records if running}
        serving = self._mark_mlflow(compared)

        newest: dict[tuple[str, bool], str] = {}
        for journal, record, running in sorted(records, key=lambda entry: entry[1]["written"]):
            outputs = record.get("outputs", {})
            ids = {stage: entry["id"] for stage, entry in outputs.items()}
            keys = journal.claims()
            in_scope = self.name in (None, record["name"])
            if in_scope and not self.nights:
                self.own_keys |= keys
            recent = record["written"] >= self.cutoff and journal not in self.nights
            if running or recent or (record["name"] and not in_scope):
                self.outputs.update(ids.values())
                # Where a run that has ended noted its output, the key's other attempts may go.
                noted = {(stage, entry["key"]) for stage, entry in outputs.items()}
                self.keys |= keys if running else keys - noted
                self.parsing |= running and ("preprocess" not in ids or self._is_parsing(keys))
            else:
                self.leftovers.append(str(journal.folder / "downloads"))
            if ids.get("export") in serving:
                # Its shards need not stay: a model can serve and be compared without them.
                self.outputs |= {id for stage, id in ids.items() if stage != "preprocess"}
            if "preprocess" in ids:
                # An experiment on other files must not cost the schedule its shards.
                newest[record["name"], record["trigger"] == "schedule"] = ids["preprocess"]
        self.outputs.update(serving, newest.values())

    def _is_parsing(self, keys: set[tuple[str, str]]) -> bool:
        """Whether any of a run's keys is for a list of shards that is not written yet."""
        store = self.workspace.store
        try:
            return any(stage in LISTS_SHARDS and not store.find(stage, key) for stage, key in keys)
        except DamagedError:  # The run makes it again.
            return True

    def _mark_mlflow(self, compared: set[tuple[str, int | None]]) -> set[str]:
        """Note what MLflow's runs need. Returns the outputs of the protected versions."""
        client, ours = self.client, f"tags.`{FORMAT}` IS NOT NULL"
        found: list[tuple[str, Run]] = []
        serving: set[str] = set()
        for experiment in every(client.search_experiments):
            name = experiment.name
            for run in runs.search(client, name, ours, f"tags.`{runs.SWEPT}` IS NULL"):
                check_format(run.data.tags, f"Run {run.info.run_id}")
                found.append((name, run))
            if client.search_runs([experiment.experiment_id], ours, max_results=1):
                kept = self._protected_versions(name)
                known = {int(each.version): each for each in versions.list_versions(client, name)}
                for number in known.keys() & {number for of, number in compared if of == name}:
                    kept |= {number, versions.best_before(client, name, number)}
                for number, version in known.items():
                    if version.run_id and number in kept:
                        serving |= _used_by(client.get_run(version.run_id))
        running = [run for _, run in found if run.info.status == "RUNNING"]
        running_ids = {run.info.run_id for run in running}
        starts = {run.data.tags.get(tag) for run in running for tag in runs.STARTED_FROM.values()}
        in_use = starts | running_ids
        replayed = {night.read().get("mlflow_run_id") for night in self.nights} - in_use
        for name, run in (each for each in found if each[1].info.run_id not in replayed):
            recent = (run.info.end_time or run.info.start_time) / 1000 >= self.cutoff
            tags = run.data.tags
            # A running backfill goes on from one of its nights, also after a scheduled run's turn.
            is_night = runs.BACKFILL_DAY in tags and tags.get(runs.PARENT) in running_ids
            if recent or is_night or run.info.run_id in in_use or self.name not in (None, name):
                self.outputs |= _used_by(run)
            elif not self.nights:
                self.old_runs.append((name, run))
        return serving

    def _protected_versions(self, name: str) -> set[int]:
        held = versions.aliases(self.client, name)
        # Rollbacks step back through the succession, which a rolled-back version has left.
        line = aliases.succession(self.client, name)[::-1] or aliases.champions(self.client, name)
        kept = {*held.values(), *[*dict.fromkeys(line)][: self.retention.champions]}
        if champion := held.get(versions.CHAMPION):
            kept.add(versions.best_before(self.client, name, champion))
        return kept

    def _sweep_run(self, name: str, run: Run) -> None:
        client, run_id = self.client, run.info.run_id
        left = {entry.path for entry in artifacts.listing(client, run_id)} & {*_FREEABLE}
        for kind in _FREEABLE:
            held = run.data.tags.get(artifacts.HOLDS + kind)
            if kind not in left or held in self.outputs:
                continue
            size = artifacts.size(client, run_id, kind)
            if not self.dry_run:
                artifacts.check_deletable(client, run_id)
                if held and kind == "export" and not self._retire(name, held):
                    continue
                if held:
                    client.delete_tag(run_id, artifacts.HOLDS + kind)
                artifacts.delete(client, run_id, kind)
                left.remove(kind)
            self.freed.append(Freed(f"MLflow {kind}", f"runs:/{run_id}/{kind}", size))
        if not (left or self.dry_run):
            client.set_tag(run_id, runs.SWEPT, "true")

    def _retire(self, name: str, export: str) -> bool:
        """Tag an export's versions as freed. Returns False if one has just been promoted."""
        with locked(self.client, name) as lock:
            found = versions.list_versions(self.client, name, tag_equals(versions.EXPORT, export))
            if self._protected_versions(name) & {int(version.version) for version in found}:
                return False
            lock.renew()
            for version in found:
                self.client.set_model_version_tag(name, version.version, versions.FREED, "true")
            pages.refresh(lock)
        return True

    def _sweep_store(self) -> None:
        """Free outputs of every kind in the store, and then the shards that no output lists."""
        store = self.workspace.store
        shards = store.shard_lists()
        others = sorted({*storage.names(store.root)} - {*ALL_STAGES, *LISTED})
        # Later stages first, so that a sweep that is cut short leaves no output without its inputs.
        for stage in (*others, *reversed(ALL_STAGES)):
            for key in store.keys(stage):
                # Only its list shows whose a shard is, so that waits until the shard can go too.
                waits = self.parsing and stage in LISTS_SHARDS
                is_own = (stage, key) in self.own_keys and not waits
                in_scope = self.name is None or is_own or not store.attempts(stage, key)
                if in_scope and (stage, key) not in self.keys:
                    self._sweep_key(stage, key, self.outputs)
        if self.parsing:
            return
        gone = {item.location for item in self.freed}
        kept = {id for path, ids in shards.items() if path not in gone for id in ids}
        released = {id for path, ids in shards.items() if path in gone for id in ids}
        for kind in reversed(LISTED):
            for key in storage.names(storage.join(store.root, kind)):
                attempts = store.attempts(kind, key)
                if self.name is None or released.intersection(attempts) or not attempts:
                    self._sweep_key(kind, key, kept)

    def _sweep_key(self, stage: str, key: str, kept: set[str]) -> None:
        """Free a key's old attempts, and its folder once it has none."""
        store, cutoff = self.workspace.store, time.time() if self.nights else self.cutoff
        with storage.try_lock(store.lock_path(stage, key)) as idle:
            for attempt in store.attempts(stage, key) if idle else []:
                path = storage.join(store.root, stage, key, attempt)
                is_unused = attempt not in kept and os.path.isdir(path)
                if is_unused and os.path.getmtime(path) < cutoff and _is_of(stage, path):
                    self.freed.append(Freed(stage, path, storage.size(path)))
                    if not self.dry_run:
                        store.delete(stage, key, attempt)
            if idle and not (self.dry_run or store.attempts(stage, key)):
                storage.remove(storage.join(store.root, stage, key))


def _is_of(stage: str, attempt: str) -> bool:
    """Whether an attempt lies in its own stage's folder, and not in a user's copy of that."""
    manifest = storage.read_optional(storage.join(attempt, MANIFEST), FORMAT_VERSION)
    return stage in (*ALL_STAGES, *LISTED) or manifest.get("stage") == stage


def _used_by(run: Run) -> set[str]:
    return {run.data.tags[tag] for kind in KINDS if (tag := artifacts.USES + kind) in run.data.tags}

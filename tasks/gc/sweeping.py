"""Removing what nothing needs, from the stage store and from MLflow. Lineage always stays."""

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass

from mlflow import MlflowClient
from prefect import get_run_logger

from clickmill import storage
from clickmill.operations.config import RetentionConfig
from clickmill.resources import describe_bytes
from clickmill.stages import STAGES
from clickmill.store import MANIFEST, Store
from clickmill.tracking import artifacts, registry
from clickmill.tracking.client import tag_equals
from clickmill.workspace import Workspace
from tasks.context import Run
from tasks.gc.keeping import KINDS, Needs, Policy, find_needs, protected_versions
from tasks.publishing.relay import RESUME
from tasks.retries import patient_task

SHARED_STORE = (
    "The stage store that CLICKMILL_STORE names was left alone, because other work folders may "
    "be using it. Only MLflow's copies are freed."
)
#: Later stages first, so that a sweep which is cut short leaves no output without its inputs.
_STAGES = ("charts", "comparison", "baseline", "unseen", "profile", *reversed(STAGES))


@dataclass(frozen=True)
class Freed:
    what: str
    location: str
    bytes: int


@patient_task
def apply_retention(run: Run) -> None:
    freed = collect(run.client, run.workspace, run.recipe.retention, run.recipe.name)
    size = describe_bytes(sum(item.bytes for item in freed))
    if not run.workspace.owns_store:
        get_run_logger().warning(SHARED_STORE)
    get_run_logger().info("Retention freed %s in %d folders.", size, len(freed))


def collect(
    client: MlflowClient,
    workspace: Workspace,
    retention: RetentionConfig,
    name: str | None = None,
    dry_run: bool = False,
) -> list[Freed]:
    assert retention.days is not None
    # A run takes this lock to claim a key, so none can find an output that is about to go.
    with storage.lock(workspace.lock("gc")):
        policy = Policy(time.time() - retention.days * 86_400, retention.champions, name)
        needs = find_needs(client, workspace, policy)
        freed = list(_sweep_mlflow(client, policy, needs, dry_run))
        if workspace.owns_store:
            freed += _sweep_store(workspace.store, policy, needs, dry_run)
        for folder in filter(storage.exists, needs.leftovers):
            freed.append(Freed("download", folder, storage.size(folder)))
            if not dry_run:
                storage.remove(folder)
    return freed


def _sweep_mlflow(
    client: MlflowClient, policy: Policy, needs: Needs, dry_run: bool
) -> Iterator[Freed]:
    for name, run in needs.old_runs:
        run_id = run.info.run_id
        present = {entry.path for entry in artifacts.listing(client, run_id)}
        for kind in (kind for kind in (*KINDS, RESUME) if kind in present):
            held = run.data.tags.get(artifacts.HOLDS + kind)
            if held in needs.outputs:
                continue
            size = artifacts.size(client, run_id, kind)
            if not dry_run:
                artifacts.check_writable(client, run_id)
                if held and kind == "export" and not _retire(client, name, held, policy):
                    continue
                if held:
                    client.delete_tag(run_id, artifacts.HOLDS + kind)
                artifacts.delete(client, run_id, kind)
            yield Freed(f"MLflow {kind}", f"runs:/{run_id}/{kind}", size)


def _retire(client: MlflowClient, name: str, export_id: str, policy: Policy) -> bool:
    """Mark an export's versions as without files, unless one has just been promoted."""
    with registry.locked(client, name):
        found = registry.versions(client, name, tag_equals(registry.EXPORT, export_id))
        if protected_versions(client, name, policy.champions) & {int(v.version) for v in found}:
            return False
        for version in found:
            client.set_model_version_tag(name, version.version, registry.FREED, "true")
    return True


def _sweep_store(store: Store, policy: Policy, needs: Needs, dry_run: bool) -> list[Freed]:
    shards = {
        output.path: {file["output"] for file in output.manifest["files"]}
        for output in store.outputs("preprocess")
    }
    freed = []
    for stage in _STAGES:
        for key in storage.names(storage.join(store.root, stage)):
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
    """The key's lock and pointer stay: another process may be about to open them."""
    freed = []
    with storage.try_lock(store.lock_path(stage, key)) as idle:
        for attempt in storage.names(storage.join(store.root, stage, key)) if idle else []:
            folder = storage.join(store.root, stage, key, attempt)
            if attempt in kept or not os.path.isdir(folder) or os.path.getmtime(folder) >= cutoff:
                continue
            freed.append(Freed(stage, folder, storage.size(folder)))
            if not dry_run:
                # Without its manifest, what an interrupted removal leaves is no output.
                storage.remove(storage.join(folder, MANIFEST))
                storage.remove(folder)
    return freed

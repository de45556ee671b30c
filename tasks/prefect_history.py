"""Deleting old flow runs from Prefect, with their task runs, logs, artifacts and events.

A server may be shared, so a flow run counts as ours only on evidence: it has a journal in the work
folder, or belongs to the deployment of a run that has. Prefect's own vacuum knows no such scope.
"""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import UTC, datetime
from itertools import count
from typing import Any, TypeVar
from uuid import UUID

from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import ArtifactFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, TaskRun
from prefect.client.schemas.sorting import ArtifactSort, FlowRunSort, TaskRunSort
from prefect.exceptions import ObjectNotFound

from clickmill.operations.environment import prefect_database
from clickmill.operations.history import Expiry, drop_links
from clickmill.operations.registry.gc import Freed
from clickmill.storage.databases import compact, open_database
from clickmill.storage.workspace import Journal, Workspace, journals

_PAGE = 100
T = TypeVar("T")


def free_flow_runs(expiry: Expiry, spent: Sequence[Journal]) -> tuple[list[Freed], list[Journal]]:
    """Delete the old flow runs that have ended, and whose journals are all among the ``spent``.

    Returns them, and the spent journals that may follow: a flow run that Prefect has yet to finish,
    such as a retry that waits for its turn, keeps its own.
    """
    known = journals(expiry.workspace)
    staying = {journal.flow_run_id for journal in {*known} - {*spent}}
    own = {journal.flow_run_id for journal in known if expiry.covers(journal.read())}
    with get_client(sync_client=True) as client:
        found = {str(run.id): run for run in _own_flow_runs(client, own, expiry.cutoff)}
        live = {id for id, run in found.items() if not _ended_before(run, expiry.cutoff)}
        ended = [run for id, run in sorted(found.items()) if id not in live]
        old = [run for run in ended if str(run.id) not in staying]
        for run in old if not expiry.dry_run else []:
            drop_links([journal for journal in known if journal.flow_run_id == str(run.id)])
            _delete(client.delete_artifact, _artifacts(client, flow_run_id={"any_": [run.id]}))
            _delete(client.delete_flow_run, [run.id])
    if not expiry.dry_run:
        _purge(expiry.workspace, "flow", [run.id for run in ended], {run.id for run in old})
    freed = [Freed("Prefect run", f"{run.name} ({run.id})", 0) for run in old]
    return freed, [journal for journal in spent if journal.flow_run_id not in live]


def free_task_runs(night: Journal, before: float) -> None:
    """Delete the task runs that a night's backfill, which is still running, had ended by then."""
    of_flow = FlowRunFilter.model_validate({"id": {"any_": [night.flow_run_id]}})
    with get_client(sync_client=True) as client:
        found = _every(client.read_task_runs, flow_run_filter=of_flow, sort=TaskRunSort.ID_DESC)
        old = [run.id for run in found if _ended_before(run, before)]
        for ids in _pages(old):
            _delete(client.delete_artifact, _artifacts(client, task_run_id={"any_": ids}))
        _delete(client.delete_task_run, old)
    _purge(night.workspace, "task", old, {*old})


def _own_flow_runs(client: SyncPrefectClient, ids: Iterable[str], cutoff: float) -> list[FlowRun]:
    """The flow runs with these ids, and those that their deployments had due before the cutoff."""

    def read(**conditions: Any) -> list[FlowRun]:
        wanted = FlowRunFilter.model_validate(conditions)
        return _every(client.read_flow_runs, flow_run_filter=wanted, sort=FlowRunSort.ID_DESC)

    valid = []
    for id in ids:
        with suppress(ValueError):  # Some other folder among the journals.
            valid.append(UUID(id))
    found = [run for page in _pages(valid) for run in read(id={"any_": page})]
    # A run that found nothing new, was collapsed or was refused has no journal.
    due = {"before_": datetime.fromtimestamp(max(cutoff, 0), UTC)}
    for deployment in {run.deployment_id for run in found} - {None}:
        found += read(deployment_id={"any_": [deployment]}, expected_start_time=due)
    return found


def _ended_before(run: FlowRun | TaskRun, moment: float) -> bool:
    return bool(run.state and run.state.is_final() and run.state.timestamp.timestamp() < moment)


def _artifacts(client: SyncPrefectClient, **conditions: Any) -> list[UUID]:
    wanted = ArtifactFilter.model_validate(conditions)
    found = _every(client.read_artifacts, artifact_filter=wanted, sort=ArtifactSort.ID_DESC)
    return [artifact.id for artifact in found if artifact.id]


def _every(read: Callable[..., list[T]], **query: Any) -> list[T]:
    found: list[T] = []
    for offset in count(0, _PAGE):
        found += (page := read(limit=_PAGE, offset=offset, **query))
        if len(page) < _PAGE:
            break
    return found


def _pages(items: list[T]) -> Iterator[list[T]]:
    return (items[start : start + _PAGE] for start in range(0, len(items), _PAGE))


def _delete(delete: Callable[[UUID], None], ids: Iterable[UUID]) -> None:
    for id in ids:
        with suppress(ObjectNotFound):
            delete(id)


def _purge(workspace: Workspace, kind: str, old: Sequence[UUID], deleted: Container[UUID]) -> None:
    """Remove old runs' events and deleted runs' logs from the embedded database, and compact it.

    Prefect has no call that deletes events. It deletes logs in the background, which a temporary
    server may not live to finish.
    """
    if not (old and os.path.exists(file := prefect_database(workspace)[0])):
        return
    events = "SELECT event_id FROM event_resources WHERE resource_id = ?"
    with closing(open_database(file, "rw")) as database:
        for id in old:
            resource = [f"prefect.{kind}-run.{id}"]
            with database:
                database.execute(f"DELETE FROM events WHERE id IN ({events})", resource)
                database.execute(
                    f"DELETE FROM event_resources WHERE event_id IN ({events})", resource
                )
                if id in deleted:
                    database.execute(f"DELETE FROM log WHERE {kind}_run_id = ?", [str(id)])
    compact(file)

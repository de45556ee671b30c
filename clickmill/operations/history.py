"""What runs leave in the work folder beside their outputs: journals, cached digests and logs."""

import os
from collections.abc import Collection, Container, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from clickmill import storage
from clickmill.data.sources.digests import unused_records
from clickmill.operations.registry import pages, runs
from clickmill.operations.registry.client import connect, tag_equals
from clickmill.operations.registry.gc import Freed
from clickmill.storage.logs import free_logs
from clickmill.storage.workspace import Journal, Workspace, journals


@dataclass(frozen=True)
class Expiry:
    """Which history may go."""

    workspace: Workspace
    #: Only that of this name's runs. None: all names.
    name: str | None
    #: What was last written before this time is old.
    cutoff: float
    dry_run: bool = False

    def covers(self, record: dict[str, Any]) -> bool:
        """Whether a journal's record is of a name in scope."""
        return self.name in (None, record.get("name"))


def spent_journals(
    expiry: Expiry, gone: Container[str] = (), nights: Collection[Journal] = ()
) -> list[Journal]:
    """The old journals that nothing needs. ``gone`` has the outputs that a dry run would free.

    ``gc`` knows from journals which outputs to keep and whose they are, so a journal stays while it
    is the newest to name any stored output. With ``nights``, only those are old.
    """
    records = {journal: journal.read() for journal in journals(expiry.workspace)}
    newest_first = sorted(records, key=lambda each: _written(each, records[each]), reverse=True)
    old = [
        journal
        for journal in newest_first
        if expiry.covers(records[journal])
        and (journal in nights if nights else _written(journal, records[journal]) < expiry.cutoff)
        # A killed run's journal says "running" until the next run has closed its records.
        and records[journal].get("state") != "running"
        and not journal.is_running()
    ]
    if not (old and expiry.workspace.owns_store):
        return old
    named: set[tuple[str, ...]] = set()
    for journal in records.keys() - old:
        if records[journal].get("name"):  # No recipe's retention reads a command's claims.
            named |= _stored(journal, records[journal], gone)
    spent = []
    for journal in old:
        if (stored := _stored(journal, records[journal], gone)) <= named:
            spent.append(journal)
        elif records[journal].get("name"):
            named |= stored
    return spent


def _written(journal: Journal, record: dict[str, Any]) -> float:
    with suppress(FileNotFoundError):
        return record.get("written") or os.path.getmtime(journal.folder)
    return 0


def _stored(journal: Journal, record: dict[str, Any], gone: Container[str]) -> set[tuple[str, ...]]:
    """What the store still has of the keys that a run claimed and of the outputs that it noted."""
    store, found = journal.workspace.store, set[tuple[str, ...]]()
    for stage, key in journal.claims():
        paths = (storage.join(store.root, stage, key, each) for each in store.attempts(stage, key))
        if any(path not in gone for path in paths):
            found.add((stage, key))
    for stage, output in journal.outputs().items():
        if output.path not in gone:
            # Each name keeps the shards of its newest run, and of its newest scheduled run.
            owner = (record.get("name", ""), str(record.get("trigger") == "schedule"))
            found.add((output.path, "noted", *(owner if stage == "preprocess" else ())))
    return found


def drop_links(of_flow_run: Sequence[Journal]) -> None:
    """Take the link to these journals' flow run out of its MLflow runs, before it is deleted."""
    for journal in of_flow_run:
        if "mlflow_run_id" in (record := journal.read()):
            client, name = connect(journal.workspace), record["name"]
            for run in runs.search(client, name, tag_equals(runs.FLOW_RUN, journal.flow_run_id)):
                if runs.FLOW_RUN_LINK in run.data.tags:
                    client.delete_tag(run.info.run_id, runs.FLOW_RUN_LINK)
                    pages.describe_run(client, name, run.info.run_id)
            return


def journal_sizes(workspace: Workspace) -> dict[str, int]:
    """The bytes in each journal's folder, but for its downloads, which ``gc`` lists apart."""
    sizes = {}
    for journal in journals(workspace):
        with suppress(FileNotFoundError, NotADirectoryError):
            files = (path for path in journal.folder.iterdir() if path.is_file())
            sizes[str(journal.folder)] = sum(path.stat().st_size for path in files)
    return sizes


def free_files(expiry: Expiry, spent: Sequence[Journal]) -> list[Freed]:
    """Free these journals, and the old digests and logs that no other journal names."""
    workspace, freed = expiry.workspace, []
    for journal in spent:
        with journal.if_idle() as idle:
            if idle:
                freed.append(_free("journal", str(journal.folder), expiry))
    gone = {item.location for item in freed}
    staying = [each.read() for each in journals(workspace) if str(each.folder) not in gone]
    with storage.lock(workspace.lock("history")):
        if freed and workspace.owns_store:
            digests = {file["digest"] for record in staying for file in record.get("sources", ())}
            for location in unused_records(workspace.store.root, digests):
                if os.path.getmtime(location) < expiry.cutoff:
                    freed.append(_free("digest", location, expiry))
        kept = {record["log"] for record in staying if record.get("log")}
        old_logs = free_logs(workspace.logs, expiry.cutoff, kept, expiry.dry_run)
        return freed + [Freed("log", str(path), size) for path, size in old_logs]


def _free(what: str, location: str, expiry: Expiry) -> Freed:
    freed = Freed(what, location, storage.size(location))
    if not expiry.dry_run:
        storage.remove(location)
    return freed

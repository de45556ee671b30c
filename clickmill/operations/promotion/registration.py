"""A run's record of its registration, and completing that record for a run that was killed."""

import tomllib
from collections.abc import Iterator, Sequence
from typing import Any

from mlflow.entities.model_registry import ModelVersion

from clickmill.config.recipe import parse_recipe
from clickmill.core.findings import Finding
from clickmill.formats.manifests import Source, from_record
from clickmill.operations.registry import lineage, runs, versions
from clickmill.operations.registry.client import connect, ignoring
from clickmill.operations.registry.pages.states import Registry
from clickmill.operations.registry.versions import CHAMPION
from clickmill.operations.run import Run
from clickmill.storage.workspace import Journal, Workspace, journals

_KILLED = "This run was killed after it had registered its version. A later run wrote its report."


def note_registration(
    run: Run, version: ModelVersion, decision: str, findings: Sequence[Finding], seconds: float
) -> dict[str, Any]:
    """Store the run's version and decision in MLflow and the journal. Returns that entry."""
    client, name, run_id = run.client, run.recipe.name, run.mlflow_run_id
    runs.set_tags(client, run_id, {runs.VERSION: str(version.version), runs.DECISION: decision})
    made = {
        "version": int(version.version),
        "reused": version.run_id != run_id,
        "seconds": seconds,
        "promoted": any(move.run_id == run_id for move in versions.history(client, name, CHAMPION)),
        "champion": versions.aliases(client, name).get(CHAMPION),
        "decision": decision,
    }
    run.journal.write(registration=made, findings=[finding.to_json() for finding in findings])
    return made


def interrupted(workspace: Workspace, name: str) -> Iterator[Journal]:
    """The journals of a name's runs that were killed once they had their export."""
    for journal in journals(workspace):
        record = journal.read()
        is_killed = record.get("state") == "killed" and record.get("name") == name
        if is_killed and "export" in record.get("outputs", {}):
            yield journal


def resume(journal: Journal) -> Run | None:
    """The run of an idle journal, if it was killed after it made a version or moved an alias.

    Its registration is noted as far as it got. No alias moves: that is left to the next run.
    """
    client, record, stored = connect(journal.workspace), journal.read(), None
    name, run_id = record["name"], record["mlflow_run_id"]
    with ignoring("DOES_NOT_EXIST"):  # It may belong to another tracking server.
        stored = client.get_run(run_id)
    if stored is None or stored.info.lifecycle_stage != "active":
        return None
    registry = Registry.read(client, name)
    moved = next((m for m in registry.moves if m.run_id == run_id and m.version), None)
    made = (number for number, version in registry.known.items() if version.run_id == run_id)
    number = moved.version if moved else next(made, None)
    if number is None or number not in registry.known:
        return None
    recipe = parse_recipe(tomllib.loads(lineage.read_recipe(client, stored)))
    run = Run(
        journal=journal,
        recipe=recipe,
        sources=from_record(tuple[Source, ...], record["sources"]),
        mlflow_run_id=run_id,
        trigger=record["trigger"],
        champion=record["champion"],
        checkpoints=record.get("checkpoints", {}),
    )
    if known := record.get("registration"):
        decision = known["decision"]
    else:
        decision = "not decided, because the run was killed first"
        if moved:
            outcome = "promoted to champion" if moved.alias == CHAMPION else "held back"
            decision = f"{outcome}: {moved.reason}"
            if registry.latest_move(number) == moved:
                versions.set_decision(client, name, number, decision)
        # A backfill must not take this night for done.
        for tag in {runs.BACKFILL_DAY, runs.BACKFILL_KEY} & stored.data.tags.keys():
            client.delete_tag(run_id, tag)
    findings = dict.fromkeys([*findings_so_far(journal), Finding("failure", "note", _KILLED)])
    note_registration(run, registry.known[number], decision, [*findings], 0.0)
    return run


def findings_so_far(journal: Journal) -> list[Finding]:
    """The findings that a run last wrote to its journal."""
    found = journal.read().get("findings", [])
    return [Finding(each["subject"], each["effect"], each["message"]) for each in found]

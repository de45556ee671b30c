"""The last stage: a model version for the export, and the decision whether it serves."""

import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from prefect import get_run_logger

from clickmill.core.errors import UserError
from clickmill.registry import aliases, artifacts, references, runs, versions
from clickmill.registry.aliases import CHALLENGER, CHAMPION
from clickmill.registry.promotion import Verdict, incomparable, judge
from clickmill.runtime.run import Run, export_folder, measure_unseen
from clickmill.storage.store import Output, read_manifest
from tasks.base import Watcher, notify, retrying_task


@dataclass(frozen=True)
class Registration:
    version: int
    reused: bool
    seconds: float
    #: Whether this run moved the champion alias, and where that alias is now.
    promoted: bool
    champion: int | None
    decision: str


@retrying_task
def register(run: Run, outputs: Mapping[str, Output], may_promote: bool) -> Registration:
    watcher, started = Watcher("register"), time.time()
    watcher.announce("started")
    client, name, run_id = run.client, run.recipe.name, run.mlflow_run_id
    held_by = artifacts.locate(client, references.get_run(client, run_id), "export")
    data_time = max(source.mtime_ns for source in run.sources) / 1e9
    version = versions.register(client, name, outputs["export"].id, held_by, data_time, run_id)
    number = int(version.version)
    runs.set_tags(client, run_id, {runs.VERSION: str(number)})

    decision = _decide(run, outputs, number, may_promote)
    runs.set_tags(client, run_id, {runs.DECISION: decision})
    get_run_logger().info("Version %d of %s: %s.", number, name, decision)
    result = Registration(
        version=number,
        reused=version.tags[versions.REGISTERED_BY] != run_id,
        seconds=time.time() - started,
        promoted=any(move.run_id == run_id for move in aliases.history(client, name, CHAMPION)),
        champion=versions.aliases(client, name).get(CHAMPION),
        decision=decision,
    )
    run.journal.write(registration=asdict(result))
    watcher.announce("reused" if result.reused else "done", result.seconds)
    return result


def _decide(run: Run, outputs: Mapping[str, Output], number: int, may_promote: bool) -> str:
    client, name = run.client, run.recipe.name

    def standing() -> tuple[int | None, bool]:
        rolled_back = versions.ROLLED_BACK in versions.get_version(client, name, number).tags
        return versions.aliases(client, name).get(CHAMPION), rolled_back

    # Scoring can take long, so it happens outside the lock, and again if the champion changed.
    while True:
        champion, rolled_back = before = standing()
        if champion == number:
            return "it is the champion"
        if champion is None and not aliases.history(client, name, CHAMPION):
            verdict = Verdict(True, "it is the first version")
        elif not may_promote:
            return "not considered for champion, which takes --promote or a schedule"
        elif rolled_back:
            verdict = Verdict(False, "it was rolled back, so only `clickmill promote` restores it")
        elif champion is None:
            verdict = Verdict(True, "there is no champion")
        else:
            verdict = _compare(run, outputs, number, champion)
        with versions.locked(client, name):
            if standing() == before:
                return _apply(run, number, champion, verdict)


def _compare(run: Run, outputs: Mapping[str, Output], number: int, champion: int) -> Verdict:
    try:
        theirs = export_folder(run, champion)
    except UserError as error:
        return Verdict(False, f"the champion cannot be scored ({error})")
    ours = outputs["export"].path
    our_time, their_time = (
        float(versions.get_version(run.client, run.recipe.name, version).tags[versions.DATA_TIME])
        for version in (number, champion)
    )
    if reason := incomparable(read_manifest(ours), read_manifest(theirs), (our_time, their_time)):
        return Verdict(False, reason)
    both = [
        measure_unseen(run, folder, outputs, "val", unseen_by=theirs) for folder in (ours, theirs)
    ]
    for side, metrics in zip(("candidate", "champion"), both, strict=True):
        named = {f"promotion_{side}_{key}": metrics[key] for key in ("auc", "calibration", "rows")}
        runs.log_metrics(run.client, run.mlflow_run_id, named)
    return judge(both[0], both[1], run.recipe.promotion)


def _apply(run: Run, number: int, champion: int | None, verdict: Verdict) -> str:
    client, name = run.client, run.recipe.name
    if verdict.promote:
        aliases.set_champion(client, name, number, verdict.reason, run.mlflow_run_id)
    elif versions.aliases(client, name).get(CHALLENGER) != number:
        aliases.move(client, name, CHALLENGER, number, verdict.reason, run.mlflow_run_id)
    decision = f"{'promoted to champion' if verdict.promote else 'held back'}: {verdict.reason}"
    client.set_model_version_tag(name, str(number), versions.DECISION, decision)
    event = "model.promoted" if verdict.promote else "model.held-back"
    notify(event, name, f"Version {number} was {decision}.", version=number, previous=champion)
    return decision

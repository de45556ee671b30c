"""A run's model beside other versions, and the decision on its promotion."""

from collections.abc import Callable
from typing import Any

from clickmill.core.differences import Comparison
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import ExportManifest, Header, to_record
from clickmill.core.metrics import Metrics
from clickmill.dataset.row_sets import RowSet
from clickmill.export.stored import verify_stored
from clickmill.registry import aliases, artifacts, references, versions
from clickmill.registry.aliases import CHALLENGER, CHAMPION
from clickmill.registry.lock import Lock, locked
from clickmill.registry.pages import record_decision
from clickmill.registry.promotion import (
    Verdict,
    incomparable,
    judge_on_samples,
    with_inputs_in_mind,
)
from clickmill.runtime.own_columns import Model, absent_columns, compare_models
from clickmill.runtime.run import Outputs, Run
from clickmill.storage.store import Manifests, Store, load_manifest

#: Raise this when the same rows would now give other figures.
_VERSION = 1
#: Other versions are measured on a sample of so many rows.
_REPORT_ROWS = 2**20


def decide(
    run: Run, outputs: Outputs, number: int, may_promote: bool, notify: Callable[..., None]
) -> str:
    """Make a version champion, challenger or neither, and say why. ``notify`` hears of a move."""
    if run.trigger != "backfill":
        return _decide(run, outputs, number, may_promote, notify)
    decision, beside = "not considered for champion, which takes --promote", ""
    champion = versions.aliases(run.client, run.recipe.name).get(CHAMPION) if may_promote else None
    if run.champion is not None and run.champion not in (number, champion):
        verdict = _compare(run, outputs, number, run.champion)
        fate = "promoted" if verdict.promote else "held back"
        beside = f"; with version {run.champion} as champion it would be {fate}: {verdict.reason}"
    return (_decide(run, outputs, number, True, notify) if may_promote else decision) + beside


def _decide(
    run: Run, outputs: Outputs, number: int, may_promote: bool, notify: Callable[..., None]
) -> str:
    client, name = run.client, run.recipe.name

    def standing() -> tuple[int | None, bool]:
        rolled_back = versions.ROLLED_BACK in versions.get_version(client, name, number).tags
        return versions.aliases(client, name).get(CHAMPION), rolled_back

    # Scoring can take long, so it happens outside the lock, and again if the champion changed.
    while True:
        champion, rolled_back = before = standing()
        if champion == number:
            moves = aliases.history(client, name, CHAMPION)
            if not moves or moves[-1].run_id != run.mlflow_run_id:
                return "it is the champion"
            # An earlier try moved the alias, and may have failed before it had told anyone.
            verdict, champion = Verdict(True, moves[-1].reason), moves[-1].previous
        elif champion is None and not aliases.history(client, name, CHAMPION):
            verdict = Verdict(True, "it is the first version")
        elif not may_promote:
            return "not considered for champion, which takes --promote or a schedule"
        elif rolled_back:
            verdict = Verdict(False, "it was rolled back, so only `clickmill promote` restores it")
        elif champion is None:
            verdict = Verdict(True, "there is no champion")
        else:
            verdict = _compare(run, outputs, number, champion)
        with locked(client, name) as lock:
            if standing() == before:
                decision = _apply(lock, number, verdict, run.mlflow_run_id)
                break
    event = "model.promoted" if verdict.promote else "model.held-back"
    notify(event, name, f"Version {number} was {decision}.", version=number, previous=champion)
    return decision


def _compare(run: Run, outputs: Outputs, number: int, champion: int) -> Verdict:
    try:
        theirs = export_folder(run, champion)
    except UserError as error:
        return Verdict(False, f"the champion cannot be scored ({error})")
    ours = outputs["export"].path
    our_time, their_time = (
        float(versions.get_version(run.client, run.recipe.name, version).tags[versions.DATA_TIME])
        for version in (number, champion)
    )
    manifests = load_manifest(ours, ExportManifest), load_manifest(theirs, ExportManifest)
    if reason := incomparable(*manifests, (our_time, their_time)):
        return Verdict(False, reason)
    rows = RowSet.of(Manifests.of(outputs), "val")
    candidate = Model.exported(ours)
    if "catch_up" in outputs:
        candidate = Model.measured(outputs["train"].path, outputs["quantize"].path)
    rival, note = stand_in(run, theirs, rows)
    unseen = rival.unseen(rows)

    def compare(size: int) -> Comparison:
        return compare_models(run, unseen.sample(size), rival, candidate)

    try:
        note += without_values(run, unseen, rival)
        verdict, paired = judge_on_samples(compare, run.recipe.promotion)
    except UserError as error:
        return Verdict(False, f"the champion cannot be scored ({error})")
    for side, metrics in (("candidate", paired.after), ("champion", paired.before)):
        run.log_metrics(f"promotion_{side}", metrics, only=("auc", "calibration", "rows"))
    if paired.record:
        run.log_metrics("promotion_sample", vars(paired.record))
    ours_before = ", before catch-up" * ("catch_up" in outputs)
    verdict = Verdict(verdict.promote, f"{verdict.reason}{ours_before}{note}")
    return with_inputs_in_mind(verdict, candidate.schema, rival.schema, run.recipe.promotion)


def stand_in(run: Run, export: str, rows: RowSet) -> tuple[Model, str]:
    """The model that stands for the champion on held-out rows, and a note on it.

    A champion that caught up on some of them has learnt later rows than the run's model, and may
    leave none to compare on. It is then taken as it was before, like the run's own.
    """
    shipped = Model.exported(export)
    caught_up = load_manifest(export, ExportManifest).caught_up_rows
    if not caught_up or shipped.unseen(rows).rows == rows.rows:
        return shipped, ""
    inputs = load_manifest(export, Header).inputs
    train, quantize = (
        stored_output(run.workspace.store, stage, inputs[stage]) for stage in ("train", "quantize")
    )
    if train is None or quantize is None:
        return shipped, "; the champion caught up on some of these rows, which are left out"
    return Model.measured(train, quantize), "; the champion as it was before its catch-up"


def without_values(run: Run, rows: RowSet, champion: Model) -> str:
    absent = absent_columns(run, rows, champion.schema)
    return f"; the champion was scored without {', '.join(absent)}, which the rows lack" * bool(
        absent
    )


def _apply(lock: Lock, number: int, verdict: Verdict, run_id: str) -> str:
    held = versions.aliases(lock.client, lock.name)
    if verdict.promote and held.get(CHAMPION) == number:
        aliases.end_challenge(lock, number, run_id)
    elif verdict.promote:
        aliases.set_champion(lock, number, verdict.reason, run_id)
    elif held.get(CHALLENGER) != number:
        aliases.move(lock, CHALLENGER, number, verdict.reason, run_id)
    decision = f"{'promoted to champion' if verdict.promote else 'held back'}: {verdict.reason}"
    record_decision(lock.client, lock.name, number, decision)
    return decision


def measure_version(run: Run, number: int, rows: RowSet) -> Metrics:
    """A version's metrics on those of the rows that it has not learnt, or on a sample of them.

    Raises ``UserError`` if its files are gone, or its columns cannot be read.
    """

    def score() -> dict[str, Any]:
        model = Model.exported(export_folder(run, number))
        unseen = model.unseen(rows).sample(_REPORT_ROWS)
        return {"metrics": model.metrics(run, unseen)}

    export = versions.get_version(run.client, run.recipe.name, number).tags.get(versions.EXPORT)
    weight = 1 / run.recipe.data.logged_negatives
    inputs = [export or number, rows.shards.folder, to_record(rows.selection.rule), weight]
    return once(run, "comparison", inputs, score)["metrics"]


def once(run: Run, kind: str, inputs: list[Any], work: Callable[[], dict]) -> dict[str, Any]:
    """A figure that the store keeps for these inputs."""
    key = fingerprint([kind, _VERSION, inputs])
    run.journal.claim(kind, key)
    return run.workspace.store.produce(kind, key, lambda folder: work()).manifest


def export_folder(run: Run, number: int) -> str:
    """A version's export: in the stage store, or else fetched from MLflow."""
    target = references.of_version(run.client, run.recipe.name, number)
    assert target.version is not None
    if stored := stored_output(run.workspace.store, "export", target.version.tags[versions.EXPORT]):
        return stored
    folder = run.journal.folder / "downloads" / f"version-{number}"
    if not folder.exists():
        artifacts.download(run.client, *references.export_place(run.client, target), folder)
    try:
        verify_stored(str(folder))
        load_manifest(str(folder), ExportManifest)
    except DamagedError as error:
        raise UserError(str(artifacts.damaged_copy(error, folder, f"version {number}"))) from None
    return str(folder)


def stored_output(store: Store, stage: str, output_id: str) -> str | None:
    outputs = store.outputs(stage)
    return next((output.path for output in outputs if output.id == output_id), None)

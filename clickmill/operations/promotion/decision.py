"""The decision on a run's version: champion, challenger or neither."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.findings import Finding, verdict_of
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import ExportManifest
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.operations.promotion import judging, other_versions
from clickmill.operations.promotion.judging import Exported, Judgement, is_calibrated
from clickmill.operations.promotion.other_versions import Model, compare_models
from clickmill.operations.registry import aliases, versions
from clickmill.operations.registry.lock import Lock, locked
from clickmill.operations.registry.versions import CHALLENGER, CHAMPION
from clickmill.operations.run import Outputs, Run
from clickmill.scorer.integrity import INPUTS_FILE
from clickmill.storage.store import Manifests, load_manifest

#: MLflow refuses longer tags.
_LONGEST_TAG = 4000


@dataclass(frozen=True)
class Decision:
    """What became of a version, and all of its run's findings."""

    text: str
    findings: tuple[Finding, ...]
    #: Whether it has no hold. In a backfill, the next day then warm-starts from it.
    passed: bool


@dataclass(frozen=True)
class NewVersion:
    """A run's version, with the findings that the run had before it was registered."""

    run: Run
    outputs: Outputs
    number: int
    findings: tuple[Finding, ...]

    def decision(self, judgement: Judgement, text: str = "") -> Decision:
        """Add the judgement's findings to the run's, except on subjects that already hold."""
        held = {each.subject for each in self.findings if each.effect == "hold"}
        added = (each for each in judgement.findings if each.subject not in held)
        findings = (*self.findings, *added)
        return Decision(text, findings, verdict_of(findings) == "passed")

    def reason(self, judgement: Judgement) -> str:
        """Why the version is held back, or else the metrics that it passed with."""
        holds = [f.message for f in self.decision(judgement).findings if f.effect == "hold"]
        if holds and judgement.figures:
            holds.append(f"It has {judgement.figures}.")
        return (" ".join(holds) or judgement.figures)[:_LONGEST_TAG]

    def calibrated(self) -> list[str]:
        """The labels that are calibrated after the catch-up."""
        shifts = Manifests.of(self.outputs).export.catch_up_shifts
        return [each.label for each in shifts if is_calibrated(each, self.run.recipe.promotion)]

    def model(self) -> Model:
        """The model that was measured on the held-out rows: the one before any catch-up."""
        if "catch_up" in self.outputs:
            return Model.measured(self.outputs["train"].path, self.outputs["quantize"].path)
        return Model.exported(self.outputs["export"].path)


def decide(candidate: NewVersion, may_promote: bool, notify: Callable[..., None]) -> Decision:
    """Move the aliases as the findings say, and call ``notify`` with the outcome."""
    run = candidate.run
    if run.trigger != "backfill" or (may_promote and run.champion == _champion(run)):
        return _decide(candidate, may_promote, notify)
    # A backfill judges each day against the day before, whichever version serves today.
    judgement, basis = Judgement(), "as a first version"
    if run.champion is not None and run.champion != candidate.number:
        judgement = _judge(candidate, run.champion)
        basis = f"with version {run.champion} as champion"
    in_backfill = candidate.decision(judgement)
    outcome = f"{basis} it would be {'promoted' if in_backfill.passed else 'held back'}"
    if reason := candidate.reason(judgement):
        outcome += f": {reason}"
    decision = replace(in_backfill, text="not considered for champion, which takes --promote")
    if may_promote:
        decision = _decide(candidate, True, notify)
    text = f"{decision.text.rstrip('.')}; {outcome}"
    return Decision(text, decision.findings, in_backfill.passed)


def _champion(run: Run) -> int | None:
    return versions.aliases(run.client, run.recipe.name).get(CHAMPION)


def _decide(candidate: NewVersion, may_promote: bool, notify: Callable[..., None]) -> Decision:
    run, number = candidate.run, candidate.number
    client, name = run.client, run.recipe.name

    def state() -> tuple[int | None, bool]:
        """The champion, and whether the candidate was rolled back."""
        reason = versions.rollback_reason(versions.get_version(client, name, number))
        return _champion(run), reason is not None

    # Scoring can take long, so it happens outside the lock, and again if the champion changed.
    while True:
        champion, rolled_back = before = state()
        moves = versions.history(client, name, CHAMPION) if champion in (None, number) else []
        if champion == number:
            if not moves or moves[-1].run_id != run.mlflow_run_id:
                return Decision("it is the champion", candidate.findings, True)
            # An earlier attempt moved the alias, and may have failed before it notified.
            judgement, champion = Judgement(figures=moves[-1].reason), moves[-1].previous
        elif not (may_promote or (champion is None and not moves)):
            text = "not considered for champion, which takes --promote or a schedule"
            return candidate.decision(Judgement(), text)
        elif rolled_back:
            evidence = "It was rolled back, so only `clickmill promote` restores it."
            judgement = Judgement((Finding("rolled back", "hold", evidence),))
        elif champion is not None:
            judgement = _judge(candidate, champion)
        elif verdict_of(candidate.findings) == "passed":
            reason = "there is no champion" if moves or number > 1 else "it is the first version"
            judgement = Judgement(figures=reason)
        else:
            evidence = f"{name} has no champion yet."
            remedy = (
                "The first version that passes becomes the champion. To serve this one as it is, "
                f"run `clickmill promote {name}/{number}`."
            )
            judgement = Judgement((Finding("champion", "hold", evidence, remedy),))
        with locked(client, name) as lock:
            if state() == before:
                decision = _apply(lock, candidate, judgement)
                break
    notify(
        "model.promoted" if decision.passed else "model.held-back",
        name,
        f"Version {number} was {decision.text.rstrip('.')}.",
        version=number,
        previous=champion,
        findings=[finding.to_json() for finding in decision.findings],
    )
    return decision


def _apply(lock: Lock, candidate: NewVersion, judgement: Judgement) -> Decision:
    """Make the candidate the champion or the challenger, and record why."""
    number, run_id = candidate.number, candidate.run.mlflow_run_id
    current, reason = versions.aliases(lock.client, lock.name), candidate.reason(judgement)
    decision = candidate.decision(judgement)
    if decision.passed and current.get(CHAMPION) == number:
        aliases.end_challenge(lock, number, run_id)
    elif decision.passed:
        aliases.set_champion(lock, number, reason, run_id)
    elif current.get(CHALLENGER) != number:
        aliases.move(lock, CHALLENGER, number, reason, run_id)
    text = f"{'promoted to champion' if decision.passed else 'held back'}: {reason}"
    aliases.record_decision(lock, {number: text})
    return replace(decision, text=text)


def _judge(candidate: NewVersion, champion: int) -> Judgement:
    """Judge the candidate against the champion, and if it passes, against the best version."""
    run, limits = candidate.run, candidate.run.recipe.promotion
    try:
        old = _exported(run, champion, other_versions.export_folder(run, champion))
        new = _exported(run, candidate.number, candidate.outputs["export"].path)
        if hold := judging.incomparable(new, old):
            return Judgement((hold,))
        comparison, note = _compare(candidate, champion)
    except UserError as error:
        remedy = "Restore its files, or run `clickmill promote` for this version."
        evidence = f"The champion cannot be scored: {str(error).rstrip('.')}."
        return Judgement((Finding("champion", "hold", evidence, remedy),))
    paired = comparison.paired()
    for side, metrics in (("candidate", paired.after), ("champion", paired.before)):
        run.log_metrics(f"promotion_{side}", metrics, only=("auc", "calibration", "rows"))
    if comparison.record:
        run.log_metrics("promotion_sample", vars(comparison.record))

    judgement = judging.judge(comparison, limits, candidate.calibrated())
    changes = judging.interface_changes(new.manifest.schema, old.manifest.schema, limits)
    findings, figures = [*judgement.findings, *changes], judgement.figures
    if figures:
        figures += f", before catch-up{note}" if "catch_up" in candidate.outputs else note
    # A model with other columns has a finding, and so is not held to earlier best versions.
    if not findings and verdict_of(candidate.findings) == "passed":
        findings += _check_against_best(candidate, champion, comparison)
    return Judgement((*findings,), figures)


def _check_against_best(
    candidate: NewVersion, champion: int, comparison: Comparison
) -> list[Finding]:
    """Catch nightly losses that are each too small to detect, but add up since the best version.

    A candidate that passes without beating that version records its number.
    """
    run, name = candidate.run, candidate.run.recipe.name
    best, with_best = champion, comparison
    earlier = versions.best_before(run.client, name, champion)
    if earlier not in (champion, candidate.number):
        with suppress(UserError):  # If it was deleted or freed, the champion takes its place.
            with_best, best = _compare(candidate, earlier)[0], earlier
    limits, calibrated = run.recipe.promotion, candidate.calibrated()
    if hold := judging.small_losses(comparison, with_best, best, limits, calibrated):
        return [hold]
    if not judging.is_clearly_better(with_best):
        with locked(run.client, name) as lock:
            versions.change_record(lock, candidate.number, best=best)
    return []


def _compare(candidate: NewVersion, version: int) -> tuple[Comparison, str]:
    """Compare with a version on the validation rows that it has not learnt. Also gives a note."""
    run, rows = candidate.run, RowSet.of(Manifests.of(candidate.outputs), "val")
    rival, unseen, note = other_versions.rival_of(run, version, rows)
    model = candidate.model()

    def compare(size: int) -> Comparison:
        return compare_models(run, unseen.sample(size), rival, model)

    return judging.compare_on_samples(compare, run.recipe.promotion), note


def _exported(run: Run, number: int, folder: str) -> Exported:
    record = versions.record_of(versions.get_version(run.client, run.recipe.name, number))
    positive = storage.read_json(storage.join(folder, INPUTS_FILE))["files"].get("positive")
    manifest = load_manifest(folder, ExportManifest)
    return Exported(manifest, positive, record.data_time)

"""Which version serves: the verdict on a candidate, moves by hand, and the champion's freshness."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mlflow import MlflowClient

from clickmill.config.operations import PromotionConfig
from clickmill.config.recipe import Recipe
from clickmill.core.differences import Comparison
from clickmill.core.errors import UserError
from clickmill.core.groups import MOST_GROUPED_ROWS
from clickmill.core.manifests import ExportManifest
from clickmill.core.metrics import Metrics
from clickmill.core.paired import Paired, sample_sizes
from clickmill.core.schema import Schema
from clickmill.features.parent import shared_features
from clickmill.ingest.discovery import survey
from clickmill.registry import aliases, references, runs, series, versions
from clickmill.registry.aliases import CHAMPION, Move
from clickmill.registry.lineage import iso
from clickmill.registry.lock import locked
from clickmill.registry.pages import record_decision
from clickmill.registry.regressions import regressions

#: Standard errors by which a candidate's AUC must be above 0.5.
_ABOVE_CHANCE = 3
_FIRST_SAMPLE_ROWS = 2**19
_MOST_NAMED = 3


@dataclass(frozen=True)
class Verdict:
    """Whether a candidate may replace the champion, with the reason that is recorded."""

    promote: bool
    reason: str


def new_inputs(ours: Schema, theirs: Schema) -> str | None:
    """What our callers must send or know, and theirs need not. None passes the label."""
    if added := [name for name in ours.inputs if name not in theirs.inputs]:
        return ", ".join(added)
    shared = shared_features(ours, theirs)
    if changed := [name for name in ours.features if name not in shared]:
        return f"{', '.join(changed)} in another form"
    if longer := [name for name, slots in ours.multi_hot if slots > theirs.slots[name]]:
        return f"more ids of {', '.join(longer)}"
    if turned := sorted(shared & ({*ours.keep_last} ^ {*theirs.keep_last})):
        return f"the other end of {', '.join(turned)}"
    # Whoever calls model.pt gives the columns by their places, and hashes ids itself.
    if [name for name in theirs.features if name in shared] != [*ours.features]:
        return "its columns in another order"
    if ours.id_rule.removesuffix("-v2") != theirs.id_rule.removesuffix("-v2"):
        return f"ids by the rule {ours.id_rule}, not {theirs.id_rule}"
    return None


def other_outputs(ours: Schema, theirs: Schema) -> str | None:
    """What their callers read, and would not find in the same place. More at the end is fine."""
    kept = ours.labels[1 : len(theirs.labels)] == theirs.labels[1:]
    if kept and (len(theirs.labels) > 1 or len(ours.labels) == 1):
        return None
    return f"{', '.join(ours.labels)} in place of {', '.join(theirs.labels)}"


def with_inputs_in_mind(
    verdict: Verdict, candidate: Schema, champion: Schema, limits: PromotionConfig
) -> Verdict:
    """Hold back a version that the champion's callers could not call, however well it did."""
    if needed := new_inputs(candidate, champion):
        change = f"needs new inputs ({needed}); once its callers send them"
    elif given := other_outputs(candidate, champion):
        change = f"has other outputs ({given}); once its callers expect them"
    if limits.allow_new_columns or not (needed or given):
        notes = _lesser_changes(candidate, champion) if verdict.promote else ()
        return Verdict(verdict.promote, "; ".join([verdict.reason, *notes]))
    joint = ", but" if verdict.promote else "; also,"
    return Verdict(False, f"{verdict.reason}{joint} it {change}, set promotion.allow_new_columns")


def _lesser_changes(ours: Schema, theirs: Schema) -> Iterator[str]:
    """What holds no version back, though some of the champion's callers need to hear of it."""
    if ours.label != theirs.label:
        yield f"its label is {ours.label}, not {theirs.label}"
    if dropped := [name for name in theirs.features if name not in ours.features]:
        yield f"whoever calls model.pt must leave out {', '.join(dropped)}"
    if ours.slots and ours.id_rule != theirs.id_rule:
        yield f"whoever hashes ids for model.pt must follow the rule {ours.id_rule}"


def incomparable(
    candidate: ExportManifest, champion: ExportManifest, data_times: tuple[float, float]
) -> str | None:
    """Why two exports, given by their manifests, should not even be compared."""
    older = _is_older(candidate, champion, data_times)
    return "its data is older than the champion's" if older else None


def _is_older(
    candidate: ExportManifest, champion: ExportManifest, data_times: tuple[float, float]
) -> bool:
    if candidate.newest_time is not None and champion.newest_time is not None:
        return candidate.newest_time < champion.newest_time
    # Fixed validation and test files come last, and say nothing about the age of the rest.
    fixed = {file.digest for file in candidate.data if file.role != "data"}
    our_files = [file for file in candidate.data if file.role == "data"]
    their_files = [f for f in champion.data if f.role == "data" and f.digest not in fixed]
    if not their_files:
        return False
    our_day, their_day = our_files[-1].date, their_files[-1].date
    if our_day and their_day and our_day != their_day:
        return our_day < their_day
    ours, theirs = ([file.digest for file in files] for files in (our_files, their_files))
    # Where one side's files include the other's newest, content decides; copies get new dates.
    return theirs[-1] not in ours and (ours[-1] in theirs or data_times[0] < data_times[1])


def judge(candidate: Metrics, champion: Metrics, limits: PromotionConfig) -> Verdict:
    """Decide from both models' metrics on the same rows."""
    rows = candidate["rows"]
    if rows < limits.min_rows:
        return Verdict(
            False,
            f"only {rows:,} validation rows are new to both models, and promotion.min_rows "
            f"is {limits.min_rows:,}",
        )
    ours, theirs = candidate["auc"], champion["auc"]
    if ours is None or theirs is None:
        return Verdict(False, f"the {rows:,} validation rows are all clicks or all non-clicks")
    # On rows with broken labels the champion is at chance too, and "no worse" would pass.
    if ours - _ABOVE_CHANCE * (candidate["auc_stderr"] or 0) <= 0.5:
        return Verdict(
            False,
            f"its AUC of {ours:.4f} on {rows:,} rows is no better than chance; check the labels",
        )
    our_ratio, their_ratio = candidate["calibration"] or 0, champion["calibration"] or 0
    auc = f"AUC {ours:.4f} against the champion's {theirs:.4f}"
    calibration = f"calibration {our_ratio:.3f} against the champion's {their_ratio:.3f}"
    if theirs - ours > limits.max_auc_loss:
        return Verdict(False, f"{auc} on {rows:,} rows is past promotion.max_auc_loss")
    if abs(our_ratio - 1) - abs(their_ratio - 1) > limits.max_calibration_loss:
        return Verdict(
            False, f"{calibration} on {rows:,} rows is past promotion.max_calibration_loss"
        )
    return Verdict(True, f"{auc} and {calibration} on {rows:,} rows")


def judge_on_samples(
    compare: Callable[[int], Comparison], limits: PromotionConfig
) -> tuple[Verdict, Comparison]:
    """``judge`` on a sample that grows while it is within its error of a limit.

    ``compare(size)`` scores a sample of that size with the champion, and then the candidate.
    """
    for size in sample_sizes(max(_FIRST_SAMPLE_ROWS, limits.min_rows)):
        paired = (comparison := compare(size)).paired()
        # A small sample has few groups of two rows, and little of a segment or a rare label.
        schema = comparison.spec.schema
        grouped = (
            schema.group or schema.segments or schema.labels[1:]
        ) and size < MOST_GROUPED_ROWS
        if is_clear := paired.drawn_from is None or (not grouped and _is_clear(paired, limits)):
            break
    verdict = judge(paired.after, paired.before, limits)
    if verdict.promote and (worse := regressions(comparison, limits)):
        more = f"; and {len(worse) - _MOST_NAMED} more" * (len(worse) > _MOST_NAMED)
        verdict = Verdict(
            False, f"{'; '.join(worse[:_MOST_NAMED])}{more}; overall, {verdict.reason}"
        )
    if record := paired.record:
        doubt = "" if is_clear else "; that is too close to a limit for any sample to be sure"
        verdict = Verdict(verdict.promote, f"{verdict.reason} ({record}{doubt})")
    return verdict, comparison


def _is_clear(paired: Paired, limits: PromotionConfig) -> bool:
    ours, theirs = paired.after, paired.before
    if ours["auc"] is None or theirs["auc"] is None:
        return False
    our_miss, their_miss = (abs((each["calibration"] or 0) - 1) for each in (ours, theirs))
    return paired.decides(
        (0.5 - ours["auc"], ours["auc_stderr"] or 0),
        (theirs["auc"] - ours["auc"] - limits.max_auc_loss, paired.auc_stderr),
        (our_miss - their_miss - limits.max_calibration_loss, paired.calibration_stderr),
    )


def promote(client: MlflowClient, reference: str, reason: str) -> tuple[str, Move | None]:
    """Returns the model's name, and no move if the version is the champion already."""
    target = references.resolve(client, reference, default_alias=aliases.CHALLENGER)
    name = client.get_experiment(target.run.info.experiment_id).name
    number = target.version.version if target.version else target.run.data.tags.get(runs.VERSION)
    if number is None:
        raise UserError(f"Run {target.run_id} registered no version, so there is none to promote.")
    with locked(client, name) as lock:
        if versions.aliases(client, name).get(CHAMPION) == int(number):
            return name, None
        _check_servable(client, name, int(number))
        move = aliases.set_champion(lock, int(number), reason)
        decision = f"promoted to champion by {move.user}: {move.reason}"
        record_decision(client, name, int(number), decision)
    return name, move


def rollback(client: MlflowClient, name: str, reason: str) -> Move:
    """Go back to the champion before this one, and keep this one from returning by itself."""
    if not versions.list_versions(client, name):
        raise UserError(f"There is no registered model {name}. `clickmill runs` lists them.")
    with locked(client, name) as lock:
        line = aliases.succession(client, name)
        if len(line) < 2:
            raise UserError(f"{name} has no earlier champion to go back to.")
        *_, former, current = line
        _check_servable(client, name, former)
        lock.renew()
        # First, so that no crash can leave the version free to come back by itself.
        client.set_model_version_tag(name, str(current), versions.ROLLED_BACK, reason[:2000])
        move = aliases.set_champion(lock, former, reason, rollback=True)
        decision = f"rolled back by {move.user}: {move.reason}"
        record_decision(client, name, current, decision)
    return move


def _check_servable(client: MlflowClient, name: str, number: int) -> None:
    if versions.FREED in versions.get_version(client, name, number).tags:
        raise UserError(
            f"The files of version {number} of {name} were freed by `clickmill gc`, so it cannot "
            "serve. Choose another version for `clickmill promote`."
        )


def status_of(client: MlflowClient | None, recipe: Recipe) -> dict[str, Any]:
    """What ``status --json`` prints. ``client`` is None before the first run has made a store."""
    limits, problems = recipe.schedule, []
    champion = data = last_run = None

    number = versions.aliases(client, recipe.name).get(CHAMPION) if client else None
    if client and number:
        # The version's own age: rolling back to an old model does not make it fresh.
        made = versions.get_version(client, recipe.name, number).creation_timestamp / 1000
        champion = {"version": number, **_age(made, limits.max_champion_age_hours)}
    else:
        problems.append(f"{recipe.name} has no champion.")

    try:
        if ready := survey(recipe.data.paths, limits).ready:
            newest = max(ready, key=ready.__getitem__)
            data = {"newest_file": newest, **_age(ready[newest], limits.max_data_age_hours)}
        elif recipe.data.paths or limits.max_data_age_hours:
            problems.append(f"No file is ready in {', '.join(recipe.data.paths) or 'data.paths'}.")
    except UserError as error:
        problems.append(str(error))

    for what, age in (("champion", champion), ("data", data)):
        if age and age["limit_hours"] and age["age_hours"] > age["limit_hours"]:
            problems.append(
                f"The {what} is {age['age_hours']:.1f} hours old, and "
                f"schedule.max_{what}_age_hours is {age['limit_hours']:g}."
            )
    if client and (last := next(runs.search(client, recipe.name), None)):
        last_run = {
            "mlflow_run_id": last.info.run_id,
            "status": last.info.status,
            "started": iso(last.info.start_time / 1000),
        }
    points = series.read(client, recipe.name) if client else []
    if client:
        problems += series.standing(client, recipe, points)
    newest_day = vars(points[-1]) | {"time": iso(points[-1].time)} if points else None
    found = {"champion": champion, "newest_day": newest_day, "data": data, "last_run": last_run}
    return {"name": recipe.name, "ok": not problems, "problems": problems, **found}


def _age(since: float, limit_hours: float | None) -> dict[str, Any]:
    return {
        "time": iso(since),
        "age_hours": (time.time() - since) / 3600,
        "limit_hours": limit_hours,
    }

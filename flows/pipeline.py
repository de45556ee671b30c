"""The main flow, which turns click logs into a registered model."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from prefect import flow
from prefect.states import Completed, State

from clickmill.config.recipe import Recipe
from clickmill.core.errors import GateError, NothingNew
from clickmill.operations.repair import no_repair_once_registered, with_repair
from clickmill.operations.result import result_of
from clickmill.operations.run import Outputs, Run, settings_fingerprint
from flows import Redo, Until, admission, check_choices
from tasks import recording, stages
from tasks.base import collected, events_for
from tasks.inputs import check_data, find_checkpoints, find_data, watch_champion, why_nothing_new
from tasks.retention import apply_retention, tidy_after_failure, tidy_history
from tasks.wording import as_shown


@flow(name="clickmill", **admission.flow_options())
def pipeline(
    *,
    promote: bool = False,
    redo: Redo = "nothing",
    until: Until = "register",
    recipe: Recipe,
    settings: dict[str, Any] | None = None,
) -> dict[str, Any] | State:
    """Turn click logs into a registered, quantized model.

    Args:
        promote: Let the new version replace the champion, if it is no worse.
        redo: Redo this stage and those after it, even if their outputs exist.
        until: Stop after this stage.
        recipe: The run's settings. In a deployment they are laid over the deployed recipe.
        settings: Changes to the recipe, by their dotted keys.
    """
    with admission.reading_form(recipe, settings) as recipe, ExitStack() as held:
        admitted = admission.admit(recipe)
        with admitted.failure_counted(recipe):
            check_choices(promote, redo, until)
        if not held.enter_context(admission.turn(admitted, recipe)):
            return Completed(name="Collapsed", message="Another scheduled run is already waiting.")
        journal, scheduled = admitted.journal, admitted.trigger == "schedule"
        with admitted.failure_counted(recipe):
            sources = find_data(journal, recipe, only_ready=scheduled)
        # A retry is never skipped, because its first try has opened an MLflow run.
        may_skip = scheduled and not (sources and journal.read())
        if may_skip and (why := why_nothing_new(journal.workspace, recipe, sources)):
            tidy_history(journal.workspace, recipe)
            return Completed(name="NothingNew", message=why)

        with journal.running():
            trigger, tags = admitted.trigger, admitted.tags
            with recording.recorded(journal, recipe, sources, trigger, tags=tags) as run:
                settled = make_model(run, promote or scheduled, redo, until)
                recording.close_record(run, settings_fingerprint(recipe) if settled else None)
            result = result_of(run)
        recording.post_summary(run, result)
        if reason := result.get("nothing_new"):
            return Completed(name="NothingNew", message=reason, data=result)
        message = f"Stopped after {until}, as asked."
        if result["model_uri"]:
            message = f"{result['model_uri']}: {result['decision'].rstrip('.')}."
        return Completed(message=as_shown(message), data=result)


def make_model(run: Run, may_promote: bool, redo: Redo, until: Until) -> bool:
    """Run the stages, repairing any damage. Returns whether no promotion is left to decide."""
    work = partial(_run_stages, run, may_promote, redo, until)
    try:
        return with_repair(run, work, events_for("store"))
    except Exception:
        tidy_after_failure(run)
        raise


def _run_stages(run: Run, may_promote: bool, redo: Redo, until: Until) -> bool:
    outputs = {"preprocess": stages.preprocess(run, {}, redo=redo == "preprocess")}
    if until == "preprocess":
        return False
    # Score the champion before the checks, so that a day that stops the run still shows its effect.
    watch_champion(run, outputs["preprocess"])
    judged = check_data(run, outputs["preprocess"])
    run = find_checkpoints(run)
    steps = [stages.features, stages.train, stages.evaluate, stages.quantize]
    if run.recipe.catches_up:
        steps += [stages.held_out, stages.catch_up]
    try:
        for step in (*steps, stages.export):
            outputs[step.name] = step(run, dict(outputs), redo=step.name == redo)
            if step is stages.features:
                stages.check_features(run, outputs, judged)
            if step.name == until:
                break
    except NothingNew as reason:
        run.journal.write(nothing_new=str(reason))
        return True
    except GateError as error:
        if run.recipe.catches_up:
            stages.keep_checkpoint(run, outputs)
        stages.report(run, outputs, failure=error)
        raise
    if run.recipe.catches_up and "train" in outputs:
        stages.keep_checkpoint(run, outputs)
    settled = until == "register" and stages.register(run, outputs, may_promote)
    _report(run, outputs)
    if run.recipe.retention.days is not None:
        shown = len(collected())
        apply_retention(run)
        if len(collected()) > shown:
            _report(run, outputs)
    return settled


def _report(run: Run, outputs: Outputs) -> None:
    if "evaluate" in outputs:
        with no_repair_once_registered(run, events_for("report")):
            stages.report(run, outputs)

"""The sweep flow: a hyperparameter search over the recipe's settings."""

import threading
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

from prefect import flow
from prefect.states import Completed, State

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.operations.experiments.sweep import Search, record_of
from clickmill.operations.registry import runs
from clickmill.operations.repair import with_repair
from clickmill.operations.result import describe_best
from clickmill.operations.run import Run
from flows import admission
from tasks import stages
from tasks.base import events_for
from tasks.inputs import check_data, find_data
from tasks.recording import close_record, recorded
from tasks.sweep import Slot, SweepProgress, free, run_trial, slots, sum_up


@flow(name="clickmill-sweep", **admission.flow_options("sweep"))
def sweep(
    *, trials: int = 20, parallel: int = 1, recipe: Recipe, settings: dict[str, Any] | None = None
) -> dict[str, Any] | State:
    """Search the recipe's [sweep] space for the best validation AUC. Nothing is registered.

    Args:
        trials: Total trials, counting an earlier search over the same settings and files.
        parallel: Trials at a time, each on its own cores or GPUs.
        recipe: The settings that trials start from. In a deployment they are laid over its recipe.
        settings: Changes to the recipe, by their dotted keys.
    """
    with admission.reading_form(recipe, settings) as recipe:
        admitted = admission.admit(recipe)
        for name, count in (("trials", trials), ("parallel", parallel)):
            if type(count) is not int or count < 1:
                raise UserError(f"{name} must be a whole number of at least 1, not {count!r}.")
        journal, shares = admitted.journal, slots(recipe.launch, parallel)
        admission.mark_crashed_runs(journal.workspace, except_for=journal.flow_run_id)
        sources = find_data(journal, recipe, only_ready=False)
        record = record_of(journal.workspace, recipe, sources)
        events = events_for("sweep")
        waiting = partial(events.info, "The same sweep is under way; waiting for it to end.")
        with (
            journal.running(),
            storage.lock(f"{record}.lock", waiting),
            recorded(journal, recipe, sources, "sweep", tags={runs.TRIAL: "all"}) as parent,
        ):
            result = with_repair(parent, partial(_search, parent, record, trials, shares), events)
            close_record(parent)
    return Completed(message=f"Best: {describe_best(result['best'])}.", data=result)


def _search(parent: Run, record: str, trials: int, shares: list[Slot]) -> dict[str, Any]:
    shards = stages.preprocess(parent, {}, redo=False)
    check_data(parent, shards)
    if parent.recipe.train.warm_start or parent.recipe.train.resume_from:
        notice = "Trials train from scratch, because the checkpoint may have learnt these rows."
        events_for("sweep").info(notice)
    parent = replace(parent, checkpoints=dict.fromkeys(runs.STARTED_FROM))
    search, stopping = Search(parent.recipe, record, trials), threading.Event()
    progress = SweepProgress(search)

    def work(slot: Slot) -> None:
        while not stopping.is_set() and (trial := search.ask()):
            run_trial(parent, shards, search, trial, slot, stopping)
            search.tell(trial)
            progress.update()
            for key in search.beaten():
                free(parent, key)

    with ThreadPoolExecutor(len(shares)) as pool:
        workers = [pool.submit(copy_context().run, work, slot) for slot in shares]
        try:
            for worker in wait(workers, return_when=FIRST_EXCEPTION).done:
                worker.result()
        finally:
            stopping.set()
    return sum_up(parent, search)

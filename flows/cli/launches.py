"""What ``run`` does about ``[launch]`` before any server starts: refusing it, or showing it."""

from clickmill.errors import UserError
from clickmill.recipe import Recipe
from components.preflight import check_launch, check_secrets, remarks
from flows.cli.terminal import Terminal

_BEFORE_ANY_JOB = ("preprocess", "features")


def refuse_hopeless(terminal: Terminal, recipe: Recipe, until: str) -> None:
    """A mistake in ``[launch]`` should not have to wait for hours of preprocessing."""
    if until not in _BEFORE_ANY_JOB:
        check_launch(recipe, terminal.workspace.store.root)
        check_secrets(recipe.launch)


def print_jobs(terminal: Terminal, recipe: Recipe, until: str, as_json: bool) -> None:
    from components.preview import preview_jobs

    if until in _BEFORE_ANY_JOB:
        raise UserError(f"A run that stops after {until} launches no job to show. Drop --until.")
    jobs = preview_jobs(recipe, terminal.workspace.store.root, until)
    for remark in remarks(recipe.launch):
        terminal.say(f"Warning: {remark}", "yellow")
    if as_json:
        terminal.print_json({"scheduler": recipe.launch.scheduler, "jobs": jobs})
        return
    for stage, text in jobs.items():
        terminal.say(f"The {stage} job. KEY and ATTEMPT stand for folders that a run chooses.")
        terminal.print(text)

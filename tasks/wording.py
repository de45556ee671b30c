"""Rewords messages for a run from Prefect's UI, where there are fields and no flags."""

import re

from prefect.context import FlowRunContext

#: A flag or a phrase of the command line, and what stands for it in the UI. Longer ones come first.
_IN_THE_UI = {
    "--data PATH, or data.paths in the recipe": "data.paths",
    "Leave --parallel out": "Set parallel to 1",
    "--parallel": "parallel",
    "--promote": "promote",
    "--redo ": "redo = ",
    "--as-of": "data.as_of",
    "--data": "data.paths",
    "--set ": "",
    "--dry-run": "`clickmill run --dry-run`",
    "--workdir": "work folder when you deploy",
    "Run the same command again": "Choose Retry",
    "Run the same command": "Choose Retry",
    "run the same command again": "choose Retry",
}
#: A command in backquotes is for a terminal, so the first alternative passes over it.
_PHRASE = re.compile(
    r"`[^`\n]*`|(?<![^\s(])(?:"
    + "|".join(re.escape(each) + (r"(?![\w/-])" if each[-1] != " " else "") for each in _IN_THE_UI)
    + ")"
)


def with_fields(text: str) -> str:
    """The text with the form's fields in place of flags."""
    return _PHRASE.sub(lambda found: _IN_THE_UI.get(found[0], found[0]), text)


def as_shown(text: str) -> str:
    """The text for whoever started this run: with fields for a deployment, else with flags."""
    context = FlowRunContext.get()
    is_deployed = context and context.flow_run and context.flow_run.deployment_id
    return with_fields(text) if is_deployed else text

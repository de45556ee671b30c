"""Running the flow in the test's process, which spares each run the imports."""

import os
from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from prefect.settings import PREFECT_API_URL, temporary_settings

from clickmill.operations.recipes import load_recipe
from clickmill_cli import servers
from flows import admission
from flows.pipeline import pipeline
from tests.commands import copy_empty_databases


@contextmanager
def flows_of(user, prefect):
    """Gives a function that runs the flow. The user's commands use the same Prefect server."""

    def run(data, *settings, **choices):
        try:
            return pipeline(recipe=load_recipe(None, [str(data)], settings), **choices)
        finally:
            servers.deliver_messages()

    api = f"{prefect.address('Prefect')}/api"
    settings = {"PREFECT_API_URL": api, "PREFECT_HOME": str(user.workdir / "prefect")}
    copy_empty_databases(user.workdir)
    with (
        patch.dict(user.settings, settings),
        patch.dict(os.environ, user.env | {"CLICKMILL_WORKDIR": str(user.workdir)}, clear=True),
        temporary_settings({PREFECT_API_URL: api}),
    ):
        yield run


@contextmanager
def as_scheduled():
    """Runs count as the schedule's, so that no test waits for the next minute of a real one."""
    admit = admission.admit
    with patch.object(admission, "admit", lambda r: replace(admit(r), trigger="schedule")):
        yield

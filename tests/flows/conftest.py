import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest
from prefect.settings import PREFECT_API_URL, temporary_settings

from clickmill.runtime import environment
from clickmill.runtime.recipes import load_recipe
from clickmill.storage.workspace import Workspace
from clickmill_cli import servers
from flows.pipeline import pipeline
from tests.commands import User, copy_empty_databases
from tests.servers import QUIET, Up

os.environ.update(QUIET)


@pytest.fixture
def user(tmp_path: Path) -> User:
    return User(tmp_path)


@pytest.fixture(scope="session")
def prefect(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Up]:
    """One Prefect server for the tests whose subject is not its start."""
    workspace = Workspace(tmp_path_factory.mktemp("prefect"))
    (workspace.root / "logs").mkdir()
    copy_empty_databases(workspace.root)
    settings = environment.ALWAYS | {
        "PREFECT_HOME": str(workspace.root / "prefect"),
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        "PREFECT_SERVER_SERVICES_TRIGGERS_ENABLED": "false",
    }
    listener = servers.listen("127.0.0.1", 0, "")
    with servers.running("temporary", listener, workspace, settings) as server:
        server.wait_until_ready()
        yield Up(server.process, {"Prefect": server.address})


@pytest.fixture
def run_flow(user: User, prefect: Up) -> Iterator[Callable[..., dict]]:
    """Runs the flow for the user in this process, which spares each run the imports.

    The user's commands use the same Prefect server.
    """

    def run(data: Path, *settings: str, **choices: Any) -> dict:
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

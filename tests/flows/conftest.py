import os
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from clickmill.operations import environment
from clickmill.storage.workspace import Workspace
from clickmill_cli import servers
from tests.commands import User, copy_empty_databases
from tests.flows.in_process import flows_of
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
    with flows_of(user, prefect) as run:
        yield run

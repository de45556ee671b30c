"""Finding or starting a Prefect server for a command, and getting its messages there."""

import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from clickmill.errors import ClickmillError, UserError
from clickmill.workspace import Workspace, without_password
from flows import environment
from flows.servers import address_of, listen, migration_lock, running
from tasks.journal import is_held


def join_running_prefect(workspace: Workspace) -> bool:
    """Point Prefect's client at the user's server or at ``clickmill up``, if there is one."""
    if not os.environ.get("PREFECT_API_URL"):
        if not os.path.exists(workspace.lock("serving")) or not is_held(workspace.lock("serving")):
            return False
        environment.use_embedded_prefect(workspace)
        os.environ["PREFECT_API_URL"] = workspace.address("prefect_api")
        if password := os.environ.get("PREFECT_SERVER_API_AUTH_STRING"):
            os.environ.setdefault("PREFECT_API_AUTH_STRING", password)
    return True


def check_prefect() -> None:
    import httpx
    from prefect import get_client
    from prefect.settings import get_current_settings

    address = without_password(str(get_current_settings().api.url))
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)
    except (httpx.HTTPError, httpx.InvalidURL, RuntimeError, ValueError) as error:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        if status in (401, 403):
            raise UserError(
                f"The Prefect server at {address} wants a password. Set PREFECT_API_AUTH_STRING."
            ) from None
        raise ClickmillError(
            f"No Prefect server answers at {address}. Start it, or correct or unset "
            "PREFECT_API_URL, which ends in /api."
        ) from None


@contextmanager
def prefect_for_one_run(workspace: Workspace) -> Iterator[Callable[[], None]]:
    """Have a Prefect server for the block. Call what this gives before the first request.

    A temporary server starts while the caller does its own slow imports.
    """
    if join_running_prefect(workspace):
        yield check_prefect
        return
    environment.use_embedded_prefect(workspace)
    listener, password = listen("127.0.0.1", 0, ""), f"clickmill:{secrets.token_hex(16)}"
    os.environ["PREFECT_API_URL"] = f"{address_of(listener)}/api"
    os.environ["PREFECT_API_AUTH_STRING"] = password
    settings = {
        "PREFECT_SERVER_API_AUTH_STRING": password,
        "PREFECT_SERVER_UI_ENABLED": "false",
        "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
        # Else it imports every installed integration, to see whether it could skip that step.
        "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
    }
    with ExitStack() as starting:
        starting.enter_context(migration_lock(workspace))
        with running("temporary", listener, workspace, settings) as server:

            def wait() -> None:
                server.wait_until_ready()
                starting.close()

            try:
                yield wait
            finally:
                deliver_messages()


def announce(
    workspace: Workspace, event: str, name: str, message: str, details: Mapping[str, Any]
) -> str | None:
    """Send an event from outside a flow run, if there is a server. Returns what went wrong."""
    if not join_running_prefect(workspace):
        return None
    from tasks.notices import notify

    try:
        check_prefect()
    except ClickmillError as error:
        return str(error)
    notify(event, name, message, **details)
    deliver_messages()
    return None


def deliver_messages() -> None:
    """Wait for Prefect's background senders of logs and events."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    for sender in (APILogWorker, EventsWorker):
        sender.drain_all(timeout=10)

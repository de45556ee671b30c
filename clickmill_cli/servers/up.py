"""``clickmill up``: both servers over the work folder's stores, and a runner for the recipes."""

import ipaddress
import os
import socket
import sqlite3
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from importlib import metadata
from urllib.parse import urlsplit

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core import urls
from clickmill.core.errors import UserError
from clickmill.core.loopback import is_loopback
from clickmill.data.files.listing import matches
from clickmill.fbgemm import pip
from clickmill.operations import environment
from clickmill.storage.workspace import Workspace
from clickmill_cli import servers
from clickmill_cli.terminal import Terminal

_ADDRESS_VARIABLES = {"prefect": "PREFECT_API_URL", "mlflow": "MLFLOW_TRACKING_URI"}


def serve(
    terminal: Terminal, recipes: Sequence[Recipe], host: str, ports: Mapping[str, int]
) -> None:
    """Start the servers and the runner. Returns after a signal, with everything stopped."""
    workspace = terminal.workspace
    _check(terminal, recipes, host)
    with ExitStack() as stack:
        listeners = {
            kind: stack.enter_context(servers.listen(host, port, f"--{kind}-port"))
            for kind, port in ports.items()
            if not _is_external(terminal, kind, host, port)
        }
        if "mlflow" in listeners and not any(metadata.distributions(name="mlflow")):
            raise UserError(
                "MLflow's server and UI are not installed, only its library. Run:\n  "
                f"{pip('install')} mlflow=={metadata.version('mlflow-skinny')}"
            )
        if not stack.enter_context(storage.try_lock(workspace.lock("up"))):
            raise UserError(
                f"`clickmill up` is serving {workspace.root} already, at "
                f"{workspace.address('prefect')}. Stop it first; one can serve several recipes."
            )
        terminal.say("Starting…")
        started = _start(stack, workspace, listeners, recipes)
        # Prefect puts the current folder on the import path of the flow runs that it starts.
        (workspace.root / "empty").mkdir(exist_ok=True)
        os.chdir(workspace.root / "empty")
        # Deployments hold no credentials, so flow runs inherit them from this environment.
        paths = (path for r in recipes for own in r.data.all_paths.values() for path in own)
        os.environ.update(urls.variables_for_children(paths))
        from clickmill_cli.servers.runner import run_recipes

        run_recipes(terminal, recipes, started)


def _check(terminal: Terminal, recipes: Sequence[Recipe], host: str) -> None:
    prefect = os.environ.get("PREFECT_SERVER_API_AUTH_STRING", "")
    password = os.environ.get("MLFLOW_TRACKING_PASSWORD")
    if not is_loopback(host) and not (prefect.partition(":")[2] and password):
        raise UserError(
            f"Anyone who reaches {host} could run code here, so both servers need a password. Set "
            "PREFECT_SERVER_API_AUTH_STRING to USER:PASSWORD, and MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD."
        )
    if password and not os.environ.get("MLFLOW_TRACKING_USERNAME"):
        raise UserError("MLFLOW_TRACKING_PASSWORD is set, so set MLFLOW_TRACKING_USERNAME too.")
    names = [recipe.name for recipe in recipes]
    for recipe in recipes:
        if names.count(recipe.name) > 1:
            raise UserError(f"Two recipes are named {recipe.name}. Give each its own name.")
        for pattern in (*recipe.data.paths, *(p for j in recipe.data.joins for p in j.paths)):
            if not matches(pattern):
                terminal.say(f"Warning: no file matches {pattern} yet.")


def _is_external(terminal: Terminal, kind: str, host: str, port: int) -> bool:
    """Whether the environment names an external server, so that ours is not started."""
    variable = _ADDRESS_VARIABLES[kind]
    if uri := os.environ.get(variable):
        parts = urlsplit(uri)
        name = parts.hostname or ""
        is_here = name in (host, socket.gethostname()) or is_loopback(name)
        is_ours = is_here and parts.netloc.endswith(f":{port}")
        if not is_ours and uri != terminal.workspace.embedded_uri:
            terminal.say(f"{variable} is set, so that service is used and not started.")
            return True
        del os.environ[variable]
    return False


def _start(
    stack: ExitStack,
    workspace: Workspace,
    listeners: Mapping[str, socket.socket],
    recipes: Sequence[Recipe],
) -> list[servers.Server]:
    addresses = {kind: _public_address(listener) for kind, listener in listeners.items()}
    started = []
    with servers.migration_lock(workspace):
        if "prefect" in listeners:
            environment.use_embedded_prefect(workspace)
            addresses["prefect_api"] = f"{servers.address_of(listeners['prefect'])}/api"
            os.environ["PREFECT_API_URL"] = addresses["prefect_api"]
            os.environ["PREFECT_UI_URL"] = f"{addresses['prefect']}/v2"
            if password := os.environ.get("PREFECT_SERVER_API_AUTH_STRING"):
                os.environ["PREFECT_API_AUTH_STRING"] = password
            settings = {
                "PREFECT_SERVER_UI_API_URL": "/api",
                "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(workspace.root / "prefect" / "ui"),
                # By default any web page that the user has open may call the API.
                "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": addresses["prefect"],
            }
            server = servers.running("prefect", listeners["prefect"], workspace, settings)
            started.append(stack.enter_context(server))

        from clickmill.operations.registry.client import connect
        from flows.deployments import check_prefect, schedule_of

        for recipe in recipes:
            schedule_of(recipe)
        connect(workspace).search_experiments(max_results=1)
        if "mlflow" in listeners:
            public = urlsplit(addresses["mlflow"])
            settings = {}
            if not is_loopback(public.hostname or ""):
                settings["MLFLOW_SERVER_ALLOWED_HOSTS"] = f"{public.netloc},127.0.0.1:*,localhost:*"
                settings["MLFLOW_SERVER_CORS_ALLOWED_ORIGINS"] = addresses["mlflow"]
            server = servers.running("mlflow", listeners["mlflow"], workspace, settings)
            started.append(stack.enter_context(server))
        for each in started:
            each.wait_until_ready()
    check_prefect()
    _move_links(workspace, addresses)
    workspace.remember_addresses(addresses)
    if "prefect" in listeners:
        # From here on, other commands in this work folder use this server.
        stack.enter_context(storage.lock(workspace.lock("serving")))
    stack.callback(servers.deliver_messages)
    return started


def _move_links(workspace: Workspace, addresses: Mapping[str, str]) -> None:
    """Update the links between Prefect and MLflow in earlier runs to the new addresses."""
    if not {"prefect", "mlflow"} <= addresses.keys():
        return
    prefect_file = environment.prefect_database(workspace)[0]
    places = {
        "prefect": (workspace.root / "mlflow.db", ("tags.value",)),
        "mlflow": (prefect_file, ("artifact.data", "artifact_collection.data")),
    }
    for service, (file, columns) in places.items():
        moved = {"old": f"{workspace.address(service)}/", "new": f"{addresses[service]}/"}
        if moved["old"] != moved["new"] and file.exists():
            with closing(sqlite3.connect(file, timeout=60)) as database, database:
                for table, column in (each.split(".") for each in columns):
                    update = f"UPDATE {table} SET {column} = replace({column}, :old, :new)"
                    database.execute(f"{update} WHERE instr({column}, :old)", moved)


def _public_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        return f"http://{socket.gethostname()}:{port}"
    return servers.address_of(listener)

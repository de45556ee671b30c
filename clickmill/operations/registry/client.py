"""Connecting to MLflow, and the rules that all of our records there follow."""

import getpass
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, Literal, TypeVar

from mlflow import MlflowClient, MlflowException
from mlflow.store.entities import PagedList

from clickmill import storage
from clickmill.core.errors import LaterFormat, UserError
from clickmill.operations.registry import database
from clickmill.storage.workspace import Workspace, without_password

#: The formats of a run with its artifacts, and of a model version.
FORMAT_VERSION, VERSION_FORMAT = 1, 2
FORMAT = "clickmill.format"
#: Every run that we create has these tags.
FORMAT_TAGS = {FORMAT: str(FORMAT_VERSION)}
_Code = Literal["DOES_NOT_EXIST", "ALREADY_EXISTS", "INVALID_PARAMETER_VALUE"]
T = TypeVar("T")
Warn = Callable[[str], None]
log_warning: Warn = logging.getLogger(__name__).warning


class Denied(UserError):
    """The MLflow user lacks a right."""


def connect(workspace: Workspace) -> MlflowClient:
    """The client of ``MLFLOW_TRACKING_URI``, or of the work folder's store, made if need be."""
    if _is_read_only(workspace):
        file = workspace.root / "mlflow.db"
        return _connect_to_copy(workspace, file.exists() and file.stat().st_mtime_ns)
    return _connect(workspace, workspace.tracking_uri)


def connect_to_change(workspace: Workspace) -> MlflowClient:
    """Connect for a command that writes. Refuses a read-only work folder."""
    if _is_read_only(workspace):
        root = workspace.root
        raise UserError(f"{root} is read-only, so only look-ups and `predict` work in it.")
    return connect_existing(workspace)


def _is_read_only(workspace: Workspace) -> bool:
    root = workspace.root
    return workspace.is_embedded and root.exists() and not os.access(root, os.W_OK)


@cache
def _connect_to_copy(workspace: Workspace, modified: int) -> MlflowClient:
    uri = database.read_only_copy(workspace)
    return MlflowClient(uri, uri)


def connect_existing(workspace: Workspace) -> MlflowClient:
    """Connect without creating a store, since an empty one would only hide a wrong folder."""
    if not workspace.has_records:
        raise UserError(
            f"There are no runs in {workspace.root}. Give the right folder with --workdir, set "
            "MLFLOW_TRACKING_URI, or start with `clickmill demo`."
        )
    return connect(workspace)


@cache
def _connect(workspace: Workspace, uri: str) -> MlflowClient:
    if uri != workspace.embedded_uri:
        return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    # Two processes that create the tables at once would both fail.
    with storage.lock(workspace.lock("mlflow")):
        database.prepare(workspace)
        client = MlflowClient(uri, uri)
        client.search_registered_models(max_results=1)
    return client


def is_denied(error: Exception) -> bool:
    """Whether the server refused because of the user's rights."""
    response = getattr(error, "response", None)
    if response is not None:
        return response.status_code == 403
    is_403 = isinstance(error, MlflowException) and error.get_http_status_code() == 403
    return is_403 or "error code 403" in str(error)


def explain_failure(error: Exception, workspace: Workspace) -> str:
    """A message for the user about an error of MLflow's client."""
    address, message = without_password(workspace.tracking_uri), str(error)
    if re.search(r"Max retries exceeded|timeout exception", message):
        return f"No MLflow server answers at {address}. Check it, and MLFLOW_TRACKING_URI."
    status = error.get_http_status_code() if isinstance(error, MlflowException) else None
    if status == 401 or "error code 401" in message:
        return (
            f"The MLflow server at {address} wants a password. Set MLFLOW_TRACKING_USERNAME "
            "and MLFLOW_TRACKING_PASSWORD."
        )
    if is_denied(error):
        return (
            f"The MLflow server at {address} denies this to {user()}, who needs EDIT rights on "
            "both the experiment and the registered model."
        )
    if database.DAMAGE.search(message) and workspace.is_embedded:
        return str(database.damaged(workspace, "is damaged"))
    return f"MLflow at {address} says: {message[:500]}"


def check_format(tags: Mapping[str, str], what: str, newest: int = FORMAT_VERSION) -> None:
    """Refuse a run or a version that another tool, or a later release, made."""
    if not tags.get(FORMAT, "").isdecimal():
        raise UserError(
            f"{what} was not made by clickmill. If it was, set its tag {FORMAT} back to {newest}."
        )
    LaterFormat.refuse(what, int(tags[FORMAT]), newest)


def equals(field: str, value: str) -> str:
    """A search filter. MLflow's filters have no escapes, so only plain names may enter one."""
    if not re.fullmatch(r"[\w.-]+", value):
        raise UserError(f"{value!r} is not a valid name; use letters, digits, '_', '-' and '.'.")
    return f"{field} = '{value}'"


def tag_equals(tag: str, value: str) -> str:
    """A search filter on a tag. A value that is no plain name raises ``UserError``."""
    return equals(f"tags.`{tag}`", value)


def every(search: Callable[..., PagedList[T]], *args: Any, **options: Any) -> Iterator[T]:
    """The results of a paged search, from all its pages."""
    token = None
    while True:
        page = search(*args, page_token=token, **options)
        yield from page
        if not (token := page.token):
            return


def user() -> str:
    try:
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return f"uid {os.getuid()}"


@contextmanager
def ignoring(*codes: _Code) -> Iterator[None]:
    """Suppress MLflow's errors of these codes about a run, a model or a version."""
    try:
        yield
    except MlflowException as error:
        if error.error_code.removeprefix("RESOURCE_") not in codes:
            raise

"""Uploads and downloads MLflow's artifacts. An output is uploaded once; later runs link to it."""

import os
import posixpath
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import FileInfo, Run
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request, verify_rest_response
from requests import HTTPError, Response

from clickmill import storage
from clickmill.core.errors import DamagedError, LaterFormat, UserError
from clickmill.core.urls import is_web
from clickmill.operations.registry import runs
from clickmill.operations.registry.client import FORMAT_VERSION, Denied, is_denied, tag_equals
from clickmill.scorer.integrity import decode_record, encode_record

#: ``HOLDS + kind`` is the id of the output that a run's artifact ``kind`` is a whole copy of.
HOLDS = "clickmill.holds."
#: ``USES + kind`` is the id of the output that a run used, whichever run holds it.
USES = "clickmill.uses."
LINK = "clickmill.link."
UPLOAD_THREADS = 8
#: The lowest speed assumed between a server and its artifact store, in bytes a second.
_SLOW_SERVER = 10e6
_REMEDY = (
    "Restore MLflow's artifacts from a backup, or run the recipe again with --redo train and "
    "`clickmill promote` its version."
)


def holder(client: MlflowClient, name: str, kind: str, output_id: str) -> str | None:
    """The id of the run whose artifacts hold a copy of this output, if any."""
    found = next(runs.search(client, name, tag_equals(HOLDS + kind, output_id)), None)
    return found.info.run_id if found else None


def publish(
    client: MlflowClient,
    name: str,
    run_id: str,
    kind: str,
    output_id: str,
    send: Callable[[], None],
) -> str:
    """Call ``send`` unless a run holds the output already. Returns the run that holds it."""
    held_by = holder(client, name, kind, output_id)
    if held_by is None:
        if {runs.VERSION, HOLDS + kind} <= client.get_run(run_id).data.tags.keys():
            raise UserError(
                f"Run {run_id} has registered a version, whose {kind} this try would replace. "
                "Start a new run in place of the retry."
            )
        send()
        client.set_tag(run_id, HOLDS + kind, output_id)
        held_by = run_id
    runs.set_tags(client, run_id, {USES + kind: output_id, LINK + kind: f"runs:/{held_by}/{kind}"})
    return held_by


def locate(client: MlflowClient, run: Run, kind: str) -> str:
    """The run that holds this run's checkpoint or export."""
    tags = run.data.tags
    if USES + kind not in tags:
        raise UserError(f"Run {run.info.run_id} ended before it had its {kind}.")
    name = client.get_experiment(run.info.experiment_id).name
    if held_by := holder(client, name, kind, tags[USES + kind]):
        return held_by
    raise UserError(
        f"The {kind} of run {run.info.run_id} was freed by `clickmill gc`, or its run was "
        "deleted. Run its recipe again to make another."
    )


def listing(client: MlflowClient, run_id: str, path: str | None = None) -> list[FileInfo]:
    """The artifacts directly under a path of a run."""
    if not _only_server_can_read(client, run_id):
        return client.list_artifacts(run_id, path)
    files = _get(client, "/api/2.0/mlflow/artifacts/list", run_id, path).json().get("files", [])
    return [FileInfo(file["path"], file.get("is_dir"), file.get("file_size")) for file in files]


def upload(
    client: MlflowClient, run_id: str, files: Mapping[str, str], stop: threading.Event | None = None
) -> None:
    """Upload files or folders in parallel. ``files`` maps artifact paths to locations.

    Each file keeps its name. A file in S3 is on this machine's disk only while it is sent. Once
    ``stop`` is set, no other file is begun.
    """

    def send(path: str) -> None:
        if stop is None or not stop.is_set():
            with storage.local_copy(files[path]) as local:
                client.log_artifact(run_id, local, posixpath.dirname(path))

    with ThreadPoolExecutor(UPLOAD_THREADS) as pool:
        [*pool.map(send, files)]


@contextmanager
def patience_for(largest_file: int) -> Iterator[None]:
    """Lengthen MLflow's time-out to suit a file's size. Its client has no argument for that.

    A server that proxies its artifact store moves a whole file before it answers.
    """
    name, extra = MLFLOW_HTTP_REQUEST_TIMEOUT.name, int(largest_file / _SLOW_SERVER)
    own = os.environ.get(name)
    MLFLOW_HTTP_REQUEST_TIMEOUT.set(MLFLOW_HTTP_REQUEST_TIMEOUT.get() + extra)
    try:
        yield
    finally:
        if own is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = own


def download(client: MlflowClient, run_id: str, path: str, target: Path) -> Path:
    """Copy a file or folder to ``target``, which appears whole or not at all."""
    path = path.strip("/")
    parent = path.rpartition("/")[0] or None
    entry = next((e for e in listing(client, run_id, parent) if e.path == path), None)
    if entry is None:
        raise UserError(f"Run {run_id} has no artifact {path!r}. `clickmill show` lists them.")
    target.parent.mkdir(parents=True, exist_ok=True)
    files = _files_under(client, run_id, path) if entry.is_dir else [entry]
    with (
        patience_for(max((int(file.file_size or 0) for file in files), default=0)),
        tempfile.TemporaryDirectory(dir=target.parent, prefix=".download-") as staging,
    ):
        if _only_server_can_read(client, run_id):
            for file in files:
                _stream(client, run_id, file.path, Path(staging))
            fetched = Path(staging, path)
        else:
            fetched = Path(client.download_artifacts(run_id, path, staging))
        fetched.rename(target)
    return target


def readable(client: MlflowClient, run_id: str, path: str, scratch: Path) -> Path:
    """A local path to an artifact folder: in place if it is on this machine, else downloaded."""
    root = runs.local_folder(client.get_run(run_id).info.artifact_uri)
    if root and (root / path).is_dir():
        return root / path
    return download(client, run_id, path, scratch)


def read(client: MlflowClient, run_id: str, path: str) -> bytes:
    """The content of one artifact file."""
    with tempfile.TemporaryDirectory() as folder:
        return download(client, run_id, path, Path(folder, "file")).read_bytes()


def read_record(
    client: MlflowClient, run_id: str, path: str, newest: int = FORMAT_VERSION
) -> dict[str, Any]:
    """What ``write_record`` stored. Raises ``UserError`` if it is absent, damaged or too new."""
    content = read(client, run_id, path)
    try:
        record = decode_record(content)
    except ValueError as error:
        raise UserError(f"runs:/{run_id}/{path} is damaged: {error}. {_REMEDY}") from None
    LaterFormat.refuse(f"runs:/{run_id}/{path}", record.get("format_version", 1), newest)
    return record


def write_record(client: MlflowClient, run_id: str, path: str, record: dict[str, Any]) -> None:
    """Store JSON with its checksum, and with the present format version unless it has its own."""
    content = encode_record({"format_version": FORMAT_VERSION, **record})
    client.log_text(run_id, content.decode(), path)


def rewrite(client: MlflowClient, run_id: str, path: str, text: str) -> None:
    """Replace an artifact file. MLflow would write a local one in place, and a kill cut it."""
    if _only_server_can_read(client, run_id):
        raise UserError(f"runs:/{run_id}/{path} is in a folder of the MLflow server's machine.")
    if folder := runs.local_folder(client.get_run(run_id).info.artifact_uri):
        storage.write_bytes(str(folder / path), text.encode())
    else:
        client.log_text(run_id, text, path)


def damaged_copy(error: DamagedError, folder: Path | str, of: str) -> DamagedError:
    """The error for the user, when a folder that came from MLflow is damaged."""
    finding = str(error).partition(" Copy or download")[0].replace(f"{folder}/", "")
    return DamagedError(f"In MLflow's files of {of}, {finding} {_REMEDY}")


def size(client: MlflowClient, run_id: str, folder: str) -> int:
    return sum(int(file.file_size or 0) for file in _files_under(client, run_id, folder))


def delete(client: MlflowClient, run_id: str, path: str) -> None:
    """Remove an artifact file or folder, if it is there and the user has the rights."""
    uri = client.get_run(run_id).info.artifact_uri
    if runs.local_folder(uri) or listing(client, run_id, path):
        _remove(client, uri, path)


def _remove(client: MlflowClient, uri: str, path: str) -> bool:
    """Remove an artifact. Returns False if that is denied."""
    if folder := runs.local_folder(uri):
        # MLflow decodes a local path twice here, and so misses a folder with a "%" in its name.
        storage.remove(str(folder / path))
        return True
    try:
        get_artifact_repository(uri, tracking_uri=client.tracking_uri).delete_artifacts(path)
    except (MlflowException, HTTPError) as error:
        if not is_denied(error):
            raise
        return False
    return True


def check_deletable(client: MlflowClient, run_id: str) -> None:
    """Raise unless the run's artifacts can be deleted from here, by this user. None is deleted."""
    if _only_server_can_read(client, run_id):
        raise UserError(
            f"The artifacts of run {run_id} are in a folder of the MLflow server's machine. Run "
            "this command there."
        )
    if not _remove(client, client.get_run(run_id).info.artifact_uri, "no-such-artifact"):
        raise Denied(
            f"This user may not delete the artifacts of run {run_id}, so MLflow keeps them. "
            "Run `clickmill gc` as a user with MANAGE rights on its experiment."
        )


def _only_server_can_read(client: MlflowClient, run_id: str) -> bool:
    # MLflow's client would look for a file:// artifact on this machine, and find nothing.
    if not is_web(client.tracking_uri):
        return False
    folder = runs.local_folder(client.get_run(run_id).info.artifact_uri)
    return folder is not None and not folder.is_dir()


def _files_under(client: MlflowClient, run_id: str, folder: str) -> list[FileInfo]:
    files = []
    for entry in listing(client, run_id, folder):
        files += _files_under(client, run_id, entry.path) if entry.is_dir else [entry]
    return files


def _stream(client: MlflowClient, run_id: str, path: str, folder: Path) -> None:
    target = (folder / path).resolve()
    if not target.is_relative_to(folder.resolve()):
        raise UserError(f"The MLflow server listed the unsafe path {path!r} for run {run_id}.")
    with _get(client, "/get-artifact", run_id, path) as reply, storage.create(str(target)) as file:
        file.writelines(reply.iter_content(2**20))


def _get(client: MlflowClient, endpoint: str, run_id: str, path: str | None) -> Response:
    credentials = get_default_host_creds(client.tracking_uri)
    query = {"run_id": run_id, "path": path}
    reply = http_request(credentials, endpoint, "GET", params=query, stream=True)
    if reply.status_code != 200:
        verify_rest_response(reply, endpoint)
    return reply

"""Settings that Prefect, MLflow and our child processes read from the environment.

Both libraries read them on import, so this module imports neither.
"""

import errno
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from clickmill.core.errors import UserError
from clickmill.core.exhaustion import check_room, disk_full
from clickmill.core.resources import keep_compiled_code, limit_spinning
from clickmill.core.urls import is_web
from clickmill.storage.workspace import Workspace, without_password

#: The variables that every clickmill process gets, also on a Prefect worker.
ALWAYS = {
    "PYTHONSAFEPATH": "1",
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}
_UNLESS_SET = {
    # The tasks wait out an outage themselves, and a look-up should fail at once.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
}


def prepare(workdir: Path | str | None = None, create: bool = True) -> Workspace:
    """Set this process's environment for a work folder, and ``create`` that if need be."""
    workspace = Workspace.current(workdir)
    os.environ.update(_UNLESS_SET | dict(os.environ) | ALWAYS)
    os.environ["CLICKMILL_WORKDIR"] = str(workspace.root)
    # TorchX and MLflow look for torchrun and their own programs on the PATH.
    scripts, path = os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)
    if scripts not in path.split(os.pathsep):
        os.environ["PATH"] = os.pathsep.join([scripts, path])
    keep_compiled_code()
    limit_spinning()
    _normalise_store()
    _keep_loopback_direct()
    _hide_mlflow_password()
    _refuse_databricks()
    if create:
        _create(workspace.root)
    return workspace


def use_embedded_prefect(workspace: Workspace) -> None:
    """Keep Prefect's files in the work folder, whatever profile the user has."""
    home = workspace.root / "prefect"
    home.mkdir(mode=0o700, exist_ok=True)
    make_prefect_private(workspace)
    os.environ.pop("PREFECT_PROFILE", None)
    os.environ.pop("PREFECT_API_KEY", None)
    os.environ["PREFECT_HOME"] = str(home)
    os.environ["PREFECT_PROFILES_PATH"] = str(home / "profiles.toml")
    os.environ.setdefault("PREFECT_SERVER_DATABASE_CONNECTION_URL", prefect_database(workspace)[1])


def make_prefect_private(workspace: Workspace) -> None:
    """Let only their owner read Prefect's folder and its database, which holds secrets.

    SQLite gives new -wal and -shm files the database's mode.
    """
    database = prefect_database(workspace)[0]
    home = database.parent
    if not os.access(home, os.R_OK | os.X_OK):
        raise UserError(
            f"Cannot read {home}, which holds Prefect's secrets and is for its owner alone. "
            "Run as that user, give another --workdir, or set PREFECT_API_URL."
        )
    files = home.glob(f"{database.name}*")
    for path, mode in ({home: 0o700} | dict.fromkeys(files, 0o600)).items():
        # A server may just have removed its -wal file, and some file systems have no modes.
        with suppress(FileNotFoundError, PermissionError):
            path.chmod(mode)


def configured_prefect_url() -> str | None:
    """The server that Prefect's own files name: a project's, or the user's active profile.

    A subprocess reads them, because importing Prefect here would fix its settings for good.
    """
    home = os.environ.get("PREFECT_HOME", "~/.prefect")
    profiles = os.environ.get("PREFECT_PROFILES_PATH", f"{home}/profiles.toml")
    files = (Path(each).expanduser() for each in (".env", "pyproject.toml", profiles))
    named = re.compile(rb"PREFECT_API_URL|tool\.prefect", re.IGNORECASE)
    texts = (file.read_bytes() for file in files if os.access(file, os.R_OK) and file.is_file())
    if not Path("prefect.toml").exists() and not any(map(named.search, texts)):
        return None
    code = "import prefect.settings as s; print(s.get_current_settings().api.url or '')"
    asked = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if asked.returncode:
        raise UserError("Prefect cannot read its settings. `prefect config view` says why.")
    return asked.stdout.strip() or None


def is_prefect_cloud(address: str) -> bool:
    return "/accounts/" in urlsplit(address).path


def prefect_database(workspace: Workspace) -> tuple[Path, str]:
    """The embedded Prefect's database file, and its connection URL."""
    path = workspace.root / "prefect" / "prefect.db"
    return path, f"sqlite+aiosqlite:///{quote(str(path))}"


def uses_embedded_prefect(workspace: Workspace) -> bool:
    """Whether this process, or its parent, has called ``use_embedded_prefect``."""
    return os.environ.get("PREFECT_HOME") == str(workspace.root / "prefect")


def _create(root: Path) -> None:
    try:
        if not root.exists():
            root.mkdir(parents=True, exist_ok=True)
            (root / ".gitignore").write_text("*\n")
        (root / "logs").mkdir(exist_ok=True)
        check_room(str(root))
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full(f"in {root}") from None
        raise UserError(
            f"Cannot use {root} as the work folder: {error.strerror}. Give another --workdir."
        ) from None


def _normalise_store() -> None:
    """Check ``CLICKMILL_STORE``, and make a folder's path absolute."""
    if not (store := os.environ.get("CLICKMILL_STORE")):
        return
    if re.fullmatch(r"s3://[^/@:]+(/.*)?", store):
        os.environ["CLICKMILL_STORE"] = store.rstrip("/")
    elif re.match(r"\w[\w+.-]*:/", store):
        raise UserError(
            "CLICKMILL_STORE must be a folder or s3://BUCKET/PREFIX. Keys for S3 go in "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    else:
        os.environ["CLICKMILL_STORE"] = str(Path(store).expanduser().resolve())


def _keep_loopback_direct() -> None:
    """Add loopback to ``no_proxy``, because a proxy cannot reach this machine's own servers."""
    hosts = (os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or "").split(",")
    if hosts != ["*"]:
        direct = ",".join(dict.fromkeys([*filter(None, hosts), "127.0.0.1", "localhost"]))
        os.environ.update(no_proxy=direct, NO_PROXY=direct)


def _hide_mlflow_password() -> None:
    """Move the password out of MLflow's address, which its errors quote into logs."""
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if is_web(uri) and (parts := urlsplit(uri)).password:
        os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username or "")
        os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password)
        os.environ["MLFLOW_TRACKING_URI"] = without_password(uri)


def _refuse_databricks() -> None:
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        if os.environ.get(name, "").startswith("databricks"):
            raise UserError(
                f"{name} names Databricks, whose MLflow clickmill cannot use: its experiments are "
                "workspace paths, one of its registries has no aliases, and the other takes only "
                f"one condition in a search. Give an MLflow server of your own, or unset {name}."
            )

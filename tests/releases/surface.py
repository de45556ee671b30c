"""A release's public surface: recording it, and finding what the current code has lost of it.

``VERSION.surface.json`` is a tree. A later release may add to its objects and lists, and may
change nothing else. ``VERSION.deployment.json`` is what ``clickmill deploy`` registered.
"""

import json
import sqlite3
import tarfile
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.commands import User, finish
from tests.servers import QUIET, up

ARCHIVES = sorted(Path(__file__).parent.glob("*.tar.xz"))
#: Records name the folder of the work, so it is fixed.
WRITTEN_IN = Path("/tmp/clickmill-release")
POOL = "cpus"
_DEPLOYED = (
    *("name", "version", "description", "tags", "entrypoint", "path", "pull_steps"),
    *("work_pool_name", "job_variables", "parameters"),
    *("enforce_parameter_schema", "parameter_openapi_schema"),
)
_FEW = 40
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number"}
#: Objects whose keys come from the data or the machine.
_OPEN = ("quantized.tables", "packages", "settings", "best.settings", "trials[].settings")


def unpack(archive, folder):
    """The user of a release's stored work folder."""
    user = User(folder)
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    # MLflow keeps absolute addresses, so any store that is moved needs this.
    with closing(sqlite3.connect(user.workdir / "mlflow.db")) as database:
        dump = "\n".join(database.iterdump()).replace(str(WRITTEN_IN), str(folder))
    (user.workdir / "mlflow.db").unlink()
    with closing(sqlite3.connect(user.workdir / "mlflow.db")) as database:
        database.executescript(dump)
    return user


@contextmanager
def prefect_with_pool(folder):
    """A real server, and the variables that lead to it."""
    with up(User(folder)) as servers:
        servers.api("work_pools/", {"name": POOL, "type": "process"})
        address = f"{servers.address('Prefect')}/api"
        yield servers, QUIET | {"PREFECT_API_URL": address, "PREFECT_HOME": str(folder / "client")}


def probe(user):
    """The installed code's surface, and what its commands printed in an unpacked folder."""
    finish(user.start("-P", Path(__file__).with_name("probe.py"), "probed.json", program="python"))
    probed = json.loads((user.folder / "probed.json").read_text())
    keys = {command: json_keys(result) for command, result in probed["printed"].items()}
    return probed["surface"] | {"json": keys}, probed["printed"]


def json_keys(result):
    """Each key's dotted path, with the types other than null that its values have."""
    found = {}

    def visit(value, path):
        types = found.setdefault(path, set())
        if isinstance(value, dict):
            for key, inner in value.items():
                visit(inner, f"{path}.*" if path in _OPEN else f"{path}.{key}".lstrip("."))
        elif isinstance(value, list):
            for inner in value:
                visit(inner, f"{path}[]")
        elif value is not None:
            types.add(_TYPES[type(value)])

    visit(result, "")
    return {path: sorted(types) for path, types in found.items() if path}


def without_interval(value, path=""):
    """The breaks that are meant: too few clicks, non-clicks or groups give no interval.

    The rule is an effective 20. The output has plain counts, and the stored rows have weights.
    """
    if isinstance(value, list):
        for inner in value:
            yield from without_interval(inner, f"{path}[]")
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from without_interval(inner, f"{path}.{key}".lstrip("."))
        if "auc_stderr" in value and value.get("clicks") is not None:
            few_clicks = min(value["clicks"], value["rows"] - value["clicks"]) < _FEW
            names = ["auc", "logloss", "normalized_entropy", "calibration"] if few_clicks else []
            for name in names + (
                ["group_auc"] if few_clicks or value.get("groups", 0) < _FEW else []
            ):
                yield f"{path}.{name}_stderr has lost number"
                yield from (f"{path}.intervals.{name}{end} is gone" for end in ("", "[]"))


def breaks(then, now, place=""):
    """What worked then and would not now, in words."""
    if isinstance(then, list) and isinstance(now, list):
        return [f"{place} has lost {each}" for each in then if each not in now]
    if not (isinstance(then, dict) and isinstance(now, dict)):
        return [] if then == now else [f"{place} was {then} and is {now}"]
    found = []
    for key in then | now:
        inner = f"{place} {key}".lstrip()
        if key not in now:
            found.append(f"{inner} is gone")
        elif key in then:
            found += breaks(then[key], now[key], inner)
        elif isinstance(now[key], dict) and now[key].get("required") is True:
            found.append(f"{inner} is new and required")
    return found


def record(archive):
    """Write the two files beside the installed release's own archive. Nothing is overwritten."""
    with tempfile.TemporaryDirectory() as root:
        user = unpack(archive, Path(root, "user"))
        with prefect_with_pool(Path(root, "server")) as (servers, settings):
            user.settings.update(settings)
            surface, _ = probe(user)
            deployed = {
                servers.api(f"flows/{each['flow_id']}")["name"]: {k: each[k] for k in _DEPLOYED}
                for each in servers.api("deployments/filter", {})
            }
    deployment = {"flow": "clickmill", "deployment": deployed.pop("clickmill"), "others": deployed}
    for kind, content in (("surface", surface), ("deployment", deployment)):
        with beside(archive, kind).open("x", encoding="utf-8") as file:
            print(_layout(content).replace(str(user.folder), str(WRITTEN_IN)), file=file)


def beside(archive, kind):
    return archive.with_name(archive.name.replace("tar.xz", f"{kind}.json"))


def _layout(value, indent=""):
    """JSON with one line for each flag or key."""
    inside = value.values() if isinstance(value, dict) else []
    line = json.dumps(value, ensure_ascii=False)
    if not any(isinstance(each, dict) for each in inside) and (len(line) < 300 or not inside):
        return line
    lines = (f"{indent} {json.dumps(k)}: {_layout(v, indent + ' ')}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"

"""Mistakes get a short answer, before any server starts."""

import socket
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest

from clickmill.config.recipe import Recipe, parse_recipe
from clickmill.core.errors import UserError
from clickmill_cli.commands.lookup import parse_time
from clickmill_cli.terminal import as_text
from tests.commands import User
from tests.servers import free_port


@pytest.fixture
def user(tmp_path: Path) -> User:
    return User(tmp_path, migrated=False)


def test_help_imports_nothing_slow() -> None:
    script = (
        "import sys; from clickmill_cli import app; app(['--help'], standalone_mode=False);"
        "print({'torch', 'prefect', 'mlflow', 'pyarrow', 'pydantic', 'numpy'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "rollback" in out
    assert out.endswith("set()\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "Give --data PATH"),
        (["run", "--data", "absent/*.gz"], "No file matches"),
        (["run", "--data", "tasks.py", "--set", "train.epoch=2"], "did you mean 'epochs'"),
        (["run", "--data", "tasks.py", "--until", "fly"], "'preprocess'"),
        (["run", "--data", "tasks.py", "--workdir", "tasks.py/work"], "as the work folder"),
        (["predict", "flows", "tasks.py", "--out", "s.csv"], "not a folder with a model.pt"),
        (["run", "--data", "day_0", "day_1", "day_2"], "a glob needs quotes"),
        (["status", "--set", "schedule.timezone=Mars/Base"], "no time zone 'Mars/Base'"),
        (["run", "--until", "train", "--redo", "export"], "before it could redo export"),
        (["evaluate", "flows", "tasks.py"], "not a folder with a checkpoint.json"),
        (["show", "criteo"], "There are no runs in"),
        (["up", "--host", "0.0.0.0"], "both servers need a password"),
        (["up", "demo", "demo"], "Two recipes are named"),
    ],
)
def test_a_mistake_exits_with_2_and_advice(user: User, words: list[str], message: str) -> None:
    done = user.run(*words, status=2)
    assert message in done.stderr
    assert done.stdout == ""


def test_one_password_is_not_enough_beyond_loopback(user: User) -> None:
    user.settings["PREFECT_SERVER_API_AUTH_STRING"] = "me:secret"
    assert "both servers" in user.run("up", "--host", "0.0.0.0", status=2).stderr


def test_a_taken_port_is_named(user: User) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = user.run("up", "--prefect-port", 0, "--mlflow-port", port, status=2)
    assert f"Port {port} is taken. Choose another with --mlflow-port." in done.stderr


def test_an_absent_mlflow_server_is_named_without_its_password(user: User) -> None:
    address = f"127.0.0.1:{free_port()}"
    user.settings["MLFLOW_TRACKING_URI"] = f"http://me:hunter2@{address}"

    done = user.run("run", "--data", "tasks.py", status=1)

    assert f"No MLflow server answers at http://{address}" in done.stderr
    logs = "".join(log.read_text() for log in (user.workdir / "logs").iterdir())
    assert address in logs
    assert "hunter2" not in done.stderr + logs


def test_names_cannot_steer_the_terminal() -> None:
    assert as_text("[red]a\x1b[2Jb\nc").plain == "[red]a\\x1b[2Jb\nc"


def test_a_date_alone_means_the_end_of_that_day() -> None:
    assert parse_time("2030-01-31") == pytest.approx(datetime(2030, 2, 1).timestamp(), abs=1e-3)
    assert parse_time("1970-01-01T01:00+01:00") == 0
    with pytest.raises(UserError, match="write a date or a time"):
        parse_time("last Tuesday")


def test_every_field_of_the_form_has_a_description() -> None:
    schema = Recipe.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for name, field in section["properties"].items():
            assert "description" in field or "$ref" in field, name


def test_free_text_in_the_form_is_only_ever_data() -> None:
    """A new text field must be looked at: one that names code belongs in ``admission.FIXED``."""
    from flows.admission import FIXED, check_fixed

    def takes_text(field: dict) -> bool:
        inner = [*field.get("anyOf", []), *filter(None, [field.get("items")])]
        is_text = field.get("type") == "string" and not {"enum", "const"} & set(field)
        return is_text or any(map(takes_text, inner))

    free = {
        f"{section}.{name}"
        for section, model in Recipe()
        if hasattr(model, "model_json_schema")
        for name, field in model.model_json_schema()["properties"].items()
        if takes_text(field) and not {section, f"{section}.{name}"} & set(FIXED)
    }
    names_and_places = {"train.resume_from", "train.warm_start", "train.host_tables"}
    names_and_places.add("features.click_rates")
    assert {name for name in free if not name.startswith(("data.", "checks."))} == names_and_places
    with pytest.raises(UserError, match="retention cannot be changed for one run"):
        check_fixed(parse_recipe({"retention": {"days": 0}}), Recipe())

"""Versions, aliases and their log, on a real MLflow store."""

import shutil
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from mlflow import MlflowClient

from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import UserError
from clickmill.operations.promotion.status import status_of
from clickmill.operations.registry import (
    aliases,
    artifacts,
    database,
    lineage,
    references,
    versions,
)
from clickmill.operations.registry.client import connect
from clickmill.storage.workspace import Workspace


@pytest.fixture
def three(client: MlflowClient, add_version: Callable[..., str]) -> list[float]:
    """Three versions that served in turn, and a moment in the reign of each."""
    moments = []
    for number in (1, 2, 3):
        add_version(f"export{number}")
        aliases.promote(client, f"ctr/{number}", "better")
        moments.append(time.time())
    return moments


def champion(client: MlflowClient) -> int:
    return versions.aliases(client, "ctr")["champion"]


def test_racing_registrations_of_one_export_make_one_version(
    client: MlflowClient, add_version: Callable[..., str]
) -> None:
    run_id = add_version("first")
    with ThreadPoolExecutor(6) as pool:
        made = pool.map(
            lambda _: versions.register(client, "ctr", "second", run_id, 0.0, run_id), range(6)
        )
        assert {int(version.version) for version in made} == {2}
    assert [model.name for model in client.search_registered_models()] == ["ctr"]


def test_rollbacks_walk_back_and_never_forward(client: MlflowClient, three: list[float]) -> None:
    assert [aliases.rollback(client, "ctr", "bad").version for _ in range(2)] == [2, 1]
    with pytest.raises(UserError, match="no earlier champion"):
        aliases.rollback(client, "ctr", "bad")

    aliases.promote(client, "ctr/3", "it was the data")
    assert champion(client) == 3
    assert versions.ROLLED_BACK not in client.get_model_version("ctr", "3").tags
    assert aliases.rollback(client, "ctr", "it was not").version == 1
    reasons = [versions.rollback_reason(client.get_model_version("ctr", n)) for n in "123"]
    assert reasons == [None, "bad", "it was not"]


def test_the_log_says_what_served_when(client: MlflowClient, three: list[float]) -> None:
    aliases.rollback(client, "ctr", "it's <slow>")

    served = [lineage.serving_at(client, "ctr", when) for when in (*three, time.time())]
    assert [int(target.version.version) for target in served] == [1, 2, 3, 2]
    last = aliases.history(client, "ctr")[-1]
    assert (last.previous, last.reason, bool(last.user)) == (3, "it's <slow>", True)
    with pytest.raises(UserError, match="Its log begins at"):
        lineage.serving_at(client, "ctr", three[0] - 3600)


def test_a_move_outside_clickmill_is_not_guessed_at(
    client: MlflowClient, three: list[float]
) -> None:
    client.set_registered_model_alias("ctr", "champion", "1")
    unknown = time.time()
    with pytest.raises(UserError, match="moved outside clickmill"):
        lineage.serving_at(client, "ctr", unknown)

    aliases.promote(client, "ctr/2", "tidying up")

    with pytest.raises(UserError, match="moved outside clickmill"):
        lineage.serving_at(client, "ctr", unknown)
    assert int(lineage.serving_at(client, "ctr", three[1]).version.version) == 2


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("ctr' or name != '", "names no run or model"),
        ("other", "no registered model other"),
        ("ctr/9", "no version 9 of ctr"),
        ("models:/ctr@canary", "has the alias canary"),
        ("0" * 32, "There is no run"),
    ],
)
def test_a_wrong_reference_is_explained(
    client: MlflowClient, add_version: Callable[..., str], reference: str, message: str
) -> None:
    add_version("first")
    with pytest.raises(UserError, match=message):
        references.resolve(client, reference)


def test_a_name_cannot_alter_a_search(client: MlflowClient, three: list[float]) -> None:
    with pytest.raises(UserError, match="not a valid name"):
        aliases.rollback(client, "x' and name != 'y", "bad")


def test_a_later_record_format_is_refused(
    client: MlflowClient, add_version: Callable[..., str]
) -> None:
    client.set_tag(run_id := add_version("first"), "clickmill.format", "2")
    with pytest.raises(UserError, match="Upgrade clickmill"):
        references.resolve(client, run_id)


def test_status_fails_on_an_old_or_absent_champion(
    client: MlflowClient, three: list[float]
) -> None:
    def problems(name: str, hours: float) -> list[str]:
        recipe = parse_recipe({"name": name, "schedule": {"max_champion_age_hours": hours}})
        return status_of(client, recipe)["problems"]

    assert problems("ctr", 1) == []
    assert "schedule.max_champion_age_hours is 1e-09" in problems("ctr", 1e-9)[0]
    assert problems("other", 1) == ["other has no champion."]


def test_a_moved_work_folder_finds_its_artifacts(workspace: Workspace, three: list[float]) -> None:
    moved = Workspace(workspace.root.rename(workspace.root.with_name("moved")))
    client = connect(moved)

    place = references.export_place(client, references.resolve(client, "ctr/2"))
    export = artifacts.readable(client, *place, moved.root)

    assert export.is_relative_to(moved.artifacts)
    assert (export / "model.pt").read_text() == "export2"
    assert client.get_model_version_download_uri("ctr", "2").startswith(
        ("runs:/", moved.root.as_uri())
    )


def test_a_copied_work_folder_leaves_the_original_alone(
    client: MlflowClient, workspace: Workspace, three: list[float]
) -> None:
    def files(folder: Workspace) -> set[Path]:
        return {path.relative_to(folder.root) for path in folder.artifacts.rglob("*.*")}

    copy = Workspace(shutil.copytree(workspace.root, workspace.root.with_name("copy")))
    before, run_id = files(workspace), references.resolve(client, "ctr/1").run_id
    # Once MLflow stores relative paths, this fails and `_follow_move` can go.
    stock = MlflowClient(copy.embedded_uri)
    assert stock.get_run(run_id).info.artifact_uri.startswith(workspace.root.as_uri())

    new = connect(copy).create_run(client.get_run(run_id).info.experiment_id)
    connect(copy).log_text(new.info.run_id, "new", "note.txt")
    artifacts.delete(connect(copy), run_id, "export")

    assert files(workspace) == before
    assert {path.name for path in files(copy) ^ before} == {"note.txt", "model.pt"}


def test_an_interrupted_migration_leaves_no_database(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    def interrupt(*args: object) -> None:
        raise KeyboardInterrupt

    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("alembic.command.upgrade", interrupt)
    with pytest.raises(KeyboardInterrupt):
        connect(Workspace(tmp_path))
    assert not Workspace(tmp_path).has_records


def test_a_backup_that_fails_after_a_change_only_warns(
    client: MlflowClient, workspace: Workspace
) -> None:
    shutil.rmtree(workspace.root / "backups", ignore_errors=True)
    (workspace.root / "backups").touch()
    database.try_to_back_up(workspace, (warnings := []).append)
    assert [warning[:19] for warning in warnings] == ["No backup was made."]

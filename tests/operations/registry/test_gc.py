"""What gc keeps, on a real stage store and a real MLflow store."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path

import pytest
from mlflow import MlflowClient

from clickmill import storage
from clickmill.config.operations import RetentionConfig
from clickmill.config.recipe import Recipe
from clickmill.formats.manifests import ParsedFile, PreprocessManifest, to_record
from clickmill.operations.registry import aliases, artifacts, runs
from clickmill.operations.registry.gc import collect, collect_nights
from clickmill.schema.columns import CRITEO
from clickmill.storage.store import Output, Store
from clickmill.storage.workspace import Journal, Workspace

NOW = RetentionConfig(days=0, champions=2)
Made = dict[str, Output]


def parse(workspace: Workspace, file: str) -> Output:
    return Store(workspace.store.root).produce("parse", file, lambda _: {})


def listing(*shards: Output) -> dict:
    parsed = [ParsedFile(s.key, s.key, 0, "data", 1, 0, 0, s.id, True) for s in shards]
    return to_record(PreprocessManifest(CRITEO, len(shards), 0, 0, parsed, []))


@pytest.fixture
def night(workspace: Workspace, add_version: Callable[..., str]) -> Callable[..., Made]:
    """Leave what a run on these files leaves, without the training."""

    def run(*files: str, name: str = "ctr", trigger: str = "schedule") -> Made:
        key = "-".join([name, *files])
        made = {file: parse(workspace, file) for file in files}
        body = listing(*made.values())
        journal = Journal(workspace, key)
        journal.write(name=name, trigger=trigger, champion=None)
        for stage in ("preprocess", "train", "export"):
            made[stage] = journal.store.produce(stage, key, lambda _: body)
            journal.note(made[stage])
        add_version(made["export"].id, name)
        return made

    return run


def left(made: Made) -> set[str]:
    return {name for name, output in made.items() if Path(output.path).exists()}


def test_champions_aliases_and_current_shards_stay(
    client: MlflowClient, workspace: Workspace, night: Callable[..., Made]
) -> None:
    nights = [night(f"day{n}", f"day{n + 1}") for n in range(5)]
    for number in (1, 2, 3):
        aliases.promote(client, f"ctr/{number}", "better")
    client.set_registered_model_alias("ctr", "canary", "4")
    experiment = night("sample", trigger="command")

    assert collect(client, workspace, RetentionConfig(days=1)) == []
    freed = collect(client, workspace, NOW)

    model = {"train", "export"}
    assert [left(made) for made in nights] == [
        set(),
        model,
        model,
        model | {"day4"},
        {"day4", "day5", "preprocess"},
    ]
    assert left(experiment) == {"sample", "preprocess"}
    copies = [artifacts.holder(client, "ctr", "export", made["export"].id) for made in nights]
    assert [bool(copy) for copy in copies] == [False, True, True, True, False]
    assert len(list(workspace.artifacts.rglob("model.pt"))) == 3
    assert all(item.bytes > 0 for item in freed)
    assert collect(client, workspace, NOW) == []
    assert aliases.rollback(client, "ctr", "bad").version == 2


def test_a_swept_run_is_not_listed_again(client, workspace, night, monkeypatch):
    night("day0"), night("day1")
    aliases.promote(client, "ctr/2", "better")
    collect(client, workspace, NOW)
    listed, search = [], runs.search
    monkeypatch.setattr(runs, "search", lambda *words: listed.extend(search(*words)) or [])
    collect(client, workspace, NOW)
    assert [run.info.run_id for run in listed] == [client.get_model_version("ctr", "2").run_id]


def test_a_running_flow_keeps_what_it_has_claimed(
    client: MlflowClient, workspace: Workspace, night: Callable[..., Made]
) -> None:
    old, _ = night("day0"), night("day1")
    journal = Journal(workspace, "running")
    with journal.running():
        journal.write(name="ctr", trigger="command", champion=None)
        journal.claim("train", old["train"].key)
        collect(client, workspace, NOW)
        assert left(old) == {"day0", "train"}
    collect(client, workspace, NOW)
    assert left(old) == set()


@pytest.mark.parametrize("kind", ["profile", "sketch", "comparison", "columns", "of_tomorrow"])
def test_each_output_of_any_kind_stays_while_its_run_is_kept_and_then_goes(client, workspace, kind):
    journal, long_ago = Journal(workspace, "ours"), time.time() - 9 * 86_400
    store = Store(workspace.store.root)
    made = {key: store.produce(kind, key, lambda _: listing()) for key in ("a", "b", "theirs")}
    for output in made.values():
        os.utime(output.path, (long_ago, long_ago))
    Journal(workspace, "other").write(name="other")
    Journal(workspace, "other").claim(kind, "theirs")
    journal.write(name="ctr")
    with journal.running():
        journal.store.find(kind, "a")
        journal.store.produce(kind, "b", lambda _: {})
        assert collect(client, workspace, NOW, name="ctr") == []
    assert collect(client, workspace, RetentionConfig(days=1)) == []
    collect(client, workspace, NOW, name="ctr")
    assert left(made) == {"theirs"}
    collect(client, workspace, NOW)
    assert left(made) == set()


def test_shards_stay_while_a_run_lists_them_for_another_model_s_columns(client, workspace, night):
    made, journal = night("day0"), Journal(workspace, "ctr-day0")

    def build(folder: str) -> dict:
        made["their_columns"] = parse(workspace, "their_columns")
        collect(client, workspace, NOW)
        return listing(made["their_columns"])

    with journal.running():
        journal.store.produce("columns", "key", build)
        collect(client, workspace, NOW)
    assert left(made) == {*made}


def test_the_claims_in_a_released_journal_count(client, workspace):
    output = Store(workspace.store.root).produce("leaks", "key", lambda _: {})
    Journal(workspace, "old").write(name="ctr", keys={"leaks": "key"})
    assert [item.location for item in collect(client, workspace, NOW, "ctr")] == [output.path]


def test_the_store_s_other_folders_are_left_alone(client, workspace):
    for name in ("digests/a.json", "tables/b.rows", "ids/train/c.json", "notes/d/e/f"):
        storage.write_bytes(f"{workspace.store.root}/{name}", b"kept")
    assert collect(client, workspace, NOW) == []


def test_one_recipe_s_retention_spares_the_others(
    client: MlflowClient, workspace: Workspace, night: Callable[..., Made]
) -> None:
    theirs, ours = night("shared", name="other"), night("shared", "own")
    night("later", name="other"), night("later")

    collect(client, workspace, NOW, name="ctr")

    assert left(theirs) == {"shared", "preprocess", "train", "export"}
    assert left(ours) == {"shared"}


def test_a_store_that_others_may_share_is_left_alone(
    client: MlflowClient,
    workspace: Workspace,
    night: Callable[..., Made],
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv("CLICKMILL_STORE", str(workspace.root.parent / "shared"))
    old, _ = night("day0"), night("day1")

    assert {item.what for item in collect(client, workspace, NOW)} == {"MLflow export"}
    assert left(old) == {"day0", "preprocess", "train", "export"}


def test_an_unfinished_attempt_goes_unless_someone_works_on_it(
    client: MlflowClient, workspace: Workspace
) -> None:
    def build(folder: str) -> dict:
        storage.write_bytes(storage.join(folder, "checkpoint"), b"weights")
        assert collect(client, workspace, NOW) == []
        raise InterruptedError

    with pytest.raises(InterruptedError):
        Store(workspace.store.root).produce("train", "key", build)

    assert [(item.what, item.bytes) for item in collect(client, workspace, NOW)] == [("train", 7)]


def test_a_user_s_copy_of_a_stage_s_folder_stays(client, workspace, night):
    old, _ = night("day0"), night("day1")
    root = Path(workspace.store.root)
    unfinished, damaged = (workspace.store.produce("train", k, lambda _: {}) for k in "ab")
    Path(unfinished.path, "manifest.json").rename(Path(unfinished.path, "checkpoint"))
    Path(damaged.path, "manifest.json").write_text("{")
    shutil.copytree(root / "train", root / "train.bak")
    collect(client, workspace, NOW)
    assert not any(os.path.exists(each.path) for each in (old["train"], unfinished, damaged))
    assert len([*root.glob("train.bak/*/*/*")]) == 4


@pytest.mark.parametrize("private", ["lost+found", "notes/private"])
def test_an_unreadable_folder_in_the_store_is_passed_over(
    client, workspace, night, monkeypatch, private
):
    def listdir(folder, real=os.listdir):
        if str(folder).endswith(private):  # File modes would not stop root.
            raise PermissionError(folder)
        return real(folder)

    old, _ = night("day0"), night("day1")
    Path(workspace.store.root, private).mkdir(parents=True)
    monkeypatch.setattr(os, "listdir", listdir)
    collect(client, workspace, NOW, name="ctr")
    assert left(old) == set()


def test_a_killed_command_s_claims_keep_nothing(client, workspace, night):
    old, _ = night("day0"), night("day1")
    Journal(workspace, "killed").claim("train", old["train"].key)
    collect(client, workspace, NOW, name="ctr")
    assert left(old) == set()


def test_a_rolled_back_version_does_not_count_among_the_champions(client, workspace, night):
    nights = [night(f"day{n}") for n in range(5)]
    for number in (1, 2, 3, 4):
        aliases.promote(client, f"ctr/{number}", "better")
    for _ in range(2):
        aliases.rollback(client, "ctr", "bad")
    aliases.promote(client, "ctr/5", "better")

    collect(client, workspace, RetentionConfig(days=0, champions=3))

    assert [{"train", "export"} <= left(made) for made in nights] == [1, 1, 0, 0, 1]
    assert [aliases.rollback(client, "ctr", "bad").version for _ in range(2)] == [2, 1]
    assert len(list(workspace.artifacts.rglob("model.pt"))) == 3


def test_a_freed_key_leaves_no_folder_and_can_be_made_again(client, workspace, night):
    old, _ = night("day0"), night("day1")
    workspace.store.produce("train", "emptied", lambda _: {})
    workspace.store.delete("train", "emptied", *workspace.store.attempts("train", "emptied"))
    collect(client, workspace, NOW, name="ctr")
    keys = {str(key.relative_to(workspace.root)) for key in workspace.root.glob("stages/[pte]*/*")}
    assert keys == {"stages/parse/day1", "stages/preprocess/ctr-day1"}
    assert not workspace.store.produce("train", old["train"].key, lambda _: {}).reused


def test_shards_that_another_run_s_parsing_spared_go_the_next_time(client, workspace, night):
    old, _ = night("day0"), night("day1")
    with Journal(workspace, "parsing").running():
        collect(client, workspace, NOW, name="ctr")
        assert "day0" in left(old)
    collect(client, workspace, NOW, name="ctr")
    assert left(old) == set()


def test_a_night_of_a_backfill_stays_until_the_backfill_has_ended(client, workspace, night):
    night("day0", trigger="backfill")
    run_id = client.get_model_version("ctr", "1").run_id
    backfill = runs.open_run(client, workspace, Recipe(name="ctr"), "all", {runs.FLOW_RUN: "all"})
    tags = {"mlflow.parentRunId": backfill.info.run_id, runs.BACKFILL_DAY: "2030-01-01"}
    runs.set_tags(client, run_id, tags)

    collect(client, workspace, NOW, "ctr")
    assert list(workspace.artifacts.rglob("model.pt"))

    client.set_terminated(backfill.info.run_id)
    collect(client, workspace, NOW, "ctr")
    assert not list(workspace.artifacts.rglob("model.pt"))


def test_a_backfill_frees_only_its_past_nights_outputs_and_no_version(client, workspace, night):
    before, made, days = night("before"), [], []
    backfill = Journal(workspace, "backfill")
    for number in range(4):
        made.append(night(f"day{number}", trigger="backfill"))
        days.append(Journal(workspace, "backfill", f"2030-01-0{number + 1}"))
        Journal(workspace, f"ctr-day{number}").folder.rename(days[-1].folder)
        run_id = client.get_model_version("ctr", str(number + 2)).run_id
        days[-1].write(mlflow_run_id=run_id, champion=3)
        backfill.claim("export", made[-1]["export"].key)
    backfill.write(name="ctr", trigger="backfill")

    with backfill.running(), days[3].running():
        collect_nights(client, RetentionConfig(days=14), "ctr", days[:3])

    # The night under way goes on from version 3, which the second night made.
    assert [len(left(each)) for each in (before, *made)] == [4, 0, 2, 0, 4]
    assert len(list(workspace.artifacts.rglob("model.pt"))) == 5

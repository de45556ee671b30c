"""What a deployment's form makes of its values, and what operators' edits in Prefect lead to."""

import json
from pathlib import Path
from unittest.mock import patch

import pytest
from prefect.client.schemas import FlowRun

from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import UserError
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.promotion.status import status_of
from clickmill.operations.recipes import load_recipe
from flows import admission
from flows.deployments import deploy_recipe
from flows.form import merged
from flows.pipeline import pipeline
from tasks.wording import with_fields
from tests.commands import eventually
from tests.servers import up

DEPLOYED = parse_recipe(
    {
        "name": "ads",
        "data": {"paths": ["/logs"], "last_days": 7, "label": "y", "lists": {"a": 2, "b": 3}},
        "train": {"epochs": 3, "warm_start": "models:/ads@champion"},
        "schedule": {"cron": "30 2 * * *"},
    }
)
VALUES = DEPLOYED.model_dump(mode="json")
STORED = Path(__file__).parents[1] / "releases" / "0.2.0.deployment.json"


def saved_by_the_dialog():
    """What Prefect's schedule dialog saves, untouched, for a form that shows the whole recipe."""
    schema = json.loads(STORED.read_text())["deployment"]["parameter_openapi_schema"]
    sections = schema["definitions"]["Recipe"]["properties"]
    return {
        name: {
            key: None
            for key, field in schema["definitions"][each["$ref"].split("/")[-1]][
                "properties"
            ].items()
            if {"type": "null"} in field.get("anyOf", [])
        }
        for name, each in sections.items()
        if "$ref" in each
    }


@pytest.mark.parametrize("scheduled", [True, False])
def test_a_recipe_of_nulls_changes_only_what_was_typed(scheduled):
    blank = saved_by_the_dialog()
    assert blank["train"]["warm_start"] is blank["data"]["last_days"] is None
    assert merged(VALUES, blank, None, scheduled) == DEPLOYED
    blank["train"]["batch_size"] = 64
    assert merged(VALUES, blank, None, scheduled) == DEPLOYED.changed("train", batch_size=64)


@pytest.mark.parametrize(
    ("recipe", "settings", "section", "changes"),
    [
        (None, None, "train", {}),
        ({"train": None}, {"other": " \n# nothing"}, "train", {}),
        ({"train": {"epochs": 5}}, {}, "train", {"epochs": 5}),
        ({"train": {"epochs": 5}}, {"train.epochs": 6}, "train", {"epochs": 6}),
        ({}, {"train.epochs": 6, "other": "train.epochs = 7\r\n"}, "train", {"epochs": 7}),
        ({"train": {"warm_start": None}}, None, "train", {"warm_start": None}),
        (VALUES, {"other": "train.warm_start="}, "train", {"warm_start": None}),
        ({"data": {"lists": {"a": 4}}}, None, "data", {"lists": {"a": 4}}),
        (VALUES, {"other": "data.lists.a=4"}, "data", {"lists": {"a": 4, "b": 3}}),
        (VALUES, {"other": "data.paths=/new/*.gz"}, "data", {"paths": ["/new/*.gz"]}),
        (VALUES, {"other": "data.as_of=2030-02-04"}, "data", {"as_of": "2030-02-04"}),
    ],
)
def test_overrides_are_laid_over_the_deployed_recipe(recipe, settings, section, changes):
    assert merged(VALUES, recipe, settings, False) == DEPLOYED.changed(section, **changes)
    assert DEPLOYED.model_dump(mode="json") == VALUES


def test_a_whole_recipe_means_its_nulls_also_in_a_schedule():
    cold = DEPLOYED.changed("train", warm_start=None)
    assert merged(VALUES, cold.model_dump(mode="json"), None, True) == cold


@pytest.mark.parametrize(
    ("recipe", "settings", "cause"),
    [
        ("ads.toml", None, "recipe must be an object"),
        ({}, ["train.epochs=2"], "settings must be an object"),
        ({}, {"other": 5}, "other must be text"),
        ({}, {"other": "[train]"}, "one KEY=VALUE on each line"),
        ({}, {"other": "train.epoch="}, "did you mean 'epochs'"),
        ({}, {"train.epochs": "many"}, "train.epochs: Input should be a valid integer"),
        ({}, {"name.x": 1}, "name: Input should be a valid string"),
        ({"train": 3}, {"train.epochs": 0}, "train.epochs: Input should be greater"),
    ],
)
def test_a_mistake_names_its_field(recipe, settings, cause):
    with pytest.raises(UserError, match=f"In the form: .*{cause}"):
        merged(VALUES, recipe, settings, False)


def test_messages_for_the_ui_name_fields_and_leave_commands_and_paths_alone():
    assert with_fields("Give a later --as-of.") == "Give a later data.as_of."
    assert with_fields("Run again with --redo train.") == "Run again with redo = train."
    assert with_fields("as in --set data.encoding=cp1252") == "as in data.encoding=cp1252"
    assert with_fields("Free some, then run the same command again.").endswith("choose Retry.")
    same = "See /logs/a--data, --data-dir and `clickmill run --data x`."
    assert with_fields(same) == same


def test_a_run_from_the_terminal_still_names_flags(run_flow):
    with pytest.raises(UserError, match="Give --data PATH"):
        pipeline(recipe=load_recipe())


def test_deploying_again_names_each_edit_that_it_undoes(run_flow, prefect):
    def deploy(recipe=DEPLOYED):
        said = []
        ids = deploy_recipe(recipe, lambda each: each.apply(), said.append)
        return f"deployments/{ids[0]}", " ".join(said)

    def after_editing_the_schedule(**edit):
        (schedule,) = prefect.api(path)["schedules"]
        prefect.api(f"{path}/schedules/{schedule['id']}", edit, "PATCH")
        return deploy()[1]

    path, said = deploy(DEPLOYED.changed("schedule", cron="0 1 * * *").changed("train", epochs=9))
    assert (said, deploy()[1]) == ("", "")
    assert after_editing_the_schedule(parameters={"recipe": saved_by_the_dialog()}) == ""
    assert "schedule 45 3 * * * (UTC)" in after_editing_the_schedule(
        schedule={"cron": "45 3 * * *"}
    )
    overrides = {"settings": {"train.epochs": 2}}
    assert "overrode settings.train.epochs" in after_editing_the_schedule(parameters=overrides)
    said = after_editing_the_schedule(active=False, slug="night")
    assert ("switched off" in said, prefect.api(path)["schedules"][0]["active"]) == (True, True)

    edited = DEPLOYED.changed("data", last_days=2).model_dump(mode="json")
    prefect.api(path, {"parameters": {"recipe": edited, "until": "train"}}, "PATCH")
    assert "until was train; its recipe had another data.last_days. " in deploy()[1]
    secret = {"other": "data.paths=https://me:hunter2@logs.example/a.gz"}
    prefect.api(path, {"parameters": {"recipe": VALUES, "settings": secret}}, "PATCH")
    assert "data.paths=https://logs.example/a.gz" in deploy()[1]
    assert deploy(DEPLOYED.changed("schedule", cron=None))[1] == ""
    assert prefect.api(path)["schedules"] == []


@pytest.fixture
def read_night(run_flow, prefect):
    """Gives a function that plans a night of ``DEPLOYED``, and reads its form as the flow does."""

    def deploy(recipe):
        return f"deployments/{deploy_recipe(recipe, lambda each: each.apply(), print)[0]}"

    def read(overrides, redeployed=None):
        (schedule,) = prefect.api(path)["schedules"]
        prefect.api(f"{path}/schedules/{schedule['id']}", {"parameters": overrides}, "PATCH")
        prefect.api(f"{path}/schedule", {"min_runs": 1})
        of_it = {"deployments": {"id": {"any_": [path.rpartition("/")[2]]}}}
        night = FlowRun.model_validate(prefect.api("flow_runs/filter", of_it)[0])
        if redeployed:
            deploy(redeployed)
        given = (night.parameters[name] for name in ("recipe", "settings"))
        with (
            patch.object(admission, "_flow_run", lambda: night),
            admission.reading_form(*given) as recipe,
        ):
            return recipe

    path = deploy(DEPLOYED)
    yield read
    prefect.api(path, {}, "DELETE")


def test_a_schedule_cannot_change_what_a_custom_run_cannot(read_night):
    with pytest.raises(UserError, match="retention cannot be changed"):
        read_night({"recipe": VALUES | {"retention": {"days": 0}}})
    # A night that was due before the last deploy still runs.
    assert read_night({}, redeployed=DEPLOYED.changed("retention", days=3)) == DEPLOYED


def test_a_refusal_quotes_no_password(read_night, user):
    with pytest.raises(UserError, match=r"not 'https://logs\.example/a\.gz'") as refusal:
        read_night({"settings": {"other": "https://me:hunter2@logs.example/a.gz?hunter2"}})
    (run,) = user.mlflow.search_runs(["1"])
    assert run.data.tags["clickmill.error"] == str(refusal.value)
    assert "hunter2" not in str(refusal.value)


NIGHTLY = """
name = "nightly"
data.paths = ["logs/*"]
train.rehearsals = 0
schedule = { cron = "30 2 * * *", quiet_minutes = 0 }
"""


@pytest.fixture
def servers(user):
    (user.folder / "logs").mkdir()
    for day in (1, 2):
        write_criteo(user.folder / "logs" / f"2021-03-0{day}.tsv", 6000, day=day)
    (user.folder / "nightly.toml").write_text(NIGHTLY)
    with up(user, "nightly.toml") as running:
        yield running


def night_with(servers, overrides):
    path = servers.deployment("Recipe nightly")
    (schedule,) = servers.api(path)["schedules"]
    servers.api(f"{path}/schedules/{schedule['id']}", {"parameters": overrides}, "PATCH")
    return servers.ended(servers.next_night("Recipe nightly"), tries=0)


@pytest.mark.long
def test_status_counts_nights_that_are_refused_or_fail_under_another_name(user, servers):
    assert night_with(servers, {"recipe": saved_by_the_dialog()})["state_name"] == "Completed"
    assert user.json("status", "nightly.toml")["ok"]
    night_with(servers, {"epochs": 2})
    eventually(lambda: len(user.mlflow.search_runs(["1"], "status = 'FAILED'")) == 1)
    refused = night_with(servers, {"settings": {"other": "retention.days=0"}})
    assert "retention cannot be changed" in refused["state"]["message"]
    assert status_of(user.mlflow, load_recipe(str(user.folder / "nightly.toml")))["ok"]
    night_with(servers, {"recipe": {"name": "other"}, "redo": "train", "until": "features"})
    (problem,) = user.json("status", "nightly.toml", status=1)["problems"]
    assert problem.startswith("3 scheduled runs in a row failed")
    assert "before it could redo train" in problem


@pytest.mark.long
def test_a_night_starts_beside_two_sweeps_and_a_backfill(servers):
    endless = {"settings": {"train.epochs": 5000}}
    busy = [servers.start("Sweep nightly", endless) for _ in range(2)]
    servers.start("Backfill nightly", endless | {"from_day": "2021-03-01", "to_day": "2021-03-02"})

    def states():
        return [servers.api(f"flow_runs/{each}")["state_name"] for each in busy]

    eventually(lambda: states() == ["Running"] * 2)
    assert night_with(servers, {"until": "features"})["state_name"] == "Completed"
    assert states() == ["Running"] * 2

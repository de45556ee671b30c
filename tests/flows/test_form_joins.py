"""Joins and histories in a deployment's form, in ``--set``, in sweeps and in records."""

import json
import tomllib

import pytest

from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import UserError
from clickmill.operations.experiments.origins import Origin, changes, settings_of
from clickmill.operations.experiments.sweep import Search, with_settings
from clickmill.operations.recipes import load_recipe
from clickmill.operations.run import settings_fingerprint
from flows.admission import _check_changes
from flows.form import merged

SETTINGS = (
    *("data.paths=/logs", "data.time=at", "data.categories=['item']", "data.position=slot"),
    "data.where={stars='!= 3', country=['fr', 'de'], tab=1}",
    "data.joins.0.paths=https://me:hidden@127.0.0.1/items.csv?token=hidden",
    *("data.joins.0.on=['item']", "data.joins.0.fill={a=0, b=true, c='0', d=0.5}"),
    "features.histories.liked={of='item', by='user', where={like='>= 1'}}",
)
RECIPE = load_recipe(None, [], SETTINGS)
VALUES = json.loads(RECIPE.model_dump_json())


def test_they_survive_json_and_toml_without_their_credentials():
    assert "hidden" not in RECIPE.to_toml() + json.dumps(VALUES) + repr(RECIPE)
    for recipe in (
        parse_recipe(tomllib.loads(RECIPE.to_toml())),
        merged(VALUES, VALUES, {}, scheduled=True),
        merged(VALUES, {"data": {"last_days": None}}, {"other": ""}, scheduled=True),
    ):
        assert recipe.model_dump_json() == RECIPE.model_dump_json()


@pytest.mark.parametrize(
    "settings",
    [
        {"data.joins.0.paths": "/new.csv", "features.histories.liked.last": 7},
        {"other": "data.joins.0.paths=/new.csv\nfeatures.histories.liked.last=7"},
    ],
)
def test_the_form_reaches_one_setting_of_each(settings):
    recipe = merged(VALUES, None, settings, scheduled=False)
    (join,), (deployed,) = recipe.data.joins, RECIPE.data.joins
    assert join == deployed.model_copy(update={"paths": ["/new.csv"]})
    origins = (Origin(settings_of(tomllib.loads(r.to_toml())), {}, {}) for r in (RECIPE, recipe))
    assert changes(*origins)["settings"] == {
        "data.joins.0.paths": [["https://127.0.0.1/items.csv"], ["/new.csv"]],
        "features.histories.liked.last": [30, 7],
    }


def test_a_blank_value_drops_a_history_or_a_joins_setting():
    recipe = merged(VALUES, None, {"other": "features.histories.liked=\ndata.joins.0.fill="}, False)
    assert (recipe.features.histories, recipe.data.joins[0].fill) == ({}, {})


@pytest.mark.parametrize("key", ["data.joins.2.paths", "data.joins.paths", "data.joins.0"])
def test_a_join_that_the_recipe_lacks_is_refused(key):
    with pytest.raises(UserError, match=r"has 1 join.*data\.joins\.0\.paths"):
        load_recipe(None, [], [*SETTINGS, f"{key}=/a.csv"])


def test_a_side_tables_path_must_be_absolute_and_is_in_no_fingerprint():
    recipe = merged(VALUES, None, {"data.joins.0.paths": "items.csv"}, scheduled=False)
    assert settings_fingerprint(recipe) == settings_fingerprint(RECIPE)
    with pytest.raises(UserError, match=r"data\.joins\.0\.paths: .* write items\.csv in full"):
        _check_changes(recipe, RECIPE)


def test_a_sweep_varies_a_historys_settings(tmp_path):
    def search(name):
        space = f"sweep.space={{'features.histories.{name}.last' = {{low=2, high=9}}}}"
        return Search(load_recipe(None, [], [*SETTINGS, space]), str(tmp_path / name), 2)

    trials = [*iter(search("liked").ask, None)]
    first, second = (with_settings(RECIPE, t.settings).features.histories["liked"] for t in trials)
    assert (first.last, first.where) == (30, second.where)
    assert second.last in range(2, 10)
    with pytest.raises(UserError, match="has no history 'seen'"):
        search("seen")

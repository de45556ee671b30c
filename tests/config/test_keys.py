"""What enters a stage's key, and that a new setting loses no stored work."""

import pytest
from pydantic import create_model

from clickmill.config.recipe import Recipe
from clickmill.config.section import changed_settings
from clickmill.core.stage_names import STAGES
from clickmill.operations.recipes import load_recipe
from clickmill.operations.run import settings_fingerprint
from clickmill.operations.stages import stage_key
from clickmill.storage.store import Output

OUTPUTS = {name: Output(name, "key", "id", "path") for name in STAGES}
#: The stage whose key takes a new setting of each section.
STAGE_OF = {
    "data": "preprocess",
    "features": "features",
    "model": "train",
    "train": "train",
    "quantize": "quantize",
    "export": "export",
}


def keys(recipe):
    return {name: stage_key(name, recipe, OUTPUTS, ()) for name in STAGES}


def changed_stages(recipe):
    return [name for name, key in keys(recipe).items() if key != keys(Recipe())[name]]


def with_new_setting(section, annotation, default):
    """The section's class as a later release might have it."""
    return create_model(
        "Later", __base__=type(getattr(Recipe(), section)), new=(annotation, default)
    )


@pytest.mark.parametrize(
    ("setting", "changed"),
    [
        ("launch.nodes=4", []),
        ("name=other", []),
        ("train.checkpoint_every=7", []),
        ("train.profile_steps=3", []),
        ("train.resume_from=somewhere", []),
        ('train.sharding={"*"="row_wise", C1="table_wise"}', []),
        ("train.sharding.C1=column_wise", ["train"]),
        ("train.sharding.C1=data_parallel", ["train"]),
        ("seed=1", ["train"]),
        ("train.precision=fp32", ["train"]),
        ("train.keep_negatives=0.5", ["features", "train"]),
        ("data.split=random", ["features"]),
        ("quantize.precision=fp16", ["quantize"]),
    ],
)
def test_what_enters_a_stage_key(setting, changed):
    assert changed_stages(load_recipe(settings=[setting])) == changed


@pytest.mark.parametrize("section", STAGE_OF)
def test_a_new_setting_enters_its_stage_s_key(section):
    later = with_new_setting(section, int, 3)
    three, four = (keys(Recipe(**{section: later(new=value)})) for value in (3, 4))
    assert [name for name in STAGES if three[name] != four[name]] == [STAGE_OF[section]]


def test_a_stored_section_has_the_default_of_a_setting_that_it_lacks():
    later = with_new_setting("model", int, 3)
    stored = later.with_defaults(Recipe().model.keyed())
    assert changed_settings(stored, later().keyed()) == []
    assert changed_settings(stored, later(new=1).keyed()) == ["new"]
    assert later.with_defaults(later(new=1).keyed())["new"] == 1


@pytest.mark.parametrize("section", [*STAGE_OF, "promotion", "checks"])
def test_finished_work_is_found_again_unless_a_new_setting_is_used(section):
    later, before = with_new_setting(section, int, 3), settings_fingerprint(Recipe())
    assert settings_fingerprint(Recipe(**{section: later()})) == before
    assert settings_fingerprint(Recipe(**{section: later(new=4)})) != before

import pytest

from clickmill.config.recipe import Recipe
from clickmill.core.errors import UserError
from clickmill.data.sources.discovery import expand
from clickmill.operations.recipes import load_recipe


def test_paths_are_relative_to_the_file_and_settings_override_it(tmp_path):
    folder = tmp_path / "odd [name]"
    folder.mkdir()
    (folder / "day_1").touch()
    (folder / "r.toml").write_text('\ufeff[data]\npaths = ["day_*"]\n[train]\nepochs = 2\n')
    recipe = load_recipe(str(folder / "r.toml"), settings=["train.epochs=3", "model.kind=dlrm"])
    assert expand(recipe.data.paths) == [str(folder / "day_1")]
    assert (recipe.train.epochs, recipe.model.kind) == (3, "dlrm")
    (folder / "again.toml").write_text(recipe.to_toml())
    assert load_recipe(str(folder / "again.toml")) == recipe


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=2", "train: unknown key 'epoch'; did you mean 'epochs'"),
        ("epochs=2", "did you mean 'train.epochs'"),
        ("train.epochs=0", "train.epochs: .*greater than or equal to 1, not 0"),
        ("train.dense_lr=nan", "train.dense_lr: .*finite"),
        ("model.kind=mlp", "choose one of dcn, dlrm"),
        ("data.val_fraction=0.95", "leave no training rows"),
        ("name=a/b", "cannot name a model"),
        ("train.epochs", "write KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe(settings=[setting])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_may_be_saved_as_any_editor_does(tmp_path, encoding):
    (tmp_path / "r.toml").write_text('data.label = "点击"\r\n', encoding)
    assert load_recipe(str(tmp_path / "r.toml")).data.label == "点击"


def test_a_log_is_not_taken_for_a_recipe(clicks):
    with pytest.raises(UserError, match="click logs takes its own --data"):
        load_recipe(str(clicks))


def test_every_key_has_a_description_on_one_line():
    schema = Recipe.model_json_schema()
    for section in (schema, *schema["$defs"].values()):
        for name, field in section["properties"].items():
            assert "$ref" in field or len(field.get("description", "").splitlines()) == 1, name

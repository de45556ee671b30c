import re
import shutil
from pathlib import Path

import pytest
import torch

from clickmill.core.errors import UserError
from clickmill.modeling.checkpoints.index import training_settings
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.networks.network import Network
from clickmill.operations.recipes import load_recipe
from tests.pipeline import checkpoint_of, run_stages

PAGE = (Path(__file__).parents[3] / "docs" / "models.md").read_text(encoding="utf-8")
CODE, RECIPE = re.search(r"```python\n(.*?)```\s+```toml\n(.*?)```", PAGE, re.DOTALL).groups()


def write(folder, code=CODE):
    folder.mkdir(exist_ok=True)
    (folder / "deepfm.py").write_text(code)
    (folder / "recipe.toml").write_text(RECIPE)
    return str(folder / "recipe.toml")


def test_the_documented_model_trains_and_outlives_its_file(tmp_path, clicks):
    write(tmp_path / "mine")
    setting = f"model.import_path={tmp_path}/mine/deepfm.py:DeepFM"
    outputs = run_stages(tmp_path / "store", clicks, setting, "launch.device=cpu")
    assert outputs["export"].manifest["test"]["auc"] > 0.75

    shutil.rmtree(tmp_path / "mine")
    stored = load_model(checkpoint_of(outputs["train"]))
    assert type(stored.network.model).__name__ == "DeepFM"
    row = torch.ones(1, 13), torch.ones(1, 26, dtype=torch.int64)
    exported = torch.jit.load(f"{outputs['export'].path}/model.pt")
    assert exported(*row).item() == pytest.approx(stored(*row).item(), abs=0.005)


def test_the_code_is_in_the_key_and_its_folder_is_not(tmp_path):
    def key(*where):
        return training_settings(load_recipe(write(*where)))

    assert key(tmp_path / "a") == key(tmp_path / "b")
    assert key(tmp_path / "a") != key(tmp_path / "a", CODE.replace("/ 2", "/ 4"))


def test_a_recorded_recipe_needs_no_file(tmp_path):
    recipe = load_recipe(write(tmp_path / "mine"))
    (tmp_path / "recorded.toml").write_text(recipe.to_toml())
    write(tmp_path / "mine", CODE + "# edited")
    with pytest.raises(UserError, match="differs from the recipe's"):
        load_recipe(str(tmp_path / "recorded.toml"))
    shutil.rmtree(tmp_path / "mine")
    assert load_recipe(str(tmp_path / "recorded.toml")) == recipe


def test_a_module_is_found_beside_the_recipe_or_installed(tmp_path, monkeypatch):
    beside = load_recipe(write(tmp_path / "mine")).model
    monkeypatch.chdir(tmp_path / "mine")
    assert load_recipe(settings=["model.import_path=deepfm:DeepFM"]).model == beside

    write(tmp_path / "ourteam", CODE + "\nfrom . import SIZE\n")
    (tmp_path / "ourteam" / "__init__.py").write_text("SIZE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    installed = load_recipe(settings=["model.import_path=ourteam.deepfm:DeepFM"]).model
    assert type(Network(installed, 13, 26).model).__name__ == "DeepFM"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("class DeepFM", "class Other", "has no torch.nn.Module called DeepFM"),
        ("import torch\n", "import torch(\n", r"cannot read .*deepfm.py as Python.*line 1"),
        ("import torch\n", "import my_layers\n", "line 1, cannot be imported: No module.*install"),
        (", tables: int", "", r"cannot be built as DeepFM\(config, dense_width, tables\)"),
        ("dense_width + ", "", r"line \d+, fails on a batch: mat1 and mat2"),
        ("return pairs +", "return pairs.sum() + 0 * ", "must not depend on the other rows"),
        ("dim=1)).squeeze(1)", "dim=1)).unsqueeze(1)", "one logit a row"),
        ("nn.ReLU()", "nn.BatchNorm1d(hidden)", "Use LayerNorm"),
        ("return pairs", "return (lambda: pairs)()", "cannot be scripted"),
    ],
)
def test_a_faulty_model_is_refused_before_training(tmp_path, old, new, message):
    assert old in CODE
    with pytest.raises(UserError, match=message):
        Network(load_recipe(write(tmp_path, CODE.replace(old, new))).model, 13, 26)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.import_path=absent.py:Model"], r"there is no /.*absent\.py"),
        (["model.import_path=no.such:Model"], "there is no no.such"),
        (["model.import_path=deepfm.py"], "write import_path as FILE.py:CLASS"),
        (["model.kind=custom"], "set both or neither"),
    ],
)
def test_a_wrong_import_path_says_so(settings, message):
    with pytest.raises(UserError, match=message):
        load_recipe(settings=settings)

"""The new kind of feature in docs/architecture.md works with just its module and its one line."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from tests.commands import User

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text(encoding="utf-8")
RECIPE = """
name = "films"
[data]
paths = ["day_*.parquet"]
numbers = ["age"]
categories = ["site"]
lists = { tags = 2 }
vectors = { title = 4 }
[train]
batch_size = 128
[export]
formats = ["torchscript", "onnx"]
"""
BARE = """
import sys
sys.modules["clickmill"] = None
import runpy, pyarrow.parquet
scorer = runpy.run_path(sys.argv[1] + "/scoring.py")["Scorer"](sys.argv[1])
print(*scorer.predict(pyarrow.parquet.read_table(sys.argv[2]).to_pylist()[:100]))
"""


def write_day(path, seed, rows=8000):
    """Only the vectors tell which rows are clicked."""
    random = np.random.default_rng(seed)
    title = random.normal(size=(rows, 4)).astype(np.float32)
    columns = {
        "label": (title @ [2, -2, 1, 0] + random.logistic(size=rows) > 1).astype(int),
        "age": random.integers(80, size=rows),
        "site": random.integers(20, size=rows),
        "tags": [*random.integers(9, size=(rows, 3))],
        "title": [None if row % 50 == 0 else each for row, each in enumerate(title)],
    }
    pd.DataFrame(columns).to_parquet(path)


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    """The user of a copy of the library that has the new kind."""
    root = tmp_path_factory.mktemp("extended")
    kinds = shutil.copytree(Path(clickmill.__file__).parent, root / "clickmill") / "scorer/kinds"
    module, line = re.findall(r"```python\n(.*?)```", PAGE.split("## Adding a kind")[1], re.S)[:2]
    (kinds / "vector.py").write_text(module)
    registry, count = re.subn(r"(?m)^_MODULES = .*\n", line, (kinds / "__init__.py").read_text())
    assert count == 1
    (kinds / "__init__.py").write_text(registry)
    path = f"{root}:{Path(clickmill.__file__).parents[1]}"
    user = User(tmp_path_factory.mktemp("user"), {"PYTHONPATH": path})
    (user.folder / "recipe.toml").write_text(RECIPE)
    write_day(user.folder / "day_0.parquet", 0)
    write_day(user.folder / "later.parquet", 1)
    return user


@pytest.fixture(scope="module")
def first(user):
    return user.json("run", "recipe.toml")


def test_it_is_learnt_registered_and_scored_alike_from_files_and_by_the_export_alone(user, first):
    assert first["exported_test"]["auc"] > 0.85
    scored = user.json("predict", "models:/films@champion", "later.parquet", "--out", "scores.csv")
    assert scored["metrics"]["auc"] > 0.85
    words = (first["stages"]["export"]["path"], user.folder / "later.parquet")
    printed = subprocess.check_output([sys.executable, "-I", "-c", BARE, *words], text=True)
    from_file = np.loadtxt(user.folder / "scores.csv", skiprows=1)[:100]
    np.testing.assert_allclose(np.array(printed.split(), float), from_file, atol=1e-5)


def test_it_is_read_from_json_lines_too_also_where_every_vector_is_missing(user, first):
    rows, export = pd.read_parquet(user.folder / "later.parquet")[:100], first["stages"]["export"]
    rows.to_json(user.folder / "some.jsonl", orient="records", lines=True)
    rows[:1].to_json(user.folder / "none.jsonl", orient="records", lines=True)
    user.run("predict", export["path"], "none.jsonl", "some.jsonl", "--out", "lines.csv")
    alone, *scores = np.loadtxt(user.folder / "lines.csv", skiprows=1)
    assert alone == pytest.approx(scores[0])
    assert roc_auc_score(rows["label"], scores) > 0.8


@pytest.mark.long
def test_it_gives_a_warm_start_on_two_ranks_beside_a_dropped_column(user, first):
    settings = (
        "train.warm_start=models:/films@champion",
        "launch.procs_per_node=2",
        "data.lists={}",
    )
    words = [word for setting in settings for word in ("--set", setting)]
    done = user.run(
        "run", "recipe.toml", "--data", "day_0.parquet", "--data", "later.parquet", *words
    )
    assert "The others keep their weights" in done.stdout + done.stderr
    runs = user.json("evaluate", "models:/films/2", "later.parquet")
    assert runs["metrics"]["auc"] > 0.85

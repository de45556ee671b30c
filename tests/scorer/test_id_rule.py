"""A model is read for by the id rule that it was trained with, whatever its label is now called."""

import json
import zlib

import numpy as np
import pyarrow.csv
import pytest
import torch
from sklearn.metrics import roc_auc_score

from clickmill.core.events import Events
from clickmill.modeling.checkpoints.index import Index, write_index
from clickmill.operations.recipes import load_recipe
from clickmill.operations.stages import stage_key
from clickmill.schema.columns import CRITEO
from clickmill.serving.from_checkpoint import evaluate_files, export_again
from clickmill.serving.predict import predict_files
from tests.data.logs import preprocess, simple_hash, table_of
from tests.pipeline import run_stages

ROWS = 4000
LISTED = [
    f"data.numbers={json.dumps(CRITEO.dense)}",
    f"data.categories={json.dumps(CRITEO.sparse)}",
]


def with_header(path, label, lines):
    path.write_text("\t".join([label, *CRITEO.features]) + "\n" + "".join(lines))
    return str(path)


@pytest.mark.parametrize(
    ("trained_as", "given_as", "rule"),
    [("click", "label", simple_hash), ("label", "click", lambda text: int(text, 16))],
    ids=["hashed", "criteo"],
)
def test_renaming_the_label_leaves_the_ids_alone(
    request, tmp_path, clicks, trained_as, given_as, rule
):
    lines = clicks.read_text().splitlines(True)[:ROWS]
    if trained_as == "label":
        outputs = request.getfixturevalue("trained")
    else:
        data = with_header(tmp_path / "day", "click", lines)
        settings = [*LISTED, "data.label=click", "launch.device=cpu", "train.rehearsals=0"]
        outputs = run_stages(tmp_path / "store", data, *settings, "quantize.precision=fp32")
    stored = table_of(outputs["preprocess"])[:ROWS]
    assert stored["C1"].to_pylist() == [rule(line.split("\t")[14]) for line in lines]
    dense = np.column_stack([stored[name].to_numpy() for name in CRITEO.dense])
    ids = np.column_stack([stored[n].cast("int64").fill_null(-1).to_numpy() for n in CRITEO.sparse])

    def scores_of_training(export):
        return torch.jit.load(f"{export}/model.pt")(torch.tensor(dense), torch.tensor(ids)).numpy()

    def predicted(export, file, *settings):
        predict_files(export, [file], str(tmp_path / "scores.csv"), Events(), settings)
        return pyarrow.csv.read_csv(tmp_path / "scores.csv")["probability"].to_numpy()

    renamed, setting = with_header(tmp_path / "new", given_as, lines), f"data.label={given_as}"
    (tmp_path / "bare").write_text("".join(lines))
    export, again = outputs["export"].path, str(tmp_path / "again")
    expected = scores_of_training(export)
    for file in (renamed, str(tmp_path / "bare")):
        assert predicted(export, file, setting) == pytest.approx(expected, abs=1e-6)

    auc = pytest.approx(roc_auc_score(stored[trained_as], expected), abs=1e-3)
    checkpoint = f"{outputs['train'].path}/{outputs['train'].manifest['checkpoint']}"
    assert evaluate_files(checkpoint, [renamed], Events(), [setting])["auc"] == auc
    settings = [setting, "quantize.precision=fp32"]
    assert export_again(checkpoint, again, [renamed], Events(), settings)["metrics"]["auc"] == auc
    assert predicted(again, renamed) == pytest.approx(scores_of_training(again), abs=1e-6)


def test_shards_are_keyed_by_the_rule_that_applies():
    def key(*settings):
        recipe = load_recipe(settings=['data.categories=["who"]', *settings])
        return stage_key("preprocess", recipe, {}, ())

    assert key() == key("data.id_rule=fnv1a-63-v2") != key("data.id_rule=fnv1a-63")


@pytest.mark.parametrize("setting", ["warm_start", "resume_from"])
@pytest.mark.parametrize(
    ("stored", "expected"),
    [({}, simple_hash("7.50")), ({"id_rule": "criteo"}, zlib.crc32(b"7.50"))],
    ids=["0.1.0", "criteo"],
)
def test_a_run_parses_by_the_rule_of_its_parent(tmp_path, setting, stored, expected):
    (day := tmp_path / "day").write_text("label,who\n1,7.50\n")
    schema = {"label": "label", "numbers": [], "categories": ["who"], "lists": {}} | stored
    write_index(str(tmp_path / "parent"), Index("", {}, schema, {}, {}, {}, {}, {}, ()))
    settings = ['data.categories=["who"]', f"train.{setting}={tmp_path / 'parent'}"]
    assert table_of(preprocess(tmp_path, day, *settings))["who"].to_pylist() == [expected]
    assert table_of(preprocess(tmp_path, day, settings[0]))["who"][0].as_py() == simple_hash("7.5")

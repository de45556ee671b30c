"""Several labels, weights, groups and segments, from a log to every way of scoring."""

import json
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
from starlette.testclient import TestClient

import clickmill
from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.modeling.export.parity import synthetic_rows
from clickmill.modeling.export.stage import get_format
from clickmill.operations.experiments.compare import compare
from clickmill.operations.server import _Folder
from clickmill.scorer.scorer import Scorer
from clickmill.serving.asgi import make_app
from clickmill.serving.following import Follower
from clickmill.serving.from_checkpoint import evaluate_files
from clickmill.serving.predict import predict_files
from clickmill.storage.workspace import Workspace
from tests import feed
from tests.pipeline import checkpoint_of

COLUMNS = ["probability", "probability_long", "probability_bought"]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_every_label_reaches_mlflow_the_exports_and_promotion(user, run_flow):
    frame = feed.feed(30_000)
    frame[:20_000].to_parquet(user.folder / "day_0.parquet")
    settings = (*feed.FEATURES, feed.LABELS, *feed.MEASURED, *feed.SHARED, "model.kind=mmoe")
    settings += ("train.rehearsals=0", "launch.device=cpu")
    formats = 'export.formats=["onnx", "pt2", "torchrec"]'
    result = run_flow(user.folder / "day_*", *settings, formats, "quantize.precision=auto")
    test, export = result["test"], result["stages"]["export"]["path"]
    logged = user.mlflow.get_run(result["mlflow_run_id"]).data.metrics
    assert logged["test_labels.bought.auc"] == test["labels"]["bought"]["auc"] > 0.6
    assert (
        logged["test_segments.tab.home.group_auc"] == test["segments"]["tab"]["home"]["group_auc"]
    )

    (later := frame[20_000:]).to_parquet(day := user.folder / "day_1.parquet")
    out = str(user.workdir / "scores.csv")
    measured = predict_files(export, [str(day)], out, Events())["metrics"]
    scores = pd.read_csv(out, dtype=np.float32)
    assert [*scores] == COLUMNS
    assert feed.largest_error(measured, later.reset_index().join(scores)) < 1e-6
    model = clickmill.load(export)
    assert model.predict(later) == pytest.approx(scores.probability, abs=1e-6)
    rows = json.loads(later[model.columns][:200].to_json(orient="records"))
    shared = {"seen": next(row["seen"] for row in rows if len(row["seen"]) > 2)}
    alike = Scorer(export, torchscript=True).probabilities([row | shared for row in rows])
    candidates = [{name: row[name] for name in row.keys() - shared} for row in rows]
    ranked = Scorer(export, torchscript=True).rank(shared, candidates)
    assert ranked == pytest.approx(alike["click"], abs=1e-6)
    with TestClient(make_app(Follower(_Folder(export, Workspace(user.workdir))))) as client:
        answer = client.post("/rank", json={"shared": shared, "candidates": candidates}).json()
    assert answer["probabilities_long"] == pytest.approx(
        alike["long"], abs=model.inputs["tolerance"]
    )
    mlflow.set_tracking_uri(user.mlflow.tracking_uri)
    served = mlflow.pyfunc.load_model(f"runs:/{result['mlflow_run_id']}/export")
    answer = served.predict(later[model.columns].assign(seen=later.seen.map(list)))
    assert answer[COLUMNS].to_numpy() == pytest.approx(scores.to_numpy(), abs=1e-6)
    with open(f"{export}/examples.json") as file:
        assert {*COLUMNS} < json.load(file)["examples"][0].keys()

    checkpoint = checkpoint_of(next(iter(Workspace(user.workdir).store.outputs("train"))))
    rows = synthetic_rows(checkpoint, 50)
    for name in ("onnx", "pt2", "torchrec"):
        form = get_format(name)
        found = form.load(f"{export}/{form.file}")(rows.dense, rows.ids)
        assert found == pytest.approx(
            model.score(rows.dense, rows.ids), abs=model.inputs["tolerance"]
        )
    exact = evaluate_files(checkpoint.folder, [str(day)], Events())
    assert exact["labels"]["long"]["auc"] == pytest.approx(
        measured["labels"]["long"]["auc"], abs=0.003
    )

    careless = "train.label_weights.bought=1e-9"
    second = run_flow(
        user.folder / "day_*", *settings, careless, "promotion.max_auc_loss=0.02", promote=True
    )
    assert not second["promoted"]
    assert "for bought" in second["decision"]
    (last := user.folder / "later.parquet").write_bytes(feed.feed(4000, seed=1).to_parquet())
    lines = compare(Workspace(user.workdir), "criteo/1", "criteo/2", [str(last)], Events())
    found = {line["title"]: line for line in lines["differences"]}
    assert found["AUC, bought"]["interval"][1] < 0
    assert {"AUC within groups", "AUC, tab = home"} < found.keys()

    def altered(file, change):
        folder = shutil.copytree(export, user.folder / f"other {file}")
        change(record := storage.read_json(str(folder / file)))
        storage.write_json(str(folder / file), record)
        return str(folder)

    renamed = altered("manifest.json", lambda record: record["schema"].update(label="tap"))
    thinned = altered(
        "spec.json", lambda record: record["recipe"]["data"].update(logged_negatives=0.1)
    )
    newer = altered("inputs.json", lambda record: record.update(format_version=99))
    heard, workspace = [], Workspace(user.workdir)
    again = compare(workspace, renamed, thinned, [str(last)], Events(listener=heard.append))
    assert again["metrics"][1]["calibration"] == pytest.approx(lines["metrics"][0]["calibration"])
    assert any("predicts tap, and is measured against click" in str(event) for event in heard)
    with pytest.raises(UserError, match="Upgrade clickmill"):
        compare(workspace, newer, export, [str(last)], Events())

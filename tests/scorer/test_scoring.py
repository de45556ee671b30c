"""Scoring tables and files, and using a checkpoint again, against bare torch and scikit-learn."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

import clickmill
from clickmill.core.errors import GateError, UserError
from clickmill.core.events import Events
from clickmill.data.readers import text
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.registry.locating import checkpoint_at
from clickmill.schema.columns import CRITEO
from clickmill.serving.from_checkpoint import evaluate_files, export_again
from clickmill.serving.predict import predict_files
from clickmill.storage.workspace import Workspace
from tests.pipeline import checkpoint_of


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    """Rows that the model has not seen."""
    path = tmp_path_factory.mktemp("other") / "day_1.tsv"
    write_criteo(path, 9000, day=1)
    return str(path)


@pytest.fixture(scope="module")
def frame(day):
    return pd.read_csv(day, sep="\t", names=CRITEO.names, dtype=dict.fromkeys(CRITEO.sparse, str))


@pytest.fixture(scope="module")
def expected(trained, frame):
    dense = torch.tensor(frame[[*CRITEO.dense]].to_numpy(np.float32))
    ids = frame[[*CRITEO.sparse]].map(lambda id: int(id, 16) if isinstance(id, str) else -1)
    model = torch.jit.load(f"{trained['export'].path}/model.pt")
    return model(dense, torch.tensor(ids.to_numpy())).detach().numpy()


@pytest.fixture(scope="module")
def checkpoint(trained, tmp_path_factory):
    """A copy, far from its store and its logs."""
    copy = tmp_path_factory.mktemp("copy") / "checkpoint"
    return str(shutil.copytree(checkpoint_of(trained["train"]).folder, copy))


def test_every_kind_of_table_gets_the_scores_of_bare_torch(trained, frame, expected):
    model, rows = clickmill.load(trained["export"].path), frame[:300]
    polars = pl.from_pandas(rows)
    for table in (
        rows[rows.columns[::-1]],
        rows.convert_dtypes(),
        pa.Table.from_pandas(rows),
        pa.RecordBatch.from_pandas(rows),
        polars,
        polars.with_columns(pl.col("C1").cast(pl.Categorical), pl.col("I1").cast(pl.Int64)),
    ):
        assert model.predict(table) == pytest.approx(expected[:300], abs=1e-6)
    assert model.predict(polars[:0]).shape == (0,)

    for table, message in (
        (polars.drop("C3"), "Column C3 is absent"),
        (polars.with_columns(C2=7), "Column C2: ids must be text"),
        (rows.assign(I4="many"), "Column I4: .*many"),
        (pd.concat([rows, rows["I2"]], axis=1), "Column I2 is there 2 times"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(table)
    with pytest.raises(TypeError, match="not LazyFrame"):
        model.predict(polars.lazy())


@pytest.mark.parametrize(("name", "read"), [("s.csv", pd.read_csv), ("s.parquet", pd.read_parquet)])
def test_scores_keep_their_order_over_pieces_and_files(
    trained, day, frame, expected, tmp_path, monkeypatch, name, read
):
    monkeypatch.setattr(text, "PIECE_BYTES", 100_000)
    unlabelled = frame[::-1].drop(columns="label").assign(id="=" + frame.index.astype(str)[::-1])
    unlabelled.to_parquet(second := str(tmp_path / "second"))
    out, threads = str(tmp_path / name), torch.get_num_threads()

    result = predict_files(
        trained["export"].path, [day, second], out, Events(), ["data.id_column=id"]
    )

    scores = read(out)
    assert scores["probability"].to_numpy() == pytest.approx([*expected, *expected[::-1]], abs=1e-6)
    assert scores["id"][:9000].isna().all()
    assert scores["id"][9000] == ("'=8999" if name == "s.csv" else "=8999")
    assert (result["rows"], result["metrics"]["rows"]) == (18_000, 9000)
    assert result["metrics"]["auc"] == pytest.approx(roc_auc_score(frame["label"], expected), 1e-5)
    assert torch.get_num_threads() == threads


def test_a_bad_row_leaves_the_earlier_scores_alone(trained, day, tmp_path):
    bad, out = shutil.copy(day, tmp_path / "bad"), tmp_path / "s.parquet"
    with open(bad, "a") as file:
        file.write("1\tmany" + "\t" * 38 + "\n")
    out.write_text("earlier")
    with pytest.raises(UserError, match="line 9001, column I1"):
        predict_files(trained["export"].path, [str(bad)], str(out), Events())
    with pytest.raises(UserError, match="CSV or Parquet"):
        predict_files(trained["export"].path, [day], str(tmp_path / "s.csv.gz"), Events())
    assert (sorted(os.listdir(tmp_path)), out.read_text()) == (["bad", "s.parquet"], "earlier")


def test_a_checkpoint_alone_is_evaluated_and_exported(checkpoint, day, frame, expected, tmp_path):
    plain = export_again(checkpoint, str(tmp_path / "int8"), [], Events())
    assert plain["metrics"] is plain["quantized"]["auc_loss"] is None
    assert clickmill.load(tmp_path / "int8").predict(frame) == pytest.approx(expected, abs=1e-6)

    settings = ["quantize.precision=fp32"]
    gated = export_again(checkpoint, str(tmp_path / "fp32"), [day], Events(), settings)
    exact = clickmill.load(tmp_path / "fp32").predict(frame)
    assert np.abs(exact - expected).max() > 1e-6
    for metrics in (gated["metrics"], evaluate_files(checkpoint, [day], Events())):
        assert metrics["auc"] == pytest.approx(roc_auc_score(frame["label"], exact), abs=1e-6)
        assert metrics["logloss"] == pytest.approx(log_loss(frame["label"], exact), abs=1e-6)
    assert sorted(os.listdir(tmp_path)) == ["fp32", "int8"]
    assert json.loads((tmp_path / "fp32" / "inputs.json").read_text())["files"]["label"] == "label"


def test_a_missed_gate_or_a_needless_setting_writes_nothing(checkpoint, day, tmp_path):
    out, strict = str(tmp_path / "out"), "quantize.max_calibration_shift=0"
    with pytest.raises(GateError):
        export_again(checkpoint, out, [day], Events(), ["quantize.precision=int4", strict])
    for setting, message in (
        (strict, "Give --data"),
        ("quantize.precision=auto", "--data"),
        ("train.epochs=2", "only quantize"),
    ):
        with pytest.raises(UserError, match=message):
            export_again(checkpoint, out, [], Events(), [setting])
    assert os.listdir(tmp_path) == []


def test_evaluation_needs_labels_and_warns_of_rows_that_were_learnt(
    checkpoint, clicks, frame, tmp_path
):
    frame[:5].drop(columns="label").to_csv(unlabelled := tmp_path / "rows.csv", index=False)
    with pytest.raises(UserError, match="has no label"):
        evaluate_files(checkpoint, [str(unlabelled)], Events())
    heard = []
    evaluate_files(checkpoint, [str(clicks)], Events(listener=heard.append))
    assert "learnt from" in heard[0]["message"]


def test_a_path_leads_to_the_checkpoint_or_to_advice(trained, tmp_path):
    folder, workspace = checkpoint_of(trained["train"]).folder, Workspace(tmp_path)
    for path in (folder, f"{folder}/checkpoint.json", trained["train"].path):
        with checkpoint_at(path, workspace) as found:
            assert found == folder
    with (
        pytest.raises(UserError, match="Give a checkpoint's folder"),
        checkpoint_at(trained["export"].path, workspace),
    ):
        pass
    with pytest.raises(UserError, match="`clickmill export` makes a model of it"):
        clickmill.load(folder)
    with pytest.raises(UserError, match="There are no runs in"):
        clickmill.load("models:/criteo@champion", workdir=tmp_path)

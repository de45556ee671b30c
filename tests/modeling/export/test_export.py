import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.schema.columns import CRITEO
from clickmill.scorer.scorer import Scorer
from clickmill.serving.predict import predict_files

BARE_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torchrec", "fbgemm_gpu", "clickmill"]))
import numpy, runpy, pyarrow, torch

export, log, out = sys.argv[1:]
rows = [line.rstrip("\\n").split("\\t") for line in open(log)][-5000:]
dense = torch.tensor([[float(f or "nan") for f in row[1:14]] for row in rows])
ids = torch.tensor([[int(f, 16) if f else -1 for f in row[14:]] for row in rows])
model = torch.jit.load(export + "/model.pt")
names = [f"I{i}" for i in range(1, 14)] + [f"C{i}" for i in range(1, 27)]
table = pyarrow.table(dict(zip(names, list(zip(*rows))[1:])))
numpy.savez(
    out,
    labels=[int(row[0]) for row in rows],
    whole=model(dense, ids),
    single=torch.cat([model(dense[i : i + 1], ids[i : i + 1]) for i in range(50)]),
    empty=model(dense[:0], ids[:0]),
    helper=runpy.run_path(export + "/scoring.py")["Scorer"](export).predict(table),
)
"""


@pytest.fixture(scope="module")
def bare(trained, clicks, tmp_path_factory):
    """The scores of the last 5,000 rows, from a process that has only torch."""
    out = tmp_path_factory.mktemp("bare") / "scores.npz"
    command = [sys.executable, "-I", "-c", BARE_TORCH, trained["export"].path, clicks, out]
    subprocess.run(command, check=True)
    return np.load(out)


@pytest.fixture(scope="module")
def frame(clicks):
    types = dict.fromkeys(CRITEO.sparse, str)
    return pd.read_csv(clicks, sep="\t", names=CRITEO.names, dtype=types).tail(5000)


def test_bare_torch_scores_any_batch_size(bare):
    assert (bare["whole"].dtype, bare["whole"].shape) == (np.float32, (5000,))
    assert bare["empty"].shape == (0,)
    assert bare["single"] == pytest.approx(bare["whole"][:50], abs=1e-6)
    assert bare["helper"] == pytest.approx(bare["whole"], abs=1e-6)


def test_scikit_learn_confirms_the_reported_metrics(bare, trained):
    labels, scores = bare["labels"][-2000:], bare["whole"][-2000:]
    reported = trained["export"].manifest["test"]
    assert reported["auc"] == pytest.approx(roc_auc_score(labels, scores), abs=1e-5)
    assert reported["logloss"] == pytest.approx(log_loss(labels, scores), abs=1e-5)
    assert reported["calibration"] == pytest.approx(scores.sum() / labels.sum(), abs=1e-5)
    assert reported["auc"] > 0.7
    assert reported["auc"] == pytest.approx(trained["evaluate"].manifest["test"]["auc"], abs=8e-4)


def test_files_and_frames_get_the_same_scores(bare, trained, clicks, frame, tmp_path):
    export, out = trained["export"].path, tmp_path / "scores.csv"
    unlabelled = tmp_path / "unlabelled"
    unlabelled.write_text("".join(line[2:] for line in clicks.read_text().splitlines(True)[-5000:]))
    result = predict_files(export, [str(clicks), str(unlabelled)], str(out), Events())
    assert (result["rows"], result["metrics"]["rows"]) == (25_000, 20_000)
    scores = pd.read_csv(out)["probability"].to_numpy()
    assert scores[-10_000:] == pytest.approx(np.tile(bare["whole"], 2), abs=1e-6)
    assert Scorer(export).predict(frame) == pytest.approx(bare["whole"], abs=1e-6)


def test_bad_input_is_named_and_overwrites_nothing(trained, clicks, frame, tmp_path):
    export = trained["export"].path
    scorer = Scorer(export)
    for broken, message in [
        (frame.drop(columns="C3"), "Column C3 is absent"),
        (frame.assign(I2="many"), "Column I2: 'many' is not a number"),
        (frame.assign(I2=np.inf), "Column I2: .*infinite"),
        (pa.table(frame.assign(C1=12345678)), "Column C1: ids must be text"),
    ]:
        with pytest.raises(ValueError, match=message):
            scorer.predict(broken)
    with pytest.raises(Exception, match=r"ids must have the shape \[batch, 26\]"):
        scorer.score(np.zeros((2, 13), np.float32), np.zeros((2, 1), np.int64))

    out, bad = tmp_path / "scores.csv", tmp_path / "bad"
    out.write_text("earlier")
    bad.write_text("not a row\n")
    with pytest.raises(UserError, match="bad, line 1"):
        predict_files(export, [str(clicks), str(bad)], str(out), Events())
    with pytest.raises(UserError, match="is an input"):
        predict_files(export, [str(out)], str(out), Events())
    with pytest.raises(UserError, match="is not a whole export"):
        predict_files(str(Path(export).parent), [str(clicks)], str(out), Events())
    assert out.read_text() == "earlier"

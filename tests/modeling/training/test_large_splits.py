"""The stages after training, on held-out splits that are large enough to be sampled."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from clickmill import storage
from clickmill.core.errors import DamagedError, GateError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.sources.synthetic import write_criteo
from clickmill.formats.manifests import to_record
from clickmill.metrics import paired
from clickmill.modeling.evaluation import stage as evaluate
from clickmill.modeling.evaluation import stored_scores
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import load_model, trained_checkpoint
from clickmill.modeling.export import stage as export
from clickmill.modeling.quantization import quantized_model
from clickmill.modeling.quantization import stage as quantize
from clickmill.modeling.quantization.packing import pack
from clickmill.scorer.scorer import Scorer

ROWS = 66_000
SMALL = ("model.kind=dlrm", "model.embedding_dim=4", "model.top_layers=[8]", "train.rehearsals=0")


def finish(spec, record, stage, folder):
    """Store a stage's manifest, and return the spec of the next."""
    storage.write_json(spec.path("manifest.json"), {"format_version": 1, **record})
    inputs = spec.inputs | {spec.stage: spec.folder}
    return replace(spec, stage=stage, folder=str(folder), inputs=inputs)


@pytest.fixture(scope="module")
def to_evaluate(train, tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    write_criteo(folder / "log", 150_000)
    shares = ("data.val_fraction=0.44", "data.test_fraction=0.44", "train.batch_size=2000")
    run = train("1x2", *SMALL, *shares, data=folder / "log")
    return finish(run.spec, run.result, "evaluate", folder / "evaluate")


@pytest.fixture(scope="module")
def to_quantize(to_evaluate):
    manifest = evaluate.run(to_evaluate, Events())
    return finish(to_evaluate, to_record(manifest), "quantize", f"{to_evaluate.folder}-quantize")


def on_all_rows(spec, split, score):
    (rows,) = RowSet.of(spec.manifests, split).batches(ROWS)
    return rows.labels, score(rows.dense, rows.ids)


def test_the_reported_metrics_are_those_of_all_rows(to_quantize):
    manifests, score = to_quantize.manifests, scores_of(load_model(trained_checkpoint(to_quantize)))
    reported, check = manifests.evaluate.test, manifests.evaluate.check
    assert reported == manifests.train.test
    assert reported["auc"] == pytest.approx(
        roc_auc_score(*on_all_rows(to_quantize, "test", score)), abs=1e-6
    )
    assert (check.rows, check.of_rows) == (8192, ROWS)

    quantized = quantize.run(to_quantize, Events())
    assert (quantized.sample.rows, quantized.sample.of_rows) == (2**15, ROWS)
    spec = finish(to_quantize, to_record(quantized), "export", f"{to_quantize.folder}-export")
    exported, saved = export.run(spec, Events()), Scorer(spec.folder).score
    for split, estimate, record in (
        ("val", quantized.val, quantized.sample),
        ("test", exported.test, exported.sample),
    ):
        labels, scores = on_all_rows(spec, split, saved)
        assert abs(estimate["auc"] - roc_auc_score(labels, scores)) < 4 * record.auc_stderr < 1e-4
        assert estimate["logloss"] == pytest.approx(log_loss(labels, scores), abs=1e-5)


def test_a_close_gate_takes_more_rows_and_a_clear_one_does_not(to_quantize, tmp_path, monkeypatch):
    def gate():
        return quantize.run(replace(to_quantize, folder=str(tmp_path)), Events())

    assert gate().sample is not None
    # With so wide a margin, every sample is too close to the limits.
    with monkeypatch.context() as patch:
        patch.setattr(paired, "STANDARD_ERRORS", 1e6)
        assert gate().sample is None
    monkeypatch.setattr(quantized_model, "pack", lambda weight, form: pack(weight.roll(1, 0), form))
    with pytest.raises(GateError, match="going by a sample of 32,768 of 66,000 rows"):
        gate()


def test_a_checkpoint_that_scores_unlike_the_ranks_is_refused(to_evaluate, tmp_path):
    copy = shutil.copytree(to_evaluate.inputs["train"], str(tmp_path / "train"))
    spec = replace(to_evaluate, inputs=to_evaluate.inputs | {"train": copy})
    scores = stored_scores.read_scores(spec.manifests, "val").copy()
    scores[::4000] *= np.float32(0.9)
    stored_scores.write_scores(spec.inputs["train"], {"val": scores})
    with pytest.raises(DamagedError, match="does not score as the model did in training"):
        evaluate.run(spec, Events())

"""Validation, stopping, downsampling, compact checkpoints, precision and profiling."""

import gzip
import itertools
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.errors import DivergedError, UserError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import measure_split, scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.features.encoder import load_encoder
from clickmill.modeling.training.mllog import MLLOG_FILE
from clickmill.operations import stages
from clickmill.storage.event_log import EventReader
from tests.modeling.training.kinks import compares_roundings
from tests.modeling.training.ranks import learner_of
from tests.pipeline import measure, overall, table_blocks, weights


def validations(run):
    events = EventReader(run.spec.folder).poll()
    metrics = [event for event in events if event["kind"] == "metrics"]
    return {e["step"]: e["values"]["val_auc"] for e in metrics if "val_auc" in e["values"]}


def measured(run, split="val"):
    rows = RowSet.open(run.spec.inputs["preprocess"], run.spec.inputs["features"], split)
    return measure(scores_of(load_model(run.checkpoint)), rows.batches(777)).metrics()


def assert_measured_on_the_kept_weights(run):
    for split in ("val", "test"):
        assert overall(run.result[split]) == pytest.approx(measured(run, split), abs=1e-5)


def measure_on_ranks(world, spec, folder):
    score = scores_of(load_model(Checkpoint.open(folder)))
    return measure_split(score, spec, "val", Events()).metrics()


@compares_roundings
def test_metrics_over_all_ranks_equal_those_of_one_process(train):
    run = train("1x3", "train.validate_every=10", "train.keep_best=false")
    assert [*validations(run)] == [10, 20, 30, 32]
    assert validations(run)[32] == pytest.approx(measured(run)["auc"], abs=1e-5)
    assert run.losses == pytest.approx(train.undisturbed("1x1").losses, abs=1e-5)
    shared = train.ranks("1x3").call(measure_on_ranks, run.spec, run.checkpoint.folder)
    assert shared == pytest.approx(measured(run), abs=1e-5)
    assert_measured_on_the_kept_weights(run)


def test_overfitting_stops_early_and_the_best_checkpoint_is_the_result(train):
    overfit = ("features.min_count=1", "train.epochs=9", "train.keep_checkpoints=1")
    run = train("1x2", *overfit, "train.validate_every=8", "train.patience=3")
    history = validations(run)
    best = max(history, key=history.get)
    assert (run.result["result_step"], run.result["steps"]) == (best, best + 3 * 8)
    assert measured(run)["auc"] == pytest.approx(history[best], abs=1e-5)
    assert_measured_on_the_kept_weights(run)


def test_training_stops_at_the_target_auc(train):
    run = train("1x1", "train.validate_every=2", "train.target_auc=0.7")
    *before, last = validations(run).values()
    assert max(before) < 0.7 <= last
    assert run.result["steps"] < 32


@pytest.mark.parametrize("rule", ["patience=1", "target_auc=0.01", "keep_best=true"])
@pytest.mark.parametrize("count", [3, 19, 20])
def test_too_few_validation_clicks_neither_stop_training_nor_choose_its_result(
    train, tmp_path, count, rule
):
    # The held-out rows contradict the others, so no later epoch beats the first.
    rows = ["1,liked", "0,ignored"] * 800
    rows += (["1,ignored"] * count + ["0,liked"] * (100 - count) + ["0,ignored"] * 100) * 2
    (tmp_path / "log.csv").write_text("\n".join(["click,item", *rows]))
    settings = ("data.label=click", 'data.categories=["item"]', "train.epochs=4", f"train.{rule}")
    settings += ("data.val_fraction=0.1", "data.test_fraction=0.1", "train.mllog=true")
    run = train("1x1", *settings, data=tmp_path / "log.csv")
    history, result = validations(run), run.result
    assert result["val"]["clicks"] == count
    assert max(history, key=history.get) < 16, "this needs a best step before the last"
    too_few = count < 20
    assert (result["result_step"] == 16) == too_few
    assert run.messages.count(f"stop training (only {count} clicks)") == too_few
    if too_few:
        assert (result["stopped"], result["val_auc"]) == (None, history[16])
        assert '"success"' not in Path(run.spec.path(MLLOG_FILE)).read_text()


def test_downsampled_training_stays_calibrated(train, tmp_path):
    write_criteo(tmp_path / "log", 200_000)
    run = train("1x1", "train.keep_negatives=0.2", data=tmp_path / "log")
    assert run.result["rows_trained"] < 0.45 * 160_000
    assert measured(run)["calibration"] == pytest.approx(1, abs=0.05)

    # Logs that came downsampled: the model must be calibrated on the traffic, not on the logs.
    lines = (tmp_path / "log").read_text().splitlines(keepends=True)
    kept = [line for n, line in enumerate(lines) if line[0] == "1" or n % 5 == 0]
    (tmp_path / "sampled").write_text("".join(kept))
    logged = train("1x1", "data.logged_negatives=0.2", data=tmp_path / "sampled")
    on_traffic = measured(replace(run, result={"checkpoint": logged.checkpoint.folder}))
    assert on_traffic["calibration"] == pytest.approx(1, abs=0.05)


def test_a_loss_that_is_not_finite_stops_the_run_before_it_is_saved(train, tmp_path):
    wild = ("train.dense_optimizer=sgd", "train.dense_lr=1e30", "train.checkpoint_every=5")
    with pytest.raises(DivergedError, match=r"The loss is (nan|inf) at step [2-5]: .*Lower"):
        train("1x2", *wild, folder=tmp_path)
    assert not (tmp_path / "checkpoints").exists()


def test_bf16_learns_nearly_the_same(train):
    run = train("1x1", "train.precision=bf16", "train.validate_every=8", "train.target_auc=0.01")
    exact = {step: train.undisturbed("1x1").losses[step] for step in run.losses}
    assert run.result["precision"] == "bf16"
    assert run.losses != exact
    assert run.losses == pytest.approx(exact, abs=5e-3)
    assert_measured_on_the_kept_weights(run)


def test_embedding_l2_shrinks_each_row_by_how_often_it_is_read(train):
    one_step = ("train.max_steps_per_epoch=1", "train.table_optimizer=sgd", "train.shuffle=false")
    one_step += ("train.decay_fraction=0", "train.warmup_fraction=0", "model.dropout=0")
    runs = [
        train("1x2", *one_step, f"train.table_lr={rate}", f"train.embedding_l2={l2}")
        for rate, l2 in ((1e-30, 0), (1, 0), (1, 0.5))
    ]
    start, plain, shrunk = (table_blocks(run.checkpoint)[0] for run in runs)
    inputs = runs[0].spec.inputs
    batch = next(RowSet.open(inputs["preprocess"], inputs["features"], "train").batches(515))
    _, rows = load_encoder(inputs["features"])(torch.tensor(batch.dense), torch.tensor(batch.ids))
    share = torch.bincount(rows[:, 0], minlength=len(start)).unsqueeze(1) / 515
    torch.testing.assert_close(shrunk, plain - 0.5 * share * start, atol=1e-7, rtol=0)
    assert runs[2].losses == runs[1].losses


def test_only_a_whole_pass_counts_as_having_learnt_every_row(train):
    capped, whole = train("1x1", "train.max_steps_per_epoch=2"), train.undisturbed("1x1")
    assert [run.checkpoint.index.progress["whole_epoch"] for run in (capped, whole)] == [
        False,
        True,
    ]


def restored_tables(world, spec, folder):
    learner = learner_of(world, spec)
    learner.load(Checkpoint.open(folder), with_state=False, events=Events())
    parts = [(p.number, p.first_row, p.weight.numpy().copy()) for p in learner.table_parts()]
    return [
        weight for *_, weight in sorted(itertools.chain(*world.gather(parts)), key=lambda p: p[:2])
    ]


def test_a_compact_checkpoint_is_small_and_restores_into_a_sharded_model(train):
    # At this rate the tables stay as they were initialised.
    model = ("model.embedding_dim=128", "features.min_count=1", "train.table_lr=1e-9")
    short = ("train.validate_every=2", "train.target_auc=0.01")
    run = train("1x2", *model, *short, "train.compact_checkpoint=true")
    full = Checkpoint.open(run.spec.path("checkpoints/step-2"))
    exact = torch.cat(table_blocks(full))
    assert storage.size(f"{run.checkpoint.folder}/tables") <= 0.27 * exact.nbytes

    spec = train.spec("1x3", *model, 'train.sharding={"*"="row_wise"}')
    parts = train.ranks("1x3").call(restored_tables, spec, run.checkpoint.folder)
    error = (torch.cat([torch.from_numpy(part) for part in parts]) - exact).abs()
    step = (exact.amax(1, keepdim=True) - exact.amin(1, keepdim=True)) / 255
    assert (error <= 0.5001 * step).all()
    assert 0 < error.max() < 1e-3


def test_catching_up_starts_from_the_compact_result_which_alone_outlives_the_job(monkeypatch):
    trained = SimpleNamespace(checkpoint="checkpoints/step-7-int8", batch_size=64)
    monkeypatch.setattr(stages.Manifests, "of", lambda needs: SimpleNamespace(train=trained))
    recipe = stages.as_run("held_out", Recipe(), {"train": SimpleNamespace(path="/trained")})[1]
    assert recipe.train.warm_start == "/trained/checkpoints/step-7-int8"


def test_a_warm_start_from_a_compact_checkpoint(train):
    first = train("1x1", "train.compact_checkpoint=true")
    whole, folder = train.undisturbed("1x1"), first.checkpoint.folder
    assert measured(first)["auc"] == pytest.approx(measured(whole)["auc"], abs=8e-4)
    assert_measured_on_the_kept_weights(first)
    # The quantization gate starts from this, since evaluation can only see the int8 tables.
    assert first.result["val_auc"] == validations(whole)[32]
    still = ("train.table_lr=1e-12", "train.dense_lr=1e-12", "train.only_new_rows=false")
    warm = train("1x2", f"train.warm_start={folder}", *still)
    assert (weights(warm.checkpoint) - weights(first.checkpoint)).abs().max() < 1e-6
    with pytest.raises(UserError, match=r"Give it as train\.warm_start"):
        train("1x1", f"train.resume_from={folder}")
    with pytest.raises(UserError, match=r"another model\.embedding_dim"):
        train("1x1", f"train.warm_start={folder}", *still, "model.embedding_dim=8")
    with pytest.raises(UserError, match=r"another features\.number_buckets"):
        train("1x1", f"train.warm_start={folder}", "features.number_buckets=0")


def test_a_profile_shows_the_encoder_running_in_the_pipeline(train):
    run = train("1x2", "train.profile_steps=2")
    traces = sorted(Path(run.spec.path(run.result["profile"])).iterdir())
    assert [trace.name for trace in traces] == ["rank-0.json.gz", "rank-1.json.gz"]
    names = [e["name"] for e in json.loads(gzip.decompress(traces[1].read_bytes()))["traceEvents"]]
    assert sum("input_postproc" in name for name in names) == 2

"""``data.position`` is learnt as a bias, which scores leave out."""

import json
import re

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import clickmill
from benchmarks.position import DESIGNS, Design, agreements, impressions
from clickmill.core.errors import UserError
from clickmill.modeling.evaluation.measuring import scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.networks.position import FIRST_POSITIONS, bias_indices, describe_biases
from clickmill.modeling.quantization.quantized_model import Precisions
from clickmill.operations.recipes import load_recipe
from tests.modeling.export.test_formats import export
from tests.modeling.training.test_changing_columns import STILL, scores, starting_from
from tests.modeling.training.test_warm_start import rows_of
from tests.pipeline import run_stages

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
FEATURES = ('data.numbers=["price"]', 'data.categories=["user", "item"]')
POSITION = (*FEATURES, "data.position=slot")
DEFAULTS = ("launch.device=cpu",)


def test_each_position_has_one_bias_and_large_ones_share_theirs():
    assert bias_indices(np.arange(-1, 129)).tolist() == [*range(130)]
    large = bias_indices(np.array([129, 1000, 1001, 10**6, 2**31]))
    assert large[0] < large[1] == large[2] < large[3] < large[4] == len(FIRST_POSITIONS) - 1


@pytest.mark.parametrize(
    ("positions", "listed"),
    [
        ([1, 2, -1], "1: 1.00, 2: 0.50, missing: 0.25."),
        (range(40), "9: 0.00, 15: 0.00, 24: 0.00, 39"),
    ],
)
def test_the_biases_are_described_as_factors(positions, listed):
    biases = np.zeros(len(FIRST_POSITIONS))
    assert "has a position" in describe_biases(biases, "click")
    biases[bias_indices(np.array(positions))] = -np.log(2) * np.arange(1, len(positions) + 1)
    assert listed in describe_biases(biases, "click")


@pytest.mark.parametrize(
    "more", [(), ("train.keep_negatives=0.3", "train.dense_optimizer=sgd", "train.dense_lr=0.1")]
)
def test_one_pass_learns_the_bias_and_scores_stay_calibrated(train, tmp_path, more):
    frame = impressions(60_000, Design(steepness=1.5), seed=0)
    frame.loc[frame.slot == 9, "slot"] = 10**9
    frame.assign(other=frame.label[::-1].to_numpy()).to_parquet(log := tmp_path / "log.parquet")
    one_pass = ("train.rehearsals=0", 'data.other_labels=["other"]', *more)
    run = train("1x1", *POSITION, *one_pass, data=log, base=DEFAULTS)
    said = re.search(r"odds of label: (.*)\.", run.messages)[1]
    factors = [float(each) for each in re.findall(r": ([\d.]+)", said)]
    assert len(factors) == 10
    # On so few rows the biases also take up some relevance, which makes them a little steeper.
    assert 1.3 < -np.polyfit(np.log(np.arange(1, 6)), np.log(factors[:5]), 1)[0] < 1.95

    # The last batches leave any model's calibration some percent off, and both have the same ones.
    plain, rows = train("1x1", *FEATURES, *one_pass, data=log, base=DEFAULTS), rows_of(run, "train")
    found, expected = (
        scores_of(load_model(each.checkpoint))(rows.dense, rows.ids).mean(axis=0)
        for each in (run, plain)
    )
    assert found == pytest.approx(expected, rel=0.04)
    assert found == pytest.approx([rows.labels.mean(), rows.extras["other"].mean()], rel=0.1)


@pytest.mark.parametrize(
    ("design", "seed"),
    [
        # Here a model without the position inherits what the old ranker knew, and no fault.
        (DESIGNS["no lasting errors"], 0),
        pytest.param(Design(error=1.2), 1, marks=pytest.mark.long),
        pytest.param(DESIGNS["sorted by popularity"], 2, marks=pytest.mark.long),
    ],
)
def test_scores_follow_relevance_better_than_with_a_feature_or_without(
    train, tmp_path, design, seed
):
    impressions(40_000, design, seed).to_parquet(log := tmp_path / "log.parquet")

    def trained(data):
        settings = [f"data.{key}={json.dumps(value)}" for key, value in data.items()]
        run = train("1x1", *settings, f"seed={seed}", data=log, base=DEFAULTS)
        out = tmp_path / "-".join([*data, *data["categories"]])
        export(
            out,
            run.checkpoint,
            Precisions(("int8",) * len(run.checkpoint.tables), "fp32"),
            "torchscript",
        )
        return clickmill.load(out / "export").predict

    found = agreements(trained, impressions(10_000, design, seed + 100))
    assert found.pop("data.position") > max(found.values()), found


def test_a_warm_start_may_keep_add_or_drop_the_position(train, tmp_path):
    def write_day(day):
        frame = impressions(3000, Design(), day)
        frame.assign(other=frame.slot < 2).to_parquet(tmp_path / f"{day}.parquet")

    write_day(0)
    common = ('data.other_labels=["other"]', "train.batch_size=64")
    biased, plain = (train("1x1", *s, *common, data=tmp_path) for s in (POSITION, FEATURES))
    stored = biased.checkpoint.dense("weights.position.")
    assert min(abs(float(stored[name])) for name in ("offset", "other_labels.0.offset")) > 1e-3
    write_day(1)
    for parent, settings in ((biased, POSITION), (biased, FEATURES), (plain, POSITION)):
        # The biases have a rate of their own, which this warm-up stills.
        still = (*STILL, "train.warmup_steps=10000000000000", starting_from(parent))
        child = train("1x1", *settings, *common, *still, data=tmp_path)
        assert scores(child, child.spec) == pytest.approx(scores(parent, child.spec), abs=1e-6)


@pytest.mark.long
def test_every_stage_measures_the_export_which_takes_no_position(tmp_path):
    frame = impressions(20_000, Design(), seed=0)
    frame.to_parquet(log := tmp_path / "log.parquet")
    outputs = run_stages(tmp_path / "store", log, *POSITION, "quantize.precision=fp32")
    model, test = clickmill.load(outputs["export"].path), frame[-2000:]
    assert '"slot"' not in json.dumps([model.inputs["dense"], model.inputs["ids"]])
    found = model.predict(test.drop(columns="slot"))
    for stage in ("train", "evaluate", "export"):
        measured = outputs[stage].manifest["test"]
        assert measured["auc"] == pytest.approx(roc_auc_score(test.label, found), abs=1e-4)
        assert measured["calibration"] == pytest.approx(found.mean() / test.label.mean(), abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "role"),
    [
        (('data.categories=["slot"]',), "a feature"),
        (('data.numbers=["slot"]',), "a feature"),
        (("data.label=slot",), "a label"),
        (("data.time=at", 'features.click_rates=["slot"]'), "a key"),
    ],
)
def test_a_position_with_another_role_is_refused(settings, role):
    with pytest.raises(UserError, match=f"'slot' is data.position, so it cannot also be {role}"):
        load_recipe(settings=[*POSITION, *settings])

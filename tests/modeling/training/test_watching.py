"""Settings that only watch a run change nothing in it, and a run keeps the plan it began with."""

import json
from unittest import mock

import pytest
import torch

from clickmill.core.errors import Preempted
from clickmill.core.hashing import fingerprint
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.checkpoints.index import StoredPlan, read_index
from tests.modeling.training import ranks
from tests.modeling.training.test_options import validations
from tests.pipeline import weights

OFTEN = "train.validate_every=3"


@pytest.fixture(scope="module")
def defaults(tmp_path_factory):
    """3,520 training rows: 4 passes of 28 steps, or without rehearsals 55 steps half as large."""
    path = tmp_path_factory.mktemp("few") / "log"
    write_criteo(path, 4400)
    return {"data": path, "base": ("launch.device=cpu",)}


def assert_identical(run, expected):
    assert run.losses == expected.losses
    assert run.result["result_step"] == expected.result["result_step"]
    assert torch.equal(weights(run.checkpoint), weights(expected.checkpoint))


def test_watching_changes_no_bit_under_the_defaults(train, defaults):
    watching = (OFTEN, "train.checkpoint_every=25", "train.profile_steps=2", "train.mllog=true")
    watched = train("1x1", *watching, **defaults)
    assert (watched.result["rehearsals"], watched.result["batch_size"]) == (3, 128)
    assert [*validations(watched)] == [*range(87, 112, 3), 112]
    assert_identical(watched, train("1x1", **defaults))


def test_a_better_validation_within_an_epoch_is_the_result_only_with_a_stopping_rule(train):
    # Without a decay, the last of these 8 steps loses AUC.
    noisy = ("features.min_count=1", "train.batch_size=2000", "model.dropout=0.1")
    noisy += ("train.warmup_fraction=0.04", "train.decay_fraction=0")
    watched = train("1x2", *noisy, "train.validate_every=1")
    history = validations(watched)
    best = max(history, key=history.get)
    assert best < 8, "this needs a best step within an epoch"
    assert_identical(watched, train("1x2", *noisy))
    patient = train("1x2", *noisy, "train.validate_every=1", "train.patience=9")
    assert patient.result["result_step"] == best


def begin_as_release_0_1_0(world, spec):
    plan = StoredPlan(batch_size=64, rehearsals=0, best_within_epochs=True)
    with mock.patch("clickmill.modeling.training.plan._choose_steps", return_value=plan):
        ranks.train(world, spec, stop_at=12)


def test_a_stopped_run_of_0_1_0_goes_on_under_its_own_plan(train, defaults, tmp_path):
    spec = train.spec("1x1", OFTEN, folder=tmp_path, **defaults)
    with pytest.raises(Preempted, match="saved step 12"):
        train.ranks("1x1").call(begin_as_release_0_1_0, spec)
    for path in tmp_path.glob("checkpoints/*/checkpoint.json"):
        record = json.loads(path.read_text())
        del record["plan"], record["crc32"], record["checksum"], record["format_version"]
        path.write_text(json.dumps(record | {"format_version": 1, "checksum": fingerprint(record)}))
        assert read_index(str(path.parent)).checksum == fingerprint(record)

    # The second restart finds only checkpoints of this release, which must carry the plan on.
    with pytest.raises(Preempted, match="saved step 30"):
        train("1x1", OFTEN, folder=tmp_path, stop_at=30, **defaults)
    resumed = train("1x1", OFTEN, folder=tmp_path, **defaults)
    assert (resumed.result["resumed_from_step"], resumed.result["steps"]) == (30, 55)
    assert resumed.checkpoint.index.plan == StoredPlan(64, 0, best_within_epochs=True)
    spelt_out = (OFTEN, "train.batch_size=64", "train.patience=99")
    assert_identical(resumed, train("1x1", *spelt_out, **defaults))

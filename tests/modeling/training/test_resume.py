import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch

from clickmill.core.errors import DamagedError, Preempted, UserError
from clickmill.modeling.checkpoints.index import read_index
from tests.modeling.training.kinks import compares_roundings
from tests.pipeline import losses, messages, weights


def interrupt(train, shape, folder, *settings, at=14, **options):
    with pytest.raises(Preempted, match="saved step 20"):
        train(shape, *settings, folder=folder, stop_at=at, **options)


@pytest.fixture(scope="module")
def interrupted(train, tmp_path_factory):
    """Two ranks that saved in the background at step 10, and on SIGTERM at step 20."""
    folder = tmp_path_factory.mktemp("interrupted")
    interrupt(train, "1x2", folder, "train.checkpoint_every=10")
    return folder


@pytest.fixture
def attempt(interrupted, tmp_path):
    return shutil.copytree(interrupted, tmp_path / "attempt")


ADAGRAD_MIXED = (
    "train.table_optimizer=adagrad",
    "train.dense_optimizer=adagrad",
    'train.sharding={C1="column_wise", C2="data_parallel", C3="row_wise"}',
)


# With three ranks, unlike two, the order in which gradients are added changes the bits.
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ("1x3", ("model.dropout=0.2", "train.epochs=2", "train.validate_every=8")),
        pytest.param("1x2", ADAGRAD_MIXED, marks=pytest.mark.long),
        ("1x1", ("train.precision=auto",)),
    ],
    ids=["dropout-epochs-validation", "adagrad-mixed", "default-precision"],
)
def test_the_same_shape_resumes_bit_for_bit(train, tmp_path, shape, settings):
    whole = train(shape, *settings)
    interrupt(train, shape, tmp_path, *settings, at=17)
    resumed = train(shape, *settings, folder=tmp_path)
    assert resumed.result["resumed_from_step"] == 20
    assert resumed.losses == whole.losses
    assert resumed.checkpoint.index == whole.checkpoint.index


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        ("1x2", "1x1", None),
        ("1x1", "1x2", None),
        ("1x2", "1x3", None),
        pytest.param("1x2", "1x2", "row_wise", marks=pytest.mark.long),
    ],
)
@compares_roundings
def test_another_shape_goes_on_with_the_same_losses(train, tmp_path, before, after, kind):
    whole = train.undisturbed("1x1")
    interrupt(train, before, tmp_path)
    settings = [f'train.sharding={{"*"="{kind}"}}'] if kind else []
    resumed = train(after, *settings, folder=tmp_path)
    assert resumed.result["resumed_from_step"] == 20
    assert resumed.result["rows_trained"] == 16_000 - 20 * 515
    assert resumed.losses == pytest.approx(whole.losses, abs=1e-5)


@compares_roundings
def test_column_shards_and_replicas_keep_their_state_on_other_ranks(train, tmp_path):
    sharding = 'train.sharding={"*"="column_wise", C1="data_parallel", I1="data_parallel"}'
    interrupt(train, "1x2", tmp_path, sharding)
    resumed = train("1x3", sharding, folder=tmp_path)
    assert resumed.losses == pytest.approx(train("1x1", sharding).losses, abs=1e-5)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def edit_the_index(folder):
    index = json.loads((folder / "checkpoint.json").read_text())
    index["progress"]["step"] = 21
    (folder / "checkpoint.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: flip_a_bit(folder / "tables" / "3-0-0.safetensors"),
        lambda folder: (folder / "dense.safetensors").unlink(),
        edit_the_index,
    ],
    ids=["bit", "missing", "index"],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_used(train, attempt, damage):
    damage(attempt / "checkpoints" / "step-20")
    resumed = train("1x2", folder=attempt)
    assert "A checkpoint is damaged" in resumed.messages
    assert resumed.result["resumed_from_step"] == 10
    assert torch.equal(weights(resumed.checkpoint), weights(train.undisturbed("1x2").checkpoint))


def test_a_checkpoint_from_elsewhere_resumes_only_its_own_training(train, attempt):
    given = f"train.resume_from={attempt}/checkpoints/step-10"
    resumed = train("1x2", given)
    assert min(resumed.losses) == resumed.result["resumed_from_step"] + 1 == 11
    assert resumed.losses[32] == train.undisturbed("1x2").losses[32]
    with pytest.raises(UserError, match=r"another recipe: it differs in seed, train\.dense_lr\."):
        train("1x1", given, "seed=1", "train.dense_lr=0.5")
    flip_a_bit(attempt / "checkpoints" / "step-10" / "dense.safetensors")
    with pytest.raises(DamagedError, match=r"dense\.safetensors is damaged: it does not match"):
        train("1x1", given)


def test_a_checkpoint_of_another_label_is_refused_and_one_of_other_metrics_is_not(train, tmp_path):
    random = np.random.default_rng(0)
    names = ("stars", "hearts", "user", "city")
    table = pd.DataFrame({name: random.integers(1, 6, 2000) for name in names})
    table.to_csv(logs := tmp_path / "ratings.csv", index=False)
    rated = ("data.label=stars", "data.positive=>= 4", 'data.categories=["user"]')
    first = train("1x1", *rated, data=logs)
    given = (*rated, f"train.resume_from={first.checkpoint.folder}", "data.group=user")
    given += ('data.segments=["city"]', "data.id_column=city", 'data.exclude=["*.tmp"]')

    with pytest.raises(UserError, match=r"it differs in data\.label\. Use"):
        train("1x1", *given, "data.label=hearts", data=logs)
    with pytest.raises(UserError, match=r"it differs in data\.positive\. Use"):
        train("1x1", *given, "data.positive=>= 3", data=logs)
    with pytest.raises(UserError, match=r"it differs in data\.label, seed\. Use"):
        train("1x1", *given, "data.label=hearts", "seed=1", "data.exclude=[]", data=logs)
    moved = shutil.move(logs, tmp_path / "moved.csv")
    resumed = train("1x1", *given, "data.positive=>=4.0", data=moved)
    assert resumed.result["resumed_from_step"] == first.result["steps"]


def test_a_finished_checkpoint_becomes_the_result_without_a_step(train):
    whole = train.undisturbed("1x2")
    again = train("1x1", f"train.resume_from={whole.checkpoint.folder}")
    assert again.losses == {}
    assert torch.equal(weights(again.checkpoint), weights(whole.checkpoint))


def test_a_checkpoint_from_elsewhere_that_stays_the_best_is_the_result(train):
    overfit = ("features.min_count=1", "train.epochs=2", "train.batch_size=1000")
    overfit += ("train.table_damping=0",)
    best = train("1x1", *overfit).checkpoint
    resumed = train("1x1", *overfit, f"train.resume_from={best.folder}")
    assert (resumed.result["result_step"], resumed.result["steps"]) == (16, 32)
    assert torch.equal(weights(resumed.checkpoint), weights(best))


def test_the_timer_saves_and_only_the_last_few_are_kept(train, tmp_path):
    settings = ("train.checkpoint_minutes=1e-9", "train.background_checkpoints=false")
    train("1x1", *settings, "train.keep_checkpoints=3", folder=tmp_path)
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["step-20", "step-30", "step-32"]


def test_a_checkpoint_holds_nothing_to_unpickle(interrupted):
    folder = interrupted / "checkpoints" / "step-20"
    files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert files - {"checkpoint.json"} == read_index(str(folder)).checksums.keys()
    assert all(name.endswith((".json", ".safetensors")) for name in files)


def test_saves_block_where_a_copy_would_not_fit(train):
    spec = train("1x1", "train.checkpoint_every=10", "launch.memory_gb=1.2").spec
    assert sum("will pause for each checkpoint" in each for each in messages(spec.folder)) == 1
    assert losses(spec.folder) == train.undisturbed("1x1").losses

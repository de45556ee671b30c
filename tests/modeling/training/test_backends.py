"""What holds the tables must not change what is learnt, or what a checkpoint means."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from clickmill import fbgemm
from clickmill.core.errors import DivergedError, Preempted, UserError
from clickmill.modeling.training.backend import choose_backend
from clickmill.modeling.training.learner import Learner
from clickmill.operations.recipes import load_recipe
from components.preflight import check_launch
from tests.histories import COLUMNS, write_histories
from tests.modeling.training import ranks
from tests.modeling.training.conftest import Run
from tests.modeling.training.kinks import compares_roundings, relu
from tests.modeling.training.plain_torch import plain_losses
from tests.modeling.training.test_sharding import SGD
from tests.pipeline import overall, weights

TORCHREC = "train.tables=torchrec"
#: 6,400 training rows make 50 steps, and the last one is short.
FIFTY_STEPS = (*COLUMNS, "train.batch_size=129", "train.keep_best=false")
OPTIMIZERS = {
    "rowwise_adagrad": (),
    "adagrad": ("train.table_optimizer=adagrad", "train.table_lr=0.05"),
    "sgd": ("train.table_optimizer=sgd", "train.table_lr=10"),
}


@pytest.fixture(scope="module")
def histories(tmp_path_factory):
    return write_histories(tmp_path_factory.mktemp("histories") / "day_0.parquet", 8000)


@pytest.mark.parametrize("step", ["one thread", "two threads", "gpu"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@compares_roundings
def test_each_step_learns_what_torchrec_does(train, histories, optimizer, step):
    settings = (*FIFTY_STEPS, *OPTIMIZERS[optimizer])
    expected = train.undisturbed("1x1", *settings, TORCHREC, data=histories)
    found = train("1x1", *settings, data=histories, step=step)
    assert (found.result["tables"], expected.result["tables"]) == ("local", "torchrec")
    assert len(found.losses) == 50
    assert found.losses == pytest.approx(expected.losses, abs=1e-5)
    assert (weights(found.checkpoint) - weights(expected.checkpoint)).abs().mean() < 1e-6
    assert overall(found.result["test"]) == pytest.approx(
        overall(expected.result["test"]), abs=1e-4
    )


@pytest.mark.parametrize("step", ["two threads", "gpu"])
@compares_roundings
def test_micro_batches_labels_and_an_odd_dimension(train, histories, step):
    settings = (*FIFTY_STEPS, "train.micro_batches=3", 'data.other_labels=["liked"]')
    settings += ("model.kind=dlrm", "model.embedding_dim=7", "train.max_steps_per_epoch=12")
    expected = train.undisturbed("1x1", *settings, TORCHREC, data=histories)
    found = train("1x1", *settings, data=histories, step=step)
    assert found.losses == pytest.approx(expected.losses, abs=1e-5)


@pytest.mark.parametrize(("tables", "step"), [("torchrec", "one thread"), ("local", "gpu")])
@compares_roundings
def test_rehearsals_follow_plain_torch(train, tables, step):
    settings = ("train.batch_size=4000", "train.rehearsals=2", "train.epochs=2")
    run = train("1x1", *settings, f"train.tables={tables}", step=step)
    inputs = run.spec.inputs
    plain = plain_losses(inputs["preprocess"], inputs["features"], run.spec.recipe, relu)
    assert len(plain) == 16
    assert run.losses == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize(("before", "after"), [("local", "torchrec"), ("torchrec", "local")])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@compares_roundings
def test_a_checkpoint_resumes_in_the_other(train, histories, tmp_path, optimizer, before, after):
    settings, places = (*FIFTY_STEPS, *OPTIMIZERS[optimizer]), {"data": histories}
    whole = train.undisturbed("1x1", *settings, TORCHREC, **places)
    with pytest.raises(Preempted, match="saved step 20"):
        train("1x1", *settings, f"train.tables={before}", folder=tmp_path, stop_at=14, **places)
    resumed = train("1x1", *settings, f"train.tables={after}", folder=tmp_path, **places)
    assert (resumed.result["resumed_from_step"], resumed.result["tables"]) == (20, after)
    assert resumed.losses == pytest.approx(whole.losses, abs=1e-5)


@pytest.mark.parametrize("first", ["local", "torchrec"])
@compares_roundings
def test_a_checkpoint_warm_starts_alike_in_both(train, histories, tmp_path, first):
    parent = train.undisturbed("1x1", *FIFTY_STEPS, f"train.tables={first}", data=histories)
    day = write_histories(tmp_path / "day_1.parquet", 2000, seed=1)
    settings = (*FIFTY_STEPS, f"train.warm_start={parent.checkpoint.folder}")
    local, sharded = (train("1x1", *settings, *own, data=day) for own in ((), (TORCHREC,)))
    assert "Starting from the weights and optimizer state" in local.messages
    assert local.losses[1] < parent.losses[1] - 0.02
    assert local.losses == pytest.approx(sharded.losses, abs=1e-5)


@pytest.mark.parametrize("step", ["two threads", "gpu"])
@pytest.mark.parametrize(("precision", "dropout"), [("fp32", 0), ("bf16", 0.2)])
def test_a_step_resumes_bit_for_bit(train, histories, tmp_path, step, precision, dropout):
    settings = (*FIFTY_STEPS, f"train.precision={precision}", f"model.dropout={dropout}")
    options = {"data": histories, "step": step}
    whole = train("1x1", *settings, **options)
    with pytest.raises(Preempted, match="saved step 20"):
        train("1x1", *settings, folder=tmp_path, stop_at=17, **options)
    resumed = train("1x1", *settings, folder=tmp_path, **options)
    assert resumed.result["resumed_from_step"] == 20
    assert resumed.losses == whole.losses
    assert resumed.checkpoint.index == whole.checkpoint.index


def test_losses_that_are_read_late_still_stop_a_run_before_it_saves(train, tmp_path):
    settings = ("train.dense_optimizer=sgd", "train.dense_lr=1e30", "train.checkpoint_every=20")
    with pytest.raises(DivergedError, match=r"The loss is \w+ at step [1-9]:"):
        train("1x1", *settings, "train.validate_every=1000", folder=tmp_path, step="gpu")
    assert not (tmp_path / "checkpoints").exists()


def timed_by_steps(world, spec):
    """With a clock that only a step advances, by a second."""
    clock, step = SimpleNamespace(now=0, monotonic=lambda: clock.now), Learner.step

    def slow(*arguments):
        clock.now += 1
        return step(*arguments)

    with (
        mock.patch("clickmill.modeling.training.loop.time", clock),
        mock.patch.object(Learner, "step", slow),
    ):
        return ranks.train(world, spec, step="gpu without graphs")


def test_every_step_is_timed_though_its_loss_comes_late(train):
    result = train.ranks("1x1").call(timed_by_steps, train.spec("1x1", "train.validate_every=25"))
    assert result["train_seconds"] == result["steps"] == 32


OWN_MODEL = """
import torch

class Own(torch.nn.Module):
    def __init__(self, config, dense_width, tables):
        super().__init__()
        self.offsets = torch.nn.Embedding(2, 1, sparse=True)
        self.unused = torch.nn.Linear(2, 2)

    def forward(self, dense, embeddings):
        return embeddings.mean((1, 2)) + self.offsets((dense[:, 0] > 0).long())[:, 0]
"""


def test_a_users_model_may_have_sparse_gradients_and_unused_weights(train, histories, tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODEL)
    settings = (*FIFTY_STEPS, f"model.import_path={tmp_path}/own.py:Own")
    settings += ("train.dense_optimizer=adagrad", "train.dense_lr=0.1")
    expected = train("1x1", *settings, TORCHREC, data=histories)
    found = train("1x1", *settings, data=histories, step="two threads")
    assert found.losses == pytest.approx(expected.losses, abs=1e-5)


def forget_compiled_code(world):
    torch.compiler.reset()


def train_deterministically(world, spec):
    torch.compiler.reset()
    torch.use_deterministic_algorithms(True)
    try:
        with torch._dynamo.error_on_graph_break(True):
            return ranks.train(world, spec, step="gpu without graphs")
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["dcn", "dlrm"])
def test_the_gpus_step_compiles_whole_in_bf16_and_deterministically(train, kind):
    """With SGD, because Adagrad and Adam would magnify bf16's rounding."""
    settings = ("train.precision=bf16", f"model.kind={kind}", *SGD)
    spec = train.spec("1x1", *settings, "train.compile=always")
    found = Run(spec, train.ranks("1x1").call(train_deterministically, spec))
    assert found.losses == pytest.approx(train("1x1", *settings).losses, abs=2e-4)


@pytest.mark.long
@pytest.mark.parametrize("step", ["two threads", "gpu without graphs"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@compares_roundings
def test_a_compiled_step_learns_the_same(train, histories, optimizer, step):
    settings = (*FIFTY_STEPS, *OPTIMIZERS[optimizer])
    expected = train("1x1", *settings, data=histories)
    train.ranks("1x1").call(forget_compiled_code)
    found = train("1x1", *settings, "train.compile=always", data=histories, step=step)
    assert found.result["compiled"]
    assert found.losses == pytest.approx(expected.losses, abs=1e-5)


GPUS = {
    "T4": (7, 5),
    "A100": (8, 0),
    "L4": (8, 9),
    "H100": (9, 0),
    "B200": (10, 0),
    "5090": (12, 0),
}


@pytest.fixture
def choose(monkeypatch):
    def choose(gpu, *settings):
        major, minor = GPUS.get(gpu, (0, 0))
        found = SimpleNamespace(name=gpu, major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
        place = ("cuda", torch.device("cuda:0")) if gpu else ("cpu",)
        return choose_backend(load_recipe(settings=settings), *place)

    return choose


def test_auto_takes_plain_torch_for_one_cpu_rank_and_where_fbgemm_has_no_code(choose):
    assert {gpu for gpu in (None, *GPUS) if choose(gpu) == "local"} == {None, "T4", "5090"}
    assert choose("H100", "train.tables=local") == "local"
    assert choose(None, 'train.sharding={C1="row_wise"}') == "local"


@pytest.mark.parametrize(
    ("setting", "named"),
    [
        ("launch.procs_per_node=2", "Training on 2 ranks"),
        ('train.host_tables=["C1"]', "train.host_tables"),
        ('train.sharding={C1="column_wise"}', "column_wise in train.sharding"),
    ],
)
def test_what_needs_torchrec_gets_it_or_is_refused_by_name(choose, monkeypatch, setting, named):
    assert choose(None, setting) == choose("H100", setting) == "torchrec"
    with pytest.raises(UserError, match=f"{named}.*no code for the T4"):
        choose("T4", setting)
    with pytest.raises(UserError, match=f'{named}.* train.tables is "local"'):
        choose(None, setting, "train.tables=local")
    monkeypatch.setitem(sys.modules, "torchrec", None)
    with pytest.raises(UserError, match=f"{named}.*not installed"):
        check_launch(load_recipe(settings=[setting]), "store")


def test_the_demo_needs_no_torchrec():
    assert load_recipe("demo").needs_torchrec() is None


def test_a_gpu_without_a_working_fbgemm_trains_in_plain_torch(choose, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(fbgemm, "builds", lambda: {fbgemm.CPU_BUILD: "1.9.0"})
        assert choose("H100") == "local"
    monkeypatch.setitem(sys.modules, "clickmill.modeling.training.sharded.rec", None)
    assert choose("H100") == "local"
    with pytest.raises(UserError, match=r"needs TorchRec.*Importing it fails"):
        choose("H100", TORCHREC)

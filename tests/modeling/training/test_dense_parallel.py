"""How the dense part is spread or compiled must not change what is learnt."""

import pytest
import torch

from clickmill.core.errors import Preempted, UserError
from clickmill.core.events import Events
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.export.stage import export_checkpoint
from clickmill.modeling.networks.network import Network
from clickmill.modeling.quantization.stage import quantize_checkpoint
from clickmill.operations.recipes import load_recipe
from tests.modeling.training import ranks
from tests.modeling.training.conftest import Run
from tests.modeling.training.kinks import compares_roundings
from tests.pipeline import weights

# Adam would hide a gradient that is wrongly scaled. Without buckets there are 27 tokens, which
# two ranks cannot split evenly.
TRANSFORMER = (
    "model.kind=transformer",
    "model.dropout=0",
    "features.number_buckets=0",
    "train.max_steps_per_epoch=12",
)
SGD = ("train.dense_optimizer=sgd", "train.dense_lr=0.1")
SGD += ("train.table_optimizer=sgd", "train.table_lr=10")
FSDP = ("train.dense_sharding=fsdp",)
TENSOR = (*FSDP, "train.tensor_parallel=2")
SEQUENCE = (*TENSOR, "train.sequence_parallel=true")
each_layout = pytest.mark.parametrize(
    "layout",
    [FSDP, TENSOR, SEQUENCE],
    ids=["fsdp", "tensor", "sequence"],
)


def assert_same(run, alone, within=0.1):
    """The same losses, and every tensor has made the same move, however small that is.

    A wrong scale would be an error of half or more.
    """
    assert run.losses == pytest.approx(alone.losses, abs=1e-5)
    recipe, tables = alone.spec.recipe, alone.checkpoint.index.tables
    torch.manual_seed(recipe.seed)
    start = dict(Network(recipe.model, 13, len(tables)).named_parameters())
    ours, theirs = (each.checkpoint.dense("weights.") for each in (run, alone))
    for name, first in start.items():
        error, move = (ours[name] - theirs[name]).norm(), (theirs[name] - first).norm()
        assert error <= within * move + 1e-7 * first.norm(), name
    assert (weights(run.checkpoint) - weights(alone.checkpoint)).abs().mean() < 1e-5


@pytest.mark.long
@each_layout
@compares_roundings
def test_four_ranks_match_one(train, layout):
    run = train(
        "2x2", *TRANSFORMER, *SGD, *layout, "train.validate_every=5", "train.keep_best=false"
    )
    assert run.result["world_size"] == 4
    assert_same(run, train.undisturbed("1x1", *TRANSFORMER, *SGD))


@compares_roundings
def test_the_first_gradient_is_the_same_in_every_tensor(train):
    one_step = (*TRANSFORMER, *SGD, "train.max_steps_per_epoch=1", "train.dense_lr=1000")
    assert_same(train("2x2", *one_step, *SEQUENCE), train("1x1", *one_step), within=1e-3)


@pytest.mark.parametrize("kind", ["dcn", "dlrm"])
@compares_roundings
def test_one_tensor_parallel_group_matches_one_rank(train, kind):
    model = (f"model.kind={kind}", "model.dropout=0", "train.max_steps_per_epoch=6", *SGD)
    assert_same(train("1x2", *model, *TENSOR), train("1x1", *model))


def held_share(world, spec):
    parameters = [*ranks.learner_of(world, spec).network.parameters()]
    return sum(p.to_local().numel() for p in parameters) / sum(p.numel() for p in parameters)


@each_layout
def test_a_rank_holds_about_a_quarter_of_the_dense_weights(train, layout):
    assert train.ranks("2x2").call(held_share, train.spec("2x2", *TRANSFORMER, *layout)) < 0.27


def train_compiled(world, spec, smooth_relu):
    """The result, and how many frames had been compiled after each step."""
    from unittest import mock

    from torch._dynamo.utils import counters

    from clickmill.modeling.training.learner import Learner

    torch.compiler.reset()
    counters.clear()
    original, graphs = Learner.step, []

    def step(*arguments):
        loss = original(*arguments)
        graphs.append(counters["stats"]["unique_graphs"])
        return loss

    # Past the limit, torch would quietly stop compiling, and that would pass for stable.
    limit = torch._dynamo.config.patch(fail_on_recompile_limit_hit=True)
    with mock.patch.object(Learner, "step", step), limit:
        return ranks.train(world, spec, smooth_relu=smooth_relu), graphs


def check_compiled(train, shape, model, layout):
    often = ("train.validate_every=5", "train.keep_best=false", "train.compile=always")
    spec = train.spec(shape, *model, *layout, *often)
    result, graphs = train.ranks(shape).call(train_compiled, spec, train.smooth_relu)
    assert result["compiled"]
    assert graphs[0] > 0
    assert set(graphs) == {graphs[0]}
    assert_same(Run(spec, result), train("1x1", *model))
    return Run(spec, result)


@pytest.mark.long
@compares_roundings
def test_a_compiled_model_learns_the_same(train):
    model = ("model.kind=dlrm", "model.dropout=0", "train.max_steps_per_epoch=12", *SGD)
    check_compiled(train, "1x1", model, ())


@pytest.mark.long
@pytest.mark.parametrize(
    "layout", [(), FSDP, TENSOR, SEQUENCE], ids=["replicated", "fsdp", "tensor", "sequence"]
)
def test_four_compiled_ranks_match_one_and_compile_once(train, layout):
    """With the real ReLU, also uncompiled, and beside the cached code of other groups."""
    model = (*TRANSFORMER, *SGD)
    alone = train("1x1", *model)
    runs = [check_compiled(train, "2x2", model, layout) for _ in range(2)]
    runs.append(train("2x2", *model, *layout))
    assert_same(runs[-1], alone)
    print([max(abs(run.losses[n] - loss) for n, loss in alone.losses.items()) for run in runs])


@pytest.mark.long
@pytest.mark.parametrize("layout", [FSDP, TENSOR, SEQUENCE])
@compares_roundings
def test_a_checkpoint_moves_between_layouts_and_exports(train, tmp_path, layout):
    model = TRANSFORMER
    for shape, own, step in (("2x2", layout, 3), ("1x1", (), 6), ("2x2", layout, 9)):
        with pytest.raises(Preempted):
            train(shape, *model, *own, "train.checkpoint_every=3", stop_at=step, folder=tmp_path)
    run, alone = train("1x1", *model, folder=tmp_path), train.undisturbed("1x1", *model)
    assert run.result["resumed_from_step"] == 9
    assert run.losses == pytest.approx(alone.losses, abs=1e-5)

    sharded = Checkpoint.open(str(tmp_path / "checkpoints/step-9"))
    recipe, quantized, exported = run.spec.recipe, str(tmp_path / "q"), str(tmp_path / "e")
    quantize_checkpoint(sharded, recipe.quantize, quantized, None, Events())
    export_checkpoint(sharded, quantized, recipe, exported, None, Events())
    rows = torch.rand(50, 13) * 9, torch.randint(0, 2**32, (50, 26))
    scripted = torch.jit.load(f"{exported}/model.pt")
    torch.testing.assert_close(scripted(*rows), load_model(sharded)(*rows), atol=1e-3, rtol=0)


@compares_roundings
def test_micro_batches_add_up_to_the_whole_batch_on_any_ranks(train):
    model = ("model.dropout=0", "train.max_steps_per_epoch=6", *SGD)
    parts, still = "train.micro_batches=3", "train.table_lr=1e-12"
    assert_same(train("1x1", *model, still, parts), train("1x1", *model, still))
    # Tables that learn are a part ahead, whatever the ranks.
    model += ("train.table_lr=300",)
    alone = train("1x1", *model, parts)
    assert alone.losses != pytest.approx(train("1x1", *model).losses, abs=1e-5)
    assert_same(train("1x2", *model, parts), alone)
    assert_same(train("1x2", *model, parts, *FSDP), alone)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ((*TENSOR, "launch.nodes=3"), "does not divide the 3 rank"),
        (SEQUENCE, "has none"),
        ((*TENSOR, *TRANSFORMER, "model.transformer_width=48"), "a multiple of 32"),
        (("train.tensor_parallel=2",), "needs dense_sharding"),
    ],
)
def test_a_layout_that_cannot_work_is_refused_with_the_recipe(settings, message):
    with pytest.raises(UserError, match=message):
        load_recipe(settings=["launch.nodes=2", *settings])

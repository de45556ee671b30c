"""Our exchange gives each rank the very indices that TorchRec's would, and bf16 survives it."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from clickmill.modeling.training.batches import training_batches
from tests.modeling.training import ranks
from tests.modeling.training.kinks import compares_roundings
from tests.modeling.training.test_lists import table  # noqa: F401
from tests.modeling.training.test_sharding import SGD, everywhere
from tests.pipeline import overall

COLUMNS = ("data.label=clicked", 'data.categories=["site"]', 'data.numbers=["price"]')


def received(learner, batches):
    model = learner.backend.model.module
    tables, inputs = model.tables, model.inputs
    return [
        (bags.keys(), bags.lengths().tolist(), bags.values().tolist(), bags.length_per_key())
        for batch in batches
        for bags in tables.input_dist(tables.create_context(), inputs(batch)[1]).wait().wait()
    ]


def compare_with_torchrec(world, spec):
    from clickmill.modeling.training.sharded import rec
    from clickmill.modeling.training.sharded.sharder import Sharder

    ours = ranks.learner_of(world, spec)
    with mock.patch.object(Sharder, "shard", rec.EmbeddingBagCollectionSharder.shard):
        theirs = ranks.learner_of(world, spec)
    batches = [*training_batches(ours.plan.sampler, 0, 3, world)]
    found, expected = received(ours, batches), received(theirs, batches)
    assert found == expected
    return sum(world.gather(sum(len(indices) for _, _, indices, _ in found)))


@pytest.mark.parametrize("lists", [(), ("data.lists.tags=4",)], ids=["single", "ragged"])
@pytest.mark.parametrize("kind", ["table_wise", "row_wise", "table_row_wise", "column_wise"])
def test_each_rank_gets_torchrecs_indices(train, table, kind, lists):  # noqa: F811
    """There are fewer tables than ranks, so some ranks get nothing."""
    spec = train.spec("2x2", *COLUMNS, *lists, everywhere(kind), data=table)
    assert train.ranks("2x2").call(compare_with_torchrec, spec) >= 3 * 2 * 515


def compare_deterministically(world, spec):
    """Whether FBGEMM was asked for the indices' sequence, which fixes their order on a GPU."""
    learner, asked, name = ranks.learner_of(world, spec), [], "block_bucketize_sparse_features"
    real = getattr(torch.ops.fbgemm, name)
    batches = [*training_batches(learner.plan.sampler, 0, 1, world)]
    with mock.patch.object(torch.ops.fbgemm, name, wraps=real) as called:
        for deterministic in (True, False):
            torch.use_deterministic_algorithms(deterministic)
            asked.append((received(learner, batches), called.call_args.args[3]))
    return asked


def test_deterministic_lists_keep_their_order_across_row_shards(train, table):  # noqa: F811
    spec = train.spec("1x2", *COLUMNS, "data.lists.tags=4", everywhere("row_wise"), data=table)
    (indices, in_order), usual = train.ranks("1x2").call(compare_deterministically, spec)
    assert in_order
    assert usual == (indices, False)


def train_with_bf16_embeddings(world, spec):
    from clickmill.modeling.networks.network import Objective
    from clickmill.modeling.training import plan
    from clickmill.modeling.training.sharded import rec

    def resolve(*arguments):
        return replace(plan.resolve_plan(*arguments), bf16_embeddings=True)

    def forward(self, inputs, *others, original=Objective.forward):
        assert inputs["embeddings"].dtype == torch.bfloat16
        return original(self, inputs, *others)

    as_on_cuda = mock.patch("clickmill.modeling.training.stage.resolve_plan", resolve)
    # FBGEMM's CPU kernel gives only fp32, which the sharder's hook then rounds.
    fp32_kernel = mock.patch.object(rec, "SparseType", mock.Mock(BF16=rec.SparseType.FP32))
    with as_on_cuda, fp32_kernel, mock.patch.object(Objective, "forward", forward):
        return ranks.train(world, spec, smooth_relu=True)


@compares_roundings
def test_bf16_embeddings_learn_the_same_though_a_rank_has_no_whole_table(train):
    settings = (*SGD, "train.precision=bf16", "train.max_steps_per_epoch=4")
    settings += ('train.sharding={"*"="row_wise", C1="table_wise"}',)
    expected = train("1x2", *settings)
    spec = train.spec("1x2", *settings)
    result = train.ranks("1x2").call(train_with_bf16_embeddings, spec)
    found = replace(expected, spec=spec, result=result)
    assert found.losses == pytest.approx(expected.losses, abs=1e-4)
    assert overall(result["test"]) == pytest.approx(overall(expected.result["test"]), abs=1e-3)

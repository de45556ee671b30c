"""Our row-wise Adagrad for CPUs, and FBGEMM's own, which GPUs use."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from clickmill.training.table_update import replace_cpu_update

from clickmill.core.errors import Preempted
from tests.pipeline import weights
from tests.training import ranks
from tests.training.conftest import Run
from tests.training.kinks import relu
from tests.training.plain_torch import plain_losses

#: The table of each feature.
READS = [0, 1, 1, 1, 2, 3, 3]


def kernel(shapes):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    places = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    made = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *places) for shape in shapes],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        eps=1e-3,
        feature_table_map=READS,
    )
    for table in made.split_embedding_weights():
        table.copy_(torch.randn(table.shape, generator=torch.Generator().manual_seed(0)))
    return made


@pytest.mark.parametrize("seed", range(4))
def test_weights_and_state_equal_fbgemms(seed):
    torch.manual_seed(seed)
    shapes, size = [(1, 16), (7, 8), (100_000, 16), (300, 8)], [1, 33, 500, 2000][seed]
    theirs, ours = kernel(shapes), kernel(shapes)
    replace_cpu_update(SimpleNamespace(_lookups=[ours]), 1e-3)
    for rate in (0.5, 0.1, 0.3):
        lengths = torch.randint(0, 4, (len(READS), size))
        counts = zip([shapes[n] for n in READS], lengths.sum(1).tolist(), strict=True)
        indices = torch.cat([torch.randint(rows, (count,)) for (rows, _), count in counts])
        offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        gradient = torch.randn(size, 72)
        for each in (theirs, ours):
            each.set_learning_rate(rate)
            pooled = each(indices=indices, offsets=offsets, per_sample_weights=None)
            pooled.backward(gradient)
        assert "_Lookup" in pooled.grad_fn.name()
    for part in ("split_embedding_weights", "split_optimizer_states"):
        torch.testing.assert_close(
            getattr(ours, part)(), getattr(theirs, part)(), rtol=1e-5, atol=1e-5
        )


def train_with_fbgemms_update(world, spec, stop_at):
    with mock.patch("clickmill.training.learner.replace_cpu_update") as left_out:
        result = ranks.train(world, spec, stop_at)
    left_out.assert_called_once()
    return result


@pytest.mark.parametrize(
    ("shape", "sharding"),
    [("1x1", "table_wise"), pytest.param("1x2", "row_wise", marks=pytest.mark.long)],
)
def test_fbgemms_update_trains_saves_and_resumes_as_plain_torch(train, shape, sharding):
    settings = ("train.batch_size=4000", "train.rehearsals=2", "train.epochs=2")
    settings += (f'train.sharding={{"*"="{sharding}"}}', "train.keep_best=false")

    def run(spec, stop_at=None):
        return Run(spec, train.ranks(shape).call(train_with_fbgemms_update, spec, stop_at))

    whole, spec = run(train.spec(shape, *settings)), train.spec(shape, *settings)
    with pytest.raises(Preempted, match="saved step 10"):
        run(spec, stop_at=9)
    resumed = run(spec)
    assert resumed.result["resumed_from_step"] == 10
    assert resumed.losses == whole.losses
    assert resumed.checkpoint.index == whole.checkpoint.index

    plain = plain_losses(spec.inputs["preprocess"], spec.inputs["features"], spec.recipe, relu)
    assert len(plain) == 16
    assert resumed.losses == pytest.approx(plain, abs=1e-5)
    ours = train.undisturbed("1x1", *settings[:3], "train.keep_best=false")
    assert (weights(resumed.checkpoint) - weights(ours.checkpoint)).abs().mean() < 1e-6

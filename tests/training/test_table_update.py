"""Our row-wise Adagrad against FBGEMM's own."""

from types import SimpleNamespace

import pytest
import torch

from clickmill.training.table_update import replace_cpu_update


def kernel(shapes):
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

    places = ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU
    made = ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, *places) for shape in shapes],
        optimizer=ops.OptimType.EXACT_ROWWISE_ADAGRAD,
        eps=1e-3,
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
        lengths = torch.randint(0, 4, (len(shapes), size))
        counts = zip(shapes, lengths.sum(1).tolist(), strict=True)
        indices = torch.cat([torch.randint(rows, (count,)) for (rows, _), count in counts])
        offsets = torch.nn.functional.pad(lengths.flatten().cumsum(0), (1, 0))
        gradient = torch.randn(size, 48)
        for each in (theirs, ours):
            each.set_learning_rate(rate)
            pooled = each(indices=indices, offsets=offsets, per_sample_weights=None)
            pooled.backward(gradient)
        assert "_Lookup" in pooled.grad_fn.name()
    for part in ("split_embedding_weights", "split_optimizer_states"):
        torch.testing.assert_close(
            getattr(ours, part)(), getattr(theirs, part)(), rtol=1e-5, atol=1e-5
        )

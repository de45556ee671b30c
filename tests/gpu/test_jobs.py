"""Training on CUDA with TorchRec, restoring and exporting. Without a GPU these fail."""

import pytest
import torch

from clickmill.data.sources.synthetic import write_criteo
from tests.pipeline import checkpoint_of, losses, messages, run_stages, weights

pytestmark = pytest.mark.gpu
EXACT = ("train.precision=fp32", "train.batch_size=129", "train.checkpoint_every=20")


@pytest.fixture(scope="module")
def cuda():
    """Settings for CUDA, on two GPUs where there are that many."""
    assert torch.cuda.is_available(), "these tests need a GPU that torch can use"
    ranks = min(torch.cuda.device_count(), 2)
    return ("launch.device=cuda", "train.tables=torchrec", f"launch.procs_per_node={ranks}")


@pytest.fixture(scope="module")
def on_cpu(cuda, tmp_path_factory, clicks):
    return run_stages(tmp_path_factory.mktemp("cpu"), clicks, *EXACT, "launch.device=cpu")


def same_auc(outputs, expected, tolerance):
    aucs = [each["export"].manifest["test"]["auc"] for each in (outputs, expected)]
    return abs(aucs[0] - aucs[1]) < tolerance


class Interrupt(Exception):
    pass


def stop_at_a_checkpoint(event):
    if event["kind"] == "checkpoint":
        raise Interrupt


@pytest.mark.parametrize("tables", ["[]", '["C1", "C3"]'], ids=["on-gpu", "in-host-memory"])
def test_cuda_trains_restores_and_exports_as_the_cpu_does(tmp_path, clicks, cuda, on_cpu, tables):
    settings = (*EXACT, *cuda, f"train.host_tables={tables}")
    with pytest.raises(Interrupt):
        run_stages(tmp_path, clicks, *settings, listener=stop_at_a_checkpoint)
    outputs = run_stages(tmp_path, clicks, *settings)
    trained = outputs["train"]
    assert "CUDA rank(s) over nccl" in messages(trained.path)[0]
    assert trained.manifest["resumed_from_step"] > 0
    assert losses(trained.path) == pytest.approx(losses(on_cpu["train"].path), abs=2e-3)
    assert same_auc(outputs, on_cpu, 2e-3)

    model = torch.jit.load(f"{outputs['export'].path}/model.pt")
    dense, ids = torch.rand(64, 13), torch.randint(-1, 2**32, (64, 26))
    expected = model(dense, ids)
    assert torch.allclose(model.to("cuda")(dense.cuda(), ids.cuda()).cpu(), expected, atol=1e-5)


def test_bf16_and_16_bit_collectives(tmp_path, clicks, cuda, on_cpu):
    """With one GPU nothing travels between ranks, so this then tests bf16 alone."""
    outputs = run_stages(tmp_path, clicks, *cuda, "train.batch_size=129", "train.collectives=fp16")
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert outputs["train"].manifest["precision"] == ("bf16" if native else "fp32")
    assert same_auc(outputs, on_cpu, 5e-3)


@pytest.mark.parametrize(
    "layout",
    [(), ("train.dense_sharding=fsdp",), ("train.dense_sharding=fsdp", "train.tensor_parallel=2")],
    ids=["replicated", "fsdp", "tensor"],
)
def test_compiled_and_sharded_dense_layers(tmp_path, clicks, cuda, on_cpu, layout):
    if layout and torch.cuda.device_count() < 2:
        pytest.skip("sharding the dense layers needs two GPUs")
    trained = run_stages(
        tmp_path, clicks, *EXACT, *cuda, *layout, "train.compile=always", until="train"
    )["train"]
    assert trained.manifest["compiled"]
    assert losses(trained.path) == pytest.approx(losses(on_cpu["train"].path), abs=2e-3)


@pytest.mark.parametrize("tables", ["[]", '["C1", "C3"]'], ids=["on-gpu", "in-host-memory"])
def test_cuda_rehearses_as_the_cpu_does(tmp_path, clicks, cuda, tables):
    settings = (*EXACT, "train.batch_size=4000", "train.rehearsals=3", "train.epochs=2")
    places = {"cpu": ["launch.device=cpu"], "cuda": [*cuda, f"train.host_tables={tables}"]}
    expected, found = (
        losses(run_stages(tmp_path / name, clicks, *settings, *own, until="train")["train"].path)
        for name, own in places.items()
    )
    assert found == pytest.approx(expected, abs=1e-4)


#: MLPerf's batch, width and kind of lookups. Frequent ids then have thousands of lookups in a
#: step, for which FBGEMM takes other kernels than for the small batches above.
REALISTIC = (
    *("train.batch_size=65536", "train.epochs=2", "train.checkpoint_every=4"),
    *("train.dense_lr=0.0003", "model.embedding_dim=128", "model.dropout=0"),
    "features.multi_hot_sizes=[3,2,1,2,6,1,1,1,1,7,3,8,1,6,9,5,1,1,1,12,100,27,10,3,1,1]",
    'train.sharding={C3="row_wise", C21="row_wise"}',
)


@pytest.fixture(scope="module")
def many_clicks(tmp_path_factory):
    path = tmp_path_factory.mktemp("many") / "day_0.tsv"
    write_criteo(path, 1_000_000)
    return path


def test_realistic_batches_train_and_export_as_on_the_cpu(tmp_path, many_clicks, cuda):
    """With what a long run gets by default: bf16 embeddings, a compiled encoder, CUDA graphs."""
    on_cpu = ("launch.device=cpu", "train.precision=fp32", "train.compile=never")
    expected = run_stages(tmp_path / "cpu", many_clicks, *REALISTIC, *on_cpu)
    found = run_stages(tmp_path / "cuda", many_clicks, *REALISTIC, *cuda, "train.compile=always")
    assert losses(found["train"].path) == pytest.approx(losses(expected["train"].path), abs=2e-2)
    assert same_auc(found, expected, 1e-2)


def test_deterministic_training_gives_the_same_bits_after_a_restart(tmp_path, many_clicks, cuda):
    settings = (*REALISTIC, *cuda, "train.deterministic=true")
    whole = run_stages(tmp_path / "whole", many_clicks, *settings, until="train")["train"]
    with pytest.raises(Interrupt):
        run_stages(tmp_path / "cut", many_clicks, *settings, listener=stop_at_a_checkpoint)
    resumed = run_stages(tmp_path / "cut", many_clicks, *settings, until="train")["train"]
    assert resumed.manifest["resumed_from_step"] > 0
    assert losses(resumed.path) == losses(whole.path)
    assert torch.equal(weights(checkpoint_of(resumed)), weights(checkpoint_of(whole)))

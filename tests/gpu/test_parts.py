"""The encoder, networks, metrics and exports on CUDA, beside the CPU. They need no TorchRec.

With ``-s`` they print rates. With ``TEST_DEVICE=cpu`` they check only their own logic.
"""

import copy
import os
import time

import pytest
import torch

from clickmill.config.train import TrainConfig
from clickmill.metrics.counts import metrics_of
from clickmill.modeling.export.model_files import capture
from clickmill.modeling.networks.network import Network, Objective
from clickmill.modeling.quantization.packing import PRECISIONS
from clickmill.modeling.training.ranks.world import World, set_cuda_arithmetic
from clickmill.modeling.training.sharded.dense_parallel import parallelize
from clickmill.modeling.training.validation import DeviceCounts
from tests import made_up

pytestmark = pytest.mark.gpu
DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cuda:0"))
CUDA = DEVICE.type == "cuda"
#: A rank's share of the mlperf recipe's batch on 8 GPUs, and about its share of the held-out rows.
ROWS, HELD_OUT_ROWS, REPEATS = (8192, 11_000_000, 50) if CUDA else (64, 50_000, 1)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    assert torch.cuda.is_available() or not CUDA, "these tests need a GPU that torch can use"
    # cuBLAS reads this once, and the test of determinism is not the first to call it.
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.compiler.reset()


def print_rate(name, work, rows=ROWS, repeats=REPEATS):
    wait = torch.get_device_module(DEVICE).synchronize
    for _ in range(min(repeats, 3)):
        work()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    wait()
    print(f"\n{name} on {DEVICE}: {rows * repeats / (time.perf_counter() - start):,.0f} rows/s")


def to_device(tensors):
    return [tensor.to(DEVICE) for tensor in tensors]


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("encoding", made_up.ENCODERS)
def test_the_encoder(encoding, compiled):
    encoder = made_up.encoder(encoding)
    rows = made_up.raw_rows(ROWS, len(encoder.in_list))
    expected, rows = encoder(*rows), to_device(rows)
    encoder.to(DEVICE)
    if compiled:
        encoder.compile(dynamic=False)
    torch.testing.assert_close(encoder(*rows), expected, check_device=False)
    print_rate(f"{encoding} encoder{', compiled' * compiled}", lambda: encoder(*rows))


class Training:
    """The dense part as the learner steps it, on embeddings that no table gave."""

    def __init__(self, recipe, device, bf16=False, compiled=False, tables=made_up.TABLES):
        torch.manual_seed(0)
        self.network = Network(recipe.model, made_up.DENSE, tables).to(device)
        objective = Objective(self.network, recipe, bf16)
        self._dense = parallelize(objective, recipe.train, World(0, 1, 1, 1, device), compiled)
        self._optimizer = torch.optim.SGD(self.network.parameters(), 0.05)
        dense = torch.randn(ROWS, 2 * made_up.DENSE)
        embeddings = 0.1 * torch.randn(ROWS, tables, recipe.model.embedding_dim)
        batch = (dense, embeddings, (dense[:, 0] > 0).float(), torch.full((ROWS,), 1 / ROWS))
        self._batch = [tensor.to(device) for tensor in batch]
        self._dtype = torch.bfloat16 if bf16 else torch.float32

    def step(self, number=0):
        """The loss, and the embeddings' gradient."""
        torch.compiler.cudagraph_mark_step_begin()
        torch.manual_seed(number)
        dense, embeddings, labels, weights = self._batch
        # Other rows in each step show whether a replayed graph reads its inputs anew.
        embeddings = embeddings.roll(number, 0).to(self._dtype).requires_grad_()
        loss, losses, _ = self._dense({"dense": dense, "embeddings": embeddings}, labels, weights)
        loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        gradient, embeddings.grad = embeddings.grad.to(torch.float32, copy=True), None
        return losses.sum(), gradient

    def run(self, steps=range(5)):
        losses, gradients = zip(*map(self.step, steps), strict=True)
        return torch.stack(losses).cpu(), torch.stack(gradients).cpu()


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("kind", made_up.KINDS)
def test_the_networks_and_loss(kind, bf16, compiled):
    recipe = made_up.recipe(kind, dropout=0)
    expected_losses, expected_gradients = Training(recipe, torch.device("cpu")).run()
    training = Training(recipe, DEVICE, bf16, compiled)
    losses, gradients = training.run()
    torch.testing.assert_close(losses, expected_losses, rtol=0, atol=2e-2 if bf16 else 1e-4)
    error = (gradients - expected_gradients).norm() / expected_gradients.norm()
    assert error < (0.3 if bf16 else 0.02)
    print_rate(f"{kind}{', bf16' * bf16}{', compiled' * compiled}", training.step)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_the_mlperf_network_steps_without_waiting_for_the_gpu(compiled):
    from torch._dynamo.utils import counters

    counters.clear()
    training = Training(made_up.mlperf(), DEVICE, True, compiled, made_up.SPARSE)
    losses, _ = training.run()
    assert losses[-1] < losses[0]
    assert not counters["inductor"]["cudagraph_skips"]
    if CUDA:
        torch.cuda.set_sync_debug_mode("error")
        try:
            training.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    print_rate(f"mlperf's network, bf16{', compiled' * compiled}", training.step)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("kind", made_up.KINDS)
def test_a_deterministic_run_gives_the_same_bits_after_a_restart(kind, compiled):
    recipe = made_up.recipe(kind)
    set_cuda_arithmetic(TrainConfig(deterministic=True))
    try:
        whole = Training(recipe, DEVICE, True, compiled)
        whole.run(range(3))
        saved, expected = copy.deepcopy(whole.network.state_dict()), whole.run(range(3, 6))
        torch.compiler.reset()
        resumed = Training(recipe, DEVICE, True, compiled)
        resumed.network.load_state_dict(saved)
        torch.testing.assert_close(resumed.run(range(3, 6)), expected, rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_metrics():
    torch.manual_seed(0)
    scores = torch.randn(HELD_OUT_ROWS).sub(1).sigmoid()
    labels = torch.bernoulli(scores)
    batches = torch.stack([labels, scores, torch.ones_like(scores)]).to(DEVICE).split(ROWS, dim=1)

    def measure():
        counts = DeviceCounts(DEVICE, negative_weight=2)
        for batch in batches:
            counts.add(*batch)
        return counts.total().metrics()

    assert measure() == pytest.approx(metrics_of(labels.numpy(), scores.numpy(), 2), rel=1e-9)
    print_rate("metrics", measure, HELD_OUT_ROWS, repeats=1)


@pytest.mark.parametrize("form", ["torchscript", "pt2"])
@pytest.mark.parametrize("dense", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("encoding", ["vocabulary", "lists"])
def test_the_exports(tmp_path, encoding, dense, form):
    from torch.export.passes import move_to_device_pass

    model = made_up.predictor("dcn", encoding, PRECISIONS, dense)
    rows = made_up.raw_rows(ROWS, model.id_columns)
    expected, rows = model(*rows), to_device(rows)
    if form == "torchscript":
        torch.jit.script(model).save(tmp_path / "model.pt")
        loaded = torch.jit.load(tmp_path / "model.pt", map_location=DEVICE)
    else:
        torch.export.save(capture(model), tmp_path / "model.pt2")
        loaded = move_to_device_pass(torch.export.load(tmp_path / "model.pt2"), DEVICE).module()
    # In bf16 and int8, a last bit of difference can round a layer's input to the next level.
    tolerance = 1e-5 if dense == "fp32" else 5e-3
    torch.testing.assert_close(loaded(*rows).cpu(), expected, rtol=0, atol=tolerance)
    print_rate(f"{form} export, {encoding}, {dense}", lambda: loaded(*rows))

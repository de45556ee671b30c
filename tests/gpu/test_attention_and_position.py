"""Attention and position biases on CUDA, beside the CPU. ``TEST_DEVICE=cpu`` checks their logic."""

import os

import pytest
import torch

from tests.modeling.training.test_attention import ATTENTION, ITEM, write_day
from tests.pipeline import checkpoint_of, losses, run_stages, weights

pytestmark = pytest.mark.gpu
DEVICE = torch.device(os.environ.get("TEST_DEVICE", "cuda")).type
SETTINGS = (*ATTENTION, "data.position=slot", "train.batch_size=256", "train.precision=fp32")


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    assert DEVICE == "cpu" or torch.cuda.is_available(), "these tests need a GPU that torch can use"
    return write_day(tmp_path_factory.mktemp("log"), 0, 10_000)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory, log):
    return run_stages(tmp_path_factory.mktemp("cpu"), log, *SETTINGS, "launch.device=cpu")


def trained(folder, log, *settings):
    settings = (*SETTINGS, f"launch.device={DEVICE}", *settings)
    return run_stages(folder, log, *settings, until="train")["train"]


@pytest.mark.parametrize("tables", ["local", "torchrec"])
@pytest.mark.parametrize(
    ("more", "tolerance"),
    [((), 2e-3), (("train.precision=bf16", "train.compile=always"), 3e-2)],
    ids=["fp32", "bf16 compiled"],
)
def test_training_equals_the_cpu_s(tmp_path, log, on_cpu, tables, more, tolerance):
    found = trained(tmp_path, log, f"train.tables={tables}", *more)
    assert losses(found.path) == pytest.approx(losses(on_cpu["train"].path), abs=tolerance)


def test_deterministic_training_gives_the_same_bits(tmp_path, log):
    settings = ("train.tables=local", "train.deterministic=true")
    first, second = (checkpoint_of(trained(tmp_path / name, log, *settings)) for name in "ab")
    assert torch.equal(weights(first), weights(second))


def test_the_export_scores_and_ranks_on_the_device(on_cpu):
    path = f"{on_cpu['export'].path}/model.pt"
    dense, ids = torch.rand(200, 1), torch.randint(-1, 2**32, (1, 12)).repeat(200, 1)
    ids[:, ITEM] = torch.randint(2**32, (200,))
    expected = torch.jit.load(path)(dense, ids)
    model, *rows = (each.to(DEVICE) for each in (torch.jit.load(path), dense, ids))
    for found in (model(*rows), model.rank(*rows, torch.tensor([ITEM], device=DEVICE))):
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=1e-5)

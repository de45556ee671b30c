"""``--device cuda`` for predict and evaluate."""

import pandas as pd
import pytest
import torch

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.serving.from_checkpoint import evaluate_files
from clickmill.serving.predict import predict_files
from tests.pipeline import checkpoint_of


@pytest.fixture
def commands(trained, clicks, tmp_path):
    def predict(device):
        out = tmp_path / f"{device}.csv"
        predict_files(trained["export"].path, [str(clicks)], str(out), Events(), device=device)
        return pd.read_csv(out)["probability"].to_numpy()

    def evaluate(device):
        folder = checkpoint_of(trained["train"]).folder
        return evaluate_files(folder, [str(clicks)], Events(), device=device)

    return predict, evaluate


def test_cuda_without_a_gpu_is_refused(commands, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for command in commands:
        with pytest.raises(UserError, match="--device cuda needs a GPU"):
            command("cuda")
    assert not [*tmp_path.iterdir()]


@pytest.mark.gpu
def test_cuda_scores_as_the_cpu_does(commands):
    for command in commands:
        torch.cuda.reset_peak_memory_stats()
        assert command("cuda") == pytest.approx(command("cpu"), abs=1e-4)
        assert torch.cuda.max_memory_allocated() > 0

"""The steps that docs/torchrec-export.md gives for a model of the reader's own."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

PAGE = (Path(__file__).parents[3] / "docs" / "torchrec-export.md").read_text(encoding="utf-8")
KEYS, ROWS, DIM = ["a", "b"], 50, 8


class Model(nn.Module):
    def __init__(self):
        from clickmill.modeling.training.sharded.rec import (
            EmbeddingBagCollection,
            EmbeddingBagConfig,
        )

        super().__init__()
        tables = [EmbeddingBagConfig(ROWS, DIM, name=key, feature_names=[key]) for key in KEYS]
        self.bags, self.last = EmbeddingBagCollection(tables), nn.Linear(len(KEYS) * DIM + 3, 1)

    def forward(self, dense, sparse):
        return self.last(torch.cat([dense, self.bags(sparse).values()], dim=1))


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
def test_a_sharded_model_becomes_a_scripted_file(tmp_path, monkeypatch, process_group):
    from clickmill.modeling.training.sharded.rec import DistributedModelParallel

    (tmp_path / "route.py").write_text(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[-1])
    monkeypatch.syspath_prepend(tmp_path)
    from route import Serving, save_scripted

    torch.manual_seed(0)
    given = torch.randn(20, 3), torch.randint(ROWS, (40,)), torch.ones(40, dtype=torch.int32)
    sharded = DistributedModelParallel(Model(), device=torch.device("cpu"))
    expected = Serving(sharded, KEYS)(*given)
    dcp.save(sharded.state_dict(), checkpoint_id=tmp_path / "checkpoint")

    model = Model()
    dcp.load(model.state_dict(), checkpoint_id=tmp_path / "checkpoint", no_dist=True)
    save_scripted(model, KEYS, tmp_path / "model.pt")
    scripted = torch.jit.load(tmp_path / "model.pt")
    assert "int_nbit_split_embedding" in str(scripted.inlined_graph)
    torch.testing.assert_close(scripted(*given), expected, rtol=0, atol=2e-3)

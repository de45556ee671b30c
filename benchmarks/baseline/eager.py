"""DLRM as one writes it in eager PyTorch: one table with sparse gradients, and torch's Adagrad."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from benchmarks.baseline.racing import Race, Rates, race_baseline


class _DLRM(nn.Module):
    def __init__(self, race: Race) -> None:
        super().__init__()
        dim, vectors = race.model.embedding_dim, len(race.table_rows) + 1
        self.table = nn.Embedding(sum(race.table_rows), dim, sparse=True)
        nn.init.normal_(self.table.weight, std=0.01)
        self.starts = nn.Buffer(torch.tensor([0, *itertools.accumulate(race.table_rows)][:-1]))
        first, second = torch.triu_indices(vectors, vectors, offset=1)
        self.pairs = nn.Buffer(first * vectors + second)
        self.bottom = _layers([13, *race.model.bottom_layers, dim])
        self.top = _layers([dim + len(self.pairs), *race.model.top_layers, 1])[:-1]

    def forward(self, dense: Tensor, indices: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        embeddings = self.table(indices + self.starts).to(bottom.dtype)
        vectors = torch.cat([bottom.unsqueeze(1), embeddings], dim=1)
        products = (vectors @ vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([bottom, products], dim=1)).squeeze(1)


def _layers(widths: Sequence[int]) -> nn.Sequential:
    pairs = ((nn.Linear(*sizes), nn.ReLU(inplace=True)) for sizes in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain(*pairs))


def measure(race: Race) -> Rates:
    with torch.device(race.device):
        model = _DLRM(race)
    dense_weights = [*model.bottom.parameters(), *model.top.parameters()]
    optimizers = [
        torch.optim.Adagrad(model.table.parameters(), 0.005),
        torch.optim.Adam(dense_weights, fused=True),
    ]

    def train(batches: Iterator[tuple[Tensor, ...]]) -> None:
        dense, indices, labels = (t.to(race.device, non_blocking=True) for t in next(batches))
        with torch.autocast(race.device, torch.bfloat16, race.bf16):
            logits = model(dense, indices)
        nn.functional.binary_cross_entropy_with_logits(logits.float(), labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return race_baseline(race, lambda *tensors: tensors, train)

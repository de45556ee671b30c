"""TorchRec's DLRM-DCN as ``torchrec_dlrm`` trains it: log(x + 3), Adagrad, one pass in order."""

# ruff: noqa: E402
from clickmill import fbgemm

fbgemm.prepare()

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM_DCN

from benchmarks.rivals.rows import CATEGORIES, NUMBERS, Log

GRID = {"rate": [0.005, 0.015, 0.05]}
_BATCH, _DIM, _MIN_COUNT = 256, 16, 10


def fit(log: Log, rate: float) -> np.ndarray:
    torch.manual_seed(0)
    ids, labels = torch.from_numpy(log.ids(_MIN_COUNT)), torch.tensor(log.labels)
    dense = torch.from_numpy(np.log(np.maximum(np.nan_to_num(log.numbers) + 3, 1)))
    keys = [f"t{number}" for number in range(CATEGORIES)]
    tables = [
        EmbeddingBagConfig(int(last) + 1, _DIM, name=key, feature_names=[key])
        for key, last in zip(keys, ids.amax(dim=0), strict=True)
    ]
    model = DLRM_DCN(EmbeddingBagCollection(tables), NUMBERS, [64, _DIM], [256, 128, 1], 2, 64)

    def logits(rows: torch.Tensor | slice) -> torch.Tensor:
        values = ids[rows].T.flatten()
        sparse = KeyedJaggedTensor(keys, values, lengths=torch.ones_like(values))
        return model(dense[rows], sparse).squeeze(1)

    optimizer = torch.optim.Adagrad(model.parameters(), rate, fused=True)
    for rows in torch.arange(log.train.stop).split(_BATCH):
        torch.nn.functional.binary_cross_entropy_with_logits(logits(rows), labels[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return logits(log.held_out).numpy()

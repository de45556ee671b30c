"""TorchRec's DLRM on its in-memory Criteo reader: one rank, Adagrad, fp32, eager."""

# ruff: noqa: E402
from clickmill import fbgemm

fbgemm.prepare()

import contextlib
import functools
import itertools
import math
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from sklearn.metrics import roc_auc_score
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.utils.data import DataLoader
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets import criteo
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.model_parallel import get_default_sharders
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.models.dlrm import DLRM, DLRM_DCN, DLRMTrain
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from benchmarks.baseline.racing import Race, Rates, race_baseline
from benchmarks.workload import BATCH_SIZE, DAYS, WARM_UP_STEPS, Architecture, Training
from clickmill.core.resources import cores

_LEARNING_RATE = 0.005
_IDS = "sparse_contig_freq"


def train(folder: Path, sizes: Architecture, steps: int | None) -> Training:
    """That many steps, or one pass."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    largest = [np.load(file).max(axis=0) for file in _files(folder, range(DAYS), _IDS)]
    table_rows = (np.max(largest, axis=0) + 1).tolist()
    model, pipeline = _start(sizes, table_rows, device)

    # Loading the rows into memory is left out of the time, and they are not shuffled.
    batches = itertools.islice(_reader(folder, "train", range(DAYS - 1), device), steps)
    rows, started = 0, _now(device)
    for _ in range(WARM_UP_STEPS):
        pipeline.progress(batches)
    warm = _now(device)
    with contextlib.suppress(StopIteration):
        while True:
            _, _, labels = pipeline.progress(batches)
            rows += len(labels)
    ended = _now(device)

    model.eval()
    auc = _auc(pipeline, _reader(folder, "val", [DAYS - 1], device)) if steps is None else math.nan
    dist.destroy_process_group()
    return Training(
        rows / (ended - warm), device.type, "fp32", sum(table_rows), auc, ended - started
    )


def measure(race: Race) -> Rates:
    """For the GPU benchmark, in mixed precision."""
    _, pipeline = _start(race.model, race.table_rows, torch.device(race.device))

    def as_batch(dense: torch.Tensor, indices: torch.Tensor, labels: torch.Tensor) -> Batch:
        size, names = len(indices), criteo.DEFAULT_CAT_NAMES
        lengths = indices.new_ones(indices.numel(), dtype=torch.int32)
        bags = KeyedJaggedTensor(
            names, indices.T.flatten(), None, lengths, length_per_key=[size] * len(names)
        )
        batch = Batch(dense, bags, labels)
        return batch.pin_memory() if indices.is_pinned() else batch

    def train(batches: Iterator[Batch]) -> None:
        with torch.autocast(race.device, torch.bfloat16, race.bf16):
            pipeline.progress(batches)

    return race_baseline(race, as_batch, train)


def _start(
    sizes: Architecture, table_rows: list[int], device: torch.device
) -> tuple[DistributedModelParallel, TrainPipelineSparseDist]:
    torch.manual_seed(0)
    torch.set_num_threads(cores())
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    model = _model(sizes, table_rows, device)
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())),
        lambda parameters: torch.optim.Adagrad(parameters, lr=_LEARNING_RATE),
    )
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    return model, TrainPipelineSparseDist(model, optimizer, device)


def _now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _model(
    sizes: Architecture, table_rows: list[int], device: torch.device
) -> DistributedModelParallel:
    tables = [
        EmbeddingBagConfig(rows, sizes.embedding_dim, name=f"t_{name}", feature_names=[name])
        for name, rows in zip(criteo.DEFAULT_CAT_NAMES, table_rows, strict=True)
    ]
    cross = {"dcn_num_layers": sizes.cross_layers, "dcn_low_rank_dim": sizes.cross_rank}
    kind = functools.partial(DLRM_DCN, **cross) if sizes.kind == "dcn" else DLRM
    network = kind(
        EmbeddingBagCollection(tables, device=torch.device("meta")),
        dense_in_features=criteo.INT_FEATURE_COUNT,
        dense_arch_layer_sizes=[*sizes.bottom_layers, sizes.embedding_dim],
        over_arch_layer_sizes=[*sizes.top_layers, 1],
        dense_device=device,
    )
    _apply_optimizer_in_backward(
        torch.optim.Adagrad, network.sparse_arch.parameters(), {"lr": _LEARNING_RATE}
    )
    model = DLRMTrain(network)
    topology = Topology(world_size=1, local_world_size=1, compute_device=device.type)
    planner = EmbeddingShardingPlanner(topology, batch_size=BATCH_SIZE)
    plan = planner.collective_plan(model, get_default_sharders(), dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan)


def _files(folder: Path, days: Iterable[int], kind: str) -> list[str]:
    return [str(folder / f"day_{day}_{kind}.npy") for day in days]


def _reader(folder: Path, split: str, days: Iterable[int], device: torch.device) -> DataLoader:
    files = [_files(folder, days, kind) for kind in ("dense", _IDS, "labels")]
    rows = criteo.InMemoryBinaryCriteoIterDataPipe(
        split, *files, batch_size=BATCH_SIZE, rank=0, world_size=1
    )
    pinned = device.type == "cuda"
    return DataLoader(rows, batch_size=None, pin_memory=pinned, collate_fn=lambda batch: batch)


@torch.no_grad()
def _auc(pipeline: TrainPipelineSparseDist, reader: DataLoader) -> float:
    batches, results = iter(reader), []
    with contextlib.suppress(StopIteration):
        while True:
            results.append(pipeline.progress(batches)[1:])
    logits, labels = (torch.cat(column).cpu() for column in zip(*results, strict=True))
    return float(roc_auc_score(labels, logits))

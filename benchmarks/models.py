"""Each built-in model's accuracy and speed on a file of click logs, as a Markdown table."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from tabulate import tabulate

from benchmarks.stages import run_stages
from clickmill.data.shards.row_sets import RowSet
from clickmill.modeling.networks import MODELS
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Manifests

_BATCH, _CALLS = 1024, 20
_COLUMNS = ("Model", "Dense weights", "Test AUC", "Log loss", "Training rows/s", "Scoring rows/s")


def measure(store: str, data: Path, kind: str) -> list[str]:
    outputs = run_stages(store, load_recipe(None, [str(data)], [f"model.kind={kind}"]), "export")
    trained, test = Manifests.of(outputs).train, Manifests.of(outputs).export.test
    assert test is not None
    model = torch.jit.load(f"{outputs['export'].path}/model.pt")
    held_out = RowSet.open(outputs["preprocess"].path, outputs["features"].path, "test")
    rows = next(held_out.batches(_BATCH))
    dense, ids, seconds = torch.tensor(rows.dense), torch.tensor(rows.ids), []
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.no_grad():
        for _ in range(_CALLS):
            started = time.thread_time()
            model(dense, ids)
            seconds.append(time.thread_time() - started)
    torch.set_num_threads(threads)
    rates = trained.rows_trained / trained.train_seconds, len(rows) / min(seconds)
    return [
        f"`{kind}`",
        f"{sum(weight.numel() for weight in model.network.parameters()):,}",
        f"{test['auc']:.4f}",
        f"{test['logloss']:.4f}",
        *(f"{round(rate, -2):,.0f}" for rate in rates),
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    parser.add_argument("data", type=Path, help="a Criteo TSV file in time order")
    data = parser.parse_args().data
    with tempfile.TemporaryDirectory() as store:
        lines = [measure(store, data, kind) for kind in MODELS if kind != "custom"]
    print(tabulate(lines, _COLUMNS, "pipe", disable_numparse=True))

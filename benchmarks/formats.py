"""Our exports against TorchRec's scripted int8 model: ``python -m benchmarks.formats``.

Both sides hold the same trained model and encoder, take raw values, and use one thread.
"""

import argparse
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Mapping, Sequence
from itertools import cycle

import torch

from benchmarks.comparison import Comparison, report
from benchmarks.stages import run_stages
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.sources.synthetic import write_criteo
from clickmill.modeling.evaluation.measuring import Score, scores_of
from clickmill.modeling.export import onnx
from clickmill.modeling.export.model_files import TORCHSCRIPT
from clickmill.modeling.export.torchrec import TORCHREC
from clickmill.operations.recipes import load_recipe
from clickmill.schema.rows import Rows
from clickmill.storage.store import Manifests, Output

_ROWS, _HELD_OUT, _FEWEST_IDS = 480_000, 0.04, 1_000_000
_TARGETS = {1: 1.5, 64: 2, 1024: 2}
_ROUNDS, _ROUND_SECONDS = 9, 0.08
# The sizes that torchrec_dlrm gives for the Kaggle data.
_MODEL = (
    "model.kind=dlrm",
    "model.embedding_dim=16",
    "model.bottom_layers=[512, 256, 64]",
    "model.top_layers=[512, 256]",
    "features.number_buckets=0",
)
_TRAINING = (
    "features.min_count=1",
    f"data.val_fraction={_HELD_OUT}",
    f"data.test_fraction={_HELD_OUT}",
    "train.epochs=1",
    "train.batch_size=2048",
    "launch.device=cpu",
)
_BASELINE = ('export.formats=["torchrec"]',)
_OURS = ('export.formats=["onnx"]', "quantize.dense_precision=int8")
#: int8 tables are smaller, and fp16 ones quicker to read.
_TABLES = ("int8", "fp16")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], help="a recipe's KEY=VALUE")
    parser.add_argument("--keep", help="a folder that keeps the trained model for the next time")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*torch.jit.*")  # its deprecation notice
    with tempfile.TemporaryDirectory() as scratch:
        folder, settings = options.keep or scratch, (*_MODEL, *_TRAINING, *options.set)
        write_criteo(f"{folder}/log", _ROWS)
        baseline = _run(folder, (*settings, *_BASELINE))
        test = RowSet.open(baseline["preprocess"].path, baseline["features"].path, "test")
        rows, exports = Rows.concatenate([*test.batches(_ROWS)]), {}
        for precision in _TABLES:
            ours = _run(folder, (*settings, *_OURS, f"quantize.precision={precision}"))
            gate, path = Manifests.of(ours).quantize, ours["export"].path
            print(f"{gate.summary} pass the gate, losing {gate.auc_loss:.1e} of AUC")
            exports[f"ONNX {precision}"] = onnx.load(f"{path}/{onnx.ONNX.file}", threads=1)
            exports[f"TorchScript {precision}"] = TORCHSCRIPT.load(f"{path}/{TORCHSCRIPT.file}")
        ids = sum(Manifests.of(baseline).features.tables.values())
        their_file = f"{baseline['export'].path}/{TORCHREC.file}"
        theirs = {"plain": TORCHREC.load(their_file), "optimized": _optimized(their_file)}
    torch.set_num_threads(1)
    print(f"The vocabulary has {ids:,} ids.")
    if ids < _FEWEST_IDS:
        sys.exit(f"The vocabulary must hold {_FEWEST_IDS:,} ids.")

    comparisons = []
    for batch, target in _TARGETS.items():
        rates = _race(theirs | exports, rows, batch)
        middles = {name: statistics.median(each) for name, each in rates.items()}
        times = (f"{name} {1e6 * batch / rate:,.0f}" for name, rate in middles.items())
        print(f"batch {batch}, µs a call: TorchRec {', '.join(times)}")
        # TorchRec gets whichever of TorchScript's two executors suits it better.
        rival, fastest = (max(side, key=middles.__getitem__) for side in (theirs, exports))
        name = f"Batch {batch}, {fastest}"
        comparisons.append(Comparison(name, rates[rival], rates[fastest], target))
    return report(comparisons)


def _run(folder: str, settings: Sequence[str]) -> dict[str, Output]:
    return run_stages(f"{folder}/store", load_recipe(None, [f"{folder}/log"], settings), "export")


def _optimized(path: str) -> Score:
    return scores_of(torch.jit.load(path))


def _race(models: Mapping[str, Score], rows: Rows, batch: int) -> dict[str, list[float]]:
    """Rows per CPU-second in each round. Every call gets other rows than the last one."""
    batches = [rows[start : start + batch] for start in range(0, len(rows) - batch + 1, batch)]
    feeds = {name: cycle(batches) for name in models}
    rates: dict[str, list[float]] = {name: [] for name in models}
    for _ in range(1 + _ROUNDS):
        for name, score in models.items():
            started, calls = time.thread_time(), 0
            while (seconds := time.thread_time() - started) < _ROUND_SECONDS:
                for _ in range(max(32 // batch, 3)):
                    given = next(feeds[name])
                    score(given.dense, given.ids)
                    calls += 1
            rates[name].append(calls * batch / seconds)
    return {name: each[1:] for name, each in rates.items()}  # The first round warms up.


if __name__ == "__main__":
    sys.exit(main())

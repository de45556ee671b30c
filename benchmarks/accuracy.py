"""The default recipe's test AUC on a Criteo file, beside three tuned rivals."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from scipy.stats import rankdata

from benchmarks.comparison import Figure, report
from benchmarks.processes import in_new_process
from benchmarks.rivals.rows import Log
from benchmarks.stages import run_stages
from clickmill.operations.recipes import load_recipe

SEEDS = 5
TARGET = 0.003
_RIVALS = {"Logistic regression": "linear", "LightGBM": "trees", "torchrec_dlrm": "torchrec_dlrm"}


def compare(data: Path, seeds: int = SEEDS) -> Figure:
    """Print every model's AUC, and return the lead over the rival with the best test AUC."""
    with tempfile.TemporaryDirectory() as store:
        recipe = load_recipe(None, [str(data)])
        rows = run_stages(store, recipe, "features")["features"].manifest["rows"]
        log = Log.read(data, rows["train"], rows["val"])
        ours = [_default_scores(store, data, seed, log) for seed in range(seeds)]
    labels = log.labels[log.test]

    def describe(name: str, runs: Sequence[np.ndarray], settings: object) -> list[np.ndarray]:
        tests = [log.split(scores)[1] for scores in runs]
        val = np.mean([log.val_auc(scores) for scores in runs])
        aucs = [_placements(labels, scores)[0].mean() for scores in tests]
        spread = f" ({min(aucs):.4f} to {max(aucs):.4f})" if len(runs) > 1 else ""
        print(f"{name}: validation {val:.4f}, test {np.mean(aucs):.4f}{spread}; {settings}")
        return tests

    tests, leads = describe("clickmill", ours, f"{seeds} seeds"), []
    for name, module in _RIVALS.items():
        settings, scores = in_new_process("benchmarks.rivals.rows:tune", module, log)
        lead, margin = paired_lead(labels, tests, describe(name, [scores], settings)[0])
        print(f"  clickmill leads by {lead:+.4f} ± {margin:.4f} (95%)", flush=True)
        leads.append(lead)
    return Figure("Test AUC over the best rival", [min(leads)], "+.4f", least=TARGET)


def paired_lead(
    labels: np.ndarray, ours: Sequence[np.ndarray], theirs: np.ndarray
) -> tuple[float, float]:
    """The mean AUC of our runs less theirs, and half of DeLong's 95% interval over the rows."""
    runs = zip(*(_placements(labels, scores) for scores in ours), strict=True)
    clicks, others = (
        np.mean(mine, axis=0) - other
        for mine, other in zip(runs, _placements(labels, theirs), strict=True)
    )
    variance = clicks.var(ddof=1) / len(clicks) + others.var(ddof=1) / len(others)
    return float(clicks.mean()), 1.96 * float(variance) ** 0.5


def _placements(labels: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each click and each other row, the share of the other class that it is in order with."""
    ranks, click = rankdata(scores), labels == 1
    below = [ranks[kind] - rankdata(scores[kind]) for kind in (click, ~click)]
    return below[0] / len(below[1]), 1 - below[1] / len(below[0])


def _default_scores(store: str, data: Path, seed: int, log: Log) -> np.ndarray:
    from clickmill.data.shards.row_sets import RowSet
    from clickmill.modeling.checkpoints.tensors import Checkpoint
    from clickmill.modeling.evaluation.measuring import scores_of
    from clickmill.modeling.evaluation.trained import load_model
    from clickmill.schema.rows import Rows

    outputs = run_stages(store, load_recipe(None, [str(data)], [f"seed={seed}"]), "train")
    folders, trained = (outputs["preprocess"].path, outputs["features"].path), outputs["train"]
    splits = (RowSet.open(*folders, name) for name in ("val", "test"))
    batches = [batch for split in splits for batch in split.batches(4096)]
    assert np.array_equal(Rows.concatenate(batches).labels, log.labels[log.held_out])
    model = load_model(Checkpoint.open(f"{trained.path}/{trained.manifest['checkpoint']}"))
    return np.concatenate([scores_of(model)(batch.dense, batch.ids) for batch in batches])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("data", type=Path, help="a Criteo TSV file in time order")
    parser.add_argument("--seeds", type=int, default=SEEDS, help="default: %(default)s")
    options = parser.parse_args()
    raise SystemExit(report([compare(options.data, options.seeds)]))

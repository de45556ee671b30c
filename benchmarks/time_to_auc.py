"""From raw text to a rival's best validation AUC: Vowpal Wabbit with pairs, and LightGBM."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from benchmarks.comparison import Comparison
from benchmarks.processes import in_new_process, timed_clickmill, timed_command
from benchmarks.rivals.rows import NUMBERS, Log
from clickmill.data.sources.synthetic import write_criteo

_ROWS, _TRAIN, _VAL = 2_000_000, 1_600_000, 200_000
_RIVALS = {"Vowpal Wabbit": "_wabbit", "LightGBM": "_trees"}


def compare(rounds: int) -> list[Comparison]:
    """Our side is a whole command, with its servers, up to the end of its train stage."""
    lines = []
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        write_criteo(logs := Path(root, "logs.tsv"), _ROWS)
        for name, function in _RIVALS.items():
            theirs, ours = [], []
            for _ in range(rounds):
                seconds, auc = in_new_process(f"{__name__}:{function}", logs)
                took, reached = _ours(logs, auc)
                print(
                    f"{name}: {seconds:.0f} s to {auc:.4f}; we: {took:.0f} s to {reached:.4f}",
                    flush=True,
                )
                theirs.append(_ROWS / seconds)
                ours.append(_ROWS / took * (reached >= auc))
            lines.append(Comparison(f"Raw text to the AUC of {name}", theirs, ours, 2))
    return lines


def _ours(logs: Path, auc: float) -> tuple[float, float]:
    # A run that stops so early does not repay compiling.
    chosen = (f"target_auc={auc}", "validate_every=200", "compile=never")
    settings = [f"--set=train.{each}" for each in chosen]
    with tempfile.TemporaryDirectory(dir=logs.parent) as work:
        words = ("--data", logs, "--until=train", "--workdir", work, "--json", *settings)
        took, printed = timed_clickmill("run", *words)
        manifest = Path(json.loads(printed)["stages"]["train"]["path"], "manifest.json")
        return took, json.loads(manifest.read_text())["val"]["auc"]


def _trees(logs: Path) -> tuple[float, float]:
    from benchmarks.rivals import trees

    started = time.perf_counter()
    log = Log.read(logs, _TRAIN, _VAL)
    auc = log.val_auc(trees.fit(log, one_hot=False, leaves=32))
    return time.perf_counter() - started, auc


def _wabbit(logs: Path) -> tuple[float, float]:
    """One pass. Counts become the ids of their logarithms' buckets, and all ids are paired."""
    started = time.perf_counter()
    rows = pl.read_csv(
        logs, separator="\t", has_header=False, infer_schema=False, n_rows=_TRAIN + _VAL
    )
    label, *names = rows.columns
    words = [
        pl.lit(f"{n}_") + (pl.col(name).cast(pl.Float32).abs().log1p() * 2).floor().cast(pl.String)
        if n < NUMBERS
        else pl.lit(f"{n}_") + pl.col(name)
        for n, name in enumerate(names)
    ]
    head = pl.col(label).replace("0", "-1") + " |n"
    line = pl.concat_str(
        [head, *words[:NUMBERS], pl.lit("|c"), *words[NUMBERS:]], separator=" ", ignore_nulls=True
    )
    text = rows.select(line)
    train, val, model, scores = (str(logs.with_suffix(f".{n}")) for n in range(4))
    for part, file in ((text[:_TRAIN], train), (text[_TRAIN:], val)):
        part.write_csv(file, include_header=False, quote_style="never")
    wabbit = [sys.executable, "-m", "vowpalwabbit", "--quiet"]
    settings = ["--loss_function=logistic", "-b", "24", "-l", "0.1", "-q", "cc"]
    timed_command([*wabbit, *settings, "-d", train, "-f", model])
    timed_command([*wabbit, "-t", "-i", model, "-d", val, "-p", scores])
    auc = roc_auc_score(rows[label][_TRAIN:] == "1", np.loadtxt(scores))
    return time.perf_counter() - started, float(auc)

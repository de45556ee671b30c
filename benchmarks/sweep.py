"""A sweep from a bad learning rate, beside the default recipe and beside separate runs."""

import json
import tempfile
from pathlib import Path

from benchmarks.comparison import Comparison, Figure
from benchmarks.processes import timed_clickmill

_TRIALS, _TIMED_RUNS = 12, 2


def compare(real: Path) -> list[Comparison | Figure]:
    """Separate runs share a work folder, and so the parsed rows. Two stand for all twelve."""
    data = ("--data", real.resolve(), "--json")
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        apart = (*data, "--workdir", Path(root, "apart"))
        runs = [timed_clickmill("run", *apart, f"--set=seed={seed}") for seed in range(_TIMED_RUNS)]
        words = (*data, "--workdir", Path(root, "sweep"), "--set=train.table_lr=0.001")
        took, printed = timed_clickmill("sweep", *words, f"--trials={_TRIALS}")
    found, default = json.loads(printed), json.loads(runs[0][1])["val"]["auc"]
    for trial in found["trials"]:
        print(trial["settings"], trial["val"]["auc"] if trial["val"] else trial["state"])
    separate = _TRIALS * min(seconds for seconds, _ in runs)
    print(f"The sweep took {took:.0f} s, and separate runs would take {separate:.0f} s.")
    gap = found["best"]["val"]["auc"] - default
    return [
        Figure("A sweep's best AUC, less the default's", [gap], "+.4f", least=-0.002),
        Figure("Its time, as a share of separate runs'", [took / separate], ".0%", most=0.6),
    ]

"""From raw logs to a model: preprocessing, training and the whole run, beside the baseline."""

import pkgutil
import tempfile
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from benchmarks import product
from benchmarks.comparison import Comparison, Figure
from benchmarks.processes import in_new_process
from benchmarks.workload import DAYS, DCN, DEFAULT, DLRM, Architecture, Training, Workload
from clickmill.core.resources import cores

_PREPROCESS = {
    "baseline": "benchmarks.baseline.preprocess:preprocess",
    "clickmill": "benchmarks.product:preprocess",
}
_BASELINE, _OURS = "benchmarks.baseline.train:train", "benchmarks.product:train"
#: Both rates are steady long before these. Ours takes in two whole fillings of the reader.
_BASELINE_STEPS, _OUR_STEPS = 160, 512
#: With the targets for a CPU that has BF16 instructions.
_TRAINING_LINES = (("DLRM, dim 64", DLRM.kind, 3), ("DCNv2, dim 16", DCN.kind, 2.5))

Figures = dict[str, list[float]]


def compare(rounds: int, rows: int) -> list[Comparison | Figure]:
    figures: Figures = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="clickmill-bench-") as root:
        workload = Workload(Path(root, "logs"), rows)
        workload.generate()
        for _ in range(rounds):
            with tempfile.TemporaryDirectory(dir=root) as folder:
                ours = _round(workload, Path(folder), figures)
    bf16 = ours.precision == "bf16" and ours.device == "cpu"

    def line(name: str, what: str, target: float) -> Comparison:
        return Comparison(name, figures[f"baseline {what}"], figures[f"clickmill {what}"], target)

    lines: list[Comparison | Figure] = [
        line("Raw files to shards and vocabulary", "preprocessing", 40),
        *(
            Comparison(
                f"Training {name}, {precision}",
                figures[f"baseline {kind}"],
                figures[f"clickmill {kind} {precision}"],
                target if bf16 and precision == "bf16" else 1.2,
            )
            for precision in dict.fromkeys((ours.precision, "fp32"))
            for name, kind, target in _TRAINING_LINES
        ),
        Figure("Share of training spent waiting for data", figures["waiting"], ".1%", most=0.03),
        Figure("The reader alone, for each core", figures["reader"], ",.0f", least=2e6),
        line("clickmill run, from raw logs to a registered model", "run", 5),
        Figure("Its validation AUC, less the baseline's", figures["auc"], "+.4f", least=0),
    ]
    if cores() > 1:
        name = "Two ranks on two cores against one on one"
        lines.append(Comparison(name, figures["1 rank"], figures["2 rank"], 1.5))
    return lines


def _round(workload: Workload, folder: Path, figures: Figures) -> Training:
    seconds = {}
    for side in _PREPROCESS:
        seconds[side] = in_new_process(f"{__name__}:_preprocess", side, workload, folder / side)
        figures[f"{side} preprocessing"].append(workload.rows / seconds[side])
        print(f"{side:>9} preprocessed in {seconds[side]:.2f} s", flush=True)
    prepared = (workload, folder / "clickmill")

    for model in (DLRM, DCN):
        baseline = in_new_process(_BASELINE, folder / "baseline", model, _BASELINE_STEPS)
        ours = in_new_process(_OURS, *prepared, model, _OUR_STEPS, {})
        assert baseline.device == ours.device
        figures[f"baseline {model.kind}"].append(baseline.rate)
        _describe("baseline", model, baseline)
        results = [ours]
        if ours.precision != "fp32":
            results.append(in_new_process(_OURS, *prepared, model, _OUR_STEPS, {}, "fp32"))
        for result in results:
            figures[f"clickmill {model.kind} {result.precision}"].append(result.rate)
            _describe("clickmill", model, result)

    # The baseline's side of the whole run is one pass with a network of our default sizes.
    baseline = in_new_process(_BASELINE, folder / "baseline", DEFAULT, None)
    whole = product.whole_run(workload, folder / "whole")
    figures["baseline run"].append(workload.rows / (seconds["baseline"] + baseline.seconds))
    figures["clickmill run"].append(workload.rows / whole.seconds)
    figures["auc"].append(whole.val_auc - baseline.val_auc)
    figures["waiting"].append(whole.data_wait_share)
    stages = ", ".join(f"{name} {spent:.1f}" for name, spent in whole.stage_seconds.items())
    print(
        f"clickmill run took {whole.seconds:.1f} s ({stages}) to AUC {whole.val_auc:.4f}; the "
        f"baseline trained for {baseline.seconds:.1f} s to {baseline.val_auc:.4f}. "
        f"Our training waited for data {whole.data_wait_share:.1%} of the time.",
        flush=True,
    )

    figures["reader"].append(in_new_process("benchmarks.product:read", *prepared, cores=1))
    print(f"clickmill read {figures['reader'][-1]:,.0f} rows a CPU-second", flush=True)
    for ranks in (1, 2)[: cores()]:
        launch = {"device": "cpu", "procs_per_node": ranks}
        result = in_new_process(_OURS, *prepared, DCN, _OUR_STEPS, launch, cores=ranks)
        figures[f"{ranks} rank"].append(result.rate)
        print(f"clickmill trained on {ranks} rank(s) at {result.rate:,.0f} rows/s", flush=True)
    return ours


def _preprocess(side: str, workload: Workload, folder: Path) -> float:
    # A first pass over a few other rows takes imports and other one-off costs out of the time.
    small = replace(workload, logs=folder.with_suffix(".logs"), rows=100 * DAYS)
    small.generate()
    preprocess = pkgutil.resolve_name(_PREPROCESS[side])
    preprocess(small, folder.with_suffix(".warm"))
    started = time.perf_counter()
    preprocess(workload, folder)
    return time.perf_counter() - started


def _describe(side: str, model: Architecture, result: Training) -> None:
    text = f"{side:>9} trained {model.kind} at {result.rate:,.0f} rows/s ({result.device}, "
    text += f"{result.precision}, {result.table_rows:,} table rows)"
    if side == "clickmill":
        limit = in_new_process("benchmarks.limits:most_rows_per_second", model, result)
        text += f", {result.rate / limit:.0%} of what matrix products alone would allow"
    print(text, flush=True)

"""Peak memory of exporting one large table: ``python -m benchmarks.export_memory``."""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.untrained import write_untrained
from clickmill.core.events import Events
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import LabelledRows
from clickmill.modeling.export.parity import synthetic_rows
from clickmill.modeling.export.stage import export_checkpoint
from clickmill.modeling.quantization.stage import quantize_checkpoint
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO

_DIM, _GATE_ROWS, _ALLOWANCE_BYTES = 128, 20_000, 1.5e9
_CASES = ("int8:torchscript", "auto:torchscript", "int8:pt2", "int8:onnx", "int8:torchrec")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4, help="size of the table in fp32")
    parser.add_argument("cases", nargs="*", default=_CASES, metavar="PRECISION:FORMAT")
    options, met = parser.parse_args(), []
    sizes = dict.fromkeys(CRITEO.sparse, 100) | {"C3": int(options.gigabytes * 1e9 / 4 / _DIM)}
    encoder = {
        "hash_moduli": np.array([*sizes.values()]) - 1,
        "list_slots": np.empty(0, np.int64),
        "mean": np.zeros(len(CRITEO.dense), np.float32),
        "scale": np.ones(len(CRITEO.dense), np.float32),
    }
    with tempfile.TemporaryDirectory() as folder:
        recipe = load_recipe(settings=["model.kind=dlrm", f"model.embedding_dim={_DIM}"])
        write_untrained(folder, recipe, CRITEO, encoder, sizes)
        for case in options.cases:
            started = time.perf_counter()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                summary, size, peak = pool.submit(_measure, folder, *case.split(":")).result()
            # torch.export.save makes two copies of each tensor, beside the mapped one.
            limit = (3 if case.endswith(":pt2") else 2) * size + _ALLOWANCE_BYTES
            met.append(peak <= limit)
            print(
                f"{case} ({summary}): model {size / 1e9:.2f} GB, peak {peak / 1e9:.2f} GB, limit "
                f"{limit / 1e9:.2f} GB, {time.perf_counter() - started:.0f} s",
                flush=True,
            )
    print("All targets are met." if all(met) else "A target is MISSED.")
    return 0 if all(met) else 1


def _measure(folder: str, precision: str, form: str) -> tuple[str, int, int]:
    """The peak counts mapped files too. Ids are uniform, which touches the most of them."""
    checkpoint = Checkpoint.open(folder)
    # Random weights have no accuracy to keep, but the gate still does its work.
    settings = [f"quantize.precision={precision}", "quantize.max_auc_loss=1"]
    recipe = load_recipe(settings=[*settings, f'export.formats=["{form}"]'])
    labels = (np.arange(_GATE_ROWS) % 2).astype(np.int8)
    rows = replace(synthetic_rows(checkpoint, _GATE_ROWS), labels=labels)
    val = LabelledRows(lambda: [rows])
    with tempfile.TemporaryDirectory() as work:
        plan = quantize_checkpoint(checkpoint, recipe.quantize, work, val, Events())
        export = export_checkpoint(checkpoint, work, recipe, f"{work}/export", val, Events(), val)
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return plan.summary, export.formats[form]["bytes"], 1024 * int(peak)


if __name__ == "__main__":
    sys.exit(main())

"""The export stage: write a model that stands alone, then check the file that was written."""

import ast
import inspect
import sys
import warnings
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from clickmill import storage
from clickmill.checkpoints.reading import load_model, trained_checkpoint
from clickmill.data.config import DataConfig
from clickmill.data.schema import CRITEO, Rows, Schema
from clickmill.errors import GateError
from clickmill.evaluation.scoring import BATCH_ROWS, Score, measure_split, scores_of
from clickmill.events import Events
from clickmill.export import scoring
from clickmill.features.rows import RowSet
from clickmill.quantization.stage import load_quantized
from clickmill.spec import Spec

SCORING_FILE = "scoring.py"
#: How far the file's probabilities may lie from those of the model that passed the gate.
PARITY = 1e-5
#: How far they may lie from the checkpoint's on average. This catches a wrong table, not rounding.
DRIFT = 0.01
_ID_RULES = {
    "criteo": "the value of eight hex digits; otherwise the CRC-32 of the UTF-8 text in NFKC",
    "fnv1a-63": "the low 63 bits of the 64-bit FNV-1a hash of the UTF-8 text in NFKC, trimmed, "
    "with 7.0 written as 7, and true and false in lower case",
}


def run(spec: Spec, events: Events) -> dict[str, Any]:
    checkpoint = trained_checkpoint(spec)
    precision = spec.manifest("quantize")["precision"]
    model = load_quantized(checkpoint, spec.inputs["quantize"], precision)
    with warnings.catch_warnings(), storage.create(spec.path(scoring.MODEL_FILE)) as file:
        warnings.filterwarnings("ignore", message=".*torch.jit.*")  # its deprecation notice
        torch.jit.save(torch.jit.script(model), file)
    inputs = _describe_inputs(Schema.from_json(checkpoint.index.schema), spec.recipe.data)
    storage.write_json(spec.path(scoring.INPUTS_FILE), inputs)
    storage.write_bytes(spec.path(SCORING_FILE), _standalone(scoring).encode())

    with storage.local_copy(spec.folder) as folder:
        saved = scoring.Scorer(folder).score
    val = RowSet.open(spec.inputs["preprocess"], spec.inputs["features"], "val")
    rows = Rows.concatenate(list(islice(val.batches(BATCH_ROWS), 2)))
    difference = check_parity(saved, scores_of(model), scores_of(load_model(checkpoint)), rows)
    return {
        "files": [scoring.MODEL_FILE, scoring.INPUTS_FILE, SCORING_FILE],
        "model_bytes": storage.size(spec.path(scoring.MODEL_FILE)),
        "max_difference": difference,
        "test": measure_split(saved, spec, "test", events).metrics(),
        "schema": checkpoint.index.schema,
        "trained_on": checkpoint.index.trained_on,
        "data": [
            {"digest": file["digest"], "rows": file["rows"]}
            for file in spec.manifest("preprocess")["files"]
        ],
    }


def check_parity(saved: Score, quantized: Score, trained: Score, rows: Rows) -> float:
    """Compare on real rows, a lone row, and rows of missing values and unseen ids."""
    odd = rows[np.array([0, 0])]
    odd.dense[0], odd.ids[0], odd.ids[1] = np.nan, -1, 2**32 - 1
    gaps = [
        saved(case.dense, case.ids) - quantized(case.dense, case.ids)
        for case in (rows, rows[:1], odd)
    ]
    difference = float(np.abs(np.concatenate(gaps)).max())
    drift = float(np.abs(saved(rows.dense, rows.ids) - trained(rows.dense, rows.ids)).mean())
    if not (difference <= PARITY and drift <= DRIFT):
        raise GateError(
            f"The saved model does not score like the trained one: it is up to {difference:.2g} "
            f"from the quantized model (limit {PARITY:g}), and on average {drift:.2g} from the "
            f"checkpoint (limit {DRIFT:g}). Nothing was published. Run again with --redo "
            "quantize, or choose a higher quantize.precision."
        )
    return difference


def _describe_inputs(schema: Schema, config: DataConfig) -> dict[str, Any]:
    kind = "criteo" if schema == CRITEO else "fnv1a-63"
    return {
        "format_version": scoring.FORMAT_VERSION,
        "call": "probability = model(dense, ids)",
        "torch": torch.__version__.partition("+")[0],
        "dense": {"dtype": "float32", "columns": schema.numbers, "missing": "NaN"},
        "ids": {
            "dtype": "int64",
            "width": schema.id_width,
            "order": "the columns, then the first ids of each list in its slots, padded with -1",
            "columns": schema.categories,
            "lists": dict(schema.lists),
            "list_separator": config.list_separator or "|",
            "missing": -1,
            "hash": kind,
            "from_text": _ID_RULES[kind],
        },
        "probability": {"dtype": "float32"},
        "files": config.model_dump(
            include={"label", "id_column", "column_names", "list_separator"}
        ),
    }


def _standalone(module: ModuleType, docstring: bool = True) -> str:
    """A module's source, with the code of the project's modules in place of their imports."""
    lines = inspect.getsource(module).splitlines(keepends=True)
    statements = ast.parse("".join(lines)).body
    for node in reversed(statements):
        if isinstance(node, ast.ImportFrom) and str(node.module).startswith("clickmill."):
            code = _standalone(sys.modules[str(node.module)], docstring=False)
            lines[node.lineno - 1 : node.end_lineno] = [code]
    return "".join(lines[0 if docstring else statements[0].end_lineno :])

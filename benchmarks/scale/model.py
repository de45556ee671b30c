"""The stages after training, on checkpoints with the ``mlperf`` recipe's tables and chunks."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import untrained
from benchmarks.scale.growth import Growth, cpu_seconds
from clickmill import storage
from clickmill.config.recipe import Recipe
from clickmill.core.events import Events
from clickmill.core.resources import cores
from clickmill.modeling.checkpoints import tensors
from clickmill.modeling.checkpoints.tensors import Checkpoint
from clickmill.modeling.evaluation.measuring import LabelledRows, ScoredSample, scores_of
from clickmill.modeling.evaluation.trained import load_model
from clickmill.modeling.export.model_files import TORCHSCRIPT
from clickmill.modeling.export.parity import PARITY_ROWS, synthetic_rows
from clickmill.modeling.export.stage import export_checkpoint
from clickmill.modeling.features.fitting import largest_tables
from clickmill.modeling.quantization.quantized_model import (
    Precisions,
    load_quantized,
    write_quantized,
)
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO

_CHUNK_ROWS = 64
#: The real network's cost does not grow with the chunks, and would hide what does.
_SMALL_NETWORK = ("model.cross_layers=1", "model.cross_rank=8", "model.top_layers=[8]")


@dataclass(frozen=True)
class Rates:
    """For each core, unless the work takes only one."""

    #: Rows a second through the whole model.
    scoring: float
    #: Bytes a second: of checkpoint files, and of fp32 weights.
    verifying: float
    quantizing: float
    #: What all cores gain over one in quantizing, as a share of their number.
    quantizing_efficiency: float
    #: Bytes of the export a second, on one core.
    saving: float
    loading: float


def mlperf_tables() -> dict[str, int]:
    """The most rows that the recipe allows each table."""
    return largest_tables(load_recipe("mlperf").features, CRITEO)


def small_chunks(folder: Path) -> list[Checkpoint]:
    """With a tenth of the recipe's chunks and with all of them, each of only a few rows."""
    recipe = load_recipe("mlperf", settings=_SMALL_NETWORK)
    row_bytes = 4 * recipe.model.embedding_dim
    chunks = {n: -(-rows * row_bytes // tensors.CHUNK_BYTES) for n, rows in mlperf_tables().items()}
    with (
        mock.patch.object(tensors, "CHUNK_BYTES", _CHUNK_ROWS * row_bytes),
        mock.patch.object(untrained, "CHUNK_BYTES", _CHUNK_ROWS * row_bytes),
    ):
        return [
            _write(
                folder / str(by), recipe, {n: -(-k // by) * _CHUNK_ROWS for n, k in chunks.items()}
            )
            for by in (11, 1)  # Not 10, because every table keeps a chunk.
        ]


def measure_growth(folder: Path, checkpoints: list[Checkpoint]) -> Iterator[Growth]:
    """``checkpoints`` is what ``small_chunks`` returns."""
    recipe, events = load_recipe("mlperf"), Events()
    rows = [_labelled(checkpoint, 64) for checkpoint in checkpoints]
    parity = [_as_after_training(checkpoint) for checkpoint in checkpoints]

    def opened(size: int) -> Checkpoint:
        return Checkpoint.open(checkpoints[size].folder)

    def evaluate(size: int) -> None:
        rows[size].measure(scores_of(load_model(opened(size))), events, "")

    def quantize(size: int) -> None:
        checkpoint, out = opened(size), str(folder / f"quantized-{size}")
        write_quantized(checkpoint, _int8(checkpoint), {}, out, events)
        rows[size].measure(scores_of(load_quantized(checkpoint, out)), events, "")

    def export(size: int) -> None:
        quantized, out = (str(folder / f"{kind}-{size}") for kind in ("quantized", "export"))
        export_checkpoint(opened(size), quantized, recipe, out, parity[size], events, rows[size])

    chunks = [len(checkpoint.index.chunks) for checkpoint in checkpoints]
    for work in (evaluate, quantize, export):
        yield Growth(
            work.__name__, "chunks", chunks, cpu_seconds(partial(work, 0), partial(work, 1))
        )


def measure_rates(folder: Path) -> Rates:
    """With the recipe's network, and half a gigabyte of chunks of the real size."""
    recipe = load_recipe("mlperf")
    tables = {name: min(rows, 2**17) for name, rows in mlperf_tables().items()}
    checkpoint, quantized = _write(folder / "checkpoint", recipe, tables), str(folder / "quantized")
    weights, file = storage.size(f"{checkpoint.folder}/tables"), str(folder / "model.pt")
    quantize = partial(write_quantized, checkpoint, _int8(checkpoint), {}, quantized, Events())
    quantize()
    with_all = _seconds(quantize)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        with_one = _seconds(quantize)
    finally:
        os.sched_setaffinity(0, allowed)
    TORCHSCRIPT.write(checkpoint, quantized, file)
    saving = _seconds(lambda: TORCHSCRIPT.write(checkpoint, quantized, file))
    loading = _seconds(lambda: TORCHSCRIPT.load(file))
    score, rows = TORCHSCRIPT.load(file), synthetic_rows(checkpoint, 2048 * cores())
    labelled = LabelledRows(lambda: [rows])
    (verifying,) = cpu_seconds(lambda: [checkpoint.chunk(c) for c in checkpoint.index.chunks])
    return Rates(
        scoring=len(rows) / cores() / _seconds(lambda: labelled.measure(score, Events(), "")),
        verifying=weights / verifying,
        quantizing=weights / cores() / with_all,
        quantizing_efficiency=with_one / with_all / cores(),
        saving=os.path.getsize(file) / saving,
        loading=os.path.getsize(file) / loading,
    )


def _write(folder: Path, recipe: Recipe, tables: Mapping[str, int]) -> Checkpoint:
    """Ids are hashed, so that no vocabulary has to be made."""
    rows, dense = np.array([*tables.values()]), np.ones(len(CRITEO.dense), np.float32)
    encoder: dict[str, Any] = {"hash_moduli": rows - 1, "mean": dense, "scale": dense}
    encoder |= {"list_slots": np.empty(0, np.int64), "multi_hot_pareto": np.array([False])}
    encoder |= {
        "multi_hot_rows": rows,
        "multi_hot_sizes": np.array(recipe.features.multi_hot_sizes),
    }
    return untrained.write_untrained(str(folder), recipe, CRITEO, encoder, dict(tables))


def _labelled(checkpoint: Checkpoint, count: int) -> LabelledRows:
    labels = (np.arange(count) % 2).astype(np.int8)
    rows = replace(synthetic_rows(checkpoint, count), labels=labels)
    return LabelledRows(lambda: [rows], rows=count)


def _as_after_training(checkpoint: Checkpoint) -> LabelledRows:
    """With the scores that the ranks store for a large split."""
    rows, score = _labelled(checkpoint, PARITY_ROWS), scores_of(load_model(checkpoint))
    whole = rows.measure(score, Events(), "").metrics()
    return replace(rows, scored=ScoredSample(rows, rows.scores(score, Events(), "")[1], whole))


def _int8(checkpoint: Checkpoint) -> Precisions:
    return Precisions(("int8",) * len(checkpoint.tables), "fp32")


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started

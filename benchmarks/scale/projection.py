"""From rates measured here to the ``mlperf`` recipe on GPUs: arithmetic, not a measurement."""

from dataclasses import dataclass

from benchmarks import saving
from benchmarks.scale.model import Rates, mlperf_tables
from clickmill.modeling.quantization.packing import row_bytes

CORES, STORAGE_RATE = 64, 2e9
#: Assumed: an epoch on 8 GPUs, and how much faster than training they score.
_TRAINING_SECONDS, _SCORING_GAIN = 480, 2
#: Assumed: what 32 GPUs gain over 8, and the share of their number that many cores gain over one.
_GAIN_OF_32, _EFFICIENCY = 2.5, 0.5
#: Assumed: ending the job, starting each stage, and the calls to Prefect and MLflow.
_FIXED_SECONDS = 60
_TRAINING_ROWS, _HELD_OUT_ROWS = 4_195_000_000, 178_000_000
_DIM, _VOCABULARY_BYTES = 128, 26
#: The rows that the CPU scores, where the first sample decides.
_CHECKED, _SAMPLED, _PROMOTION = 2**13, 2**15, 2**19


@dataclass(frozen=True)
class Projection:
    gpus: int
    training_seconds: float
    saves: saving.Projection
    #: The seconds of each part from the last step to a registered version.
    parts: dict[str, float]


def project(gpus: int, costs: saving.Costs, rates: Rates) -> Projection:
    """No part overlaps another, and no byte comes from the page cache."""
    training = _TRAINING_SECONDS / {8: 1, 32: _GAIN_OF_32}[gpus]
    ids, cores = sum(mlperf_tables().values()), CORES * _EFFICIENCY
    saves = saving.project(costs, gpus, cores, STORAGE_RATE, training)
    tables = ids * row_bytes("int8", _DIM)
    export = tables + ids * _VOCABULARY_BYTES

    def moving(size: float, rate: float = STORAGE_RATE) -> float:
        return size / min(rate, STORAGE_RATE)

    def scoring(rows: int) -> float:
        return rows / (rates.scoring * cores)

    # These stages read the weights, and not the optimizer's state.
    weights = 4 * _DIM * ids
    read = weights + ids * _VOCABULARY_BYTES
    quantizing = max(moving(read + tables), weights / rates.quantizing / cores)
    loading = moving(export, rates.loading)
    parts = {
        "Saving the result": saves.final_save_seconds,
        "Metrics on the GPUs": training * _HELD_OUT_ROWS / _TRAINING_ROWS / _SCORING_GAIN,
        "Uploading the checkpoint": saves.upload_seconds,
        "evaluate": moving(read, rates.verifying * cores) + scoring(_CHECKED),
        "quantize": quantizing + scoring(_SAMPLED),
        "export": moving(export) + moving(export, rates.saving) + loading + scoring(_SAMPLED),
        # It is one large file, and so takes one thread.
        "Uploading the export": moving(2 * export, 2 * costs.bytes_per_core_second["upload"]),
        "Promotion": 2 * (loading + scoring(_PROMOTION)),
        "Starts and records": _FIXED_SECONDS,
    }
    return Projection(gpus, training, saves, parts)


def assumptions(projection: Projection) -> list[str]:
    return [
        f"Nodes have 8 H100s and {CORES} cores, and the stages after training run on one of them. "
        f"Its cores give {_EFFICIENCY:.0%} of the rate that one core has here.",
        f"Storage moves {STORAGE_RATE / 1e9:g} GB/s in all, reads and writes together. No byte "
        "comes from the page cache, and no part overlaps another.",
        f"An epoch takes {_TRAINING_SECONDS} s on 8 GPUs, and 32 are {_GAIN_OF_32:g} times as "
        f"fast. They score {_SCORING_GAIN} times as fast as they train.",
        *projection.saves.assumptions,
        "The result is the last model, as when the target is reached. An earlier one is loaded "
        f"again first, which adds up to {projection.saves.restore_seconds:.0f} s.",
        "The first sample decides the gate and promotion. Starts and records take "
        f"{_FIXED_SECONDS} s.",
    ]

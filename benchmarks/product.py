"""clickmill's own stages as a flow runs them, and the whole command."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import CLICKMILL, timed_command
from benchmarks.stages import run_stages
from benchmarks.workload import (
    BATCH_SIZE,
    MIN_COUNT,
    WARM_UP_STEPS,
    Architecture,
    Training,
    Workload,
)
from clickmill.config.recipe import parse_recipe
from clickmill.storage.event_log import EventReader
from clickmill.storage.store import Output, read_manifest

# The baseline has no embeddings of dense features.
_FEATURES = {"min_count": MIN_COUNT, "number_buckets": 0}


@dataclass(frozen=True)
class WholeRun:
    seconds: float
    stage_seconds: dict[str, float]
    #: Of the exported model.
    val_auc: float
    data_wait_share: float


def preprocess(workload: Workload, folder: Path) -> None:
    _run(workload, folder, {}, "features")


def train(
    workload: Workload,
    folder: Path,
    model: Architecture,
    steps: int,
    launch: dict[str, Any],
    precision: str = "auto",
) -> Training:
    """Compiled, as a run of the whole workload is. The reader's first filling is in the time."""
    config = {"batch_size": BATCH_SIZE, "max_steps_per_epoch": steps, "compile": "always"}
    config["precision"] = precision
    settings = {"model": asdict(model) | {"dropout": 0}, "train": config, "launch": launch}
    outputs = _run(workload, folder, settings, "train")
    result = outputs["train"].manifest
    return Training(
        rate=steady_rate(outputs["train"].path, result),
        device=result["device"],
        precision=result["precision"],
        table_rows=sum(outputs["features"].manifest["tables"].values()),
        val_auc=result["val_auc"],
        seconds=result["train_seconds"],
    )


def steady_rate(folder: str, result: dict[str, Any]) -> float:
    """Rows a second of a train stage, without the first steps, but with their wait for rows."""
    events = [e for e in EventReader(folder).poll() if e["kind"] == "metrics"]
    first = next(event for event in events if "rows_per_second" in event["values"])
    assert first["step"] >= WARM_UP_STEPS
    warm_rows = first["step"] * result["batch_size"]
    warming = warm_rows / first["values"]["rows_per_second"]
    warming *= 1 - first["values"]["data_wait_share"]
    return (result["rows_trained"] - warm_rows) / (result["train_seconds"] - warming)


def read(workload: Workload, folder: Path) -> float:
    """Shuffled rows per CPU-second, in the second pass over the training rows."""
    from clickmill.data.shards.row_sets import SAMPLED, RowSet
    from clickmill.data.shards.sampler import Sampler

    outputs = _run(workload, folder, {}, "features")
    rows = RowSet.open(outputs["preprocess"].path, outputs["features"].path, SAMPLED)
    order = Sampler(rows, BATCH_SIZE, seed=0)
    for first in (0, order.steps_per_epoch):
        started = time.process_time()
        rounds = order.rounds(first, first + order.steps_per_epoch, 0, 1)
        count = sum(int(steps.real.sum()) for steps in rounds)
    return count / (time.process_time() - started)


def whole_run(workload: Workload, folder: Path) -> WholeRun:
    """``clickmill run`` with every default, in a new work folder."""
    command = [CLICKMILL, "run", "--json", f"--data={workload.logs}", f"--workdir={folder}"]
    seconds, printed = timed_command(command)
    stages = json.loads(printed)["stages"]
    trained, quantized = (read_manifest(stages[name]["path"]) for name in ("train", "quantize"))
    return WholeRun(
        seconds,
        {name: stage["seconds"] for name, stage in stages.items()},
        quantized["val"]["auc"],
        trained["data_wait_seconds"] / trained["train_seconds"],
    )


def _run(
    workload: Workload, folder: Path, settings: dict[str, Any], until: str
) -> dict[str, Output]:
    data = {"paths": [str(workload.logs)], "split": "last_day"}
    recipe = parse_recipe({"data": data, "features": _FEATURES, **settings})
    return run_stages(folder, recipe, until, retrain=True)

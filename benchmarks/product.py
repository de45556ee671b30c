"""clickmill's own stages, as a flow runs them but without Prefect and MLflow."""

from pathlib import Path

from benchmarks.workload import Training, Workload
from clickmill.data.choosing import find_sources
from clickmill.events import EventReader
from clickmill.recipe import Recipe, parse_recipe
from clickmill.store import Output, Store
from components.execution import execute


def preprocess(workload: Workload, folder: Path) -> None:
    _run(workload, folder, "preprocess", "features")


def train(workload: Workload, folder: Path) -> Training:
    outputs = _run(workload, folder, "preprocess", "features", "train")
    result = outputs["train"].manifest
    events = EventReader(outputs["train"].path).poll()
    metrics = [event["values"] for event in events if event["kind"] == "metrics"]
    return Training(
        rows=result["rows_trained"],
        seconds=result["train_seconds"],
        device=result["device"],
        precision=result["precision"],
        table_rows=sum(outputs["features"].manifest["tables"].values()),
        val_auc=[values["val_auc"] for values in metrics if "val_auc" in values][-1],
    )


def _run(workload: Workload, folder: Path, *stages: str) -> dict[str, Output]:
    recipe, store = _recipe(workload), Store(str(folder))
    sources = find_sources(recipe.data, store.root)
    outputs: dict[str, Output] = {}
    for stage in stages:
        outputs[stage] = execute(store, stage, recipe, sources, outputs)
    return outputs


def _recipe(workload: Workload) -> Recipe:
    return parse_recipe(
        {
            "data": {"paths": [str(workload.logs)]},
            # The baseline has no embeddings of numbers.
            "features": {"min_count": workload.min_count, "number_buckets": 0},
            "model": {
                "kind": "dlrm",
                "embedding_dim": workload.embedding_dim,
                "bottom_layers": [*workload.bottom_layers],
                "top_layers": [*workload.top_layers],
            },
            "train": {"batch_size": workload.batch_size},
        }
    )

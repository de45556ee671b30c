"""clickmill's stages as a flow runs them, without Prefect and MLflow."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from clickmill.config.recipe import Recipe
from clickmill.core.stage_names import STAGES
from clickmill.data.sources.discovery import find_sources
from clickmill.storage.store import Output, Store
from components.execution import execute


def run_stages(
    root: Path | str,
    recipe: Recipe,
    until: str,
    listener: Callable[[dict[str, Any]], None] = lambda event: None,
    retrain: bool = False,
) -> dict[str, Output]:
    store = Store(str(root))
    sources = find_sources(recipe.data, store.root, past=recipe.columns.past)
    outputs: dict[str, Output] = {}
    for stage in [*STAGES][: [*STAGES].index(until) + 1]:
        redo = str(time.time()) if retrain and stage == "train" else None
        outputs[stage] = execute(store, stage, recipe, sources, outputs, listener, redo)
    return outputs

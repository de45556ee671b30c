"""The table of stages: what each one reads, what enters its key, and the function that runs it."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clickmill.checkpoints.index import read_index
from clickmill.data.sources import Source
from clickmill.events import Events
from clickmill.recipe import Recipe
from clickmill.spec import Spec
from clickmill.store import Output, fingerprint


@dataclass(frozen=True)
class Stage:
    #: An import path, so that a run with nothing to do imports nothing heavy. Training has none,
    #: because it only ever runs as a job.
    function: str | None
    needs: tuple[str, ...]
    settings: Callable[[Recipe], Any]
    #: Raise this when the same inputs would now give another result.
    version: int = 1

    def run(self, spec: Spec, events: Events) -> dict[str, Any]:
        """Do the stage's work in this process, and return the body of its manifest."""
        assert self.function is not None
        return pkgutil.resolve_name(self.function)(spec, events)


def _preprocess_settings(recipe: Recipe) -> Any:
    return [recipe.data.parse_settings(), recipe.data.lists, recipe.data.max_bad_rows]


def _features_settings(recipe: Recipe) -> Any:
    # The rows that downsampling keeps are counted here, so that training can seek to any step.
    sampled = recipe.train.keep_negatives < 1
    sampling = [recipe.train.keep_negatives, recipe.seed] if sampled else None
    start = _warm_start(recipe)
    inherited = start and [start, recipe.train.only_new_rows]
    return [recipe.data.split_settings(), recipe.features.keyed(), sampling, inherited]


def _train_settings(recipe: Recipe) -> Any:
    return [recipe.seed, recipe.model.keyed(), recipe.train.keyed(), _warm_start(recipe)]


def _warm_start(recipe: Recipe) -> str | None:
    folder = recipe.train.warm_start
    return None if folder is None else read_index(folder).checksum


STAGES = {
    "preprocess": Stage("clickmill.data.preprocess:run", (), _preprocess_settings),
    "features": Stage("clickmill.features.stage:run", ("preprocess",), _features_settings),
    "train": Stage(None, ("preprocess", "features"), _train_settings),
    "evaluate": Stage(
        "clickmill.evaluation.stage:run", ("preprocess", "features", "train"), lambda recipe: None
    ),
    "quantize": Stage(
        "clickmill.quantization.stage:run",
        ("preprocess", "features", "train", "evaluate"),
        lambda recipe: recipe.quantize.keyed(),
    ),
    "export": Stage(
        "clickmill.export.stage:run",
        ("preprocess", "features", "train", "quantize"),
        lambda recipe: [recipe.export.keyed(), recipe.data.id_column],
    ),
}


def stage_key(
    name: str, recipe: Recipe, outputs: Mapping[str, Output], sources: Sequence[Source]
) -> str:
    stage = STAGES[name]
    files = [f"{source.digest} {source.day} {source.role}" for source in sources]
    upstream = [outputs[need].id for need in stage.needs] or files
    return fingerprint([name, stage.version, upstream, stage.settings(recipe)])

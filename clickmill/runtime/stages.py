"""The table of stages: what each one reads, what enters its key, and the function that runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clickmill.checkpoints.index import TRAINING_VERSION, training_settings, warm_start_checksum
from clickmill.config.recipe import Recipe
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.manifests import Source
from clickmill.storage.spec import Spec
from clickmill.storage.store import Output


@dataclass(frozen=True)
class Stage:
    """What a stage reads, and the settings that enter its key."""

    needs: tuple[str, ...]
    settings: Callable[[Recipe], Any]
    #: Raise this when the same inputs would now give another result.
    version: int = 1


def _preprocess_settings(recipe: Recipe) -> Any:
    return [recipe.parse_settings(), recipe.data.lists, recipe.data.max_bad_rows]


def _features_settings(recipe: Recipe) -> Any:
    # The rows that downsampling keeps are counted here, so that training can seek to any step.
    sampled = recipe.train.keep_negatives < 1
    sampling = [recipe.train.keep_negatives, recipe.seed] if sampled else None
    start = warm_start_checksum(recipe)
    inherited = start and [start, recipe.train.only_new_rows]
    return [recipe.data.split_settings(), recipe.features.keyed(), sampling, inherited]


STAGES = {
    "preprocess": Stage((), _preprocess_settings),
    "features": Stage(("preprocess",), _features_settings),
    "train": Stage(("preprocess", "features"), training_settings, TRAINING_VERSION),
    "evaluate": Stage(("preprocess", "features", "train"), lambda recipe: None),
    "quantize": Stage(
        ("preprocess", "features", "train", "evaluate"), lambda recipe: recipe.quantize.keyed()
    ),
    "export": Stage(
        ("preprocess", "features", "train", "quantize"),
        lambda recipe: [recipe.export.keyed(), recipe.data.id_column],
    ),
}


def stage_function(name: str) -> Callable[[Spec, Events], Any]:
    """The function from a spec to the stage's manifest. Training has none: it is always a job.

    Each is imported on demand, so that a run with nothing to do never imports torch.
    """
    match name:
        case "preprocess":
            from clickmill.dataset import preprocess

            return preprocess.run
        case "features":
            from clickmill.features import stage as features

            return features.run
        case "evaluate":
            from clickmill.evaluation import stage as evaluate

            return evaluate.run
        case "quantize":
            from clickmill.quantization import stage as quantize

            return quantize.run
        case "export":
            from clickmill.export import stage as export

            return export.run
    raise KeyError(name)


def stage_key(
    name: str, recipe: Recipe, outputs: Mapping[str, Output], sources: Sequence[Source]
) -> str:
    """A hash of all that the stage's result depends on."""
    stage = STAGES[name]
    files = [f"{source.digest} {source.day} {source.role}" for source in sources]
    upstream = [outputs[need].id for need in stage.needs] or files
    return fingerprint([name, stage.version, upstream, stage.settings(recipe)])

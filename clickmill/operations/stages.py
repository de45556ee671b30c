"""The table of stages: what each one reads, what enters its key, and the function that runs it."""

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from clickmill import storage
from clickmill.config.data import FEATURE_KEYS
from clickmill.config.recipe import Recipe
from clickmill.config.row_choice import RowChoice
from clickmill.core.events import Events
from clickmill.core.hashing import fingerprint
from clickmill.core.stage_names import CATCH_UP_STAGES
from clickmill.formats.manifests import Source
from clickmill.modeling.checkpoints import index
from clickmill.modeling.checkpoints.index import TRAINING_VERSION, training_settings
from clickmill.storage.store import Manifests, Output, Spec


@dataclass(frozen=True)
class Stage:
    """What runs a stage, the outputs that it reads, and the settings that enter its key."""

    #: The function from a spec to the manifest. It is imported on demand, so that a run with
    #: nothing to do never imports torch. Training has none here, since it is always a job.
    function: str | None
    needs: tuple[str, ...]
    settings: Callable[[Recipe], Any] = lambda recipe: None
    #: Raise this when the same inputs would now give another result.
    version: int = 1


def _preprocess_settings(recipe: Recipe) -> Any:
    data = recipe.data
    covered = {*RowChoice.model_fields, *FEATURE_KEYS, "id_rule", "id_column"}
    others = data.model_dump(mode="json", exclude=covered) | {"joins": data.keyed()["joins"]}
    return [data.parse_key(recipe.columns), data.lists_with_slots, others]


def _features_settings(recipe: Recipe) -> Any:
    # The rows that downsampling keeps are counted here, so that training can seek to any step.
    sampled = recipe.train.keep_negatives < 1
    sampling = [recipe.train.keep_negatives, recipe.seed] if sampled else None
    start = index.warm_start_checksum(recipe)
    # Catching up changes which of the new rows are held out.
    inherited = start and [start, recipe.train.only_new_rows, recipe.train.catch_up]
    return [recipe.data.split_settings(), recipe.features.keyed(), sampling, inherited]


def _export_settings(recipe: Recipe) -> Any:
    return [recipe.export.keyed(), recipe.data.id_column]


_TRAINED = ("preprocess", "features", "train")
_TABLE = {
    "preprocess": Stage("data.preprocessing:run", (), _preprocess_settings),
    "features": Stage("modeling.features.stage:run", ("preprocess",), _features_settings),
    "train": Stage(None, ("preprocess", "features"), training_settings, TRAINING_VERSION),
    "evaluate": Stage("modeling.evaluation.stage:run", _TRAINED, version=2),
    "quantize": Stage(
        "modeling.quantization.stage:run", (*_TRAINED, "evaluate"), lambda r: r.quantize.keyed()
    ),
    # The settings of these two are in the keys of what they read.
    "held_out": Stage("modeling.features.stage:run_held_out", _TRAINED),
    "catch_up": Stage(None, ("preprocess", "train", "held_out"), version=TRAINING_VERSION),
    "export": Stage("modeling.export.stage:run", (*_TRAINED, "quantize"), _export_settings),
}
#: One plain pass over every row, with no validation to stop at or to choose by.
_WHILE_CATCHING_UP = {
    **dict.fromkeys(("max_steps_per_epoch", "validate_every", "patience", "target_auc")),
    **dict.fromkeys(("warmup_steps", "decay_start", "decay_steps", "resume_from")),
    **{"epochs": 1, "drop_last": False, "profile_steps": 0, "mllog": False},
}


def with_id_rule(recipe: Recipe, events: Events) -> Recipe:
    """The recipe to parse with. If it names no id rule, it takes its starting checkpoint's."""
    schema = recipe.columns
    if recipe.data.id_rule or schema.format == "torchrec":
        return recipe
    for folder in (recipe.train.resume_from, recipe.train.warm_start):
        if folder and index.is_checkpoint(folder):
            rule = index.read_index(folder).schema["id_rule"]
            if rule in (schema.id_rule, "torchrec"):
                return recipe
            events.info(f"Ids follow the rule {rule}, as in the checkpoint to start from.")
            return recipe.changed("data", id_rule=rule)
    return recipe


def stage_needs(name: str, outputs: Mapping[str, Output]) -> dict[str, Output]:
    """Of a run's outputs so far, those that the stage reads."""
    needs = _TABLE[name].needs
    if name == "export" and "catch_up" in outputs:
        needs += CATCH_UP_STAGES
    return {need: outputs[need] for need in needs}


def as_run(
    name: str, recipe: Recipe, needs: Mapping[str, Output]
) -> tuple[str, Recipe, dict[str, str]]:
    """The stage, the recipe and the input folders of the spec that makes a stage's output."""
    inputs = {need: output.path for need, output in needs.items()}
    if name not in CATCH_UP_STAGES:
        return name, recipe, inputs
    measured = Manifests.of(needs).train
    start = storage.join(inputs["train"], measured.checkpoint)
    settings = _WHILE_CATCHING_UP | {"warm_start": start, "batch_size": measured.batch_size}
    if recipe.train.warmup_fraction + recipe.train.decay_fraction > 1:  # Steps replaced one.
        settings["decay_fraction"] = 1 - recipe.train.warmup_fraction
    recipe = recipe.changed("train", **settings)
    if name == "held_out":
        return name, recipe, inputs
    return "train", recipe, {"preprocess": inputs["preprocess"], "features": inputs["held_out"]}


def stage_function(name: str) -> Callable[[Spec, Events], Any]:
    """The function from a spec to the stage's manifest."""
    return pkgutil.resolve_name(f"clickmill.{_TABLE[name].function}")


def stage_key(
    name: str, recipe: Recipe, outputs: Mapping[str, Output], sources: Sequence[Source]
) -> str:
    """A hash of all that the stage's result depends on."""
    stage = _TABLE[name]
    files = [f"{source.content} {source.day} {source.role}" for source in sources]
    upstream = [output.id for output in stage_needs(name, outputs).values()] or files
    return fingerprint([name, stage.version, upstream, stage.settings(recipe)])

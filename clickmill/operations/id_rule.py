"""Which id rule a run parses with, where the recipe names none."""

from collections.abc import Sequence

from clickmill.config.recipe import Recipe
from clickmill.core.events import Events
from clickmill.formats.manifests import Source
from clickmill.modeling.checkpoints.index import is_checkpoint, read_index
from clickmill.operations.stages import stage_key
from clickmill.schema.columns import Schema
from clickmill.storage.store import Store


def with_id_rule(
    recipe: Recipe, store: Store, sources: Sequence[Source], redo: bool, events: Events
) -> Recipe:
    """The recipe with the rule of the model that it goes on from, or of the run that it repeats."""
    schema = recipe.columns
    if recipe.data.id_rule or schema.format == "torchrec":
        return recipe
    for folder in (recipe.train.resume_from, recipe.train.warm_start):
        if folder and is_checkpoint(folder):
            rule = Schema.from_json(read_index(folder).schema).id_rule
            if rule in (schema.id_rule, "torchrec"):
                return recipe
            events.info(f"Ids follow the rule {rule}, as in the checkpoint to start from.")
            return _with_rule(recipe, rule)
    rule = recipe.data.columns.as_first_released().id_rule
    if redo or rule == schema.id_rule:
        return recipe
    now, then = (
        store.find("preprocess", stage_key("preprocess", each, {}, sources))
        for each in (recipe, _with_rule(recipe, rule))
    )
    # Only release 0.1.0 stored no rule. A later warm start's shards say nothing of this run.
    if now or not then or "id_rule" in then.manifest["schema"]:
        return recipe
    events.info(
        f"Release 0.1.0 parsed these files, so ids follow its rule, {rule}. For the current one, "
        "run with --redo preprocess."
    )
    return _with_rule(recipe, rule)


def _with_rule(recipe: Recipe, rule: str) -> Recipe:
    return recipe.model_copy(update={"data": recipe.data.model_copy(update={"id_rule": rule})})

"""Choosing the id rule that a run parses with, where the recipe names none."""

from clickmill.config.recipe import Recipe
from clickmill.core.events import Events
from clickmill.modeling.checkpoints.index import is_checkpoint, read_index


def with_id_rule(recipe: Recipe, events: Events) -> Recipe:
    """The recipe with the id rule of the checkpoint that it resumes or warm-starts from."""
    schema = recipe.columns
    if recipe.data.id_rule or schema.format == "torchrec":
        return recipe
    for folder in (recipe.train.resume_from, recipe.train.warm_start):
        if folder and is_checkpoint(folder):
            rule = read_index(folder).schema["id_rule"]
            if rule in (schema.id_rule, "torchrec"):
                return recipe
            events.info(f"Ids follow the rule {rule}, as in the checkpoint to start from.")
            data = recipe.data.model_copy(update={"id_rule": rule})
            return recipe.model_copy(update={"data": data})
    return recipe

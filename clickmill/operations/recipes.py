"""Loading a recipe for a run: what it says, what its files imply, and the packages it needs."""

from collections.abc import Sequence

from clickmill.config.recipe import Recipe, parse_recipe, read_values
from clickmill.data.readers.reader import implied_settings


def load_recipe(
    source: str | None = None, data: Sequence[str] = (), settings: Sequence[str] = ()
) -> Recipe:
    """Read a file or built-in recipe, then apply ``KEY=VALUE`` settings and data paths."""
    values, origin = read_values(source, data, settings), source or "the recipe"
    recipe = parse_recipe(values, origin)
    if implied := implied_settings(recipe.data):
        recipe = parse_recipe(values | {"data": implied | values["data"]}, origin)
    if "export" not in recipe.launch.jobs:  # A job may have other packages than this process.
        recipe.export.require_packages()
    if recipe.train.mllog and not recipe.launch.in_containers:
        recipe.train.require_packages()
    return recipe

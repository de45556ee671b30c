"""The sharding plan of a recipe, found without training."""

from typing import TYPE_CHECKING

from clickmill.data.choosing import find_sources
from clickmill.events import Listener
from clickmill.recipe import Recipe
from clickmill.store import Output
from clickmill.workspace import Workspace
from components.execution import execute

if TYPE_CHECKING:
    from clickmill.training.plan import PlanReport


def plan_for(workspace: Workspace, recipe: Recipe, listener: Listener) -> "PlanReport":
    """With data this runs preprocess and features, which a later run then reuses."""
    outputs: dict[str, Output] = {}
    if recipe.data.paths:
        sources = find_sources(recipe.data, workspace.store.root)
        for stage in ("preprocess", "features"):
            outputs[stage] = execute(workspace.store, stage, recipe, sources, outputs, listener)

    from clickmill.features.fitting import largest_tables
    from clickmill.training.plan import describe_plan

    if not outputs:
        tables = largest_tables(recipe.features, recipe.data.columns)
        return describe_plan(recipe, tables, len(recipe.data.columns.numbers), None)
    fitted, schema = outputs["features"].manifest, outputs["preprocess"].manifest["schema"]
    return describe_plan(recipe, fitted["tables"], len(schema["numbers"]), fitted["rows"]["train"])

"""An export has the lowest format version whose readers score it right."""

import pytest

from clickmill.modeling.export.description import describe_inputs
from clickmill.operations.recipes import load_recipe

OWN = 'data.categories=["site"]'


@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ((), 1),
        ((OWN, "data.id_rule=fnv1a-63"), 1),
        ((OWN,), 2),
        ((OWN, "data.id_rule=fnv1a-63", 'data.optional_columns=["site"]'), 2),
        ((OWN, "data.id_rule=fnv1a-63", "data.time=at", 'features.calendar=["hour"]'), 2),
        (("data.lists.seen=2", 'data.keep_last=["seen"]'), 2),
    ],
)
def test_release_0_1_0_is_kept_from_what_it_would_misread(settings, version):
    recipe = load_recipe(settings=settings)
    assert describe_inputs(recipe.columns, recipe.data)["format_version"] == version

"""Records of earlier releases read as today's."""

import pytest

from clickmill.formats import upgrade
from clickmill.operations.recipes import load_recipe
from clickmill.operations.run import known_fingerprints
from clickmill.schema.columns import Schema

CHOSEN = [
    "train.catch_up=true",
    "train.warm_start=models:/a/1",
    "train.epochs=2",
    "model.experts=3",
    "data.time=at",
    "data.as_of=2021-03-02",
    "data.timezone=Asia/Tokyo",
    "checks.max_click_rate_factor=3",
]


@pytest.mark.parametrize(
    ("changes", "id_rule"),
    [
        ({}, "criteo"),
        ({"format": "torchrec"}, "torchrec"),
        ({"label": "click"}, "fnv1a-63"),
        ({"lists": {"tags": 3}}, "fnv1a-63"),
        ({"id_rule": "fnv1a-63-v2"}, "fnv1a-63-v2"),
    ],
)
def test_a_schema_gets_the_id_rule_that_it_had(changes, id_rule):
    dense, sparse = [f"I{i}" for i in range(1, 14)], [f"C{i}" for i in range(1, 27)]
    stored = {"label": "label", "numbers": dense, "categories": sparse, "lists": {}} | changes
    schema = Schema.from_json(upgrade.schema(stored))
    assert schema == Schema.of(
        stored["label"], dense, sparse, stored["lists"].items(), id_rule=id_rule
    )
    assert Schema.from_json(upgrade.schema(schema.to_json())) == schema


@pytest.mark.parametrize(
    ("settings", "stored"),
    [
        ([], "190a957a77566173746a24e3"),
        (CHOSEN, "b7dd8a9bf787373cef04207b"),
    ],
)
def test_a_recipe_is_known_by_the_hash_that_earlier_releases_stored(settings, stored):
    assert stored in known_fingerprints(load_recipe(settings=settings))

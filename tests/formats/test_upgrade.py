"""Records of earlier releases read as today's."""

import pytest

from clickmill.formats import upgrade
from clickmill.schema.columns import Schema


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
    assert schema == Schema.of(stored["label"], dense, sparse, stored["lists"].items(), id_rule)
    assert Schema.from_json(upgrade.schema(schema.to_json())) == schema

"""Records of earlier releases read as today's."""

import pytest

from clickmill.formats import upgrade
from clickmill.metrics.counts import flatten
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


@pytest.mark.parametrize(
    ("clicks", "stderr", "is_kept"),
    [(1, 0.036, False), (997, 0.01, False), (30, 0.0, False), (30, 0.04, True)],
)
def test_a_stored_standard_error_on_too_few_clicks_is_dropped(clicks, stderr, is_kept):
    own = {"auc": 0.16, "auc_stderr": stderr, "rows": 1000, "clicks": clicks}
    usual = own | {"auc_stderr": 0.01, "clicks": 500, "groups": 3, "group_auc_stderr": 0.001}
    segment = own | {"intervals": {"auc": [0.1, 0.2], "logloss": [0.1, 0.2]}}
    stored = {"test": own, "val": usual | {"labels": {"a": own}, "segments": {"t": {"x": segment}}}}
    read, expected = upgrade.manifest(stored), stderr if is_kept else None
    val = read["val"]
    assert read["test"]["auc_stderr"] == val["labels"]["a"]["auc_stderr"] == expected
    assert bool(val["segments"]["t"]["x"]["intervals"]) == is_kept
    assert (val["auc_stderr"], val["group_auc_stderr"]) == (0.01, None)
    assert upgrade.manifest(read) == read

    logged = dict([*flatten("test", own), *flatten("result_val", usual)])
    logged["baseline_test_auc_stderr"] = 0.02
    dropped = (
        logged.keys() - upgrade.logged_metrics(logged).keys() - {"result_val_group_auc_stderr"}
    )
    assert dropped == (set() if is_kept else {"test_auc_stderr", "baseline_test_auc_stderr"})


def test_a_stored_baseline_is_kept_only_if_it_learnt_the_model_s_rows():
    def is_kept(is_warm, **logged):
        logged["baseline_test_auc"] = 0.7
        return "baseline_test_auc" in upgrade.comparable_metrics(logged, is_warm)

    assert is_kept(False, rows_train=3000)
    assert is_kept(True, rows_train=3000, baseline_train_rows=21_000)
    assert not is_kept(True, rows_train=3000)
    assert not is_kept(False, rows_train=600_000)

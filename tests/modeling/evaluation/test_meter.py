"""Metrics for several labels, with weights, within groups and by segment; and the gates on them."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from clickmill.config.export import QuantizeConfig
from clickmill.config.operations import PromotionConfig
from clickmill.metrics.counts import flatten
from clickmill.modeling.evaluation.differences import Comparison
from clickmill.modeling.evaluation.meter import Meter, MetricSpec
from clickmill.modeling.quantization.gate import Cost
from clickmill.operations.promotion.judging import interface_changes, judge, regressions
from clickmill.operations.recipes import load_recipe
from clickmill.schema.rows import Rows
from tests import feed

TABS = {"home": 0, "search": 1, "shop": 2}
SCHEMA = load_recipe(settings=[*feed.FEATURES, feed.LABELS, *feed.MEASURED]).columns
SPEC = MetricSpec(replace(SCHEMA, segment_values={"tab": TABS}))


def draw(seed, count=6000, users=60):
    """Rows, their true logits, and a function from logits to a model's noisy scores."""
    random = np.random.default_rng(seed)
    user = random.integers(users, size=count)
    logits = random.normal(size=(count, 3)) + random.normal(size=(users, 1))[user] - 0.5
    labels = (random.random((count, 3)) < 1 / (1 + np.exp(-logits))).astype(np.int8)
    extras = {
        "long": labels[:, 1],
        "bought": np.where(labels[:, 0], labels[:, 2], -1).astype(np.int8),
        "weight(w)": random.choice([0, 0.5, 1, 2], count).astype(np.float32),
        "group(user)": user,
        "segment(tab)": random.choice(3, count, p=[0.7, 0.2, 0.1]),
    }

    def model(logits, noise):
        noisy = logits + noise * random.normal(size=logits.shape)
        return (1 / (1 + np.exp(-noisy))).astype(np.float32)

    return Rows(labels[:, 0], *np.empty((2, count, 0)), extras), logits, model


def in_parts(spec, rows, scores, parts, **options):
    total = Meter(spec, **options)
    for part in np.array_split(np.arange(len(rows)), parts):
        meter = Meter(spec, **options)
        meter.add(rows[part], scores[part])
        total.merge(meter)
    return total.metrics()


@pytest.mark.parametrize(("parts", "negative_weight"), [(1, 1), (3, 4)])
def test_every_metric_matches_scikit_learn(parts, negative_weight):
    rows, logits, model = draw(parts, 3000, 12)
    scores = model(logits, 0.5).round(2).clip(0.01, 0.99)  # With ties.
    extras = rows.extras
    frame = pd.DataFrame(scores, columns=["probability", "probability_long", "probability_bought"])
    frame = frame.assign(
        click=rows.labels,
        long=extras["long"],
        bought=np.where(extras["bought"] < 0, np.nan, extras["bought"]),
        w=extras["weight(w)"] * np.where(rows.labels, 1.0, negative_weight),
        user=extras["group(user)"],
        tab=np.array([*TABS])[extras["segment(tab)"]],
    )
    metrics = in_parts(replace(SPEC, negative_weight=negative_weight), rows, scores, parts)
    assert [*metrics["segments"]["tab"]] == [*TABS]
    assert feed.largest_error(metrics, frame) < 1e-6


def test_a_weight_of_two_is_the_row_twice():
    rows, logits, model = draw(0)
    scores, counts = model(logits, 0.5), (2 * rows.extras["weight(w)"]).astype(int)
    weighted = replace(rows, extras=rows.extras | {"weight(w)": counts.astype(np.float32)})
    ones = replace(rows, extras=rows.extras | {"weight(w)": np.ones(len(rows), np.float32)})
    index = np.repeat(np.arange(len(rows)), counts)
    once = dict(flatten("", SPEC.metrics(weighted, scores)))
    twice = dict(flatten("", SPEC.metrics(ones[index], scores[index])))
    figures = [key for key in once if not key.endswith(("rows", "clicks", "stderr"))]
    assert len(figures) > 50
    assert [once[key] for key in figures] == pytest.approx([twice[key] for key in figures])


def test_too_many_groups_are_sampled_alike_on_any_number_of_ranks():
    rows, logits, model = draw(0, 40_000, 4000)
    scores = model(logits, 0.5)
    exact = SPEC.metrics(rows, scores)
    one, five = (in_parts(SPEC, rows, scores, n, most_grouped_rows=6000) for n in (1, 5))
    assert (exact["group_share"], one["group_share"], five["group_share"]) == (1, 1 / 8, 1 / 8)
    assert one["group_auc"] == pytest.approx(five["group_auc"], abs=1e-12)
    assert 0 < abs(one["group_auc"] - exact["group_auc"]) < 3 * one["group_auc_stderr"]
    assert one["group_auc_stderr"] == pytest.approx(8**0.5 * exact["group_auc_stderr"], rel=0.2)


def test_a_segments_intervals_are_as_wide_as_its_figures_vary():
    found = []
    for seed in range(60):
        rows, logits, model = draw(seed, 3000, 3000)
        found.append(SPEC.metrics(rows, model(logits, 0.5))["segments"]["tab"]["home"])
    for key in ("auc", "logloss", "normalized_entropy", "calibration", "group_auc"):
        width = np.mean([np.diff(each["intervals"][key]) for each in found])
        assert width / 3.92 == pytest.approx(np.std([each[key] for each in found]), rel=0.25), key


def holds(rows, champion, candidate, **limits):
    comparison = Comparison(SPEC, rows, (champion, candidate))
    return " ".join(each.message for each in judge(comparison, PromotionConfig(**limits)).findings)


def test_a_better_candidate_with_one_broken_segment_is_held_back_by_name():
    rows, logits, model = draw(0, 20_000)
    champion, broken = model(logits, 1.2), logits.copy()
    assert not holds(rows, champion, model(logits, 0.1))
    broken[rows.extras["segment(tab)"] == 2, 0] = -0.5
    found = holds(rows, champion, candidate := model(broken, 0.1))
    assert SPEC.metrics(rows, candidate)["auc"] > SPEC.metrics(rows, champion)["auc"]
    assert "in the segment tab = shop" in found
    assert "home" not in found


def test_a_segment_with_few_clicks_is_guarded_by_its_log_loss():
    rows, logits, model = draw(0, 20_000)
    shop = rows.extras["segment(tab)"] == 2
    rows.labels[shop], logits[shop, 0] = np.arange(shop.sum()) < 5, -5
    champion = model(logits, 0.5)
    logits[shop, 0] = -3
    found = regressions(Comparison(SPEC, rows, (champion, model(logits, 0.1))), PromotionConfig())
    assert [each.startswith("log loss") and "tab = shop" in each for each in found.values()] == [
        True
    ]


def test_equally_good_models_rarely_fail_the_gates_on_parts():
    stopped = 0
    for seed in range(40):
        rows, logits, model = draw(seed)
        found = holds(rows, model(logits, 0.5), model(logits, 0.5), max_auc_loss=1)
        stopped += "segment" in found
    assert stopped <= 2


def test_another_label_or_the_order_within_groups_can_hold_a_candidate_back():
    rows, logits, model = draw(0, 20_000)
    champion = model(logits, 0.1)
    worse = np.column_stack([champion[:, :2], model(logits, 0.6)[:, 2]])
    assert "for bought" in holds(rows, champion, worse)
    assert "for bought" in Cost(*(SPEC.metrics(rows, s) for s in (champion, worse))).violation(
        QuantizeConfig()
    )
    users = rows.extras["group(user)"]
    means = (np.bincount(users, logits[:, 0]) / np.bincount(users))[users, None]
    within, between = model(logits - 0.8 * means, 0.9), model(means + 0.3 * (logits - means), 0.6)
    between[:, 1:] = within[:, 1:]
    found = holds(rows, within, between, max_auc_loss=1, max_calibration_loss=1)
    assert "AUC within groups" in found


def test_callers_must_know_of_outputs_that_move():
    one, two, three, turned = (
        load_recipe(settings=[f"data.other_labels={labels}"]).columns
        for labels in ([], ["a"], ["a", "b"], ["b", "a"])
    )

    def other_outputs(ours, theirs):
        return "".join(each.evidence for each in interface_changes(ours, theirs, PromotionConfig()))

    assert other_outputs(three, two) == other_outputs(one, one) == ""
    assert other_outputs(two, one) == "It has other outputs (label, a in place of label)."
    assert all([other_outputs(one, two), other_outputs(two, three), other_outputs(turned, three)])


def test_users_text_gives_distinct_names_that_mlflow_takes():
    from mlflow.utils.validation import _validate_metric_name

    values = ["a/b", "a?b", "..", "", "東京", "x" * 400]
    names = dict(flatten("test", {"segments": {"tab": {v: {"auc": 1} for v in values}}}))
    assert len(names) == len(values)
    for name in names:
        _validate_metric_name(name)

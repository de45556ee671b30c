"""An interval holds the truth as often as it says, or there is none; and then no verdict either."""

import time
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest

from clickmill.config.export import QuantizeConfig
from clickmill.config.operations import PromotionConfig
from clickmill.config.recipe import parse_recipe
from clickmill.metrics import evidence
from clickmill.metrics.counts import flatten, metrics_of
from clickmill.metrics.evidence import FEWEST, Z95
from clickmill.metrics.paired import Paired
from clickmill.modeling.evaluation.differences import Comparison, in_words
from clickmill.modeling.evaluation.meter import MetricSpec
from clickmill.modeling.quantization.gate import Cost
from clickmill.operations.experiments.sweep import Search
from clickmill.operations.promotion import judging
from clickmill.operations.promotion.chance import check_chance
from clickmill.operations.registry import series
from clickmill.operations.report.charts import draw_days
from clickmill.operations.report.figures import importance, rows_to_permute
from clickmill.operations.result import describe_best, metric_fields
from clickmill.schema.columns import Schema
from clickmill.schema.rows import Rows
from tests.modeling.evaluation.test_meter import SPEC, draw

AUCS = (0.6, 0.75, 0.85, 0.97)


def two_models(clicks, others=400, auc=0.75, seed=0):
    """Labels, and the scores of two models that are alike, and whose true AUC is the given one."""
    labels = (np.arange(clicks + others) < clicks).astype(np.int8)
    shared, *own = np.random.default_rng(seed).normal(size=(3, len(labels)))
    signal = 2**0.5 * NormalDist().inv_cdf(auc) * labels + 0.9 * shared
    scores = (1 / (1 + np.exp(3 - signal - 0.19**0.5 * noise)) for noise in own)
    return labels, *(each.astype(np.float32) for each in scores)


def coverage(clicks, auc, draws):
    """The shares of intervals that hold the true AUC, and the true difference of 0."""
    held = np.zeros(2)
    for seed in range(draws):
        labels, *scores = two_models(clicks, auc=auc, seed=seed)
        paired = Paired(labels, scores)
        first, second = paired.before, paired.after
        held += (
            abs(first["auc"] - auc) <= Z95 * first["auc_stderr"],
            abs(second["auc"] - first["auc"]) <= Z95 * paired.population_stderr("auc"),
        )
    return held / draws


def compared(labels, *scores):
    return Comparison(MetricSpec(), Rows(labels, *np.empty((2, len(labels), 0))), scores)


def test_from_the_threshold_on_intervals_hold_the_truth_nine_times_in_ten(monkeypatch):
    found = np.array([coverage(FEWEST, auc, 500) for auc in AUCS])
    assert found.min() >= 0.9
    monkeypatch.setattr(evidence, "FEWEST", 1)
    assert coverage(FEWEST // 2, 0.7, 1000)[0] < 0.915 < coverage(FEWEST, 0.7, 1000)[0]


@pytest.mark.parametrize("count", [1, 2, 7, FEWEST - 1, FEWEST])
@pytest.mark.parametrize("rare", ["click", "non-click"])
def test_too_few_of_either_class_give_no_interval_and_no_verdict(count, rare):
    labels, good, _ = two_models(count, 2000, auc=0.97)
    if rare == "non-click":
        labels, good = 1 - labels, 1 - good
    comparison, enough = compared(labels, good, 1 - good), count >= FEWEST
    assert ("±" in metric_fields(comparison.before)["AUC"]) == enough
    assert (f"only {count} {rare}" in metric_fields(comparison.before)["AUC"]) != enough
    assert [line["interval"] is not None for line in comparison.lines()] == [enough] * 2
    assert (in_words(comparison.lines()[0]) == "worse") == enough
    assert judging.is_clearly_better(compared(labels, 1 - good, good)) == enough

    config = QuantizeConfig(max_calibration_shift=1e9)
    assert bool(Cost(comparison.before, comparison.after).violation(config)) == enough
    assert Cost(comparison.before, comparison.after).violation(QuantizeConfig())
    findings = judging.judge(compared(labels, good, good), PromotionConfig()).findings
    assert [each.subject for each in findings] == ([] if enough else ["too few rows"])
    assert all(f"only {count} {rare}" in each.message for each in findings)


@pytest.mark.parametrize("heavy", [slice(0, 3), slice(-3, None)], ids=["clicks", "non-clicks"])
def test_a_few_rows_that_carry_the_weight_give_no_interval(heavy):
    labels, *scores = two_models(500, 2000)
    weights = np.random.default_rng(0).lognormal(size=len(labels))
    assert Paired(labels, scores, weights=weights).population_stderr("auc") > 0
    weights[heavy] = 5000
    paired = Paired(labels, scores, weights=weights, drawn_from=10**6)
    assert paired.before["auc_stderr"] is paired.population_stderr("logloss") is None
    assert "weight" in paired.shortage
    assert paired.record.auc_stderr is None
    assert not paired.decides((-1, 0.0))


def test_perfect_separation_has_an_interval_by_the_rule_of_three():
    labels, perfect, _ = two_models(30, auc=1 - 1e-12)
    metrics = metrics_of(labels, perfect, 1)
    assert (metrics["auc"], Z95 * metrics["auc_stderr"]) == pytest.approx((1, 3 / 30))
    assert compared(labels, perfect, perfect / 2).difference("auc").stderr > 0.01
    assert compared(labels, perfect, perfect).difference("auc").stderr == 0
    assert [*check_chance(metrics, metrics)] == []


def test_each_label_segment_and_set_of_groups_is_judged_on_its_own_rows():
    rows, logits, model = draw(0, users=8)
    shop = rows.extras["segment(tab)"] == 2
    rows.labels[shop] = np.arange(shop.sum()) < 4
    rows.extras["bought"][rows.labels == 0] = -1
    rows.extras["long"][:] = np.arange(len(rows)) < 6
    comparison = Comparison(SPEC, rows, (model(logits, 2), model(logits, 0.1)))
    errors = {key: value for key, value in flatten("t", comparison.after) if "stderr" in key}
    for key, value in errors.items():
        is_rare = any(part in key for part in ("group", "long", "shop"))
        assert (value is None) == is_rare, key
    assert comparison.after["segments"]["tab"]["shop"]["intervals"] == {}
    for line in comparison.lines():
        is_rare = any(part in line["title"] for part in ("groups", "long", "shop"))
        assert in_words(line).startswith("not judged (") == is_rare, line


def test_a_segment_without_clicks_does_not_fail_on_slightly_higher_scores():
    rows, logits, model = draw(0)
    shop = rows.extras["segment(tab)"] == 2
    rows.labels[shop], logits[shop, 0] = 0, -7
    champion = model(logits, 0)
    logits[shop, 0] = -6.5
    comparison = Comparison(SPEC, rows, (champion, model(logits, 0)))
    assert judging.regressions(comparison, PromotionConfig()) == {}


def test_the_check_for_chance_goes_by_the_splits_that_have_enough():
    good, useless, lucky, unlucky = (
        metrics_of(*two_models(clicks, others, auc)[:2], 1)
        for clicks, others, auc in (
            (99, 400, 0.8),
            (99, 400, 0.5),
            (1, 9000, 0.999),
            (1, 9000, 0.01),
        )
    )

    def found(val, test):
        return [(each.subject, each.effect) for each in check_chance(val, test)]

    assert found(good, unlucky) == [("metrics", "note")]
    assert found(useless, lucky) == [("metrics", "note"), ("chance", "hold")]
    assert found(lucky, lucky) == [("too few rows", "hold")]


def test_a_day_with_few_clicks_neither_breaches_a_limit_by_chance_nor_clears_one():
    limits = {"min_champion_auc": 0.7, "max_champion_calibration_error": 0.1}
    recipe = parse_recipe({"schedule": limits})

    def day(clicks, predicted):
        labels, scores, _ = two_models(clicks, 5000, auc=0.3)
        own = metrics_of(labels, scores * (predicted / scores.sum()), 1)
        del own["normalized_entropy"]
        return series.Point(day=None, version=1, time=time.time(), **own)

    bad, quiet = day(200, 200), day(1, 3)
    points = (bad, quiet, day(0, 2), day(1, 100), day(0, 100))
    assert [len(series.breaches(point, recipe)) for point in points] == [1, 0, 0, 1, 2]
    assert series.last_judged([bad, quiet], recipe) == bad
    assert "only 1 click" in quiet.describe()
    assert "too few clicks" in draw_days({"2030-02-01": vars(bad), "2030-02-02": vars(quiet)})
    assert "too few clicks" in draw_days({"2030-02-02": vars(quiet)})


def test_a_sweep_on_too_few_clicks_prunes_nothing_and_keeps_the_recipe(tmp_path):
    search = Search(parse_recipe({}), str(tmp_path / "search.json"), 12)
    while trial := search.ask():
        val = metrics_of(*two_models(2, seed=trial.number)[:2], 1)
        assert not any(search.should_prune(trial, n / 8, val["auc"]) for n in range(1, 9))
        trial.state, trial.val = "finished", val
        search.tell(trial)
    assert search.best.number == 1
    assert search.best.val["auc"] < max(trial.val["auc"] for trial in search.trials)
    assert describe_best(search.best.shown()).startswith("none, as")


def test_importance_has_an_interval_only_with_enough_clicks():
    labels, scores, _ = two_models(FEWEST)
    rows = Rows(labels, scores[:, None], np.empty((len(labels), 0), np.int64))
    spec = MetricSpec(Schema.of("y", ["x"], []))
    errors = [
        importance(lambda dense, ids: dense[:, 0], some, spec)["x"]["stderr"]
        for some in (rows, replace(rows, labels=labels * (np.arange(len(rows)) < 3)))
    ]
    assert errors[0] > 0
    assert errors[1] is None
    assert 0.002 * rows_to_permute(10**5, 30, {"rows": 10**5, "clicks": 200}) > 1.5 * FEWEST

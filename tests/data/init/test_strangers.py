"""``init`` on logs as strangers have them: its recipe must be right, and pass a run's checks."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from clickmill.core.errors import UserError
from clickmill.data.init import trial
from clickmill.data.init.draft import draft_recipe
from clickmill.data.init.given import given_settings
from clickmill.data.quality.data_checks import review
from clickmill.data.quality.repeats import repeated_share
from clickmill.data.quality.strength import leaking_features
from clickmill.data.sources.discovery import find_sources
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Manifests, Store
from components.execution import execute

START, DAY = 1_700_006_400, 86_400  # Midnight of 2023-11-15


class Log:
    """A file, what ``init`` makes of it, and a run's stages up to the features."""

    def __init__(self, folder):
        self.folder, self.path = folder, folder / "log"

    def save(self, frame, **form):
        pd.DataFrame(frame).to_csv(self.path, index=False, **form)
        return self

    def init(self, *settings, label=None, files=None):
        paths = [str(self.folder / each) for each in files or [self.path]]
        draft = draft_recipe(paths, str(self.folder), *given_settings(settings, label))
        (self.folder / "recipe.toml").write_text(draft.text)
        self.recipe = load_recipe(str(self.folder / "recipe.toml"))
        self.warnings = " ".join(draft.warnings)
        self.uses = {name: f"{use}: {why}" for name, use, why in draft.decisions}
        return self.recipe.data

    def follow(self, error, setting):
        """Run ``init`` again with the option that an error advises."""
        words = shlex.split(re.search(rf"--set ('{setting}=.*?'|{setting}=\w+)", str(error))[0])
        return self.init(words[1])

    def run(self):
        """The subjects of the stops and holds. ``features`` then has the splits."""
        store, recipe, outputs = Store(str(self.folder / "store")), self.recipe, {}
        sources = find_sources(recipe.data, store.root, past=recipe.columns.past)
        for stage in ("preprocess", "features"):
            outputs[stage] = execute(store, stage, recipe, sources, outputs)
        found = review(store, outputs["preprocess"].path, recipe.checks, None, False, recipe.data)
        self.manifests = manifests = Manifests.of(outputs)
        self.features = manifests.features
        self.strong = {name for name, *_ in leaking_features(manifests, "train")}
        held = ["leak"] if self.strong - {*recipe.checks.trusted_columns} else []
        held += ["repeated held-out rows"] if repeated_share(manifests) else []
        return [each.subject for each in found.findings if each.effect != "note"] + held


def shop(random, rows=4000, **more):
    item = random.integers(60, size=rows)
    clicked = (random.random(rows) < 0.15 + 0.3 * (item % 2)) * 1
    user = random.integers(200, size=rows)
    return pd.DataFrame({"clicked": clicked, "user_id": user, "item_id": item, **more})


def over_days(random, shares, rows):
    """Unix seconds, with these shares of the rows on each day."""
    days = random.choice(len(shares), rows, p=np.divide(shares, np.sum(shares)))
    return START + days * DAY + random.integers(DAY, size=rows)


@pytest.mark.parametrize("name", ["item_id", "movieId", "itemid", "asin", "ad:token", "Artikel"])
def test_the_item_stays_although_sampled_negatives_make_it_strong(log, random, name):
    clicked = random.random(9000) < 1 / 3
    item = np.where(clicked, random.zipf(1.3, 9000) % 2500, random.integers(2500, size=9000))
    item = random.permutation(2500)[item]
    price, cost = random.random(2500)[item], clicked + random.random(9000)
    user = random.integers(300, size=9000)
    columns = {name: item, "user": user, "price": price, "age": user % 50, "cost": cost}
    data = log.save(columns | {"label": clicked * 1}).init()
    assert (data.categories, data.numbers) == ([name, "user"], ["price", "age"])
    assert log.run() == []
    assert name in log.strong


@pytest.mark.parametrize("copied", [[1], [0, 1]], ids=["clicks", "all rows"])
def test_true_copies_of_users_and_items_still_hold_the_version(log, random, copied):
    user, item = random.integers(500, size=(2, 6000))
    frame = pd.DataFrame({"y": (random.random(6000) < 0.15) * 1, "user": user, "item": item})
    log.save(pd.concat([frame, frame[frame.y.isin(copied)]]).sample(frac=1, random_state=0)).init()
    assert log.run() == ["repeated held-out rows"]


def test_an_item_that_only_clicks_have_is_a_leak(log, random):
    frame = shop(random)
    frame["product_id"] = frame.item_id.where(frame.clicked == 1).astype("Int64")
    frame["article"] = np.where(frame.clicked, frame.item_id + 1, 0)
    frame["page"] = [f"p{n}" for n in frame.clicked * 100 + random.integers(100, size=len(frame))]
    assert log.save(frame).init().categories == ["user_id", "item_id"]
    assert log.recipe.checks.trusted_columns == ["item_id"]


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("timestamp:float", lambda times: times),
        ("unixReviewTime", lambda times: times),
        ("zeit", lambda times: times * 1000),
        ("order_date", lambda times: pd.to_datetime(times, unit="s").strftime("%Y-%m-%d")),
        ("start_time", lambda times: pd.to_datetime(times, unit="s")),
        ("ts", lambda times: times - START),
    ],
)
def test_the_only_time_splits_a_log_that_is_sorted_by_user(log, random, name, spell):
    times = START + random.integers(25, size=4000) * 20 * DAY + random.integers(DAY, size=4000)
    assert log.save(shop(random, **{name: spell(times)}).sort_values("user_id")).init().time == name
    assert log.run() == []
    spans = log.features.times.splits
    assert spans["train"][1] < spans["val"][0] <= spans["val"][1] < spans["test"][0]
    assert log.features.rows["val"] > 200


def test_a_date_of_the_user_or_the_item_is_not_the_event_time(log, random):
    frame = shop(random).sort_values("user_id")
    dates = pd.to_datetime(START - random.integers(900, size=200) * DAY, unit="s")
    for name, owner in (("signupDate", "user_id"), ("available", "item_id"), ("alta", "user_id")):
        data = log.save(frame.assign(**{name: dates[frame[owner]]})).init()
        assert (data.time, data.split) == (None, "random")


def test_typed_headers_and_a_rating(log, random):
    stars, item = random.integers(1, 6, 3000), random.integers(60, size=3000)
    columns = {
        "user_id:token": random.poisson(30, 3000),
        "item_id:token": [f"Film|{n}, The" for n in item],
        "rating:float": stars,
        "level:float": item % 5,
        "genre:token_seq": np.array(["Drama", "War Drama Crime", "Crime War"])[item % 3],
        "taste:float_seq": "1 0 2",
    }
    for label in ("rating", None):
        data = log.save(columns, sep="\t").init(label=label)
        assert (data.label, data.positive) == ("rating:float", ">= 4")
    assert "4 or more count as a click" in log.warnings
    assert (data.categories, data.numbers) == ([*columns][:2], ["level:float"])
    assert (data.lists, data.list_separator) == ({"genre:token_seq": 3}, " ")
    assert data.vectors == {"taste:float_seq": 3}
    assert log.run() == []
    assert sum(log.features.clicks.values()) == np.sum(stars >= 4)
    assert log.init("data.positive=>= 3", label="rating").positive == ">= 3"


@pytest.mark.parametrize("form", ["typed", "[{}, {}]", "[{} {}]", "{},{}", "{} {}", "{}|{}"])
def test_a_list_of_floats_is_a_vector_and_lists_of_ids_stay(log, random, form):
    frame = shop(random, 500, seen=[f"N{n} N{n + 1} N7" for n in range(50)] * 10)
    vectors = random.normal(size=(500, 2)).round(4).tolist()
    if form == "typed":
        frame.assign(taste=vectors).to_parquet(log.path)
    else:
        log.save(frame.assign(taste=[form.format(*each) for each in vectors]))
    data = log.init()
    assert (data.categories, data.lists) == (["user_id", "item_id"], {"seen": 3})
    assert data.vectors == {"taste": 2}


def test_lists_of_floats_of_several_lengths_are_left_out(log, random):
    prices = [random.random(size).tolist() for size in random.integers(1, 5, 500)]
    shop(random, 500, prices=prices).to_parquet(log.path)
    assert log.init().columns.features == ("user_id", "item_id")
    assert "Column prices is left out, because it holds lists of floats" in log.warnings


def test_a_position_and_a_propensity_are_not_known_before_ranking(log, random):
    later = ("position", "adRank", "slot", "display_pos:float", "propensity_score", "action_prob")
    before = ("sales_rank", "slot_id", "churn_propensity", "page_rank")
    columns = {name: random.integers(1, 9, 4000) for name in (*later, *before)}
    frame = shop(random, **columns, ad_position=random.choice(["top", "side"], 4000))
    features = log.save(frame).init().columns.features
    assert {*features} == {"user_id", "item_id", "ad_position", *before}
    assert log.recipe.data.position == "position"
    assert all("not known before ranking" in log.uses[name] for name in later[1:])
    assert "slot" in log.init('checks.trusted_columns=["slot"]').columns.features


@pytest.mark.parametrize("fault", ["fractions", "negative", "only in clicks"])
def test_a_position_that_no_bias_can_be_learnt_for_is_left_out(log, random, fault):
    frame, places = shop(random), random.integers(1, 9, 4000)
    frame["position"] = {
        "fractions": places / 2,
        "negative": places - 2,
        "only in clicks": places * frame.clicked,
    }[fault]
    data = log.save(frame).init()
    assert (data.position, data.columns.features) == (None, ("user_id", "item_id"))


@pytest.mark.parametrize(
    ("label", "count", "rate"),
    [
        ("clicks", "impressions", 0.002),
        ("Click", "Impression", 0.05),
        ("numClicks", "views", 0.05),
        ("clicked", "n_imps", 0.003),
        ("ctr", "shows", 0.05),
    ],
)
def test_aggregated_rows_are_refused_and_the_advice_gives_the_true_rate(
    log, random, label, count, rate
):
    frame = shop(random, 12_000).drop(columns="clicked").drop_duplicates()
    shown = random.integers(1, 60, len(frame))
    clicks = random.binomial(shown, rate)
    clicks = np.minimum(clicks, 1) if rate < 0.01 else clicks
    true = clicks.sum() / shown.sum()
    log.save(frame.assign(**{count: shown, label: clicks / shown if label == "ctr" else clicks}))
    with pytest.raises(UserError, match=f"aggregated rows.* click rate is {true:.2%}") as refusal:
        log.init(label=label)
    halves = ((1, clicks), (0, shown - clicks))
    rows = pd.concat(frame.assign(clicked=each, weight=weight) for each, weight in halves)
    log.save(rows[rows.weight > 0])
    with pytest.raises(UserError, match=r"aggregated rows.*data\.weight=weight"):
        log.init()
    assert log.follow(refusal.value, "data.weight").columns.features == ("user_id", "item_id")
    assert float(re.search(r"[\d.]+", log.uses["clicked"])[0]) == pytest.approx(100 * true, 0.02)
    assert log.run() == []
    assert log.features.base_rates[0] == pytest.approx(true, rel=0.15)


def test_earlier_impressions_and_a_product_s_weight_are_features(log, random):
    counts = {name: random.integers(1, 50, 4000) for name in ("impressions", "views", "weight")}
    frame = shop(random, **counts, sample_weight=random.integers(1, 3, 4000))
    frame["user_impressions_7d"] = 1 + random.poisson(5 + frame.clicked)
    data = log.save(frame).init()
    assert (data.numbers, data.weight) == ([*counts, "user_impressions_7d"], "sample_weight")
    frame = shop(random, views=counts["views"], phone=["S21 5G", "Pixel 7", "Mi 9", "LG"] * 1000)
    data = log.save(frame.rename(columns={"clicked": "clicks"})).init()
    assert (data.numbers, data.lists) == (["views"], {})


SIZES = {
    "quiet weekends": [1, 1, 1, 1, 1, 0.04, 0.04] * 2 + [1],
    "a long tail": [1] * 5 + [0.01] * 20,
    "a slow start": [0.002] * 15 + [1] * 4,
    "two days": [1, 1],
}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("stay", [None, 1, 3], ids=["steady", "in bursts", "for three days"])
def test_a_healthy_log_of_any_shape_runs(log, random, sizes, stay):
    frame = shop(random, 12_000, at=over_days(random, SIZES[sizes], 12_000))
    if stay:
        frame["user_id"] = (frame["at"] - START) // DAY * 4 + random.integers(4 * stay, size=12_000)
        frame["clicked"] &= random.random(12_000) < random.beta(3, 2, 200)[frame.user_id]
    frame["age"] = random.integers(18, 70, 200)[frame.user_id]
    assert log.save(frame.sort_values("user_id")).init().time == "at"
    assert log.run() == []
    assert log.features.rows["val"] >= 1000
    assert log.recipe.checks.enabled
    assert log.recipe.retention.days


def test_users_who_stay_a_few_days_need_no_looser_check(log, random):
    frame = shop(random, 20_000, at=over_days(random, [1] * 20, 20_000))
    frame["user_id"] = (frame["at"] - START) // DAY * 3 + random.integers(7, size=20_000)
    frame["clicked"] = (random.random(20_000) < random.beta(2, 5, 70)[frame.user_id]) * 1
    log.save(frame.assign(age=random.integers(18, 70, 70)[frame.user_id])).init()
    assert not {"accept", "max_click_rate_factor"} & log.recipe.checks.model_fields_set
    assert log.run() == []


@pytest.mark.parametrize("in_bursts", [False, True])
@pytest.mark.parametrize("fault", [{"price": np.nan}, {"clicked": 0}])
def test_a_broken_day_stops_init_unless_it_is_old_or_accepted(log, random, in_bursts, fault):
    times = over_days(random, [1] * 12, 12_000)
    frame, day = shop(random, 12_000, at=times, price=random.random(12_000)), (times - START) // DAY
    if in_bursts:
        frame["user_id"] = day * 5 + frame.user_id % 5

    def broken_on(number):
        return frame.assign(**{c: frame[c].mask(day == number, v) for c, v in fault.items()})

    with pytest.raises(UserError, match=r"2023-11-25 .* looks broken") as refusal:
        log.save(broken_on(10)).init()
    log.follow(refusal.value, "checks.accept")
    assert log.run() == []
    log.save(broken_on(2)).init()
    assert "2023-11-17 is unlike the days before it" in log.warnings
    assert log.run() == []


def test_a_few_bad_rows_are_allowed_for_and_many_stop_init(log, random):
    frame = shop(random, at=over_days(random, [1] * 3, 4000)).astype("Int64")
    frame.loc[:4, "clicked"], frame.loc[7:8, "at"] = None, [None, 0]
    data = log.save(frame.assign(age=["unknown", *range(20, 59)] * 100)).init()
    assert (data.time, data.max_bad_rows, data.categories[-1]) == ("at", 7, "age")
    assert log.run() == []
    frame.loc[:99, "clicked"] = None
    with pytest.raises(UserError, match=r"line 2, column clicked.*data\.max_bad_rows"):
        log.save(frame).init()
    assert log.init("data.max_bad_rows=200").max_bad_rows == 200


def test_repeated_rows_stop_init(log, random):
    frame = shop(random, at=over_days(random, [1] * 3, 4000))
    with pytest.raises(UserError, match="repeat rows of the same file"):
        log.save(pd.concat([frame, frame])).init()


def test_small_days_keep_rows_on_which_the_next_night_is_compared(log, random):
    log.save(shop(random, 30_000, at=over_days(random, [1] * 30, 30_000))).init()
    assert (log.run(), log.recipe.train.catch_up) == ([], False)
    assert log.recipe.promotion.min_rows <= log.features.rows["val"] < 3000


def test_a_small_share_of_held_out_rows_is_said_with_the_way_to_more(log, random):
    frame = shop(random, 45_000, at=np.sort(over_days(random, [1] * 20, 45_000)))
    (log.folder / "shown").mkdir()
    frame[:20_000].to_parquet(log.folder / "shown/train.parquet")
    frame[20_000:].to_parquet(log.folder / "shown/test.parquet")
    assert log.init(files=["shown/test.parquet", "shown/train.parquet"]).test_fraction is None
    assert (log.recipe.name, log.recipe.train.catch_up) == ("shown", True)
    text = (log.folder / "recipe.toml").read_text()
    assert re.search(r"\n# test_fraction = 0.1  # Now only 1,1\d\d rows", text)


def test_of_a_large_log_only_the_newest_files_are_tried(log, random, monkeypatch):
    log.path.mkdir()
    for day in range(1, 6):
        frame = shop(random, price=random.random(4000) if day < 5 else np.nan)
        frame.to_csv(log.path / f"2023-11-0{day}.csv", index=False)
    monkeypatch.setattr(trial, "_MOST_BYTES", 200_000)
    with pytest.raises(UserError, match=r"2023-11-05\.csv looks broken"):
        log.init()
    log.init('data.exclude=["2023-11-05.csv"]')
    assert "tried only on its newest 1 file" in log.warnings


def test_a_time_format_needs_no_column_and_other_sections_are_refused(log, random):
    days = [f"02/0{day}/2030" for day in random.integers(1, 9, 4000)]
    data = log.save(shop(random, date=days)).init("data.time_format=%m/%d/%Y")
    assert (data.time, data.time_format) == ("date", "%m/%d/%Y")
    with pytest.raises(UserError, match=r"--set train\.epochs: init takes only"):
        log.init("train.epochs=2")


def test_hive_s_lists_under_a_name_that_is_a_number(log, random):
    frame = shop(random).assign(**{"301": ["a\x02b", "c", "b\x02c\x02a", "a"] * 1000})
    assert log.save(frame, sep="\x01").init().lists == {"301": 3}
    assert log.run() == []

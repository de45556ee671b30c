"""``init`` where a column's name misleads or says little, so that its values must decide."""

import numpy as np
import pandas as pd
import pytest

from clickmill.core.errors import UserError
from tests.data.init.test_strangers import DAY, START, over_days, shop


@pytest.mark.parametrize("fillers", [2, 3, 100])
@pytest.mark.parametrize("alone", [False, True], ids=["beside the item", "alone"])
def test_the_clicked_product_is_a_leak_whatever_non_clicks_hold(log, random, fillers, alone):
    frame = shop(random)
    frame["product_id"] = (frame.item_id + 1).where(frame.clicked == 1, -(frame.user_id % fillers))
    frame.loc[frame.index[frame.clicked == 1][:2], "product_id"] = 0
    log.save(frame.drop(columns="item_id") if alone else frame).init()
    assert log.uses["product_id"].startswith("left out: alone gives the label away")


@pytest.mark.parametrize("items", [2500, 200_000])
def test_a_strong_item_is_trusted_with_a_warning_unless_another_was_shown(log, random, items):
    clicked, user = random.random(9000) < 1 / 3, random.integers(300, size=9000)
    track = np.where(clicked, random.zipf(1.5, 9000) % items, random.integers(items, size=9000))
    columns = {"y": clicked * 1, "user": user, "track_id": track}
    columns |= {"artist_id": track % 2, "job": user % 20}
    assert log.save(columns).init().categories == [*columns][1:]
    assert "Column track_id alone gives the label away" in log.warnings
    log.save(columns | {"item_id": random.integers(60, size=9000)}).init()
    assert log.uses["track_id"].startswith("left out")


@pytest.mark.parametrize(
    ("label", "count", "rate"),
    [
        ("clicks", "daily_impressions", 0.002),
        ("metrics.clicks", "metrics.impressions", 0.03),
        ("clicks", "times_seen", 0.002),
        ("click", "views", 0.03),
        ("clicked", "count", 0.003),
        ("clicked", "n_events", 0.01),
    ],
)
def test_aggregated_rows_are_refused_under_other_names(log, random, label, count, rate):
    shown = random.integers(1, 60, 6000)
    clicks = np.minimum(random.binomial(shown, rate), 1 if rate < 0.03 else 60)
    log.save(shop(random, 6000).drop(columns="clicked").assign(**{count: shown, label: clicks}))
    with pytest.raises(UserError, match=f"aggregated rows.* is {clicks.sum() / shown.sum():.2%}"):
        log.init()


def test_too_few_clicks_to_tell_aggregated_rows_give_a_warning(log, random):
    views = np.tile(np.arange(1, 41), 10)
    clicked = (np.diff(np.cumsum(views) // 700, prepend=0) > 0) * 1
    assert log.save(shop(random, 400, views=views).assign(clicked=clicked)).init().numbers
    assert "If the rows are aggregated instead" in log.warnings


@pytest.mark.parametrize("name", ["frequency", "weight", "impressions"])
def test_a_count_that_lowers_the_rate_is_a_feature_but_a_sampling_weight_stops(log, random, name):
    frame = shop(random, **{name: random.geometric(0.2, 4000)})
    frame["clicked"] = (random.random(4000) < 0.5 / frame[name] ** 1.5) * 1
    assert name in log.save(frame).init().columns.features
    with pytest.raises(UserError, match=rf"aggregated rows.*data\.weight={name}"):
        log.save(frame.assign(**{name: 10 - 9 * frame.clicked})).init()


@pytest.mark.parametrize("broken", [9, 8])
def test_ids_respelt_on_one_day_do_not_switch_the_check_off(log, random, broken):
    frame = shop(random, 20_000, at=over_days(random, [1] * 10, 20_000))
    respelt = ((frame["at"] - START) // DAY == broken) & (random.random(20_000) < 0.95)
    frame["item_id"] = np.where(respelt, "i", "") + frame.item_id.astype(str)
    with pytest.raises(UserError, match=f"2023-11-{15 + broken} .* looks broken") as refusal:
        log.save(frame).init()
    log.follow(refusal.value, "checks.ignore_columns")
    assert log.run() == []


def test_positions_and_propensities_are_known_by_their_key_word(log, random):
    later = ["widget_position", "reco_rank", "rank_in_session", "display_order", "rank_on_page"]
    later += ["estimated_propensity", "item_propensity", "propensity_est"]
    before = ["avg_position", "prev_rank", "rank_7d", "slot_width", "propensity_to_buy", "num_ips"]
    frame = shop(random, **{name: random.integers(1, 9, 4000) for name in later + before})
    frame["position"] = np.where(random.random(4000) < 0.01, "?", frame.reco_rank.astype(str))
    assert {*log.save(frame).init().columns.features} == {"user_id", "item_id", *before}


@pytest.mark.parametrize("name", ["campaign_timestamp", "first_view_time"])
def test_the_values_overrule_the_name_of_the_only_time(log, random, name):
    frame = shop(random, **{name: over_days(random, [1] * 5, 4000)})
    assert log.save(frame.sort_values("user_id")).init().time == name
    assert f"{name} is taken as the event time, although" in log.warnings
    frame["campaign"] = random.integers(30, size=4000)
    frame[name] = frame.groupby("campaign")[name].transform("min")
    assert log.save(frame).init().time is None
    assert f"{name} has one value for each campaign" in log.warnings


def test_news_that_is_shown_for_a_day_keeps_its_date_and_a_gappy_time_is_named(log, random):
    frame = shop(random, log_date=pd.to_datetime(over_days(random, [1] * 6, 4000), unit="s"))
    dates = frame.log_date.dt
    news = frame.assign(log_date=dates.date, item_id=dates.day * 100 + frame.item_id)
    assert log.save(news.rename(columns={"log_date": "partition_date"})).init().time
    assert log.save(frame.assign(log_date=frame.log_date[frame.index % 10 > 2])).init().time is None
    assert "log_date is missing in 30% of the rows" in log.warnings


@pytest.mark.parametrize("name", ["member_created", "updated_at", "created_at"])
def test_a_user_s_date_is_the_event_time_only_if_users_hardly_repeat(log, random, name):
    frame, times = shop(random), over_days(random, [1] * 5, 4000)
    assert log.save(frame.assign(**{name: times[frame.user_id]})).init().time is None
    assert f"{name} has one value for each user_id" in log.warnings
    frame["user_id"] = frame.index % 3900
    assert log.save(frame.assign(**{name: times[frame.user_id]})).init().time == name


def test_lists_with_spaces_are_lists_or_left_out_by_name(log, random):
    def lists(words, mark=" "):
        return [mark.join(random.choice(words, 3, replace=False)) for _ in range(1000)]

    city = random.choice(["New York", "New Delhi", "San Jose", "York", "San Diego"], 1000)
    frame = shop(random, 1000, colours=lists(["red", "blue", "green"]), city=city)
    assert log.save(frame).init().lists == {"colours": 3}
    assert log.run() == []
    assert log.init('data.list_separator=" "').lists == {"colours": 3, "city": 2}
    frame = frame.assign(history=lists(np.arange(900).astype(str)), tags=lists([*"abcd"], "|"))
    data = log.save(frame).init()
    assert (data.lists, data.categories) == ({"tags": 3}, ["user_id", "item_id", "city"])
    for name in ("colours", "history"):
        assert f"Column {name} is left out, because it holds lists with ' '" in log.warnings


@pytest.mark.parametrize(
    ("form", "length"),
    [
        ("0.{}|-1.{}|", 2),
        ("[5.{}e+01,1.{}e-01]", 2),
        ("(8,[0,1],[0.{},-1.{}])", 8),
        ("0,{}|-1,{}", 0),
    ],
)
def test_vectors_in_other_notations_are_never_ids(log, random, form, length):
    taste = [form.format(*each) for each in random.integers(11, 99, (500, 2))]
    query = ["0.5 1.5", *["shoes", "hats", "socks"] * 33] * 5
    data = log.save(shop(random, 500, taste=taste, query=query)).init()
    assert (data.categories, data.lists) == (["user_id", "item_id", "query"], {})
    assert data.vectors == ({"taste": length} if length else {})
    assert length or "Column taste is left out, because it holds lists of floats" in log.warnings

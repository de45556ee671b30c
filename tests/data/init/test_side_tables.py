"""``init`` on several tables: it must find the log, each join, and the leaks that joins bring."""

import tomllib

import numpy as np
import pandas as pd
import pytest

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.init import raw_sample, trial
from clickmill.data.init.draft import draft_recipe
from clickmill.data.shards.row_sets import RowSet
from clickmill.operations.recipes import load_recipe
from clickmill.schema.rows import Rows
from tests.data.init.test_strangers import DAY, START, over_days, shop

ROWS = 3000


def save(log, **tables):
    """Write each table under its name, whose last word is its format. Returns the files."""
    files = [".".join(name.rsplit("_", 1)) for name in tables]
    for file, table in zip(files, tables.values(), strict=True):
        frame, path = pd.DataFrame(table), log.folder / file
        path.parent.mkdir(parents=True, exist_ok=True)
        if file.endswith("parquet"):
            frame.to_parquet(path, row_group_size=max(len(frame) // 40, 1))
        elif file.endswith("jsonl"):
            frame.to_json(path, orient="records", lines=True)
        else:
            frame.to_csv(path, index=False)
    return files


def joins_of(log):
    """Each join's settings, by the last part of its path."""
    return {
        join.paths[0].rpartition("/")[2]: join.model_dump(exclude_defaults=True, exclude={"paths"})
        for join in log.recipe.data.joins
    }


def users(random, key="user_id", count=200, **more):
    return {key: range(count), "age": random.integers(18, 80, count), **more}


def items(random, key="item_id", **more):
    return {key: range(60), "price": random.random(60).round(3), **more}


def pages(random):
    """Requests with five items each, and the rows of their clicks."""
    frame = shop(random, ROWS, request_id=np.arange(ROWS) // 5)
    frame["user_id"] = frame.groupby("request_id").user_id.transform("first")
    frame["ts"] = START + frame.request_id * 100
    frame = frame.drop_duplicates(["request_id", "item_id"])
    return frame.drop(columns="clicked"), frame[frame.clicked == 1]


@pytest.mark.parametrize("given", ["files", "reversed", "folder"])
def test_the_log_is_told_from_side_tables_of_any_format_and_size(log, random, given):
    days = {f"shop/events_2030-02-0{day}_csv": shop(random, 1000) for day in (1, 2)}
    tables = {
        "shop/users_parquet": users(random, count=5000, is_premium=random.integers(0, 2, 5000)),
        "shop/items_jsonl": items(random, text=random.normal(size=(60, 4)).tolist()),
    }
    files = save(log, **days, **tables)
    (log.folder / "shop" / "README.md").write_text("Our shop")
    data = log.init(files={"files": files, "reversed": files[::-1], "folder": ["shop"]}[given])
    paths = ["shop/events_*"] if given == "folder" else files[:2]
    assert (data.label, data.paths) == ("clicked", [str(log.folder / each) for each in paths])
    assert joins_of(log) == {
        "items.jsonl": {"on": ["item_id"]},
        "users.parquet": {"on": ["user_id"]},
    }
    assert ({*data.numbers}, data.vectors) == ({"age", "is_premium", "price"}, {"text": 4})
    assert log.warnings == ""


def test_keys_called_id_a_chain_and_names_that_clash(log, random):
    events = shop(random, ROWS, id=range(ROWS), country=random.choice(["fr", "de"], ROWS))
    author, fame = random.integers(20, size=60), random.random(20)
    files = save(
        log,
        authors_csv={"id": range(20), "fame": fame, "country": random.choice(["fr", "us"], 20)},
        customers_csv=users(random, "id", email=[f"{n}@example.com" for n in range(200)]),
        events_csv=events,
        products_csv=items(random, "id", authorId=author),
    )
    data = log.init(files=files)
    assert joins_of(log) == {
        "customers.csv": {"on": ["user_id"], "rename": {"id": "user_id"}},
        "products.csv": {"on": ["item_id"], "rename": {"id": "item_id"}},
        "authors.csv": {
            "on": ["authorId"],
            "rename": {"id": "authorId", "country": "author_country"},
        },
    }
    assert {*data.categories} == {"user_id", "item_id", "country", "authorId", "author_country"}
    assert log.run() == []
    row_sets = (RowSet.of(log.manifests, split) for split in ("train", "val", "test"))
    rows = Rows.concatenate([batch for each in row_sets for batch in each.batches(ROWS)])
    joined = rows.of(data.columns.layout.by_name["fame"])[:, 0]
    assert joined == pytest.approx(fame[author[events.item_id]])


def test_a_key_without_a_telling_name_is_found_by_its_values_but_not_by_small_numbers(log, random):
    events = shop(random, ROWS, ref=[f"x{n}" for n in random.integers(30, size=ROWS)])
    stores = {"nr": [f"x{n}" for n in range(40)], "area": random.random(40)}
    log.init(files=save(log, events_csv=events, stores_csv=stores))
    assert joins_of(log) == {"stores.csv": {"on": ["ref"], "rename": {"nr": "ref"}}}
    assert "for their values alone" in log.warnings
    with pytest.raises(UserError, match=r"stores\.csv cannot be joined: none of its columns"):
        log.init(files=save(log, events_csv=events, stores_csv=users(random, "id", 900)))


def test_a_key_is_a_category_though_its_values_look_like_counts(log, random):
    events = shop(random, ROWS, filiale=random.integers(8, size=ROWS))
    files = save(log, events_csv=events, filialen_csv={"filiale": range(8), "m2": random.random(8)})
    assert (log.init(files=files[:1]).numbers, log.init(files=files).numbers) == (
        ["filiale"],
        ["m2"],
    )


def test_a_composite_key_and_a_key_that_needs_a_time(log, random):
    events = shop(random, ROWS, store=random.choice([*"abc"], ROWS))
    events["ts"] = over_days(random, [1, 1], ROWS)
    stock = {"item_id": np.repeat(range(60), 3), "store": [*"abc"] * 60, "left": random.random(180)}
    since = pd.to_datetime(START + np.tile([3600, DAY], 60) + np.arange(120) // 2, unit="s")
    prices = {
        "id": range(120),
        "item_id": np.repeat(range(60), 2),
        "valid_to": since + pd.Timedelta("1D"),
        "valid_from": since,
        "price": random.random(120),
        "clicks": random.poisson(30, 120),
    }
    snapshot = users(random, updated_at=pd.to_datetime(over_days(random, [1] * 9, 200), unit="s"))
    files = save(log, log_csv=events, stock_csv=stock, item_prices_csv=prices, users_csv=snapshot)
    data = log.init(files=files)
    assert joins_of(log) == {
        "item_prices.csv": {"on": ["item_id"], "time": "valid_from"},
        "stock.csv": {"on": ["item_id", "store"]},
        "users.csv": {"on": ["user_id"]},
    }
    assert {*data.numbers} == {"price", "clicks", "left", "age"}
    assert (
        f"{np.mean(events.ts > START + 3600 + events.item_id):.1%} of the events"
        in (log.folder / "recipe.toml").read_text()
    )


@pytest.mark.parametrize("form", ["keys", "label", "same columns", "twice"])
def test_clicks_that_are_logged_apart_give_the_label(log, random, form):
    shown, clicked = pages(random)
    shown["is_mobile"] = shown.request_id % 2
    clicks = clicked[["request_id", "item_id"]].assign(ts=clicked.ts + 9, seconds=1.5)
    if form == "label":
        clicks["click"] = True
    elif form == "same columns":
        clicks = shown.loc[clicked.index]
    elif form == "twice":
        clicks = pd.concat([clicks, clicks[:50]]).assign(clicked=1)
    data = log.init(files=save(log, clicks_csv=clicks, served_parquet=shown))
    assert data.columns.features == ("is_mobile", "user_id", "item_id", "request_id")
    assert log.run() == []
    assert sum(log.features.clicks.values()) == len(clicked)
    assert sum(log.features.rows.values()) == len(shown)


def test_clicks_that_name_no_one_impression_are_refused(log, random):
    frame = shop(random, ROWS)
    clicks = frame[frame.clicked == 1][["user_id", "item_id"]]
    files = save(log, impressions_csv=frame.drop(columns="clicked"), clicks_csv=clicks)
    with pytest.raises(UserError, match=r"clicks\.csv cannot give the label.*Log an id of the"):
        log.init(files=files)


@pytest.mark.parametrize("name", ["purchases", "later"])
def test_a_table_of_what_followed_a_click_gives_no_feature(log, random, name):
    shown, clicked = pages(random)
    shown["clicked"] = shown.index.isin(clicked.index) * 1
    bought = clicked[["request_id", "item_id"]][::3].assign(coupon=lambda rows: rows.index % 7)
    data = log.init(files=save(log, events_csv=shown, **{f"{name}_csv": bought}))
    assert (data.joins, "coupon" in data.columns.features) == ([], False)
    assert f"{name}.csv is not joined" in log.warnings


def test_a_snapshot_that_has_counted_the_events_leaks_and_honest_columns_do_not(log, random):
    events = shop(random, ROWS)
    by_user = events.groupby("user_id").clicked
    liked = events[events.clicked == 1].groupby("user_id").item_id.agg(list).reindex(range(200))
    by_item = events.groupby("item_id").clicked
    files = save(
        log,
        events_csv=events,
        users_parquet=users(
            random,
            a=by_user.sum() + random.integers(0, 2, 200),
            b=liked,
            wishes=random.integers(60, size=(200, 5)).tolist(),
        ),
        items_csv=items(
            random,
            c=by_item.mean(),
            totalLikes=random.poisson(50, 60),
            quality=0.15 + 0.3 * (np.arange(60) % 2),
        ),
    )
    features = log.init(files=files).columns.features
    assert {*features} == {"user_id", "item_id", "age", "wishes", "price", "quality"}
    assert all("than chance allows" in log.uses[name] for name in "ac")
    assert "already holds the items" in log.uses["b"]
    assert "counted after the events" in log.uses["totalLikes"]
    assert "totalLikes" in log.init('checks.trusted_columns=["totalLikes"]', files=files).numbers


def test_a_day_s_totals_are_no_feature_of_that_day(log, random):
    events = shop(random, ROWS, ts=over_days(random, [1, 1], ROWS))
    daily = {"item_id": np.repeat(range(60), 2), "date": ["2023-11-15", "2023-11-16"] * 60}
    daily |= {"views": random.poisson(30, 120), "price": random.random(120)}
    assert log.init(files=save(log, events_csv=events, daily_csv=daily)).numbers == ["price"]
    assert "may include that day's events" in log.uses["views"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"item_id": [*range(60), 7], "price": range(61)}, "item_id '7' has 2 rows, and no column"),
        ({"item_id": ["i1", "i2"], "price": [1, 2]}, r"0% of the log's ids\. Its item_id has 'i1'"),
        ({"town": ["a", "b"], "rain": [1.5, 2]}, "none of its columns has the name or the ids"),
        ({0: range(60), 1.5: np.arange(60) / 7}, "it has no header"),
        (
            {"item_id": [1, 1], "updated_at": ["2030-02-01", "2030-02-02"], "price": [1.5, 2]},
            "the log has no event time",
        ),
    ],
)
def test_a_table_that_cannot_be_joined_gets_its_cause(log, random, table, message):
    files = save(log, **{"shop/events_csv": shop(random, 500), "shop/side_csv": table})
    with pytest.raises(UserError, match=rf"side\.csv cannot be joined: .*{message}"):
        log.init(files=files)
    assert log.init(files=["shop"]).joins == []
    assert "side.csv is left out: " in log.warnings


def test_a_key_that_repeats_late_in_a_table_is_found_and_a_large_table_is_cut(
    log, random, monkeypatch
):
    table = pd.DataFrame(users(random, count=80_000)).iloc[[*range(80_000), 77_000]]
    files = save(log, events_csv=shop(random, 500), users_parquet=table)
    with pytest.raises(UserError, match="user_id '77000' has 2 rows"):
        log.init(files=files)
    monkeypatch.setattr(raw_sample, "_MAX_SIDE_ROWS", 1000)
    log.init(files=save(log, users_parquet=table[:-1]) + files[:1])
    assert "As users.parquet is large, only" in log.warnings


def test_a_large_table_of_clicks_still_shows_the_leaks(log, random, monkeypatch):
    monkeypatch.setattr(raw_sample, "_MAX_SIDE_ROWS", 100)
    shown, clicked = pages(random)
    shown["x"] = shown.index.isin(clicked.index[::8]) * 1
    parts = {f"clicks/{n}_csv": rows for n, rows in clicked.groupby(clicked.request_id // 150)}
    save(log, **{name: rows[["request_id", "item_id"]] for name, rows in parts.items()})
    log.init(files=["clicks", *save(log, impressions_csv=shown)])
    assert "looks like an outcome" in log.uses["x"]


def test_a_wide_join_is_tried_without_its_vectors(log, random, monkeypatch):
    texts = {"item_id": range(60), "text": random.normal(size=(60, 200)).astype("f4").tolist()}
    events = shop(random, ROWS, ts=over_days(random, [1] * 4, ROWS))
    files = save(log, events_csv=events, items_parquet=texts, users_csv=users(random))
    monkeypatch.setattr(trial, "_MOST_BYTES", 500_000)
    assert log.init(files=files).vectors == {"text": 200}
    assert (log.warnings, len(log.recipe.features.histories)) == ("", 2)
    monkeypatch.setattr(trial, "_MOST_BYTES", 1000)
    log.init(files=files)
    assert "As the side tables are large" in log.warnings


def test_each_table_is_read_in_its_own_form(log, random):
    events = shop(random, ROWS, ts=over_days(random, [1, 1], ROWS), bid=random.random(ROWS))
    events.to_csv(log.folder / "events.csv", index=False, header=False)
    prices = pd.DataFrame(items(random, since="14.11.2023 08:00"))
    prices = pd.concat([prices, prices.assign(since="15.11.2023 08:00", price=prices.price + 1)])
    prices.to_csv(log.folder / "prices.csv", index=False, sep=";", decimal=",")
    data = log.init(f"data.column_names={[*events]}", files=["prices.csv", "events.csv"])
    form = {"time_format": "%d.%m.%Y %H:%M", "decimal": ","}
    assert joins_of(log) == {"prices.csv": {"on": ["item_id"], "time": "since", **form}}
    assert (data.numbers, data.decimal) == (["bid", "price"], ".")


def test_a_side_table_s_signature_is_used_and_not_written(log, random, site):
    site.files["/users.csv?signature=hunter2"] = pd.DataFrame(users(random)).to_csv().encode()
    given = [str(log.save(shop(random, 500)).path), f"{site.address}/users.csv?signature=hunter2"]
    draft = draft_recipe(given, str(log.folder), DataConfig())
    assert tomllib.loads(draft.text)["data"]["joins"][0]["paths"] == [f"{site.address}/users.csv"]
    assert "hunter" not in str(draft)


def test_parts_of_one_log_under_other_names_are_not_joined(log, random):
    parts = {"shop/train_csv": shop(random, 500), "shop/valid_parquet": shop(random, 500, new=1.5)}
    files = save(log, **parts, **{"shop/test_csv": shop(random, 50).drop(columns="clicked")})
    data = log.init(files=["shop"])
    assert (data.joins, data.exclude, data.optional_columns) == ([], ["test.csv"], ["new"])
    assert log.init(files=files[:2]).paths == [str(log.folder / each) for each in files[:2]]


@pytest.mark.parametrize("values", [(0, 1), (-1, 1), (False, True), ("no", "yes"), (2, 5)])
def test_histories_list_the_clicked_and_the_other_items_of_earlier_days(log, random, values):
    frame = shop(random, ROWS, ts=np.sort(over_days(random, [1] * 4, ROWS)))
    given = ["data.positive=>= 4"] if 5 in values else []
    log.save(frame.assign(clicked=np.array(values)[frame.clicked])).init(*given)
    assert log.run() == []
    rows = Rows.concatenate([*RowSet.of(log.manifests, "test").batches(ROWS)])
    earlier = frame[frame.ts < START + 3 * DAY]
    for name, label in (("clicked_items", 1), ("skipped_items", 0)):
        counts = earlier[earlier.clicked == label].user_id.value_counts()
        lengths = (rows.of(log.recipe.columns.layout.by_name[name]) >= 0).sum(axis=1)
        expected = frame.user_id[-len(lengths) :].map(counts).fillna(0)
        assert sorted(lengths) == sorted(expected)
    assert not any(history.fresh for history in log.recipe.features.histories.values())


def test_a_short_log_has_histories_only_as_comments_which_work(log, random):
    log.save(shop(random, ROWS, ts=over_days(random, [1, 1], ROWS))).init()
    assert log.recipe.columns.past is None
    path = log.folder / "recipe.toml"
    head, off, rest = path.read_text().partition("# click_rates")
    past, model, tail = (off + rest).partition("[model]")
    path.write_text(head + "\n".join(line[2:] for line in past.split("\n")) + model + tail)
    assert load_recipe(str(path)).columns.past.keys == ("user_id", "item_id")

"""Joins, against a plain loop, and what a night does again."""

import random
from collections import Counter

import pyarrow as pa
import pytest

from clickmill.data.joins import added, sides, spreading
from clickmill.data.joins.newest import newest_side_rows
from clickmill.data.readers import columnar
from clickmill.schema.rules import END
from tests.data.joins.tables import DAY, START, id_of, preprocess, write


def random_tables(seed, count=400):
    """Events, and four side tables. Few keys and instants make many ties."""
    rng = random.Random(seed)

    def key(most):
        return None if rng.random() < 0.08 else rng.randrange(most)

    def time():
        return START + rng.randrange(12) * DAY // 4 + 61

    events = [
        {"n": n, "user": key(12), "item": key(15), "shop": key(3), "ts": time()}
        for n in range(count)
    ]
    users = [
        {"user": u, "age": key(60), "likes": [*range((u or 0) % 3)]}
        for u in (*range(9), None, None)
    ]
    stamps = {(key(13), time()) for _ in range(60)}
    items = [
        {"item": i, "since": t, "brand": key(5), "price": key(99)}
        for i, t in sorted(stamps, key=str)
    ]
    items += items[:5]  # Exports overlap.
    stock = [{"brand": b, "shop": s, "left": key(9)} for b in range(4) for s in range(2)]
    clicks = [{"n": n, "click": 1} for n in range(count) if rng.random() < 0.3]
    return rng, events, {"users": users, "items": items, "stock": stock, "clicks": clicks}


def by_loop(events, tables):
    def rows_of(table, event, *keys):
        return [
            r for r in tables[table] if all(r[k] is not None and r[k] == event[k] for k in keys)
        ]

    for event in events:
        (user,) = rows_of("users", event, "user") or [{"age": -1, "likes": []}]
        earlier = [row for row in rows_of("items", event, "item") if row["since"] < event["ts"]]
        item = max(earlier, key=lambda row: row["since"], default={"brand": None, "price": None})
        (stock,) = rows_of("stock", event | item, "brand", "shop") or [{"left": None}]
        yield {
            "n": event["n"],
            "ts": event["ts"] * 10**6,
            "click": len(rows_of("clicks", event, "n")),
            "age": user["age"],
            "likes": [*map(id_of, user["likes"])],
            "price": item["price"],
            "left": stock["left"],
        }


def write_shuffled(folder, rng, events, tables):
    """Each table in up to three files of any rows and formats. Returns the recipe's [data]."""
    for name, rows in {"log": events, **tables}.items():
        rows, parts = rng.sample(rows, len(rows)), rng.randint(1, 3)
        for part in range(parts):
            endings = ["parquet", "jsonl"] + ([] if name == "users" else ["csv"])
            write(folder / name / f"{part}.{rng.choice(endings)}", rows[part::parts])
    joins = [
        {"on": ["user"], "fill": {"age": -1}},
        {"on": ["item"], "time": "since"},
        {"on": ["brand", "shop"]},
        {"on": ["n"], "fill": {"click": 0}},
    ]
    return {
        "time": "ts",
        "numbers": ["n", "age", "price", "left"],
        "categories": ["user"],
        "lists": {"likes": 2},
        "joins": [{"paths": [str(folder / t)], **j} for t, j in zip(tables, joins, strict=True)],
    }


def rows_by_number(run):
    names = ("n", "ts", "click", "age", "likes", "price", "left")
    rows = zip(*(run.columns[name] for name in names), strict=True)
    return sorted((dict(zip(names, row, strict=True)) for row in rows), key=lambda row: row["n"])


@pytest.mark.parametrize("seed", range(4))
def test_joins_and_filters_give_what_a_plain_loop_does(tmp_path, monkeypatch, seed):
    rng, events, tables = random_tables(seed)
    if seed % 2:  # Several shards to a file, and several queries to a join.
        monkeypatch.setattr(columnar, "PIECE_ROWS", 150)
        monkeypatch.setattr(spreading, "PART_ROWS", 110)
    data, expected = write_shuffled(tmp_path, rng, events, tables), [*by_loop(events, tables)]
    if seed >= 2:
        data["where"] = {"price": ">= 20", "n": "!= 7"}
        expected = [row for row in expected if (row["price"] or 0) >= 20 and row["n"] != 7]
    run = preprocess(tmp_path, tmp_path / "log", **data)
    assert rows_by_number(run) == expected
    manifest, days = run.manifest, Counter()
    assert (manifest.rows, manifest.dropped) == (len(expected), len(events) - len(expected))
    assert manifest.clicks == sum(row["click"] for row in expected) > 0
    for file in manifest.files:
        days.update({int(date[-2:]) - 1: day.clicks for date, day in file.days.items()})
    assert days == Counter((r["ts"] // 10**6 - START) // DAY for r in expected if r["click"])
    assert [each.name for each in manifest.schema.joined] == [*tables]


def test_long_shards_and_wide_tables_are_joined_a_part_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(sides, "_PICKED_BYTES", 1000)
    monkeypatch.setattr(added, "_HELD_BYTES", 1000)
    items = [n * 7919 % 9001 for n in range(40_000)]
    log = write(tmp_path / "log.parquet", {"click": [0, 1] * 20_000, "item": items})
    table = {"item": range(9000), "size": range(9000), "vec": [[n, -n / 2] for n in range(9000)]}
    joins = [{"paths": [write(tmp_path / "items.parquet", table)], "on": ["item"]}]
    run = preprocess(tmp_path, log, vectors={"vec": 2}, joins=joins, where={"size": "< 8000"})
    assert run.columns["vec"] == [[n, -n / 2] for n in items if n < 8000]


def test_the_export_gets_each_keys_newest_row_and_no_labels(tmp_path):
    rng, events, tables = random_tables(0)
    run = preprocess(tmp_path, tmp_path / "log", **write_shuffled(tmp_path, rng, events, tables))
    until = START + DAY + 61
    users, items, stock = newest_side_rows(run.spec, until * 10**6)
    assert [(each.name, each.keys, each.columns) for each in (users, items, stock)] == [
        ("users", ("user",), ("age", "likes")),
        ("items", ("item",), ("price", "brand")),
        ("stock", ("brand", "shop"), ("left",)),
    ]
    newest = {}
    for row in sorted(tables["items"], key=lambda row: row["since"]):
        if row["item"] is not None and row["since"] < until:
            newest[id_of(row["item"])] = row["price"], id_of(row["brand"])
    found = pa.Table.from_batches(items.batches()).to_pylist()
    assert sorted((r["item"], (r["price"], r["brand"])) for r in found) == sorted(newest.items())
    assert sum(map(len, users.batches())) == 9
    assert users.unmatched.to_pylist() == [{"age": -1, "likes": []}]
    assert (users.until, items.until) == (None, until * 10**6)
    assert newest_side_rows(run.spec, END)[1].until < END


def test_a_match_may_be_a_feature_and_a_number_a_key(tmp_path):
    log = write(tmp_path / "log.csv", {"click": [0, 1], "user": [7, 8]})
    ages = write(tmp_path / "ages.csv", {"user": [7, 8], "age": [17, 40]})
    minors = write(tmp_path / "minors.csv", {"age": [17, 17, 16]})
    joins = [{"paths": [ages], "on": ["user"]}, {"paths": [minors], "on": ["age"], "matched": "m"}]
    run = preprocess(tmp_path, log, numbers=["age", "m"], joins=joins)
    assert run.columns["m"] == [1, 0]
    first, second = newest_side_rows(run.spec, END)
    assert pa.Table.from_batches(first.batches())["key(age)"].to_pylist() == [id_of(17), id_of(40)]
    found = pa.Table.from_batches(second.batches()).to_pydict()
    assert found == {"age": [id_of(17), id_of(16)], "m": [1, 1]}
    assert second.unmatched.to_pylist() == [{"m": 0}]


def day_of_events(folder, day):
    numbers = range(100 * day, 100 * day + 100)
    times = [START + day * DAY + n % 100 * 800 + 1 for n in numbers]
    rows = {"n": numbers, "user": [n % 7 for n in numbers], "item": [n % 9 for n in numbers]}
    write(folder / "log" / f"2030-02-{day + 1:02}.parquet", rows | {"ts": times})
    write(folder / "clicks" / f"2030-02-{day + 1:02}.csv", {"n": numbers[::3]})
    prices = {"item": range(9), "since": [times[0] - 1] * 9, "price": [day] * 9}
    write(folder / "prices" / f"2030-02-{day + 1:02}.csv", prices)


def nightly(folder, **more):
    joins = [
        {"paths": [str(folder / "clicks")], "on": ["n"], "matched": "click"},
        {"paths": [str(folder / "prices")], "on": ["item"], "time": "since"},
        {"paths": [str(folder / "items.csv")], "on": ["item"]},
    ]
    columns = {"numbers": ["price", "views"], "categories": ["user", "item", "brand"]}
    return preprocess(folder, folder / "log", time="ts", joins=joins, **columns, **more)


@pytest.fixture
def matched_rows(monkeypatch):
    """The number of events in each query that matches them."""
    counts, match = [], added.match
    monkeypatch.setattr(added, "match", lambda e, side: counts.append(len(e)) or match(e, side))
    return counts


def test_a_night_keeps_the_added_shards_whose_values_stay(tmp_path, matched_rows):
    write(tmp_path / "items.csv", {"item": range(9), "brand": range(9), "views": [1] * 9})
    for day in range(3):
        day_of_events(tmp_path, day)
    first = nightly(tmp_path)
    assert matched_rows == [300, 300, 300]
    day_of_events(tmp_path, 3)
    second = nightly(tmp_path)
    # Any click may be an old event's. A later price is not, and the items are as they were.
    assert matched_rows[3:] == [400, 100, 100]
    assert second.manifest.shards[:3] == first.manifest.shards
    assert second.columns["price"] == [day for day in range(4) for _ in range(100)]

    write(tmp_path / "clicks" / "late.csv", {"n": [1, 1]})
    third = nightly(tmp_path)
    assert third.manifest.shards[1:] == second.manifest.shards[1:]
    assert third.columns["click"][:3] == [1, 1, 0]
    assert third.manifest.clicks == second.manifest.clicks + 1


def test_files_before_last_days_are_joined_only_for_the_histories(tmp_path, matched_rows):
    write(tmp_path / "items.csv", {"item": range(9), "brand": range(9), "views": [1] * 9})
    for day in range(9):
        day_of_events(tmp_path, day)
    features = {"histories": {"brands": {"of": "brand", "by": "user", "last": 200}}}
    recent = nightly(tmp_path, features=features, last_days=1)
    assert [source.role for source in recent.sources].count("past") == 3
    assert matched_rows == [900, 600, 900]
    whole = nightly(tmp_path, features=features)
    assert recent.columns["brands"][-100:] == whole.columns["brands"][-100:]
    assert len(whole.columns["brands"][-1]) > 110

    write(tmp_path / "items.csv", {"item": range(9), "brand": range(9), "views": [2] * 9})
    later = nightly(tmp_path, features=features)
    for old, new in zip(whole.manifest.shards, later.manifest.shards, strict=True):
        assert len({*new.added} - {*old.added}) == 1  # The views alone: no history is made again.


def test_a_history_may_take_all_its_columns_from_a_join(tmp_path):
    rows = {"click": [0, 1, 0, 1], "n": [0, 1, 2, 3], "ts": [START + 61 + n for n in range(4)]}
    details = {"n": range(4), "who": [7, 7, 8, 7], "what": [*"abcd"], "secs": [9, 1, 9, 9]}
    join = {"paths": [write(tmp_path / "details.csv", details)], "on": ["n"]}
    join["rename"] = {"who": "user", "what": "item", "secs": "watched"}
    history = {"of": "item", "by": "user", "where": {"watched": "> 5"}, "fresh": True}
    log, features = write(tmp_path / "log.csv", rows), {"histories": {"seen": history}}
    run = preprocess(tmp_path, log, features, time="ts", categories=["item"], joins=[join])
    assert run.columns["seen"] == [[], [id_of("a")], [], [id_of("a")]]
    assert newest_side_rows(run.spec, END)[0].columns == ("item", "user")


def test_an_added_shard_that_is_gone_is_made_again(tmp_path):
    log = write(tmp_path / "log.csv", {"click": [0, 1], "user": [7, 8]})
    joins = [{"paths": [write(tmp_path / "u.csv", {"user": [7], "age": [3]})], "on": ["user"]}]
    first = preprocess(tmp_path, log, numbers=["age"], joins=joins)
    for output in (first.output, *first.store.outputs("joined")):
        first.store.discard(output.path)
    again = preprocess(tmp_path, log, numbers=["age"], joins=joins)
    assert again.columns["age"] == [3, None]
    assert again.manifest.uses["joined"] != first.manifest.uses["joined"]
    assert again.manifest.uses["parse"] == first.manifest.uses["parse"]


def test_changing_the_joins_parses_no_log_again(tmp_path):
    rows = {"click": [0, 1, 1], "user": [1, 2, 3], "item": [7, 8, 9], "ts": [START + 61] * 3}
    log = write(tmp_path / "log.csv", rows)
    users = {"user": [1, 2], "age": [30, 40], "tags": ["a,b", "c"], "at": [START, START + DAY]}
    join = {"paths": [write(tmp_path / "users.csv", users)], "on": ["user"]}
    moved = join | {"paths": [write(tmp_path / "others.parquet", users)]}
    items = {"paths": [write(tmp_path / "items.csv", {"item": [7], "price": [5]})], "on": ["item"]}
    outputs = set()
    for more in (
        {},
        {"numbers": ["age"], "joins": [join]},
        {"numbers": ["age"], "joins": [moved | {"fill": {"age": 0}, "time": "at"}]},
        {"lists": {"tags": 2}, "list_separator": ",", "joins": [join], "where": {"age": "> 1"}},
        {"numbers": ["age", "price"], "joins": [join, items], "optional_columns": ["price"]},
    ):
        run = preprocess(tmp_path, log, time="ts", categories=["user", "item"], **more)
        outputs.add(run.manifest.files[0].output)
    assert len(outputs) == 1
    assert (run.columns["age"], run.columns["price"]) == ([30, 40, None], [5, None, None])

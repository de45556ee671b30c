import re
import tomllib
import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill.config.data import DataConfig
from clickmill.config.operations import ChecksConfig
from clickmill.core.errors import UserError
from clickmill.data.init import raw_sample
from clickmill.data.init.draft import draft_recipe
from clickmill.data.readers import text
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import CRITEO, Schema
from tests.data.logs import read
from tests.data.shop import as_csv, shop_rows

SHOP = Schema.of("clicked", ("цена",), ("都市", "shop.id"), (("étiquettes", 4),))


@pytest.fixture(scope="module")
def frame():
    return shop_rows(600)[0]


def recipe_for(path, checks=None, **given):
    draft = draft_recipe(str(path), str(path.parent), DataConfig(**given), checks)
    (path.parent / "recipe.toml").write_text(draft.text)
    return load_recipe(str(path.parent / "recipe.toml")), draft.warnings


def drafted(path, **given):
    recipe, warnings = recipe_for(path, **given)
    return recipe.data, warnings


def saved(folder, **columns):
    pd.DataFrame(columns).to_csv(folder / "log.csv", index=False)
    return folder / "log.csv"


def clicks_of(random, logits):
    return (random.random(len(logits)) < 1 / (1 + np.exp(-logits))).astype(int)


def moments(random, rows, days):
    """Unsorted times."""
    seconds = random.integers(0, days * 86_400, rows)
    return pd.Timestamp("2014-10-21") + pd.to_timedelta(seconds, "s")


@pytest.mark.parametrize(
    "write",
    [
        lambda frame, path: path.write_text(as_csv(frame)),
        lambda frame, path: path.write_text("Shop\n\n" + as_csv(frame, ",", sep="\t"), "utf-16"),
        lambda frame, path: path.write_text(as_csv(frame, sep=";", decimal=",", float_format="%g")),
        lambda frame, path: frame.to_csv(path, index=False, compression="gzip"),
    ],
    ids=["csv", "tsv", "european", "brackets"],
)
def test_any_form_gives_a_recipe_that_reads_the_same_rows(tmp_path, frame, write):
    frame.to_parquet(tmp_path / "parquet")
    write(frame, tmp_path / "text")
    rows = []
    for path in (tmp_path / "parquet", tmp_path / "text"):
        config, warnings = drafted(path)
        assert (config.columns.features, config.lists) == (SHOP.features, dict(SHOP.multi_hot))
        assert (config.id_column, config.time, config.paths) == ("request", "when", [str(path)])
        assert "after the impression: seconds on page." in warnings[-1]
        rows.append(read(path, **config.model_dump()))
    assert rows[0] == rows[1]


def test_leaks_are_flagged_and_strong_or_unique_columns_are_not(tmp_path):
    frame, logits = shop_rows(2000)
    clicked, noise = frame["clicked"], np.random.default_rng(1).random(2000)
    table = {
        "click": clicked,
        "strong": logits,
        "user": [f"u{number // 2}" for number in range(2000)],
        "cost": noise - clicked,
        "outcome": np.where(clicked, "bought", "left"),
        "order": [f"o{number}" if click else "" for number, click in enumerate(clicked)],
    }
    pd.DataFrame(table).to_csv(tmp_path / "day", index=False)
    config, warnings = drafted(tmp_path / "day")
    assert len(warnings) == 1
    assert ": cost, outcome, order." in warnings[0]
    assert (config.numbers, config.categories) == (["strong"], ["user"])


def test_criteo_s_columns_need_no_list(tmp_path, clicks):
    with zipfile.ZipFile(tmp_path / "day", "w") as archive:
        archive.writestr("test.txt", "")
        archive.writestr("train.txt", "".join(clicks.read_text().splitlines(True)[:500]))
    config, warnings = drafted(tmp_path / "day")
    assert (config.columns, warnings) == (CRITEO, [])


def test_an_unclear_label_is_asked_for_and_a_missing_header_made_up(tmp_path):
    (path := tmp_path / "day").write_text("1,0,a,2.5\n0,1,b,3\n")
    with pytest.raises(UserError, match="Choose one with --label: column_1, column_2"):
        drafted(path)
    config, _ = drafted(path, label="column_2")
    assert [row[:3] for row in read(path, **config.model_dump())] == [[0, 1, 2.5], [1, 0, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,a,click\nx,y,1\n", "columns 1 and 2 are both 'a'"),
        ("Shop,of,the,week\nclick,a,b,c,d\n0,1,2,3,4\n1,1,2,3,4\n", "data.skip_lines = 1"),
        ("click\n0\n1\n", "has only one column"),
    ],
)
def test_a_layout_that_a_run_would_refuse_gets_no_recipe(tmp_path, text, message):
    (tmp_path / "day").write_text(text)
    with pytest.raises(UserError, match=message):
        drafted(tmp_path / "day")


def test_names_stay_text(tmp_path):
    names = ['a"] # \\', "b\n[launch]\nnodes = 9", "c\nseed = 1"]
    table = {"label": [0, 1], names[0]: [1.5, 2], names[1]: [["x"], []], names[2]: [None, None]}
    pd.DataFrame(table).to_parquet(path := tmp_path / "x\nseed = 2")
    config, _ = drafted(path)
    assert (config.numbers, [*config.lists], config.paths) == ([names[0]], [names[1]], [str(path)])
    assert not {"launch", "seed"} & {*tomllib.loads((tmp_path / "recipe.toml").read_text())}


def test_a_log_like_avazu_s(tmp_path):
    random, rows = np.random.default_rng(0), 6000
    codes = {
        "C1": random.choice([1001, 1002, 1005, 1010], rows),
        "banner_pos": random.integers(0, 2, rows),
        "site_id": random.choice(["1fbe01fe", "85f751fd", "12345678", "1e345678"], rows),
        "device_conn_type": random.choice([0, 2, 3, 5], rows),
        "C14": random.integers(375, 24_000, rows),
        "C20": random.choice([-1, 100_084, 100_148], rows),
    }
    ids = random.integers(0, 2**64, rows, np.uint64)
    hours = np.sort(moments(random, rows, 10).strftime("%y%m%d%H"))
    path = saved(
        tmp_path, id=ids, click=clicks_of(random, np.full(rows, -1.6)), hour=hours, **codes
    )
    recipe, warnings = recipe_for(path)
    data = recipe.data
    assert (data.label, data.id_column, data.numbers, data.categories) == (
        "click",
        "id",
        [],
        [*codes],
    )
    assert (data.time, data.time_format, warnings) == ("hour", "%y%m%d%H", [])
    assert (recipe.features.calendar, recipe.train.catch_up) == (["hour", "weekday"], True)


def test_a_log_like_talkingdata_s(tmp_path):
    random, rows = np.random.default_rng(0), 20_000
    sizes = {"ip": 300_000, "app": 40, "device": 30, "os": 50, "channel": 160}
    ids = {name: random.zipf(1.3, rows) % size for name, size in sizes.items()}
    # As in the real logs, the app honestly tells most of the few installs.
    installed = clicks_of(random, np.where(ids["app"] % 13 == 6, -1.0, -7.0))
    times = moments(random, rows, 4)
    later = (times + pd.Timedelta("1h")).where(installed == 1)
    path = saved(tmp_path, **ids, click_time=times, attributed_time=later, is_attributed=installed)
    recipe, _ = recipe_for(path)
    data = recipe.data
    assert (data.label, data.numbers, data.categories) == ("is_attributed", [], [*sizes])
    assert (data.time, data.time_format, recipe.features.calendar) == ("click_time", None, ["hour"])


def test_codes_are_told_from_counts_without_their_names(tmp_path):
    random, rows = np.random.default_rng(0), 8000
    even = random.integers(0, 40, rows)
    counts = {
        "a": random.poisson(3, rows),
        "b": np.minimum(random.geometric(0.05, rows), 30),
        "c": np.floor(random.lognormal(4, 2, rows)) * (random.random(rows) < 0.4),
        "d": random.integers(18, 80, rows) * 10,
    }
    codes = {
        "e": even,
        "f": random.permutation(500)[random.zipf(1.2, rows) % 500],
        "g": random.choice(random.integers(0, 10**6, 300), rows),
    }
    logits = random.normal(0, 0.8, 40)[even] + (counts["d"] - 500) / 200 + counts["a"] / 4 - 2
    path = saved(tmp_path, label=clicks_of(random, logits), **counts, **codes, same=7)
    config, _ = drafted(path)
    assert (config.numbers, config.categories) == ([*counts], [*codes])


def test_codes_stay_codes_however_they_are_printed(tmp_path):
    codes = {
        "shop": ["1e+05", "7", "12", "7"],
        "region": ["0E-9", "3.000000000", "5.000000000", "0E-9"],
        "channel": ["NA", "3", "4", "4"],
    }
    others = {"page": ["1.5e+00", "2.0e+00"] * 2, "new_user": ["t", "f"] * 2}
    config, _ = drafted(saved(tmp_path, y=[0, 1, 1, 0], **codes, **others))
    assert (config.numbers, config.categories) == ([*others], [*codes])


def test_outcomes_are_left_out_by_evidence_or_by_name(tmp_path):
    random, rows = np.random.default_rng(0), 4000
    clicked = clicks_of(random, np.full(rows, -1.0))

    def rare(share):
        return (random.random(rows) < share).astype(int)

    honest = {name: rare(0.1) for name in ("is_follower", "has_bought_before", "like_count")}
    honest |= {name: random.random(rows) for name in ("avg_watch_time", "dwell_7d")}
    outcomes = {
        "a": clicked * rare(0.03),
        "b": clicked * rare(0.4) * random.random(rows),
        "c": clicked * 2.3 + random.normal(size=rows),
        "isDisliked": rare(0.002),
        "scroll depth": random.random(rows),
    }
    path = saved(tmp_path, clicked=clicked, **honest, **outcomes)
    config, warnings = drafted(path)
    assert config.columns.features == (*honest,)
    assert ", ".join(outcomes) in warnings[0]
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(recipe.read_text().replace('# "c",', '"c",'))
    assert "c" in load_recipe(str(recipe)).data.numbers


@pytest.mark.parametrize(
    ("values", "given", "outcome"),
    [
        ([1, -1, -1, -1], {}, 25),
        (["t", "f", "f", "f"], {}, 25),
        ([0, 0, 1, 2], {"positive": ">= 1"}, 50),
        ([0, 0, 1, 2], {}, r"clicked holds '0' in 50 rows, .*'2' in 25 rows\. .*data\.positive"),
        ([0, 0, 0, 0], {}, "no row is a click"),
        ([0, 1, None, None], {}, "missing in 50%"),
        ([0, 1, 0, 1], {"label": "clickd"}, "no column 'clickd'. Did you mean 'clicked'"),
        ([0, 1, 0, 1], {"label": "price"}, "price holds .* and 94 other values"),
    ],
)
def test_a_column_that_is_named_like_the_label_is_never_passed_over(
    tmp_path, values, given, outcome
):
    random = np.random.default_rng(0)
    path = saved(
        tmp_path,
        is_mobile=random.integers(0, 2, 100),
        clicked=values * 25,
        price=random.random(100),
    )
    if isinstance(outcome, str):
        with pytest.raises(UserError, match=outcome):
            drafted(path, **given)
    else:
        config, _ = drafted(path, **given)
        assert config.label == "clicked"
        assert sum(row[0] for row in read(path, **config.model_dump())) == outcome


@pytest.mark.parametrize("name", ["click_count", "numClicks", "y_true"])
def test_a_count_of_clicks_is_not_passed_over_for_a_flag(tmp_path, name):
    path = saved(tmp_path, is_mobile=[0, 1] * 6, **{name: [0, 1, 2] * 4})
    with pytest.raises(UserError, match=f"--label: is_mobile, {name}"):
        drafted(path)


@pytest.mark.parametrize(
    ("name", "spelt", "time_format"),
    [
        ("ts", lambda times: times.as_unit("ms").astype("int64"), None),
        ("时间", lambda times: times.strftime("%Y-%m-%dT%H:%M:%S+08:00"), None),
        ("column", lambda times: times.as_unit("s").astype("int64"), None),
        ("eventTime", lambda times: times.strftime("%d/%m/%Y %H:%M"), "%d/%m/%Y %H:%M"),
        ("hour", lambda times: times.strftime("%Y%m%d%H"), "%Y%m%d%H"),
    ],
)
def test_the_event_time_is_found_among_other_times(tmp_path, name, spelt, time_format):
    random, rows = np.random.default_rng(0), 300
    times = moments(random, rows, 3)
    others = {
        "date": times.strftime("%Y%m%d"),
        "signup_time": moments(random, rows, 90),
        "user": random.integers(1_500_000_000, 1_500_009_999, 20).repeat(15),
    }
    path = saved(tmp_path, y=random.integers(0, 2, rows), **others, **{name: spelt(times)})
    config, _ = drafted(path)
    assert (config.time, config.time_format, config.columns.features) == (
        name,
        time_format,
        ("user",),
    )


def test_an_ambiguous_time_is_not_guessed(tmp_path):
    days = [f"02/{day:02d}/2030" for day in range(1, 9)]
    path = saved(tmp_path, y=[0, 1] * 4, date=days, x=range(8))
    config, warnings = drafted(path)
    assert config.time is None
    assert re.search("%m/%d/%Y or %d/%m/%Y.*data.time_format", warnings[0])
    assert drafted(path, time="date", time_format="%m/%d/%Y")[0].time_format == "%m/%d/%Y"


def test_columns_that_drift_are_exempt_and_a_broken_day_is_not(tmp_path):
    random, rows = np.random.default_rng(0), 6000
    times = moments(random, rows, 8)
    day = np.array((times - times.min()).days)
    columns = {
        "a": day + random.random(rows) * 3,
        "b": [f"story {number}" for number in day * 5 + random.integers(0, 5, rows)],
        "c": times.day_name(),
        "steady": random.random(rows),
        "broken": random.random(rows) * np.where(day == 7, 1000, 1),
    }
    path = saved(tmp_path, y=random.integers(0, 2, rows), time=times, **columns)
    with pytest.raises(UserError, match=r"2014-10-28 .* looks broken: the column broken has"):
        recipe_for(path)
    recipe, _ = recipe_for(path, ChecksConfig(accept=["2014-10-28"]))
    assert recipe.checks.ignore_columns == ["a", "b", "c"]


@pytest.mark.parametrize("form", ["csv", "csv.gz", "parquet", "jsonl"])
def test_the_sample_reaches_the_end_of_a_file(tmp_path, monkeypatch, form):
    monkeypatch.setattr(text, "PIECE_BYTES", 2**12)
    monkeypatch.setattr(raw_sample, "_MAX_ROWS", 1000)
    random, rows = np.random.default_rng(0), 8000
    late = np.arange(rows) >= 6000
    frame = pd.DataFrame({"y": late * 1, "x": random.random(rows)})
    path = tmp_path / f"log.{form}"
    if form == "parquet":
        frame.to_parquet(path, row_group_size=100)
    elif form == "jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        frame.to_csv(path, index=False)
    config, warnings = drafted(path)
    assert (config.split, warnings) == ("random", [])


def test_the_files_of_a_table_are_sampled_with_their_partitions(tmp_path):
    random = np.random.default_rng(0)
    users = pa.array([uuid.UUID(int=n * 7**40).bytes for n in range(10)] * 5, pa.uuid())
    for day in range(1, 4):
        for region in ("eu", "us"):
            folder = tmp_path / "table" / f"dt=2030-02-0{day}" / f"region={region}"
            folder.mkdir(parents=True)
            table = {"y": random.integers(0, 2, 50), "user": users}
            table |= {"added": pa.array([*"ab"] * 25, pa.string_view())} if day == 3 else {}
            pq.write_table(pa.table(table), folder / "part-0.parquet")
    config, _ = drafted(tmp_path / "table")
    assert (config.categories, config.optional_columns) == (["user", "added", "region"], ["added"])
    assert config.time is None


def test_views_inside_structs_and_arrays(tmp_path):
    view = pa.string_view()
    table = {
        "y": [0, 1],
        "tags": pa.array([["a"], ["b"]], pa.list_(view, 1)),
        "geo": pa.array([{"city": "a"}, {"city": "b"}], pa.struct({"city": view})),
    }
    with pa.ipc.new_file(tmp_path / "day", pa.table(table).schema) as writer:
        writer.write(pa.table(table))
    config, warnings = drafted(tmp_path / "day")
    assert config.columns.features == ("tags",)
    assert "Column geo is left out" in warnings[0]


def test_only_the_part_without_labels_is_excluded(tmp_path):
    for day, label in ((1, {"y": [0, 1]}), (2, {})):
        (folder := tmp_path / "table" / f"day={day}").mkdir(parents=True)
        pq.write_table(pa.table({"x": [1.5, 2.5], **label}), folder / "part-0.parquet")
    assert drafted(tmp_path / "table")[0].exclude == ["day=2/part-0.parquet"]


@pytest.mark.long
def test_a_real_feed_log(tmp_path, real_data):
    (tmp_path / "logs").symlink_to(real_data / "kuairand" / "logs")
    recipe, _ = recipe_for(tmp_path / "logs", label="is_click")
    known_before = {"user_id", "video_id", "author_id", "tab", "tag", "hourmin", "duration_ms"}
    assert {*recipe.data.columns.features} == known_before | {"video_duration", "freshness_days"}
    assert recipe.data.time == "time_ms"
    assert recipe.checks.ignore_columns == ["hourmin", "freshness_days"]

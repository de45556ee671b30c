"""With a time column, splits, windows and checks go by the rows, whatever their files."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill.core.errors import UserError
from clickmill.data.quality.data_checks import review
from clickmill.data.shards.days import RunDays, describe_splits, split_days
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.shards.splits import SPLITS
from clickmill.data.sources.discovery import find_sources
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Manifests, Store
from tests.data.timed import (
    COLUMNS,
    DAY,
    HOUR,
    START,
    ZONE,
    numbers_of,
    shuffled,
    splits_of,
    timed_rows,
    write,
)
from tests.pipeline import run_stages, stops

ROWS = timed_rows()
TIMES = ROWS["at"].to_numpy()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    daily = {f"day{day}": ROWS[day * 1500 : (day + 1) * 1500] for day in range(6)}
    return [
        write(root / "backwards", a=ROWS[5000:], b=ROWS[:5000]),
        write(root / "shuffled", all=shuffled(ROWS)),
        write(root / "daily", **daily),
    ]


def features(store, data, *settings):
    return run_stages(store, data, *COLUMNS, *settings, until="features")


def day(number, hours=0):
    return START + number * DAY + hours * HOUR


def between(since, until):
    return np.flatnonzero((since <= TIMES) & (until > TIMES)).tolist()


def back(rows, edge):
    """The time that lies so many rows before another."""
    return TIMES[np.searchsorted(TIMES, edge) - rows]


WHOLE_DAYS = ("data.val_days=1", "data.test_days=1")
FRACTIONS = ("data.val_fraction=0.25", "data.test_fraction=0.2")
CASES = {
    (): [day(0), back(750, back(750, day(6))), back(750, day(6)), day(6)],
    FRACTIONS: [day(0), back(2250, back(1800, day(6))), back(1800, day(6)), day(6)],
    ("data.split=last_day",): [day(0), day(5), back(750, day(6)), day(6)],
    (*WHOLE_DAYS, "data.last_days=3", "data.as_of=2030-02-06"): [*map(day, (2, 3, 4, 5))],
    (*WHOLE_DAYS, "data.as_of=2030-02-06T00:00Z", "data.label_delay_hours=20"): [
        *map(day, (0, 3, 4, 4.5))
    ],
    (*WHOLE_DAYS, "data.label_delay_hours=36"): [day(0), day(3), day(4), TIMES[-1] + 1 - 36 * HOUR],
}


@pytest.mark.parametrize("settings", CASES)
def test_the_splits_are_those_of_the_times_in_any_files(store, layouts, settings):
    edges = CASES[settings]
    expected = [between(*edges[n : n + 2]) for n in range(3)]
    for folder in layouts:
        assert splits_of(features(store, folder, *settings)) == expected


def test_limits_random_splits_and_fixed_files_keep_to_the_window(store, layouts, tmp_path):
    _, val, _ = splits_of(features(store, layouts[1], *WHOLE_DAYS, "data.max_val_rows=100"))
    assert val == between(day(4), TIMES[6100])
    window = ("data.as_of=2030-02-05", "data.last_days=2")
    parts = splits_of(features(store, layouts[1], "data.split=random", *window))
    assert sorted(n for part in parts for n in part) == between(day(2), day(4))
    fixed = f"data.test_paths={write(tmp_path / 'test', rows=ROWS[5500:6500])}"
    assert splits_of(features(store, layouts[1], fixed, *window))[2] == [*range(5500, 6000)]
    with pytest.raises(UserError, match=r"No row of data\.test_paths is earlier than 2030-02-03"):
        features(store, layouts[1], fixed, "data.as_of=2030-02-03")


def test_later_rows_reach_neither_the_encoder_nor_the_record(store, layouts, tmp_path):
    known = ROWS[:6000]
    future = ROWS[6000:].set_column(2, "item", pa.array(np.full(3000, 99)))
    both = write(tmp_path / "both", all=pa.concat_tables([known, future]))
    seen = Manifests.of(features(store, both, "data.as_of=2030-02-05")).features
    alone = Manifests.of(features(store, write(tmp_path / "known", all=known))).features
    assert (seen.encoder_checksum, seen.times) == (alone.encoder_checksum, alone.times)
    assert seen.trained_on.tallies == alone.trained_on.tallies


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.as_of=2030-01-01", "the first is of 2030-02-01 00:0"),
        ("data.label_delay_hours=200", "All 9,000 rows are younger"),
        ("data.time=when", "column when: the file has no such column"),
    ],
)
def test_a_window_without_rows_says_why(store, layouts, setting, message):
    with pytest.raises(UserError, match=message):
        features(store, layouts[0], setting)


def test_ten_digits_that_are_also_dates_need_a_format(store, tmp_path):
    hours = 2030020100 + (TIMES - START) // DAY * 100 + (TIMES - START) % DAY // HOUR
    folder = write(tmp_path / "logs", all=ROWS.set_column(1, "at", pa.array(hours)))
    with pytest.raises(UserError, match=r'Set data\.time_format to "%Y%m%d%H", or to "s"'):
        features(store, folder)
    outputs = features(store, folder, "data.time_format=%Y%m%d%H", *WHOLE_DAYS)
    assert splits_of(outputs)[1] == between(day(4), day(5))


@pytest.mark.parametrize("timed", [True, False])
def test_days_come_from_times_or_from_paths(store, tmp_path, timed):
    files = {f"2030-02-0{n + 1}": ROWS[n * 1500 : (n + 1) * 1500] for n in range(4)}
    folder = write(tmp_path / "logs", **({"all": shuffled(ROWS[:6000])} if timed else files))
    settings = (*(each for each in COLUMNS if timed or each != "data.time=at"), *WHOLE_DAYS)
    manifests = Manifests.of(run_stages(store, folder, *settings, until="features"))
    config = load_recipe(None, [str(folder)], settings).data
    sources = find_sources(config, str(store))
    days = RunDays.of(manifests, config, sources)
    assert days.data.dates == [*files]
    assert numbers_of(days.row_set("2030-02-02")) == [*range(1500, 3000)]
    assert numbers_of(days.row_set(None)) == [*range(4500, 6000)]
    clicks = [(1500, table["click"].to_numpy().sum()) for table in files.values()]
    assert [(day.rows, day.clicks) for day in days.data.by_day()] == clicks
    assert split_days(manifests.features, sources) == {
        "train": ["2030-02-01", "2030-02-02"],
        "val": ["2030-02-03", "2030-02-03"],
        "test": ["2030-02-04", "2030-02-04"],
    }
    lines = describe_splits(manifests.features, sources)
    assert lines[-1].startswith("Test: 1,500 rows, 2030-02-04")
    assert (ZONE in lines[0]) == timed
    third = days.data.rule_between(*(days.data.cut_at(row)[0] for row in (3000, 4500)))
    both = third.within(manifests.features.splits["val"])
    assert days.data.only(third).rows == days.data.only(both).rows == 1500


def reviewed(store, folder, *settings, champion=None):
    settings = (*COLUMNS, 'features.calendar=["hour","weekday"]', *settings)
    output = run_stages(store, folder, *settings, until="preprocess")["preprocess"]
    recipe = load_recipe(None, [str(folder)], settings)
    record = champion and champion.record
    return review(Store(str(store)), output.path, recipe.checks, record, True, recipe.data)


def verdicts(found):
    return [day["verdict"] for day in found.record["days"]]


def test_the_checks_find_a_broken_day_inside_a_shuffled_file(store, tmp_path):
    clicks = np.where(day(4) <= TIMES, 0, ROWS["click"])
    folder = write(tmp_path / "logs", all=shuffled(ROWS.set_column(3, "click", pa.array(clicks))))
    assert stops(reviewed(store, folder)).startswith(f"2030-02-05 in {folder}/all.parquet looks")
    assert verdicts(reviewed(store, folder, "data.as_of=2030-02-05"))[1:] == ["passed"] * 3
    accepted = reviewed(store, folder, 'checks.accept=["2030-02-05"]')
    assert verdicts(accepted)[4:] == ["accepted", "passed"]

    # Late rows have the old days checked again, and not against the days after the shift.
    write(folder, late=timed_rows(days=4, per_day=20, seed=2))
    again = reviewed(store, folder, champion=accepted)
    assert verdicts(again)[1:] == [*["passed"] * 3, *["known to the champion"] * 2]
    assert again.record["recent"] == accepted.record["recent"]


def test_stray_old_rows_and_an_unfinished_day_are_no_broken_days(store, tmp_path):
    stray = ROWS[:3].set_column(1, "at", pa.array([day(-30), day(-20), day(-20)]))
    folder = write(tmp_path / "logs", all=ROWS[:7560], stray=stray)
    found = reviewed(store, folder)
    assert verdicts(found)[:2] == ["too few rows to judge"] * 2
    assert [(each.effect, each.subject) for each in found.findings] == [("note", "unfinished day")]
    write(folder, all=pa.concat_tables([ROWS[:7500], ROWS.take(np.arange(7500, 9000, 25))]))
    assert "it has 60 rows, against the usual 1,500" in stops(
        reviewed(store, folder, champion=found)
    )


def test_a_short_first_day_makes_no_user_a_frequent_one(store, tmp_path):
    random, rows = np.random.default_rng(0), timed_rows(days=3, per_day=12_000)[10_000:]
    users = random.integers(0, 10**6, len(rows))
    users[:400] = np.arange(400) // 4  # A hundred short sessions, of users who do not come back.
    folder = write(tmp_path / "logs", all=rows.set_column(2, "item", [users]))
    found = reviewed(store, folder)
    assert [day["verdict"] for day in found.record["days"][1:]] == ["passed"] * 2


def test_a_real_feed_log_has_the_same_splits_in_any_files(real_data, tmp_path):
    logs = real_data / "kuairand" / "logs"
    rows = pq.read_table(logs, columns=["time_ms", "is_click", "video_id"])
    days = (rows["time_ms"].to_numpy() - START) // DAY
    daily = {f"day{day}": rows.filter(days == day) for day in np.unique(days)}
    forms = [logs, write(tmp_path / "one", all=shuffled(rows)), write(tmp_path / "daily", **daily)]
    settings = ("data.label=is_click", 'data.categories=["video_id"]', "data.time=time_ms")
    found = []
    for form in forms:
        outputs = run_stages(tmp_path, form, *settings, f"data.timezone={ZONE}", until="features")
        splits = (RowSet.of(Manifests.of(outputs), split).batches(2**18) for split in SPLITS)
        found.append(
            [sorted(zip(r.extras["time_ms"], r.ids[:, 0], strict=True)) for (r,) in splits]
        )
    train, val, test = found[0]
    assert found[0] == found[1] == found[2]
    assert len(train) + len(val) + len(test) == len(rows)
    assert train[-1][0] < val[0][0] < val[-1][0] < test[0][0]

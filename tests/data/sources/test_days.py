"""Days from paths: generated layouts, the rules of a schedule, and a run as of an earlier time."""

import os
import random
import time
from datetime import date, timedelta

import pytest

from clickmill.config.data import DataConfig
from clickmill.config.operations import ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.data.files.partitions import date_of, partition_values
from clickmill.data.sources.discovery import find_sources
from tests.data.layouts import layout
from tests.data.logs import preprocess, simple_hash, table_of
from tests.pipeline import hearing


def write(root, *names, text=None, minutes_ago=60):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name if text is None else text)
        os.utime(root / name, (time.time() - 60 * minutes_ago,) * 2)


def find(root, schedule=None, paths=("",), **settings):
    """Each source's name and date, and the warnings."""
    config, said = DataConfig(paths=[str(root / path) for path in paths], **settings), []
    sources = find_sources(config, f"{root}-store", schedule, hearing(said))
    return [(os.path.relpath(source.path, root), source.date) for source in sources], said


@pytest.mark.parametrize("seed", range(40))
def test_the_last_days_of_a_generated_layout(tmp_path, seed):
    chance = random.Random(seed)
    root = tmp_path / chance.choice(["logs", "copy-2031-01-01/logs", "run=7/20310101-logs"])
    first = date(2029, 12, 25) + timedelta(days=chance.randrange(40))
    days = sorted(first + timedelta(days=n) for n in chance.sample(range(14), 5))
    files = layout(chance, days)
    write(root, *files)
    paths = chance.choice([[""], ["*"], sorted(os.listdir(root), reverse=True)])
    count = chance.randint(1, 5)

    found, said = find(root, paths=paths, last_days=count)
    expected = {(name, str(day)) for name, (day, _) in files.items() if day in days[-count:]}
    assert (set(found), len(found), said) == (expected, len(expected), [])
    times = [files[name] for name, _ in found]
    assert times == sorted(times)


@pytest.mark.parametrize(
    ("path", "day"),
    [
        ("/dt=2030-02-01/export-20300202T031500.csv", "2030-02-01"),
        ("/2030-02-01/export-20300202T031500.csv", "2030-02-01"),
        ("/dump-2030-03-01/clicks_2030-02-01.csv", "2030-02-01"),
        ("/event_date=2030-02-01/load_date=2030-02-02/a", "2030-02-01"),
        ("/week=2030-01-28/2030-02-01.csv", "2030-02-01"),
        ("/month=2030-02/day=1/a", "2030-02-01"),
        ("/2030/02/day=01/a", "2030-02-01"),
        ("/campaign_id=20290101/2030-02-01/a", "2030-02-01"),
        ("/dt=__HIVE_DEFAULT_PARTITION__/20300202_031500_00012_abcde", None),
        ("/part-00000-20300201-2a8c-4f2d-ac71-226f32d15ee3-c000.parquet", None),
        ("/clicks-000020300201.csv", None),
        ("/year=2030/month=02/1.parquet", None),
        ("/2030-02-01/day_7.gz", None),
        ("/dt=2030-02-30/a", None),
        ("/dt=9999-12-31/a", None),
    ],
)
def test_which_date_is_the_day(path, day):
    assert date_of(path) == day


def test_last_days_does_not_choose_among_dates_that_have_their_year_last(tmp_path):
    write(tmp_path, "01-02-2030.csv", "02-01-2030.csv")
    with pytest.raises(UserError, match="has its year last"):
        find(tmp_path, last_days=1)


def test_undated_files_stop_the_run_and_folder_markers_are_left_out(tmp_path):
    write(tmp_path, "dt=2030-02-01/a", "dt=2030-02-02/a", "dt=__HIVE_DEFAULT_PARTITION__/a")
    write(tmp_path, "dt=unknown/a", "README")
    write(tmp_path, "dt=2030-02-02_$folder$", text="")
    with pytest.raises(UserError, match="README and 2 more files have no date"):
        find(tmp_path)
    undated = ["README", "dt=unknown", "dt=__HIVE*"]
    found, said = find(tmp_path, last_days=1, exclude=undated)
    assert found == [("dt=2030-02-02/a", "2030-02-02")]
    assert "dt=2030-02-02_$folder$" in said[0]
    assert find(tmp_path, exclude=["2030-02-02", *undated])[0] == [
        ("dt=2030-02-01/a", "2030-02-01")
    ]


@pytest.mark.parametrize(
    ("names", "doubt"),
    [
        (["01-02-2030.csv", "02-01-2030.csv"], "year last"),
        (["region=eu/part-0", "region=us/part-0"], "No partition is a date"),
        (["a", "b", "c-2030-02-01"], "most files beside it have none"),
    ],
)
def test_an_order_that_the_paths_do_not_give_draws_a_warning(tmp_path, names, doubt):
    write(tmp_path, *names)
    found, (warning,) = find(tmp_path)
    assert found == [(name, None) for name in names]
    assert doubt in warning


def test_numbered_days_below_regions(tmp_path):
    write(tmp_path, "r=eu/day=1/a", "r=eu/day=10/a", "r=us/day=2/a", "r=us/day=10/a")
    found, said = find(tmp_path, last_days=2)
    assert [name for name, _ in found] == ["r=us/day=2/a", "r=eu/day=10/a", "r=us/day=10/a"]
    assert not said


def test_a_marker_at_the_root_counts_for_the_files_before_it(tmp_path):
    write(tmp_path, "dt=2030-02-01/h=0/a", "dt=2030-02-02/h=0/a")
    required = ScheduleConfig(success_marker="required")
    assert find(tmp_path, required)[0] == []
    write(tmp_path, "_SUCCESS", text="", minutes_ago=50)
    assert len(find(tmp_path, required)[0]) == 2
    assert len(find(tmp_path, required, paths=["dt=2030-02-02"])[0]) == 1
    write(tmp_path, "dt=2030-02-02/h=1/a", minutes_ago=20)
    assert find(tmp_path, ScheduleConfig())[0] == [("dt=2030-02-01/h=0/a", "2030-02-01")]
    write(tmp_path, "dt=2030-02-02/_SUCCESS", text="", minutes_ago=10)
    assert len(find(tmp_path, required)[0]) == 3


@pytest.mark.parametrize(
    ("settings", "days"),
    [
        ({"as_of": "2030-02-04"}, [2, 3]),
        ({"as_of": "2030-02-03T23:59"}, [1, 2]),
        ({"as_of": "2030-02-03T16:00Z", "timezone": "Asia/Shanghai"}, [2, 3]),
        ({"as_of": "2030-02-04T06:00", "label_delay_hours": 7}, [1, 2]),
        ({"label_delay_hours": 24}, [3, 4]),
    ],
)
def test_only_days_that_had_ended_are_seen(tmp_path, settings, days):
    write(tmp_path, *(f"2030-02-0{day}.csv" for day in range(1, 6)))
    assert [int(day[-2:]) for _, day in find(tmp_path, last_days=2, **settings)[0]] == days


def test_as_of_needs_dates_and_a_whole_day(tmp_path):
    write(tmp_path, "a/day_1", "b/2030-02-01")
    with pytest.raises(UserError, match=r"day_1 has no date in its path\. Set data\.time"):
        find(tmp_path / "a", as_of="2030-02-04")
    with pytest.raises(UserError, match="leave no whole day"):
        find(tmp_path / "b", as_of="2030-02-01T12:00")


@pytest.mark.parametrize("honest", [True, False])
def test_with_a_time_column_old_paths_are_spared_only_if_their_rows_are_old(tmp_path, honest):
    for day in range(1, 21):
        rows = f"label,n,t\n1,{day},2030-02-{day if honest else 21 - day:02d}T12:00\n"
        write(tmp_path, f"dt=2030-02-{day:02d}/a.csv", text=rows)
    found, said = find(tmp_path, numbers=["n"], time="t", last_days=3)
    assert (len(found), len(said)) == ((8, 0) if honest else (20, 1))


def test_partition_values_are_columns_and_enter_the_keys(tmp_path):
    assert partition_values("/a=1/c%3Dd=x%2Fy z+/e=__HIVE_DEFAULT_PARTITION__/f=g.csv") == {
        "a": "1",
        "c=d": "x/y z+",
        "e": None,
    }
    logs, store = tmp_path / "logs", tmp_path / "store"
    write(logs, "City=S%C3%A3o Paulo/a.csv", text="label,n\n1,1\n")
    write(logs, "City=__HIVE_DEFAULT_PARTITION__/a.csv", text="label,n\n0,2\n")
    used = 'data.numbers=["n"]', 'data.categories=["city"]'
    cities = table_of(preprocess(store, logs, *used))["city"].to_pylist()
    assert cities == [simple_hash("São Paulo"), None]
    preprocess(store, logs, used[0])

    os.rename(logs / "City=S%C3%A3o Paulo", logs / "City=Rio")
    assert table_of(preprocess(store, logs, *used))["city"][0].as_py() == simple_hash("Rio")
    assert preprocess(store, logs, used[0]).reused
    write(logs, "City=Lima/a.csv", text="label,n\n1,1\n")
    with pytest.raises(UserError, match="has the same content"):
        preprocess(store, logs, *used)

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill.config.operations import ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.data.files.partitions import day_of
from clickmill.data.sources.discovery import find_sources, survey
from clickmill.data.sources.synthetic import write_criteo
from clickmill.operations.recipes import load_recipe
from clickmill.operations.stages import stage_key
from tests.data.logs import preprocess
from tests.pipeline import hearing


@pytest.fixture
def logs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for day in (1, 2, 3, 10, 11):
        write_criteo(f"logs/day_{day}", 5, day=day)
    return tmp_path / "logs"


def chosen(*settings, **options):
    sources = find_sources(load_recipe(None, ["logs"], settings).data, "store", **options)
    return [(os.path.basename(source.path), source.day, source.role) for source in sources]


def test_the_window_is_taken_from_what_is_neither_excluded_nor_held_out(logs):
    settings = ['data.exclude=["day_3"]', "data.last_days=2", "data.test_paths=logs/day_11"]
    assert chosen(*settings, "data.val_paths=logs/day_1") == [
        ("day_2", 0, "data"),
        ("day_10", 1, "data"),
        ("day_1", 2, "val"),
        ("day_11", 3, "test"),
    ]
    said = []
    kept = chosen('data.exclude=["./logs/day_1", "day_1?", "day_9"]', events=hearing(said))
    assert [name for name, _, _ in kept] == ["day_2", "day_3"]
    assert said == ["data.exclude has 'day_9', which matches no file."]
    with pytest.raises(UserError, match="leave no file"):
        chosen('data.exclude=["logs"]')
    with pytest.raises(UserError, match=r"day_2 is in data\.val_paths and data\.test_paths"):
        chosen("data.val_paths=logs/day_2", "data.test_paths=logs/*2")


@pytest.mark.parametrize(
    ("path", "day"),
    [
        ("/logs/day_0.gz", "/logs/day_0.gz"),
        ("/run=1/logs/partners.csv", "/run=1/logs/partners.csv"),
        ("/logs/monday/part-00003-c000.parquet", "/logs/monday"),
        ("s3://b/day=2015-02-15/0.parquet", "s3://b/day=2015-02-15"),
        ("/logs/year=1/month=2/day=3/hour=4/part-0", "/logs/year=1/month=2/day=3"),
        ("/logs/y=1/d=2/a", "/logs/y=1/d=2"),
    ],
)
def test_what_a_day_is(path, day):
    assert day_of(path) == day


def test_the_parts_of_a_partition_are_one_day(tmp_path):
    for day, sizes in enumerate([(1, 2), (3, 0, 0, 4), (5,)]):
        (folder := tmp_path / "logs" / f"day={day}").mkdir(parents=True)
        for part, size in enumerate(sizes):
            table = pa.table({"label": [1] * size, "n": range(size)})
            pq.write_table(table, folder / f"part-{part}.parquet")
    output = preprocess(tmp_path / "s", tmp_path / "logs", 'data.numbers=["n"]', "data.last_days=2")
    assert [(f["day"], f["rows"]) for f in output.manifest["files"]] == [(0, 3), (0, 4), (1, 5)]

    for part in (tmp_path / "logs").rglob("part-[012].parquet"):
        os.utime(part, (0, 0))
    ready = survey([str(tmp_path / "logs")], ScheduleConfig(quiet_minutes=5)).ready
    assert {day_of(file)[-5:] for file in ready} == {"day=0", "day=2"}


def test_each_setting_enters_only_the_keys_that_it_can_change(logs):
    def keys(*settings):
        recipe = load_recipe(None, ["logs"], settings)
        sources = find_sources(recipe.data, "store")
        return [stage_key(stage, recipe, outputs, sources) for stage in ("preprocess", "features")]

    outputs = {"preprocess": preprocess(logs.parent / "store", logs)}
    for setting, changes in [
        ("data.decimal=,", [True, False]),
        ("data.test_paths=logs/day_11", [True, False]),
        ("data.val_days=1", [False, True]),
        ("data.last_days=9", [False, False]),
        ("data.dask_address=tcp://127.0.0.1:1", [False, False]),
    ]:
        assert [a != b for a, b in zip(keys(), keys(setting), strict=True)] == changes, setting
    again = preprocess(logs.parent / "store", logs, "data.decimal=,")
    assert all(file["parsed"] for file in again.manifest["files"])

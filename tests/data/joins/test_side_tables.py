"""Side tables as users have them: their forms, their faults, and where they lie."""

import os
import zipfile
from datetime import date, datetime

import pyarrow as pa
import pytest
from deltalake import write_deltalake

from clickmill.config.data import DataConfig
from clickmill.config.joins import JoinConfig, table_names
from clickmill.config.operations import ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.data.quality.data_checks import review
from clickmill.data.sources.discovery import find_sources
from tests.data.joins.tables import DAY, START, id_of, preprocess, write

LOG = {"click": [0, 1, 1], "user": [7, 8, 9], "ts": [START + 36_061] * 3}


def joined(folder, side, join=None, log=LOG, **data):
    """Join a table, given as a path or as the text of users.csv, on the user."""
    if "\n" in str(side):
        (folder / "users.csv").write_text(side)
        side = folder / "users.csv"
    joins = [{"paths": [str(side)], "on": ["user"], **(join or {})}]
    data = {"categories": ["user"], "numbers": ["age"], "time": "ts", "joins": joins} | data
    return preprocess(folder, write(folder / "log.csv", log), **data)


@pytest.mark.parametrize("users", [[7, 8], [7.0, 8.0], ["7", " 8.0"]])
def test_keys_match_across_types_and_names_across_spellings(tmp_path, users):
    side = write(tmp_path / "users.parquet", {"User": users, "AGE": [30, None]})
    run = joined(tmp_path, side, {"fill": {"age": "1.5"}})
    assert run.columns["age"] == [30, None, 1.5]
    assert "2 of 3 rows (66.7%) have a match in users." in run.said
    assert run.manifest.matched == {"users": 2 / 3}


def test_any_role_may_come_from_a_join(tmp_path):
    run = joined(
        tmp_path,
        "id,stars,liked,w,country,slot,years\n7,5,1,2,fr,3,30\n8,2,,3,de,1,40\n",
        {"rename": {"id": "user", "years": "age"}, "fill": {"stars": 0, "w": 1, "country": "xx"}},
        label="stars",
        positive=">= 4",
        other_labels=["liked"],
        weight="w",
        group="country",
        segments=["country"],
        position="slot",
    )
    countries = [*map(id_of, ("fr", "de", "xx"))]
    assert (
        run.columns.items()
        >= {
            "stars": [1, 0, 0],
            "text(stars)": ["5", "2", "0"],
            "liked": [1, -1, -1],
            "weight(w)": [2, 3, 1],
            "group(country)": countries,
            "segment(country)": countries,
            "text(country)": ["fr", "de", "xx"],
            "position(slot)": [3, 1, -1],
            "age": [30, 40, None],
        }.items()
    )
    assert run.manifest.clicks == run.manifest.files[0].days["2030-02-01"].clicks == 1


def test_the_logs_form_is_not_the_side_tables(tmp_path):
    (tmp_path / "log.txt").write_text("exported\n0|7|2030020110\n1|8|2030020110\n")
    with zipfile.ZipFile(tmp_path / "side.zip", "w") as archive:
        archive.writestr("a.dat", "x\n7:1.001,5:31.01.2030\n8:2,5:02.02.2030\n".encode("cp1252"))
        archive.writestr("b.dat", "other")
    own = {"column_names": ["user", "age", "at"], "separator": ":", "skip_lines": 1}
    own |= {
        "member": "a.dat",
        "decimal": ",",
        "thousands": ".",
        "time": "at",
        "time_format": "%d.%m.%Y",
    }
    plain = write(tmp_path / "plain.csv", {"user": [8], "size": [4], "at": ["2030-02-01"]})
    joins = [{"paths": [str(tmp_path / "side.zip")], **own}, {"paths": [plain], "time": "at"}]
    run = preprocess(
        tmp_path,
        tmp_path / "log.txt",
        **{"column_names": ["click", "user", "ts"], "separator": "|", "skip_lines": 1},
        **{"time": "ts", "time_format": "%Y%m%d%H", "numbers": ["age", "size"]},
        joins=[join | {"on": ["user"]} for join in joins],
    )
    assert (run.columns["age"], run.columns["size"]) == ([1001.5, None], [None, 4])


def test_times_without_an_offset_are_in_the_logs_zone(tmp_path):
    side = "user,age,at\n7,1,2030-02-01 10:00\n7,2,2030-02-01 11:00\n"
    log = LOG | {"ts": ["2030-02-01 10:30"] * 3}
    zone = {"timezone": "Asia/Shanghai", "time_format": "UTC"}
    assert joined(tmp_path, side, {"time": "at"}, log, **zone).columns["age"][0] == 1


@pytest.mark.parametrize(
    "times",
    [
        ["1900-01-01", "1985-03-02T14:00:00Z", "1970-01-01", "2001-01-01"],
        [date(1, 1, 1), date(1985, 3, 2), date(1970, 1, 1), date(2001, 1, 1)],
        [0, START, 0, START],
    ],
)
def test_a_side_row_may_be_of_any_age(tmp_path, times):
    rows = {"user": [7, 7, 8, 9], "age": [1, 2, 3, 4], "at": times}
    side = write(tmp_path / "users.parquet", rows)
    run = joined(tmp_path, side, {"time": "at"}, timezone="Europe/Paris")
    assert run.columns["age"] == [2, 3, 4]


def test_a_time_in_the_wrong_unit_does_not_precede_every_event(tmp_path):
    rows = {"user": [7], "age": [1], "at": [datetime(1970, 1, 22, 22, 42)]}
    with pytest.raises(UserError, match=r"users\.parquet, row 1, column at: the time '1970-01-22"):
        joined(tmp_path, write(tmp_path / "users.parquet", rows), {"time": "at"})


@pytest.mark.parametrize(
    ("side", "join", "data", "message"),
    [
        ("user,age\n7,1\nAnn,2\nAnn,2\n", {}, {}, "users.csv, the key user = 'Ann' occurs twice"),
        (
            "user,age,at\n7,1,2020-01-01\n8,1,2020-01-01\n8,1,2020-01-01\n7,2,2020-01-01\n",
            {"time": "at"},
            {},
            "two rows with user = '7' have the same at, 2020-01-01 00:00:00",
        ),
        ("user,agee\n7,1\n", {}, {}, r"'age' is not in the log .*users.csv. Did you mean 'agee'"),
        ("id,age\n7,1\n", {}, {}, "users.csv has no column 'user', .* rename"),
        ("user,age\n7,1\n", {"time": "at"}, {}, "no column 'at', which its join's time names"),
        ("user,age\n7,1\n", {"fill": {"agee": 0}}, {}, "no column 'agee', which its join's fill"),
        ("user,age\n7,1\n", {"fill": {"age": "old"}}, {}, "fill of users, column age: 'old' is no"),
        ("user,age\n7,x\n", {}, {}, "users.csv, line 2, column age: 'x' is not a number"),
        ("7,1\n8,2\n", {}, {}, "has no header .* Set the join's column_names"),
        ("user,age\n7,1\n", {"thousands": "."}, {}, "needs the other decimal"),
        ("user,age\n", {}, {}, "users.csv has no rows"),
        ("user,age\nu7,1\n", {}, {}, "No row of the log has a match in .*users.csv"),
        ("user,age,y\n7,1,1\n", {}, {"label": "y"}, r"2 rows of .*log.csv .* fill = \{ y = 0 \}"),
        ("user,age,w\n7,1,1\n", {}, {"weight": "w"}, r"so no weight.* fill = \{ w = 1 \}"),
        ("user,age,y\n7,1,1\n7,1,1\n", {}, {"label": "y"}, "occurs twice. Keep one row for each e"),
        ("user,age\n7,1\n", {"fill": {"y": 0}}, {"label": "y"}, 'write matched = "y"'),
        ("user,age,y,at\n7,1,1,0\n", {"time": "at"}, {"label": "y"}, "outcome from before it"),
        ("user,age,at\n7,1,0\n", {"time": "at"}, {"time": None}, "needs data.time"),
        ("user,age\n7,1\n", {}, {"where": {"age": "> 1"}}, "where drops every row .* age > 1"),
    ],
)
def test_a_fault_is_named(tmp_path, side, join, data, message):
    with pytest.raises(UserError, match=message):
        joined(tmp_path, side, join, **data)


def test_which_file_gives_a_column(tmp_path):
    run = joined(tmp_path, "user,age\n7,1\n", log=LOG | {"age": [4, 5, 6]})
    assert run.columns["age"] == [4, 5, 6]
    assert "Both the log and the side table users have the column 'age'" in run.said
    assert "uses no column of the side table users" in run.said

    users = {"paths": [str(tmp_path / "users.csv")], "on": ["user"]}
    logs = [str(tmp_path / "log.csv"), write(tmp_path / "older.csv", LOG)]
    with pytest.raises(UserError, match=r"log\.csv has the column 'age', .*older\.csv lacks it"):
        preprocess(tmp_path, logs, numbers=["age"], joins=[users])
    run = preprocess(tmp_path, logs, numbers=["age"], joins=[users], optional_columns=["age"])
    assert run.columns["age"] == [4, 5, 6, None, None, None]

    with pytest.raises(UserError, match=r"users and users_2 both have the column 'age'.* rename"):
        preprocess(tmp_path, logs[1], numbers=["age"], joins=[users, users])
    joins = [users, users | {"rename": {"age": "years"}, "fill": {"years": 0}}]
    data = {"numbers": ["age", "years", "gone"], "optional_columns": ["gone"]}
    run = preprocess(tmp_path, logs[1], joins=joins, **data)
    assert [run.columns[n] for n in data["numbers"]] == [[1, None, None], [1, 0, 0], [None] * 3]

    ages = {"paths": [write(tmp_path / "ages.csv", {"age": [1], "band": [2]})], "on": ["age"]}
    with pytest.raises(UserError, match=r"only the later join of users gives\. Put that one first"):
        preprocess(tmp_path, logs[1], numbers=["band"], joins=[ages, users])


def test_a_side_tables_bad_rows_are_listed_with_the_logs(tmp_path):
    run = joined(tmp_path, "user,age\n7,x\n8,2\n", max_bad_rows=1)
    assert (run.columns["age"], run.manifest.rejected) == ([None, 2, None], 1)


def test_delta_tables_hive_folders_and_a_folder_shared_with_the_log(tmp_path):
    write_deltalake(tmp_path / "delta", pa.table({"user": [7], "age": [1]}))
    write_deltalake(tmp_path / "delta", pa.table({"user": [7, 8], "age": [2, 3]}), mode="overwrite")
    for day, size in (("2030-01-31", 10), ("2030-02-01", 11), ("2030-02-02", 12)):
        write(tmp_path / "all" / "sizes" / f"dt={day}" / "0.csv", {"user": [7], "size": [size]})
    write(tmp_path / "all" / "log.csv", LOG)
    joins = [
        {"paths": [str(tmp_path / "delta")], "on": ["user"]},
        {"paths": [str(tmp_path / "all" / "sizes")], "on": ["user"], "time": "dt"},
    ]
    run = preprocess(tmp_path, tmp_path / "all", time="ts", numbers=["age", "size"], joins=joins)
    assert (run.columns["age"], run.columns["size"]) == ([2, 3, None], [11, None, None])


def test_an_address_keeps_its_secret(tmp_path, site):
    site.files["/users.csv?sig=hush"] = b"user,age\n7,1\n"
    run = joined(tmp_path, f"{site.address}/users.csv?sig=hush")
    assert run.columns["age"] == [1, None, None]
    stored = [path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file()]
    assert not any(b"hush" in each for each in stored)


def test_a_schedule_waits_for_a_side_table_that_is_being_written(tmp_path):
    users = write(tmp_path / "users.csv", {"user": [7], "age": [1]})
    for day in ("2030-02-01", "2030-02-02"):
        write(tmp_path / "log" / f"{day}.csv", LOG)
        newest_clicks = write(tmp_path / "clicks" / f"{day}.csv", {"user": [7]})
    joins = [JoinConfig(paths=[path], on=["user"]) for path in (users, str(tmp_path / "clicks"))]
    config = DataConfig(paths=[str(tmp_path / "log")], joins=joins)

    def read_while_writing(*paths):
        for path in tmp_path.rglob("*.csv"):
            os.utime(path, None if str(path) in paths else (0, 0))
        found = find_sources(config, str(tmp_path / "store"), ScheduleConfig(quiet_minutes=5))
        return [(source.role, source.date) for source in found]

    assert len(read_while_writing()) == 5
    assert read_while_writing(users) == []
    first = "2030-02-01"
    assert read_while_writing(newest_clicks) == [("data", first), ("join", None), ("join", first)]


def test_tables_have_distinct_names_that_dates_do_not_change():
    paths = ["/a/users-2030-02-01.csv.gz", "s3://b/users/dt=*/part-*.parquet", "/v 1/2030/02*"]
    paths.append("/a/ml.user.TSV")
    assert table_names([JoinConfig(paths=[path], on=["k"]) for path in paths]) == [
        *("users", "users_2", "v_1", "ml_user")
    ]


@pytest.mark.parametrize("time", ["ts", None])
@pytest.mark.parametrize(
    ("known", "accept", "effects"),
    [
        ([95, 96, 94, 93], [], []),
        ([95, 96, 40, 40], [], ["hold"]),
        ([95, 96, 40, 95], [], ["note"]),
        ([95, 96, 40, 40], ["2030-02-03"], []),
    ],
)
def test_a_falling_share_of_matches_holds_the_version(tmp_path, time, known, accept, effects):
    side = write(tmp_path / "users.csv", {"user": range(100), "age": [1] * 100})
    for day, share in enumerate(known):
        users = [n + 100 * (n >= share) for n in range(100)] * 2
        rows = {"click": [0, 1] * 100, "user": users, "n": range(200 * day, 200 * day + 200)}
        rows["ts"] = [START + day * DAY + 431 * n for n in range(200)]
        write(tmp_path / "log" / f"2030-02-0{day + 1}.csv", rows)
    data = {"time": time, "numbers": ["age", "n"], "joins": [{"paths": [side], "on": ["user"]}]}
    run = preprocess(tmp_path, tmp_path / "log", checks={"accept": accept}, **data)
    recipe = run.spec.recipe
    found = review(run.store, run.output.path, recipe.checks, None, False, recipe.data).findings
    falls = [finding for finding in found if finding.subject == "matches"]
    assert [finding.effect for finding in falls] == effects
    assert all(
        "40.0% have a match in the side table users, against 95.5%" in f.message for f in falls
    )

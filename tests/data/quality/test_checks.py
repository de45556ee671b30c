"""Broken days are named, and real ones pass."""

import gzip
import json
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest

from clickmill.config.data import DataConfig
from clickmill.config.operations import ChecksConfig
from clickmill.core.errors import UserError
from clickmill.data.quality.data_checks import Review, review
from clickmill.data.sources.synthetic import write_criteo
from clickmill.formats import upgrade
from clickmill.storage.store import Store
from tests.pipeline import run_stages, stops

Table = np.ndarray


def column(name: str) -> int:
    return int(name[1:]) + (13 if name[0] == "C" else 0)


def filled(name: str, value: str) -> Callable[[Table], Table]:
    def change(rows: Table) -> Table:
        rows[:, column(name)] = value
        return rows

    return change


def swapped(first: str, second: str) -> Callable[[Table], Table]:
    def change(rows: Table) -> Table:
        a, b = column(first), column(second)
        rows[:, [a, b]] = rows[:, [b, a]]
        return rows

    return change


def few_clicks(rows: Table) -> Table:
    rows[np.arange(len(rows)) % 5 > 0, 0] = "0"
    return rows


def other_unit(rows: Table) -> Table:
    rows[:, column("I5")] = [value and value + "000" for value in rows[:, column("I5")]]
    return rows


def other_hash(rows: Table) -> Table:
    rows[:, column("C1")] = [value[::-1] for value in rows[:, column("C1")]]
    return rows


BREAKS = [
    (filled("C3", ""), "the column C3 is empty"),
    (filled("I12", ""), "the column I12 is empty"),
    (filled("C9", "0000abcd"), "the column C9 has one value in every row"),
    (swapped("C1", "C2"), "the columns C1 and C2 look swapped"),
    (swapped("I2", "I5"), "the columns I2 and I5 look swapped"),
    (few_clicks, "its click rate is"),
    (lambda rows: rows[:500], "it has 500 rows"),
    (other_unit, "the column I5 has shifted"),
    (other_hash, "the frequent ids of the column C1"),
]


def table(lines: list[str]) -> Table:
    return np.array([line.split("\t") for line in lines], object)


@pytest.fixture(scope="module", params=["generated", "real"])
def week(request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory) -> list[Table]:
    if request.param == "real":
        packed = (request.getfixturevalue("real_data") / "kaggle_week.tsv.gz").read_bytes()
        return np.array_split(table(gzip.decompress(packed).decode().splitlines()), 7)
    path, days = tmp_path_factory.mktemp("week") / "day", []
    for day in range(4):
        write_criteo(path, 8000, day=day)
        days.append(table(path.read_text().splitlines()))
    return days


def reviewed(
    folder: Path,
    days: dict[str, Table],
    champion: Review | None = None,
    optional: tuple[str, ...] = (),
    **limits: object,
) -> Review:
    for name, rows in days.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("".join("\t".join(row) + "\n" for row in rows))
    (logs,) = {(folder / name).parent for name in days}
    output = run_stages(folder / "store", logs, until="preprocess")["preprocess"]
    for name in days:
        (folder / name).unlink()
    record = champion.record if champion else None
    store = Store(str(folder / "store"))
    data = DataConfig().model_copy(update={"optional_columns": optional})
    return review(store, output.path, ChecksConfig(**limits), record, False, data)


def numbered(days: list[Table], first: int = 0) -> dict[str, Table]:
    return {f"logs/day_{number}": rows for number, rows in enumerate(days, first)}


def test_a_whole_week_raises_no_false_alarm(week: list[Table], tmp_path: Path) -> None:
    found = reviewed(tmp_path, numbered(week))
    assert found.findings == []
    assert [day["verdict"] for day in found.record["days"][1:]] == ["passed"] * (len(week) - 1)


def test_small_days_raise_no_false_alarm(week: list[Table], tmp_path: Path) -> None:
    for size in (20, 150, 1000):
        assert not reviewed(tmp_path, numbered([day[:size] for day in week])).findings


def test_each_broken_day_is_named(week: list[Table], tmp_path: Path) -> None:
    champion = reviewed(tmp_path, numbered(week[:-1]))
    for change, cause in BREAKS:
        found = reviewed(tmp_path, numbered([change(week[-1].copy())], first=9), champion)
        assert "day_9 looks broken, compared with the champion's data" in stops(found)
        (problem,) = found.record["days"][-1]["problems"]
        assert problem.startswith(cause)


def test_an_accepted_shift_becomes_the_baseline(week: list[Table], tmp_path: Path) -> None:
    days = numbered([*week[:2], *(other_hash(day.copy()) for day in week[2:4])])

    assert 'add "day_2" to checks.accept' in stops(reviewed(tmp_path, days))
    accepted = reviewed(tmp_path, days, accept=["day_2"])
    assert [day["verdict"] for day in accepted.record["days"][2:]] == ["accepted", "passed"]
    assert not reviewed(tmp_path, days, accepted).findings
    assert not reviewed(tmp_path, days, ignore_columns=["C1"]).findings
    off = reviewed(tmp_path, days, enabled=False)
    assert [finding.effect for finding in off.findings] == ["note"]
    with pytest.raises(UserError, match="no column 'C99'"):
        reviewed(tmp_path, days, ignore_columns=["C99"])


def test_a_column_may_appear_and_an_optional_one_may_go(week: list[Table], tmp_path: Path) -> None:
    empty = ("C1", "C1", "C2", "C2")
    days = numbered(
        [filled(name, "")(day[:2000].copy()) for name, day in zip(empty, week[:4], strict=True)]
    )
    assert "the column C2 is empty" in stops(reviewed(tmp_path, days))
    found = reviewed(tmp_path, days, optional=("C2",))
    (note,) = found.findings
    assert (note.effect, note.subject) == ("note", "columns")
    assert re.findall(r"In day_2, (.*?) is ", note.message) == [
        "0% of the column C1",
        "the column C2",
    ]


def test_an_experiment_on_other_data_is_held_back_and_not_stopped(
    week: list[Table], tmp_path: Path
) -> None:
    champion = reviewed(tmp_path, numbered(week[:1]))
    found = reviewed(tmp_path, {"other/sample": few_clicks(week[1].copy())}, champion)
    (hold,) = found.findings
    assert hold.effect == "hold"
    assert "sample is unlike the champion's data: its click rate" in hold.message


def review_prices(folder: Path, *settings: str, champion: dict | None = None) -> Review:
    """Two days with two dense features, which ``data.column_names`` can swap."""
    (logs := folder / "logs").mkdir(exist_ok=True)
    for day in range(2):
        rows = (f"{int(n % 4 == 0)},{n % 3 + 1},{1000 + n + day},7|{n % 2}\n" for n in range(900))
        (logs / f"day_{day}").write_text("".join(rows))
    columns = ['data.label="y"', 'data.numbers=["size", "price"]', "data.lists.tags=1"]
    columns += ['data.column_names=["y", "size", "price", "tags"]', 'data.list_separator="|"']
    output = run_stages(folder / "store", logs, *columns, *settings, until="preprocess")
    store = Store(str(folder / "store"))
    return review(store, output["preprocess"].path, ChecksConfig(), champion, False, DataConfig())


SWAPPED = 'data.column_names=["y", "price", "size", "tags"]'


def test_a_profile_follows_the_settings_that_change_its_values(tmp_path: Path) -> None:
    def figures(*settings: str) -> tuple[float, float, float, int]:
        size, price, tags = review_prices(tmp_path, *settings).record["columns"]
        profiles = len([*tmp_path.glob("store/profile/*")])
        return size["median"], price["median"], tags["top_share"], profiles

    assert figures() == pytest.approx((2, 1450, 1, 2), rel=0.1)
    assert figures("data.max_bad_rows=5") == figures()
    assert figures(SWAPPED) == pytest.approx((1450, 2, 1, 4), rel=0.1)
    assert figures("data.lists.tags=2") == pytest.approx((2, 1450, 0.5, 6), rel=0.1)


def test_the_champion_s_days_are_checked_again_if_their_values_change(tmp_path: Path) -> None:
    champion = json.loads(json.dumps(review_prices(tmp_path).record))
    days = review_prices(tmp_path, champion=champion).record["days"]
    assert [day["verdict"] for day in days] == ["known to the champion"] * 2
    found = review_prices(tmp_path, SWAPPED, champion=champion)
    assert "the columns size and price look swapped" in stops(found)


def test_a_champion_of_other_columns_is_compared_with_on_the_shared_ones(tmp_path: Path) -> None:
    champion = json.loads(json.dumps(review_prices(tmp_path, 'data.numbers=["price"]').record))
    days = review_prices(tmp_path, champion=champion).record["days"]
    assert [day["verdict"] for day in days] == ["known to the champion"] * 2
    (tmp_path / "logs" / "day_2").write_text(
        "".join(f"{n % 4 // 3},{n % 3 + 1},,7\n" for n in range(900))
    )
    days = review_prices(tmp_path, champion=champion).record["days"]
    assert days[-1]["problems"] == [
        "the column price is empty, where usually 100% of rows have a value"
    ]


def test_a_champion_of_the_first_release_is_compared_with(tmp_path: Path) -> None:
    stored = Path(__file__).with_name("data_profile_0.1.0.json").read_text()
    champion = upgrade.data_profile(json.loads(stored), positive=None)
    days = review_prices(tmp_path, champion=champion).record["days"]
    assert [day["verdict"] for day in days] == ["known to the champion"] * 2
    (tmp_path / "logs" / "day_2").write_text("".join(f"0,{n},2,7\n" for n in range(900)))
    found = review_prices(tmp_path, champion=champion)
    assert "day_2 looks broken, compared with the champion's data" in stops(found)

"""Nights of warm starts on Delta tables as Spark writes and rewrites them."""

import shutil
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from clickmill import storage
from clickmill.config.data import DataConfig
from clickmill.core.errors import NothingNew, UserError
from clickmill.data.readers.reader import open_any
from clickmill.data.sources.discovery import expand
from clickmill.storage.store import Spec
from tests.data.logs import preprocess, table_of
from tests.data.sources.spark_table import SparkTable
from tests.data.timed import COLUMNS, DAY, START, ZONE, shuffled, write
from tests.modeling.features.test_learnt_rows import ROWS, TIMES, Nights

UNTIMED = [each for each in COLUMNS if each != "data.time=at"]
CATCH_UP = "train.catch_up=true"
DAYS = (TIMES - START) // DAY


def loaded(chosen, load=0):
    """The chosen rows as a job loads them, with their date and the time of the load."""
    rows = ROWS.filter(chosen)
    at = rows["at"].cast(pa.timestamp("ms", "UTC")).cast(pa.timestamp("us", "UTC"))
    dates = [f"2030-02-{day + 1:02d}" for day in DAYS[chosen]]
    now = pa.repeat(datetime(2030, 3, 1, load, tzinfo=UTC), len(rows))
    return rows.set_column(1, "at", at).append_column("dt", [dates]).append_column("loaded_at", now)


def days(*numbers, load=0):
    return loaded(np.isin(DAYS, numbers), load)


def replaced(rows, **columns):
    return pa.table({name: rows[name] for name in rows.column_names} | columns)


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path)


@pytest.fixture(params=[None, "dt"], ids=["unpartitioned", "by date"])
def table(nights, request):
    return SparkTable(nights.logs, request.param)


@pytest.mark.parametrize("settings", [(), (CATCH_UP,)], ids=["measured", "caught up"])
def test_compacted_and_reloaded_it_gives_the_nights_of_plain_parquet(nights, table, settings):
    (root := nights.root / "plain").mkdir()
    plain = Nights(root)
    for night in range(6):
        table.append(days(night), int96=night != 1)
        write(plain.logs, **{f"day{night}": ROWS.filter(night == DAYS)})
        if night == 4:
            table.delete(pc.field("dt") == "2030-02-02")
            table.append(shuffled(days(1, load=5)))
        if night in (3, 5):
            table.optimize(shuffled)
        table.vacuum()
        if night >= 2:
            assert nights.run(*settings) == plain.run(*settings) == (night > 2)
            assert nights.splits == plain.splits
            assert nights.record.tallies == plain.record.tallies
            nights.learnt_once(range(400 * (night + 1)))
    assert [*nights.record.tallies][:5] == [f"2030-02-0{day}" for day in range(1, 6)]
    table.optimize()
    with pytest.raises(NothingNew):
        nights.run(*settings)


@pytest.mark.parametrize("late_rows", ["appended", "compacted", "both", "scattered"])
def test_late_rows_beside_compacted_ones(nights, table, late_rows):
    is_late = (DAYS < 3) & (np.arange(len(ROWS)) % 9 == 0)
    first = is_late & (np.arange(len(ROWS)) % 2 == 0)
    table.append(loaded((DAYS < 3) & ~is_late))
    nights.run(CATCH_UP)
    if late_rows == "appended":
        table.optimize(shuffled)
    table.append(loaded(first))
    if late_rows == "both":  # The newest file comes first in the compacted one.
        table.files = dict(reversed(table.files.items()))
        table.optimize()
    table.append(loaded(is_late & ~first | (DAYS == 3)))
    if late_rows in ("compacted", "scattered"):
        table.optimize(shuffled if late_rows == "scattered" else lambda rows: rows)
    assert nights.run(CATCH_UP) == (late_rows != "scattered")
    assert ("cannot be told from new ones" in nights.said) == (late_rows == "scattered")
    nights.learnt_once(range(1600))


@pytest.mark.parametrize("unit", ["hour", "day"])
@pytest.mark.parametrize("place", ["last", "first", "between"])
def test_late_rows_that_lie_together_are_found_among_tied_times(nights, table, unit, place):
    def coarse(chosen):
        at = (rows := loaded(chosen))["at"].cast(pa.timestamp("us", ZONE))
        return replaced(rows, at=pc.floor_temporal(at, unit=unit).cast(rows["at"].type))

    numbers = np.arange(len(ROWS))
    is_late = (DAYS < 3) & (numbers % 9 == 0)
    for half in (0, 1):
        table.append(coarse((DAYS < 3) & ~is_late & (numbers % 2 == half)))
    nights.run(CATCH_UP)
    learnt = [*table.files]
    table.append(pa.concat_tables([coarse(is_late), days(3)]))
    cut = {"last": len(learnt), "first": 0, "between": len(learnt) // 2}[place]
    order = [*learnt[:cut], *[*table.files][len(learnt) :], *learnt[cut:]]
    table.files = {name: table.files[name] for name in order}
    table.optimize()
    assert nights.run(CATCH_UP)
    nights.learnt_once(range(1600))


def test_late_rows_among_tied_times_are_not_guessed_once_the_features_have_changed(nights, table):
    def daily(chosen):
        at = pa.array(1000 * (START + DAY * DAYS[chosen]), pa.timestamp("us", "UTC"))
        return replaced(loaded(chosen), at=at, city=loaded(chosen)["item"])

    is_late = (DAYS < 3) & (np.arange(len(ROWS)) % 9 == 0) & (ROWS["click"].to_numpy() == 0)
    table.append(daily((DAYS < 3) & ~is_late))
    nights.run(CATCH_UP)
    table.append(daily(is_late))
    table.append(replaced(days(3), city=days(3)["item"]))
    table.optimize()
    assert not nights.run(CATCH_UP, 'data.categories=["item", "city"]')
    assert "cannot be told from new ones" in nights.said
    nights.learnt_once(range(1600))


@pytest.mark.parametrize("change", ["nothing", "a row", "nothing, without times"])
@pytest.mark.parametrize("keys", [(None, "dt"), ("dt", None), ("dt", "shop")], ids=str)
def test_a_repartitioned_table_is_not_learnt_twice(nights, keys, change):
    def shops(rows):
        return replaced(rows, shop=[f"s{n % 2}" for n in rows["n"].to_pylist()])

    columns = UNTIMED if "without times" in change else COLUMNS
    table = SparkTable(nights.logs, keys[0])
    for day in range(3):
        table.append(shops(days(day)))
    nights.run(CATCH_UP, columns=columns)
    table.repartition(keys[1])
    if change == "a row":
        table.delete(pc.field("n") == 500)
    table.append(shops(days(3)))
    if columns is UNTIMED:
        with pytest.raises(UserError, match=r"rewritten .*/logs.* learnt twice\. Set data\.time"):
            nights.run(CATCH_UP, columns=columns)
        return
    assert nights.run(CATCH_UP) == (change == "nothing")
    assert ("has been corrected" in nights.said) == (change == "a row")
    table.append(shops(days(4)))
    assert nights.run(CATCH_UP)
    nights.learnt_once({*range(2000)} - ({500} if change == "a row" else set()))


@pytest.mark.parametrize("change", ["a value", "one row", "most rows"])
def test_a_day_that_changes_is_a_correction(nights, table, change):
    table.append(days(0, 1, 2))
    nights.run()
    deleted = {"a value": range(400, 800), "one row": [500], "most rows": range(420, 780)}[change]
    table.delete(pc.field("n").isin([*deleted]))
    if change == "a value":
        again = days(1, load=5)
        table.append(replaced(again, item=pc.if_else(pc.equal(again["n"], 500), 99, again["item"])))
    table.append(days(3))
    assert not nights.run()
    assert "has been corrected" in nights.said
    nights.learnt_once({*range(1600)} - set(() if change == "a value" else deleted))


def test_deleting_old_days_and_restoring_a_version_are_no_corrections(nights, table):
    table.append(days(0))
    table.append(days(1, 2))
    nights.run()
    table.append(days(3))
    before = dict(table.files)
    table.optimize(shuffled)
    assert nights.run()
    table.restore(before)
    table.delete(pc.field("dt") == "2030-02-01")
    table.append(days(4))
    assert nights.run()
    nights.learnt_once(range(2000))


def test_widened_types_are_no_correction(nights, table):
    def typed(rows, whole, real, decimal):
        price = pa.array(rows["n"].to_numpy() / 7, pa.float32()).cast(real)
        cost = pa.array([Decimal(n) / 100 for n in rows["n"].to_pylist()], decimal)
        return replaced(rows, item=rows["item"].cast(whole), price=price, cost=cost)

    columns = [*COLUMNS, 'data.numbers=["n", "price", "cost"]']
    table.append(typed(days(0, 1, 2), pa.int32(), pa.float32(), pa.decimal128(6, 2)))
    nights.run(columns=columns)
    table.append(typed(days(3), pa.float64(), pa.float64(), pa.decimal128(20, 6)))
    assert nights.run(columns=columns)
    table.optimize()
    table.append(typed(days(4), pa.float64(), pa.float64(), pa.decimal128(20, 6)))
    assert nights.run(columns=columns)
    nights.learnt_once(range(2000))


def test_a_column_that_an_older_file_lacks_is_null(nights, table):
    def grown(rows):
        item, tags = rows["item"], [[item, 3] for item in rows["item"].to_pylist()]
        return replaced(rows, Price=item, city=item, tags=pa.array(tags), saved=rows["click"])

    columns = [*COLUMNS, 'data.numbers=["n", "price"]', 'data.categories=["item", "city"]']
    columns += ["data.lists={tags=2}", 'data.other_labels=["saved"]', 'data.segments=["city"]']
    table.append(days(0))
    table.append(grown(days(1, 2)))
    store = nights.root / "store"
    read = table_of(preprocess(store, table.root, *columns))
    assert read["price"].to_pylist() == [None] * 400 + ROWS["item"][400:1200].to_pylist()
    nights.run(columns=columns)
    table.optimize()
    assert table_of(preprocess(store, table.root, *columns)).to_pylist() == read.to_pylist()
    table.append(grown(days(3)))
    assert nights.run(columns=columns)
    nights.learnt_once(range(1600))
    with pytest.raises(UserError, match="has no column 'colour'"):
        preprocess(store, table.root, *COLUMNS, 'data.categories=["colour"]')


@pytest.mark.parametrize("how", ["compacted", "reloaded"])
def test_without_times_a_warm_start_on_rewritten_rows_is_refused(nights, table, how):
    for night in range(4):
        table.append(days(night))
        if night >= 2:
            assert nights.run(columns=UNTIMED) == (night > 2)
    if how == "compacted":
        table.optimize()
    else:
        table.delete(pc.field("dt") == "2030-02-02")
        table.append(days(1, load=5))
    with pytest.raises(UserError, match=r"rewritten .*/logs.* learnt twice\. Set data\.time"):
        nights.run(columns=UNTIMED)
    assert not nights.run()  # That checkpoint has no checksums of its days.
    table.append(days(4))
    table.optimize(shuffled)
    assert nights.run()
    nights.learnt_once(range(2000))


def test_without_times_partitions_may_be_dropped_or_compacted_before_they_are_learnt(nights):
    table = SparkTable(nights.logs, "dt")
    table.append(days(0, 1, 2))
    table.optimize()
    nights.run(columns=UNTIMED)
    table.delete(pc.field("dt") == "2030-02-01")
    table.append(days(3, 4))
    table.delete(pc.field("n") == 1999)
    assert nights.run(columns=UNTIMED)
    assert nights.learnt == Counter({*range(1999)} - {*nights.held_out})


@pytest.mark.parametrize("name", ["a%20b", "a%2Fb", "a b#c", "100%"])
def test_a_folder_s_name_is_taken_as_it_is(tmp_path, name):
    SparkTable(tmp_path / "a b").append(days(0))
    (table := SparkTable(tmp_path / name)).append(days(1))
    assert expand([str(table.root)]) == [str(table.root / file) for file in table.files]


def test_row_tracking_s_columns_are_not_offered_to_init(table):
    table.append(rows := days(0))
    table.optimize()
    (path,) = expand([str(table.root)])
    with open_any(path, path, DataConfig()) as log:
        assert {*log.parser.schema.features} == {*rows.column_names}


def test_a_vacuumed_file_is_named(nights):
    SparkTable(nights.logs, "dt").append(days(0, 1))
    shutil.rmtree(nights.logs / "dt=2030-02-01")
    with pytest.raises(UserError, match=r"dt=2030-02-01/part.* is in its Delta table's log, but"):
        nights.run()


def test_a_stored_spec_whose_sources_have_row_hashes_opens(nights):
    SparkTable(nights.logs).append(days(0))
    location = f"{preprocess(nights.root / 'store', nights.logs, *COLUMNS).path}/spec.json"
    spec, record = Spec.read(location), storage.read_versioned(location, 1)
    record["sources"][0] |= {"held_in": ["compacted.parquet"], "row_hashes": "tables/0.rows"}
    storage.write_json(location, record)
    assert Spec.read(location).sources == spec.sources

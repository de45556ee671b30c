"""Times that have lost something are refused in files of every format, in training and scoring."""

import json
import tempfile
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clickmill
from clickmill.config.recipe import reading_config
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.readers.reader import open_log
from clickmill.serving.from_checkpoint import evaluate_files, export_again
from clickmill.serving.predict import predict_files
from clickmill.storage.store import Manifests
from tests.data.timed import COLUMNS, ZONE, timed_rows, write
from tests.pipeline import checkpoint_of, run_stages

ROWS = timed_rows(days=4, per_day=500)
NEW = ROWS[1500::10]


def each(spell):
    return lambda ms: pa.array([spell(datetime.fromtimestamp(n / 1000, UTC)) for n in ms.tolist()])


def typed(kind):
    return lambda ms: pa.array(ms).cast(kind)


WHOLE = {
    "numbers": pa.array,
    "zoned": typed(pa.timestamp("ms", "UTC")),
    "spaced": each(lambda t: f"{t.astimezone(ZoneInfo('US/Pacific')):%Y-%m-%d %H:%M:%S.%f %z}"),
}
#: Each with what its refusal says.
LOST = {
    "offset": (each(lambda time: time.replace(tzinfo=None)), "offset"),
    "date": (each(datetime.date), "hours"),
    "midnight": (each(lambda time: time.replace(hour=0, minute=0, second=0)), "hours"),
    "midnight elsewhere": (each(lambda time: f"{time.date()} 00:00:00 -0800"), "hours"),
    "unit": (typed(pa.timestamp("ns", "UTC")), "not from 1990 to 2100"),
    "digits": (lambda ms: pa.array(map("{:.5E}".format, ms)), "lost digits"),
    "rounded": (lambda ms: pa.array(ms.round(-7)), "hours"),
}


def write_json_lines(table, path):
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist()))


WRITERS = (pq.write_table, pyarrow.feather.write_feather, pyarrow.csv.write_csv, write_json_lines)


def hours_of(ms):
    return [datetime.fromtimestamp(n / 1000, ZoneInfo(ZONE)).hour for n in ms]


def respelt(rows, spell):
    return rows.set_column(1, "at", spell(rows["at"].to_numpy()))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("calendar")
    return run_stages(root, write(root / "logs", all=ROWS), *COLUMNS, 'features.calendar=["hour"]')


def scores(model, path, *settings):
    out = f"{path}.scores.parquet"
    predict_files(model["export"].path, [str(path)], out, Events(), settings)
    return pq.read_table(out)["probability"].to_numpy()


@pytest.fixture(scope="module")
def expected(model):
    """From the bare model, with hours by Python's own calendar."""
    scorer = clickmill.load(model["export"].path)
    dense, ids = scorer.arrays(NEW)
    ids[:, 1] = hours_of(NEW["at"].to_numpy())
    return pytest.approx(scorer.score(dense, ids), abs=1e-6)


@pytest.mark.parametrize("spelling", WHOLE)
def test_whole_times_get_the_same_scores_in_every_format(model, expected, tmp_path, spelling):
    table, scorer = respelt(NEW, WHOLE[spelling]), clickmill.load(model["export"].path)
    for writer in WRITERS:
        writer(table, tmp_path / "rows")
        assert scores(model, tmp_path / "rows") == expected
    for frame in (table, table.to_pandas(), table.to_pylist()):
        assert scorer.predict(frame) == expected


@pytest.mark.parametrize("loss", LOST)
def test_lost_times_are_refused_in_every_format(model, tmp_path, loss):
    (spell, cause), scorer = LOST[loss], clickmill.load(model["export"].path)
    table, checkpoint = respelt(NEW, spell), checkpoint_of(model["train"]).folder
    for writer in WRITERS:
        writer(table, path := tmp_path / "rows")
        with pytest.raises(UserError, match=f"rows.*column at: .*{cause}"):
            scores(model, path)
    with pytest.raises(UserError, match=cause):
        evaluate_files(checkpoint, [str(path)], Events())
    for frame in (table, table.to_pandas(), table.to_pylist()):
        with pytest.raises(ValueError, match=f"Column at: .*{cause}") as raised:
            scorer.predict(frame)
        assert "data." not in str(raised.value)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.integers(631_238_400, 4_102_358_400),
    st.integers(1, 999),
    st.sampled_from([*WHOLE, "offset", "date", "unit", "digits"]),
    st.sampled_from([1, 100]),
)
def test_a_time_has_one_value_or_one_refusal_across_formats(model, second, ms, spelling, rows):
    scorer, schema = clickmill.load(model["export"].path), Manifests.of(model).features.schema
    times = second * 1000 + ms + np.arange(rows) * 7000
    table = NEW.take([0] * rows).set_column(
        1, "at", (WHOLE.get(spelling) or LOST[spelling][0])(times)
    )
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for writer in (*WRITERS, pyarrow.orc.write_table):
            writer(table, path := Path(folder, "rows"))
            with open_log(str(path), "rows", reading_config(schema), schema, False) as log:
                (parsed,) = (log.parser.parse(piece) for piece, _ in log.pieces)
            found.append(parsed.batch["at"].to_pylist())
    for frame in (table, table.to_pandas(), table.to_pylist()):
        with nullcontext() if spelling in WHOLE else pytest.raises(ValueError, match="Column at"):
            hours = scorer.arrays(frame)[1][:, 1].tolist()
            assert hours == hours_of(times)
    assert found == [(times * 1000).tolist() if spelling in WHOLE else []] * len(found)


def test_python_s_times_keep_their_own_zones_beside_each_other(model):
    scorer, moment = clickmill.load(model["export"].path), datetime(2030, 2, 4, 5, tzinfo=UTC)
    for lost in (moment.replace(tzinfo=None), moment.date()):
        rows = {"n": [1, 1], "item": [1, 1], "at": [moment, lost]}
        for table in (rows, pd.DataFrame(rows)):
            with pytest.raises(ValueError, match=r"training's times had .*\(row 2\)"):
                scorer.predict(table)
    midnight = [{"n": 1, "item": 1, "at": "2030-02-04T00:00:00Z"}] * 50
    assert len(scorer.predict(midnight)) == 50


@pytest.mark.parametrize(
    ("pattern", "zone", "setting"),
    [
        ("%Y-%m-%d %H:%M:%S", "UTC", "UTC"),
        ("%Y-%m-%d %H:%M:%S", ZONE, "local"),
        ("%d/%m/%Y %H:%M:%S", "UTC", "%d/%m/%Y %H:%M:%S UTC"),
    ],
)
def test_every_command_takes_the_advised_format(model, expected, tmp_path, pattern, zone, setting):
    table = respelt(NEW, each(lambda time: time.astimezone(ZoneInfo(zone)).strftime(pattern)))
    pyarrow.csv.write_csv(table, path := tmp_path / "rows.csv")
    with pytest.raises(UserError, match=r"set data\.time_format"):
        scores(model, path)
    settings, checkpoint = [f"data.time_format={setting}"], checkpoint_of(model["train"]).folder
    assert scores(model, path, *settings) == expected
    assert evaluate_files(checkpoint, [str(path)], Events(), settings)["rows"] == len(NEW)
    if setting == "UTC":
        settings.append('data.optional_columns=["item"]')
        export_again(checkpoint, str(tmp_path / "again"), [str(path)], Events(), settings)
        assert "item" in clickmill.load(str(tmp_path / "again")).required_columns
        with pytest.raises(ValueError, match="has no offset"):
            clickmill.load(str(tmp_path / "again")).predict(table)


def test_predict_takes_the_advice_on_an_absent_column(model, tmp_path):
    pq.write_table(NEW.drop_columns(["item"]), path := tmp_path / "rows")
    with pytest.raises(UserError, match=r"data\.optional_columns"):
        scores(model, path)
    missing = NEW.set_column(2, "item", pa.nulls(len(NEW)))
    found = scores(model, path, 'data.optional_columns=["item"]')
    assert found == pytest.approx(clickmill.load(model["export"].path).predict(missing), abs=1e-6)


def parse(tmp_path, spell, *settings, lost=3):
    days = {f"2030-02-0{n + 1}": ROWS[n * 500 : (n + 1) * 500] for n in range(4)}
    name = [*days][lost]
    folder = write(tmp_path / "logs", **days | {name: respelt(days[name], spell)})
    settings = (*COLUMNS, "data.last_days=4", *settings)
    outputs = run_stages(tmp_path, folder, *settings, until="preprocess")
    files = Manifests.of(outputs).preprocess.files
    return [(name, day.rows) for file in files for name, day in file.days.items()]


@pytest.mark.parametrize("loss", LOST)
def test_a_night_whose_times_are_lost_stops_the_run_and_is_named(tmp_path, loss):
    spell, cause = LOST[loss]
    with pytest.raises(UserError, match=rf"2030-02-04\.parquet.*column at: .*{cause}"):
        parse(tmp_path, spell)


@pytest.mark.parametrize(
    ("spell", "settings"),
    [(LOST["unit"][0], ["data.time_format=ms"]), (each(lambda t: t.replace(year=2002)), [])],
)
def test_last_days_drops_no_night_that_is_years_before_its_path(tmp_path, spell, settings):
    with pytest.raises(UserError, match=r"2030-02-04\.parquet.*far before"):
        parse(tmp_path, spell, *settings)


def test_a_cut_day_is_found_inside_a_file_of_minutes_but_one_midnight_is_no_loss(tmp_path):
    def preprocess(last_rows):
        texts = each(lambda time: f"{time.astimezone(ZoneInfo(ZONE)):%Y-%m-%d %H:%M}")
        times = texts(ROWS["at"].to_numpy()).to_pylist()
        rows = ROWS.set_column(1, "at", [times[: -len(last_rows)] + last_rows])
        outputs = run_stages(
            tmp_path, write(tmp_path / "logs", all=rows), *COLUMNS, until="preprocess"
        )
        return Manifests.of(outputs).preprocess.rows

    assert preprocess(["2030-02-04"]) == preprocess(["2030-02-05 00:00"] * 25) == len(ROWS)
    with pytest.raises(UserError, match="have lost their hours"):
        preprocess(["2030-02-04 00:00"] * 500)


def test_a_run_takes_the_advised_format_and_a_log_that_has_gained_hours(tmp_path):
    days = [(f"2030-02-0{n + 1}", 500) for n in range(4)]
    assert parse(tmp_path, LOST["offset"][0], "data.time_format=UTC") == days
    dates = each(lambda time: time.astimezone(ZoneInfo(ZONE)).date())
    assert parse(tmp_path, dates, "data.time_format=local", lost=0) == days

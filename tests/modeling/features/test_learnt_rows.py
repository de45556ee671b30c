"""Over nights of warm starts, each row is learnt once, however its files arrive or change."""

import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from clickmill.config.features import FeaturesConfig
from clickmill.core.errors import NothingNew, UserError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.formats.manifests import to_record
from clickmill.modeling.checkpoints.index import Index, write_index
from clickmill.modeling.features import ENCODER_FILE, stage
from clickmill.storage.store import Manifests, Spec, Store
from tests.data.timed import (
    COLUMNS,
    DAY,
    HOUR,
    START,
    numbers_of,
    shuffled,
    splits_of,
    timed_rows,
    write,
)
from tests.pipeline import messages, run_stages

ROWS = timed_rows(days=7, per_day=400)
TIMES = ROWS["at"].to_numpy()


class Nights:
    """Each night starts from a checkpoint with the record and the encoder of the one before."""

    def __init__(self, root):
        self.root, self.logs = root, root / "logs"
        self.checkpoints, self.paths, self.learnt = [], {}, Counter()

    def run(self, *settings, columns=COLUMNS):
        parent = [f"train.warm_start={folder}" for folder in self.checkpoints[-1:]]
        settings = (*columns, *parent, *settings)
        outputs = run_stages(self.root / "store", self.logs, *settings, until="features")
        manifests = Manifests.of(outputs)
        features = manifests.features
        train, val, test = self.splits = splits_of(outputs)
        if not features.warm_start:
            self.paths, self.learnt = {}, Counter()
        self.learnt.update(train)
        assert not self.learnt.keys() & {*val, *test}
        self.held_out = [*val, *test]
        self.said = " ".join(messages(outputs["features"].path))
        self._save(manifests)
        if "train.catch_up=true" in settings:
            self._catch_up(Spec.read(f"{outputs['features'].path}/spec.json"))
        return bool(features.warm_start)

    def _catch_up(self, measured):
        train = measured.recipe.train.model_copy(update={"warm_start": str(self.checkpoints[-1])})
        recipe = measured.recipe.model_copy(update={"train": train})
        store = Store(measured.store)

        def build(folder):
            spec = replace(measured, stage="held_out", recipe=recipe, folder=folder)
            return to_record(stage.run_held_out(spec, Events()))

        output = store.produce("held_out", str(len(self.checkpoints)), build)
        manifests = Manifests(measured.inputs | {"features": output.path})
        self.learnt.update(numbers_of(RowSet.of(manifests, "train")))
        self.held_out = []
        self._save(manifests)

    def _save(self, manifests):
        features, folder = manifests.features, self.root / f"night{len(self.checkpoints)}"
        self.record = features.trained_on
        files = manifests.preprocess.files
        self.paths |= {f.path: f.digest for f in files if f.digest in self.record.ranges}
        index = Index(
            training="",
            recipe={"features": FeaturesConfig().keyed()},
            schema=features.schema.to_json(),
            tables=features.tables,
            trained_on=self.record.to_json(),
            sources=self.paths,
            progress={"whole_epoch": True},
            files={ENCODER_FILE: features.encoder_checksum},
            chunks=(),
        )
        folder.mkdir()
        write_index(str(folder), index)
        shutil.copy(f"{manifests.folders['features']}/{ENCODER_FILE}", folder)
        self.checkpoints.append(folder)

    def learnt_once(self, rows):
        assert self.learnt == Counter({*rows} - {*self.held_out})
        assert sum(day.rows for day in self.record.tallies.values()) == len(self.learnt)


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path)


def test_late_rows_are_learnt_once_and_the_record_stays_small(nights):
    lateness = np.random.default_rng(0).choice([0, 1, 2], len(ROWS), p=[0.8, 0.15, 0.05])
    arrival = (TIMES - START) // DAY + lateness
    for night in range(7):
        write(nights.logs, **{f"arrived{night}": shuffled(ROWS.filter(arrival == night))})
        if night == 6:  # The day of its rows is still there, in the late rows of later files.
            (nights.logs / "arrived0.parquet").unlink()
        if night >= 2:
            assert nights.run() == (night > 2)
            nights.learnt_once(np.flatnonzero(arrival <= night).tolist())
    assert [len(boxes) for boxes in nights.record.ranges.values()] == [1] * 7
    assert sum(len(boxes[0]) == 2 for boxes in nights.record.ranges.values()) == 6


@pytest.mark.parametrize("timed", [True, False])
@pytest.mark.parametrize("split", ["data.split=time", "data.val_days=1", "data.split=random"])
def test_after_catching_up_the_new_day_both_trains_and_measures(nights, timed, split):
    columns = [each for each in COLUMNS if timed or each != "data.time=at"]
    for night in range(6):
        write(nights.logs, **{f"2030-02-0{night + 1}": ROWS[night * 400 : (night + 1) * 400]})
        if night < 3:
            continue
        assert nights.run("train.catch_up=true", split, columns=columns) == (night > 3)
        assert nights.learnt == Counter(range((night + 1) * 400))
    train, val, test = nights.splits
    assert sorted([*train, *val, *test]) == [*range(2000, 2400)]
    if "random" not in split:
        assert [len(train), len(val), len(test)] == pytest.approx([200, 100, 100], abs=2)
        assert max(train) < min(val) < max(val) < min(test)
    with pytest.raises(NothingNew):
        nights.run("train.catch_up=true", split, columns=columns)


def as_known_on(night):
    """The rows before that day, where a click takes 30 hours to arrive."""
    now = START + night * DAY
    clicks = np.where(now > TIMES + 30 * HOUR, ROWS["click"], 0).astype(np.int8)
    return ROWS.set_column(3, "click", pa.array(clicks)).filter(now > TIMES)


@pytest.mark.parametrize("export", ["one file", "reordered", "new parts"])
def test_files_that_are_exported_again_with_matured_labels(nights, export):
    for night in (4, 5, 6):
        rows = as_known_on(night) if export == "one file" else shuffled(as_known_on(night))
        if export == "new parts":
            shutil.rmtree(nights.logs, ignore_errors=True)
            write(nights.logs, **{f"a{night}": rows[:700], f"b{night}": rows[700:]})
        else:
            write(nights.logs, all=rows)
        assert nights.run("data.label_delay_hours=30") == (night > 4)
        nights.learnt_once(np.flatnonzero(TIMES[len(rows) - 1] - 30 * HOUR >= TIMES).tolist())
        assert "became clicks" not in nights.said
    assert {len(boxes) for boxes in nights.record.ranges.values()} == {1}


def test_late_rows_that_are_appended_to_a_file(nights):
    late = np.arange(2000) % 10 == 0
    write(nights.logs, all=ROWS[:2000].filter(~late))
    nights.run()
    parts = [ROWS[:2000].filter(~late), ROWS[2000:], ROWS[:2000].filter(late)]
    write(nights.logs, all=pa.concat_tables(parts))
    assert nights.run()
    nights.learnt_once(range(len(ROWS)))


@pytest.mark.parametrize("change", ["item", "click", "at"])
def test_a_correction_is_no_new_export(nights, change):
    write(nights.logs, all=ROWS[:2000])
    nights.run()
    values = ROWS[change].to_numpy().copy()
    values[500] = 1 - values[500] if change == "click" else values[500] + 1
    write(nights.logs, all=ROWS.set_column(ROWS.column_names.index(change), change, [values]))
    assert not nights.run()
    assert "all.parquet has been corrected" in nights.said


@pytest.mark.parametrize("share", [0.08, 0.5])
def test_clicks_that_outlast_the_delay_are_reported_if_few_and_else_a_correction(nights, share):
    is_late = (np.arange(2000) >= 1400) & (np.arange(2000) % round(1 / share) == 0)
    early = ROWS["click"].to_numpy()[:2000] * ~is_late
    write(nights.logs, all=ROWS[:2000].set_column(3, "click", [early.astype(np.int8)]))
    nights.run("data.label_delay_hours=2")
    missed = sum((ROWS["click"].to_numpy()[:2000] - early)[[*nights.learnt]])
    write(nights.logs, all=ROWS)
    assert nights.run("data.label_delay_hours=2") == (is_few := share < 0.1)
    assert (f"{missed} rows became clicks" if is_few else "has been corrected") in nights.said


def test_a_time_column_can_be_added_to_a_chain_but_not_changed(nights):
    write(nights.logs, a=ROWS[:1200])
    nights.run(columns=[each for each in COLUMNS if each != "data.time=at"])
    write(nights.logs, b=ROWS[1200:2000])
    assert nights.run()
    nights.learnt_once(range(2000))
    with pytest.raises(UserError, match=r"under another data\.time, time_format or timezone"):
        nights.run("data.timezone=UTC")


@pytest.mark.parametrize(
    ("zone", "setting", "goes_on"),
    [("UTC", "UTC", True), (None, "local", True), (None, "UTC", False)],
)
def test_a_chain_can_name_the_zone_of_its_times_if_that_moves_none(nights, zone, setting, goes_on):
    rows = ROWS.set_column(1, "at", ROWS["at"].cast(pa.timestamp("ms", zone)))
    write(nights.logs, a=rows[:1200])
    nights.run()
    write(nights.logs, b=ROWS.set_column(1, "at", rows["at"].cast(pa.timestamp("ms")))[1200:2000])
    if goes_on:
        assert nights.run(f"data.time_format={setting}")
        assert max(nights.learnt.values()) == 1
    else:
        with pytest.raises(UserError, match=r"under another data\.time, time_format"):
            nights.run(f"data.time_format={setting}")


def test_a_day_s_checksum_ignores_the_columns_that_the_model_does_not_read(nights):
    def with_others(rows, value):
        others = pa.array(np.arange(len(rows)) % 3 + value)
        return rows.append_column("visit", others).append_column("unread", others)

    settings = "data.group=visit", 'data.segments=["visit"]'
    write(nights.logs, all=with_others(ROWS[:2000], 0))
    nights.run(*settings)
    write(nights.logs, all=with_others(shuffled(ROWS), 10))
    assert nights.run(*settings)
    nights.learnt_once(range(len(ROWS)))


def test_a_past_night_does_not_start_from_a_later_one(nights):
    days = {f"day{n}": ROWS[n * 400 : (n + 1) * 400] for n in range(7)}
    write(nights.logs, **days)
    nights.run("data.last_days=4")
    later = f"train.warm_start={nights.checkpoints[0]}"
    assert not nights.run("data.as_of=2030-02-06")
    assert "The rows from 2030-02-06 on are unseen" in nights.said
    assert not nights.run(later, 'data.exclude=["day5.*","day6.*"]')
    assert "The newest rows are needed for validation" in nights.said
    with pytest.raises(NothingNew):
        nights.run(later, 'data.exclude=["day5.*","day6.*"]', "data.last_days=2")

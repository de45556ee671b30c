"""What the data checks find in a night's file, for each kind of fault and for good nights."""

import json
import shutil
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np
import pandas as pd
import pytest

from clickmill.config.operations import ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.core.findings import Finding, Stopped, verdict_of
from clickmill.data.quality.data_checks import review
from clickmill.data.shards.days import RunDays
from clickmill.data.sources.discovery import find_sources
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Manifests, Store
from components.execution import execute
from tests import nights
from tests.nights import CHAIN, COLUMNS, TIMED, deliver, name_of, shop_day

DAYS = [shop_day(day) for day in range(8)]
TODAY, YESTERDAY = DAYS[5], DAYS[4]
BOTH = pytest.mark.parametrize("columns", [COLUMNS, TIMED], ids=["by path", "by time"])


class Night:
    """The stages up to the data checks, on five good days and whatever a test adds."""

    def __init__(self, store, logs):
        self.store, self.logs, self.champion = Store(str(store)), logs, None

    def parse(self, *settings, schedule=None):
        self.findings = []
        self.recipe = load_recipe(None, [str(self.logs)], settings)
        events = Events(listener=self._hear)
        self.sources = find_sources(self.recipe.data, self.store.root, schedule, events)
        self.outputs = {}
        return self.stage("preprocess")

    def stage(self, name):
        recipe, sources = self.recipe, self.sources
        self.outputs[name] = execute(self.store, name, recipe, sources, self.outputs, self._hear)
        return Manifests.of(self.outputs)

    def check(self, *settings, schedule=None):
        """Each finding's effect and subject. ``text`` has their messages."""
        folder, recipe = self.parse(*settings, schedule=schedule).folders["preprocess"], self.recipe
        continued = self.sources if recipe.train.warm_start else ()
        self.review = review(
            self.store, folder, recipe.checks, self.champion, True, recipe.data, continued
        )
        self.findings += self.review.findings
        self.text = " ".join(finding.message for finding in self.findings)
        return [(finding.effect, finding.subject) for finding in self.findings]

    def promote(self, *settings):
        self.check(*settings)
        self.champion = json.loads(json.dumps(self.review.record))

    def _hear(self, event):
        if "finding" in event:
            self.findings.append(Finding(**event["finding"]))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def night(store, tmp_path):
    for day in range(5):
        deliver(tmp_path / "logs", day, DAYS[day])
    return Night(store, tmp_path / "logs")


def noise_in(frame, column):
    return frame.assign(**{column: np.random.default_rng(0).permutation(frame[column])})


def late_saves(frame):
    return frame.assign(saved=frame.saved.mask(frame["at"].dt.hour >= 19, 0))


LEAK, LATE, BROKEN = ("hold", "leak"), ("hold", "late labels"), ("stop", "broken day")
REPEATS = "stop", "repeated rows"
FAULTS = {
    "a number follows the click": (nights.leaking, LEAK, "price"),
    "it follows a third of the clicks": (partial(nights.leaking, share=0.4), LEAK, "price"),
    "an id follows the click": (nights.leaking_id, LEAK, "city"),
    "a gap follows the click": (nights.leaking_gap, LEAK, "rank"),
    "a number follows the second label": (nights.leaking_second_label, LEAK, "for saved"),
    "a list's end follows the click": (nights.leaking_list, LEAK, "seen"),
    "shuffled labels": (nights.shuffled_labels, ("hold", "lost signal"), "item"),
    "a shuffled column": (partial(noise_in, column="item"), ("hold", "lost signal"), "item"),
    "the second label is 0": (nights.second_label_zero, BROKEN, "label saved is 0.00%"),
    "the second label is missing": (nights.second_label_missing, BROKEN, "saved is missing"),
    "late clicks": (nights.late_clicks, LATE, "data.label_delay_hours"),
    "very late clicks": (
        partial(nights.late_clicks, hours=2, share=0.8),
        LATE,
        "in about its last",
    ),
    "late all day": (partial(nights.late_clicks, hours=24), LATE, "all through the day"),
    "a late second label": (late_saves, LATE, "saved is 1 in"),
    "respelt clicks": (nights.respelt, BROKEN, "earlier days lacked: 'tap'"),
    "a few respelt clicks": (partial(nights.respelt, share=0.01), BROKEN, "'tap'"),
    "yesterday again": (partial(nights.repeating, yesterday=YESTERDAY), REPEATS, name_of(4)),
    "a tenth of an old day": (
        partial(nights.repeating, yesterday=DAYS[1], share=0.1),
        REPEATS,
        name_of(1),
    ),
}


@BOTH
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_night_is_found_with_its_cause(night, columns, fault):
    change, expected, words = FAULTS[fault]
    night.promote(*columns)
    path = deliver(night.logs, 5, change(TODAY))
    assert night.check(*columns) == [expected]
    assert words in night.text
    assert str(path) in night.text
    assert night.check(*columns, "checks.enabled=false") == [("note", expected[1])]
    night.champion = None
    assert night.check(*columns) == [expected]
    deliver(night.logs, 5, TODAY)
    assert night.check(*columns) == []


@BOTH
def test_good_nights_of_any_size_draw_no_finding(night, columns):
    for day, rows in enumerate((6000, 1500, 9000, 2500, 20_000, 3000, 6000), 5):
        night.promote(*columns)
        deliver(night.logs, day, shop_day(day, rows))
        assert night.check(*columns) == []


def test_a_leak_is_found_until_it_is_trusted_or_the_champion_has_it(night):
    night.promote(*TIMED)
    for day in (5, 6):
        deliver(night.logs, day, nights.leaking(DAYS[day]))
        assert night.check(*TIMED, "data.last_days=2") == [LEAK]
    assert night.check(*TIMED, 'checks.trusted_columns=["price"]') == []
    with pytest.raises(UserError, match="trusted_columns: the data has no column 'prize'"):
        night.check(*TIMED, 'checks.trusted_columns=["prize"]')
    night.promote(*TIMED)
    deliver(night.logs, 7, nights.leaking(DAYS[7]))
    assert night.check(*TIMED) == []
    assert "price for event" in night.review.judged


def test_a_feature_that_is_new_to_the_champion_is_not_familiar(night):
    night.promote(*TIMED, 'data.numbers=["rank"]')
    night.check(*TIMED)
    assert "rank for event" in night.review.judged
    assert "price for event" not in night.review.judged


def test_late_clicks_wait_with_a_label_delay_and_a_lasting_fall_is_real(night):
    night.promote(*TIMED)
    deliver(night.logs, 5, nights.late_clicks(TODAY))
    assert night.check(*TIMED, "data.label_delay_hours=8") == []
    for day in (5, 6):
        deliver(night.logs, day, nights.late_clicks(DAYS[day], hours=24))
    assert night.check(*TIMED) == []


def test_lateness_that_lasts_never_becomes_usual(night):
    night.promote(*TIMED)
    for day in range(5, 12):
        deliver(night.logs, day, nights.late_clicks(shop_day(day), share=0.3))
        assert night.check(*TIMED) == [LATE]


def test_a_leak_that_grows_a_little_each_night_is_found(night):
    for day, share in enumerate((0.06, 0.12, 0.18, 0.24, 0.3, 0.36), 5):
        night.promote(*TIMED)
        deliver(night.logs, day, nights.leaking(shop_day(day), share))
        if night.check(*TIMED):
            break
    assert [finding.subject for finding in night.findings] == ["leak"]


def test_with_times_a_file_that_repeats_its_own_rows_is_found(night):
    deliver(night.logs, 5, pd.concat([TODAY, TODAY]))
    assert night.check(*TIMED) == [REPEATS]
    assert "repeat rows of the same file" in night.text
    deliver(night.logs, 5, pd.concat([YESTERDAY, YESTERDAY, TODAY]))
    assert night.check(*TIMED) == [REPEATS]
    assert f"repeat rows of {night.logs / name_of(4)}" in night.text
    shutil.rmtree(night.logs)
    deliver(night.logs, 0, pd.concat([*DAYS, DAYS[-2]]))
    assert night.check(*TIMED) == [REPEATS]


def test_a_dip_that_every_evening_has_is_no_lateness(night):
    for day in range(6):
        deliver(night.logs, day, nights.late_clicks(DAYS[day], share=0.4))
    assert night.check(*TIMED) == []


def test_a_label_s_value_is_new_only_if_the_recipe_and_earlier_days_lack_it(night):
    deliver(night.logs, 5, TODAY.assign(event=TODAY.event.str.upper() + " "))
    assert night.check(*COLUMNS) == []
    deliver(night.logs, 5, nights.respelt(TODAY))
    assert night.check(*COLUMNS, 'data.positive=["click", "tap"]') == []
    assert night.check(*COLUMNS, f'checks.accept=["{name_of(5)}"]') == []

    for day in range(6):
        stars = np.where(DAYS[day].event == "click", 4, 1) + DAYS[day].index % 2
        deliver(night.logs, day, DAYS[day].assign(event=stars, seconds=stars * DAYS[day].price))
    assert night.check(*COLUMNS, "data.positive=>= 4") == []
    assert night.check(*COLUMNS, "data.label=seconds", "data.positive=>= 20") == []
    deliver(night.logs, 5, TODAY.assign(event=np.where(stars == 5, -1, stars)))
    assert night.check(*COLUMNS, "data.positive=>= 4") == [BROKEN]
    assert "'-1'" in night.text


def test_another_meaning_of_the_label_is_no_broken_day(night):
    night.promote(*COLUMNS)
    assert night.check(*COLUMNS, 'data.positive=["view"]') == []


def test_a_part_file_that_was_written_twice_is_found(night):
    (folder := night.logs / f"dt={name_of(5)}").mkdir()
    for part, rows in enumerate((TODAY[:3000], TODAY[3000:], TODAY[:2000:-1])):
        rows.to_parquet(folder / f"part-{part}.parquet")
    assert night.check(*COLUMNS) == [REPEATS]
    assert "part-2.parquet repeat rows of" in night.text


def test_rows_that_the_champion_has_learnt_are_known_once_their_file_is_gone(night):
    night.promote(*COLUMNS, *CHAIN[:1])
    settings = (*COLUMNS, *CHAIN[:1], "data.last_days=1")
    deliver(night.logs, 5, nights.repeating(TODAY, YESTERDAY))
    assert night.check(*settings) == [REPEATS]
    assert f"{name_of(4)}.parquet, which the champion has learnt" in night.text
    assert night.check(*COLUMNS, "data.last_days=1") == []


@pytest.mark.parametrize("values", [3, 60, 3000])
@pytest.mark.parametrize("is_sure", [False, True], ids=["noisy labels", "certain labels"])
def test_rows_that_are_alike_by_chance_are_no_copies(night, values, is_sure):
    for day in range(5):
        random = np.random.default_rng(day)
        item = random.integers(values, size=6000)
        clicked = item % 3 == 0 if is_sure else random.random(6000) < 0.1 + 0.1 * (item % 3)
        frame = pd.DataFrame({"label": clicked * 1, "item": item, "at": DAYS[day]["at"]})
        deliver(night.logs, day, frame.assign(hour=frame["at"].dt.floor("h")))
    for time in ((), ("data.time=hour",), ("data.time=at",)):
        assert night.check('data.categories=["item"]', *time) == []


@pytest.mark.parametrize("days", [3650, 400, 5, -3650])
def test_a_stray_time_is_a_bad_row_and_never_ends_the_data(night, days):
    path = deliver(night.logs, 5, nights.stray_time(TODAY, days))
    with pytest.raises(UserError, match=f"{path}, row 101, column at: the time .* lies far"):
        night.parse(*TIMED)
    assert night.check(*TIMED, "data.max_bad_rows=1") == [("note", "bad rows")]
    manifests = night.stage("features")
    assert (manifests.preprocess.rows, manifests.preprocess.rejected) == (35_999, 1)
    assert manifests.features.times.newest == TODAY["at"].max().value // 1000
    assert manifests.features.times.days == [*map(name_of, range(6))]


def test_a_whole_file_of_stray_times_is_named(night):
    in_1970 = pd.to_datetime(TODAY["at"].astype("datetime64[ms]").astype("int64"))
    for times in (in_1970, TODAY["at"] + timedelta(days=36_500)):
        path = deliver(night.logs, 5, TODAY.assign(at=times))
        with pytest.raises(UserError, match=f"{path}, row 1, column at"):
            night.parse(*TIMED, "data.last_days=3")


def test_a_feed_that_comes_back_after_an_outage_has_no_stray_times(night):
    deliver(night.logs, 6, DAYS[6][:30])
    assert night.check(*TIMED) == [("note", "unfinished day")]
    deliver(night.logs, 40, shop_day(40))
    assert night.parse(*TIMED).preprocess.rejected == 0


def test_an_old_row_hides_no_stray_one(night):
    deliver(night.logs, 0, nights.stray_time(DAYS[0], -400))
    deliver(night.logs, 5, nights.stray_time(TODAY, 200))
    with pytest.raises(UserError, match="lies far after"):
        night.parse(*TIMED)


def test_an_undated_file_stops_the_run_unless_it_is_excluded_or_tiny(night):
    TODAY.to_parquet(night.logs / "extra.parquet")
    with pytest.raises(Stopped, match=r"extra\.parquet has no date.*data\.exclude"):
        night.parse(*COLUMNS)
    assert night.check(*COLUMNS, 'data.exclude=["extra.parquet"]') == []
    assert night.parse(*TIMED).preprocess.rows == 36_000
    for number in range(6):
        TODAY[number::6].to_parquet(night.logs / f"more-{number}.parquet")
    with pytest.raises(Stopped, match="and 6 more files have no date"):
        night.parse(*COLUMNS, "data.last_days=3")
    for file in night.logs.glob("more-*"):
        file.unlink()
    (night.logs / "extra.parquet").rename(night.logs.parent / "aside")
    (night.logs / "notes.txt").write_text("Exported nightly.\n")
    assert night.check(*COLUMNS) == [("note", "undated files")]


def hourly(logs, date, frame, hours):
    for hour in hours:
        (folder := logs / f"dt={date}" / f"hour={hour:02d}").mkdir(parents=True, exist_ok=True)
        frame[frame["at"].dt.hour == hour].to_parquet(folder / "part-0.parquet")


@BOTH
def test_an_unfinished_day_waits(night, columns):
    shutil.rmtree(night.logs)
    for day, hours in enumerate((24, 24, 24, 3)):
        hourly(night.logs, name_of(day), DAYS[day], range(hours))
    settings = (*columns, "data.last_days=2")
    assert night.check(*settings) == [("note", "unfinished day")]
    assert sum(night.stage("features").features.rows.values()) == 12_000
    hourly(night.logs, name_of(3), DAYS[3], range(3, 24))
    assert night.check(*settings) == []
    days = RunDays.of(night.parse(*settings), night.recipe.data, night.sources)
    assert days.data.dates[-1] == name_of(3)


def test_a_schedule_waits_for_today_s_file_while_it_is_small(night):
    today, schedule = (
        night.logs / f"{datetime.now(UTC):%Y-%m-%d}.parquet",
        ScheduleConfig(quiet_minutes=0),
    )
    TODAY[:500].to_parquet(today)
    assert night.check(*COLUMNS, schedule=schedule) == [("note", "unfinished day")]
    TODAY.to_parquet(today)
    assert night.check(*COLUMNS, schedule=schedule) == []


@BOTH
def test_a_day_with_only_a_header_is_a_missing_day(night, columns):
    for day in (0, 2, 5):
        deliver(night.logs, day, TODAY[:0])
    assert night.check(*columns) == [("note", "missing day")]
    manifests = night.stage("features")
    days = RunDays.of(manifests, night.recipe.data, night.sources)
    assert days.data.dates == [*map(name_of, (1, 3, 4))]
    with pytest.raises(UserError, match="has no rows"):
        night.parse(*columns, f"data.test_paths={night.logs / name_of(5)}.parquet")


def bursts(days, seed):
    """A few users come each day, each with a taste, an age and a run of rows."""
    random, parts = np.random.default_rng(seed), []
    for day in range(days):
        users = max(int(random.lognormal(2.5, 0.8) * (1 if day < days // 2 else 0.2)), 1)
        for _ in range(users):
            rows = int(random.lognormal(4, 1)) + 5
            item = np.minimum(random.exponential(30, rows).astype(int), 99)
            liked = random.random(rows) < random.beta(4, 4) + 0.2 * np.sin(item)
            at = pd.Timestamp(name_of(day)) + timedelta(seconds=int(random.integers(86_400)))
            person = {"user": random.integers(10**6), "age": random.integers(18, 60), "at": at}
            parts.append(pd.DataFrame({"label": liked * 1, "item": item, **person}))
    return pd.concat(parts, ignore_index=True)


IN_BURSTS = ('data.categories=["user", "item"]', 'data.numbers=["age"]', "data.time=at")


@pytest.mark.parametrize("seed", range(3))
def test_users_in_bursts_make_one_note_and_a_usable_split(night, seed):
    shutil.rmtree(night.logs)
    night.logs.mkdir()
    (frame := bursts(80, seed)).to_parquet(night.logs / "log.parquet")
    assert {*night.check(*IN_BURSTS)} - {("note", "unfinished day")} == {("note", "uneven days")}
    manifests = night.stage("features")
    last = RunDays.of(manifests, night.recipe.data).data.by_day()[-1]
    assert manifests.features.rows["val"] > max(last.rows, 500)

    busiest = frame["at"].dt.date == frame["at"].dt.date[frame["at"] > name_of(8)].mode()[0]
    frame.assign(age=frame.age.mask(busiest)).to_parquet(night.logs / "log.parquet")
    assert BROKEN in night.check(*IN_BURSTS)
    assert "the column age is empty" in night.text


def test_ids_that_turn_over_excuse_no_fault_of_a_steady_feed(night):
    settings = (*TIMED, 'data.categories=["story", "item", "city"]')
    days = [frame.assign(story=frame.user % 5 + 10 * n) for n, frame in enumerate(DAYS[:6])]
    for day, frame in enumerate(days):
        deliver(night.logs, day, frame)
    assert night.check(*settings) == [("note", "uneven days")]
    for change in (nights.second_label_zero, nights.leaking, lambda f: f.assign(item=f.item + 999)):
        deliver(night.logs, 5, change(days[5]))
        night.check(*settings)
        assert verdict_of(night.findings) != "passed"


@pytest.mark.parametrize("case", ["users-in-bursts", "newest-day-in-1970"])
def test_cases_as_users_have_them(night, real_data, case):
    night.logs = real_data / "cases" / case
    if case == "users-in-bursts":
        columns = "data.label=clicked", 'data.categories=["user_id", "item_id"]'
        assert night.check(*columns, "data.time=timestamp") == [("note", "uneven days")]
    else:
        night.logs /= "logs"
        with pytest.raises(
            UserError, match=r"2030-02-05\.parquet, row 1, column ts: the time .?1970"
        ):
            night.parse("data.label=clicked", 'data.numbers=["price"]', "data.time=ts")

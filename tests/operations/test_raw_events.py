"""Joins, histories and filters from one night to the next, on real stages without the services."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from clickmill.config.operations import PromotionConfig, RetentionConfig
from clickmill.core.events import Events
from clickmill.data.quality.data_checks import review
from clickmill.data.quality.strength import leaking_features
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.learnt import perhaps_learnt
from clickmill.data.shards.row_sets import RowSet
from clickmill.operations.promotion.judging import interface_changes
from clickmill.operations.promotion.own_columns import absent_columns, with_columns
from clickmill.operations.promotion.status import status_of
from clickmill.operations.recipes import load_recipe
from clickmill.operations.registry.gc import collect
from clickmill.operations.repair import with_repair
from clickmill.operations.run import Run
from clickmill.schema.rows import Rows
from clickmill.storage.store import LISTED, Manifests, Spec
from clickmill.storage.workspace import Journal, Workspace
from tests.pipeline import checkpoint_of, run_stages
from tests.raw_feed import HISTORY, RATES, Feed, day_name

DERIVED = (HISTORY, RATES)


class Nights:
    """A feed of three days, and a work folder."""

    def __init__(self, folder, workspace=None):
        self.feed, self.workspace = Feed(folder / "feed", 600), workspace or Workspace(folder / "w")
        self.store, self.events = self.workspace.store, []
        self.feed.deliver(0, 1, 2)

    def stages(self, *settings, until="features", items=True):
        given = self.feed.settings(*settings, items=items)
        self.events.clear()
        root, listen = self.store.root, self.events.append
        return run_stages(root, self.feed.logs, *given, until=until, listener=listen)

    def run_of(self, outputs):
        spec = Spec.read(f"{outputs['preprocess'].path}/spec.json")
        return Run(Journal(self.workspace, "run"), spec.recipe, spec.sources, "", "command", None)

    def review(self, champion=None, settings=DERIVED):
        outputs = self.stages(*settings, until="preprocess")
        recipe = load_recipe(None, [str(self.feed.logs)], self.feed.settings(*settings))
        path, record = outputs["preprocess"].path, champion and champion.record
        return review(self.store, path, recipe.checks, record, True, recipe.data)


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path)


@pytest.fixture(scope="module")
def first_night(tmp_path_factory):
    nights = Nights(tmp_path_factory.mktemp("first"))
    outputs = nights.stages(*DERIVED, "data.where={slot='!= 3'}", until="train")
    return nights, Manifests.of(outputs).features, checkpoint_of(outputs["train"]).folder


@pytest.fixture
def next_night(first_night):
    """Runs a warm start from the first night, with one more day."""
    nights, _, checkpoint = first_night
    nights.feed.deliver(0, 1, 2, 3)

    def run(*settings, until="features"):
        given = (*DERIVED, "data.where={slot='!= 3'}", f"train.warm_start={checkpoint}", *settings)
        manifests = Manifests.of(nights.stages(*given, until=until))
        return manifests, " ".join(event.get("message", "") for event in nights.events)

    return run


def values(rows):
    both = Rows.concatenate([*rows.batches(4096)])
    return np.hstack([both.dense, both.ids, both.labels[:, None]])


def test_moved_side_tables_are_the_same_work(nights, tmp_path):
    before = nights.stages(*DERIVED)
    nights.feed = Feed(Path(shutil.move(nights.feed.folder, tmp_path / "elsewhere")))
    assert nights.stages(*DERIVED)["features"].id == before["features"].id


@pytest.mark.parametrize(
    "change", [(), ("features.histories.liked.of=genre", "features.click_rates=[]")]
)
def test_rewritten_rows_stay_learnt_when_their_features_change(first_night, next_night, change):
    nights, parent, _ = first_night
    events = nights.feed.events(1).drop(columns="clicked")
    nights.feed.write(f"impressions/{day_name(1)}", events[::-1])
    manifests, said = next_night(*change)
    features = manifests.features
    assert features.warm_start, said
    assert features.rows["train"] == features.window.rows - parent.window.rows


@pytest.mark.long
@pytest.mark.parametrize(
    "change",
    [
        "data.position=slot",
        "features.histories={}",
        "features.histories.liked.of=genre",
        "features.histories.liked.last=2",
        "features.histories.seen={of='genre', by='user', fresh=true}",
        "features.click_rates=['user']",
    ],
)
def test_a_warm_start_trains_on_with_other_derived_features(next_night, change):
    manifests, said = next_night(change, until="train")
    assert "Starting from the weights" in said
    assert manifests.train.rows_trained < manifests.features.window.rows


@pytest.mark.parametrize(("late", "is_warm"), [(3, True), (80, False)])
def test_late_clicks_in_a_side_table(first_night, next_night, late, is_warm):
    feed = first_night[0].feed
    events = feed.events(1)
    events.loc[events.query("clicked == 0 and slot != 3").index[:late], "clicked"] = 1
    feed.write_clicks(1, events)
    manifests, said = next_night()
    assert bool(manifests.features.warm_start) == is_warm
    assert ("3 rows became clicks" if is_warm else f"labels of {day_name(1)} have changed") in said


@pytest.mark.long
def test_a_filter_on_a_snapshot_that_changes_is_no_correction(nights):
    feed, settings = nights.feed, ("data.where={stock='> 10'}",)
    checkpoint = checkpoint_of(nights.stages(*settings, until="train")["train"]).folder
    feed.deliver(3)
    (feed.logs / f"{day_name(0)}.parquet").unlink()
    log = feed.events(1).drop(columns="clicked")
    late = log[:200].assign(id=[f"late-{n}" for n in range(200)], at=log["at"][:200] + 1)
    feed.write(f"impressions/{day_name(3)}-late", late)
    feed.write("items", feed.items(2).assign(stock=lambda items: items.stock - 8))
    settings += (f"train.warm_start={checkpoint}",)
    features = Manifests.of(nights.stages(*settings)).features
    assert features.warm_start
    assert feed.rows / 2 < features.rows["train"] < 1.3 * feed.rows
    feed.write(f"impressions/{day_name(1)}", log.assign(user=log.user[::-1].to_numpy()))
    assert not Manifests.of(nights.stages(*settings)).features.warm_start


@pytest.mark.parametrize("where", ["{}", "{slot='!= 0'}"])
def test_no_learnt_row_is_unseen_under_another_filter(first_night, next_night, where):
    parent = first_night[1]
    manifests, said = next_night(f"data.where={where}")
    assert manifests.features.warm_start is None
    assert "data.where keeps other rows" in said
    rows = RowSet.of(manifests, "train")
    unseen = rows.without(perhaps_learnt(manifests, parent.trained_on))
    times = np.concatenate([batch.extras["at"] for batch in unseen.batches(4096)])
    every = np.concatenate([batch.extras["at"] for batch in rows.batches(4096)])
    last_learnt = parent.times.splits["train"][1]
    assert times.min() > last_learnt
    assert len(times) >= np.count_nonzero(every >= parent.times.splits["val"][0])


@pytest.mark.parametrize(
    ("ours", "items"),
    [
        ((), True),
        ((*DERIVED, "features.histories.liked.fresh=true"), True),
        ((*DERIVED, "data.label_delay_hours=0"), False),
    ],
)
def test_a_rival_gets_the_columns_of_its_own_definitions(nights, ours, items):
    theirs = Manifests.of(nights.stages(*DERIVED))
    joins = load_recipe(None, [], nights.feed.settings()).data.joins
    outputs = nights.stages(*ours, items=items)
    run, rows = nights.run_of(outputs), RowSet.of(Manifests.of(outputs), "test")
    schema = theirs.features.schema
    made = values(with_columns(run, rows, schema, joins))
    np.testing.assert_array_equal(made, values(RowSet.of(theirs, "test")))
    assert absent_columns(run, rows, schema, joins) == []
    if not items:
        (nights.feed.folder / "items.parquet").unlink()
        assert absent_columns(run, rows, schema, joins) == ["stock", "genre"]


def test_a_rival_is_said_to_lack_what_the_log_no_longer_gives(nights):
    by_slot = "features.histories.liked={of='item', by='slot', where={slot='>= 1'}}"
    theirs = Manifests.of(nights.stages(by_slot, until="preprocess")).preprocess.schema
    for day in range(3):
        events = nights.feed.events(day).drop(columns=["slot", "clicked"])
        nights.feed.write(f"impressions/{day_name(day)}", events)
    outputs = nights.stages()
    rows = RowSet.of(Manifests.of(outputs), "test")
    assert absent_columns(nights.run_of(outputs), rows, theirs, ()) == ["liked"]


def test_a_rivals_histories_reach_back_before_last_days(nights):
    nights.feed.deliver(*range(3, 9))
    theirs = Manifests.of(nights.stages(*DERIVED, "data.last_days=2"))
    outputs = nights.stages("data.last_days=2")
    run, rows = nights.run_of(outputs), RowSet.of(Manifests.of(outputs), "test")
    assert day_name(0) not in str([each.path for each in run.sources if each.role != "join"])
    made = values(with_columns(run, rows, theirs.features.schema, ()))
    np.testing.assert_array_equal(made, values(RowSet.of(theirs, "test")))


def test_callers_are_told_of_what_an_export_no_longer_gives(nights):
    schema = Manifests.of(nights.stages(*DERIVED, until="preprocess")).preprocess.schema
    (history,) = schema.past.histories
    fresh = schema.with_past(replace(schema.past, histories=(replace(history, fresh=True),)))

    def evidence(ours):
        return "".join(each.evidence for each in interface_changes(ours, schema, PromotionConfig()))

    assert evidence(schema) == ""
    assert "needs new inputs (liked), and derives inputs in another way (liked)" in evidence(fresh)
    assert "needs new inputs (genre, stock)" in evidence(replace(schema, joined=schema.joined[:2]))


def test_growing_histories_and_new_snapshots_draw_no_finding(nights):
    champion = nights.review()
    for day in range(3, 6):
        assert champion.findings == []
        nights.feed.deliver(day)
        champion = nights.review(champion)
        verdicts = [each["verdict"] for each in champion.record["days"]]
        assert verdicts == ["known to the champion"] * day + ["passed"]


@pytest.mark.parametrize("new_day", [False, True])
def test_a_snapshot_that_went_blank_stops_the_run(nights, new_day):
    champion = nights.review()
    nights.feed.deliver(3 if new_day else 2)
    nights.feed.write("items", nights.feed.items(3).assign(stock=np.nan))
    (stop,) = nights.review(champion).findings
    assert stop.effect == "stop"
    assert "the column stock is empty" in stop.evidence
    assert "The side table items" in stop.remedy


def falls_in(review):
    return [each for each in review.findings if each.subject == "matches"]


@pytest.mark.parametrize("window", [(), ("data.last_days=1",)])
def test_a_snapshot_that_was_cut_short_is_held_until_it_is_accepted(nights, window):
    def night(day, champion, *settings):
        nights.feed.deliver(day)
        nights.feed.write("items", nights.feed.items(day)[:60])
        return nights.review(champion, (*window, *settings))

    champion = nights.review(settings=window)
    (fall,) = falls_in(held := night(3, champion))
    assert fall.effect == "hold"
    assert "side table items, against 100.0% on the champion's nights" in fall.evidence
    accept = f"checks.accept=['{day_name(3)}']"
    accepted = night(3, champion, accept)
    assert not falls_in(accepted)
    assert not falls_in(night(4, accepted))
    assert not falls_in(night(4, held)), "it was promoted by hand"


def test_a_snapshot_that_always_lacks_the_newest_ids_is_usual(nights):
    def night(day, champion, unknown):
        feed = nights.feed
        feed.deliver(day)
        older = [feed.events(each).id for each in range(day)]
        ids = np.concatenate([*older, feed.events(day).id[unknown:]])
        feed.write("items", {"id": ids, "genre": "g", "stock": np.arange(len(ids)) % 7})
        return nights.review(champion, ["data.joins.2.on=['id']"])

    champion = night(2, None, 40)
    for day in (3, 4):
        champion = night(day, champion, 80)
        assert champion.findings == []
    assert [each.effect for each in night(5, champion, 170).findings] == ["hold"]


def test_a_snapshot_of_later_clicks_is_a_leak_on_the_champions_days_too(nights):
    feed, settings = nights.feed, ("data.joins.2.on=['id']",)
    events = [feed.events(day) for day in range(3)]

    def snapshot(totals):
        ids = np.concatenate([each.id for each in events])
        feed.write("items", {"id": ids, "genre": "g", "stock": totals})

    noise = np.random.default_rng(0).random(3 * feed.rows)
    snapshot(noise)
    champion = nights.review(settings=settings)
    assert "stock for clicked" in nights.review(champion, settings).judged
    # The newest day, which is compared with the champion's record, stays as it was.
    snapshot(noise + np.concatenate([events[0].clicked, events[1].clicked, np.zeros(feed.rows)]))
    assert "stock for clicked" not in nights.review(champion, settings).judged
    leaks = leaking_features(Manifests.of(nights.stages(*settings, *DERIVED)), "train")
    assert [name for name, *_ in leaks] == ["stock"]


def test_a_replay_says_which_tables_are_todays(nights):
    (note,) = nights.review(settings=[f"data.as_of={day_name(2)}"]).findings
    assert "the side table(s) items are joined as they are today" in note.evidence


def test_profiles_follow_a_joined_label(nights):
    before = nights.review().record["recent"][-1]["labels"]["clicked"]["ones"]
    events = nights.feed.events(2)
    events.loc[events.query("clicked == 0").index[:7], "clicked"] = 1
    nights.feed.write_clicks(2, events)
    after = nights.review().record["recent"][-1]["labels"]["clicked"]["ones"]
    assert sum(after) == sum(before) + 7


def test_status_fails_while_a_side_table_is_gone(nights):
    settings = nights.feed.settings("schedule.quiet_minutes=0")
    recipe = load_recipe(None, [str(nights.feed.logs)], settings)
    before = status_of(None, recipe)["problems"]
    (items := nights.feed.folder / "items.parquet").unlink()
    expected = [*before, f"No file is ready in the side table {items}."]
    assert status_of(None, recipe)["problems"] == expected


def test_gc_keeps_what_tonight_needs_and_nothing_else(tmp_path, workspace, client):
    nights = Nights(tmp_path, workspace)

    def stored():
        return {each.id for kind in LISTED for each in nights.store.outputs(kind)}

    for day in range(3, 6):
        nights.feed.deliver(day)
        before = {each.id for each in nights.store.outputs("past")}
        output = nights.stages(*DERIVED, until="preprocess")["preprocess"]
        (journal := Journal(workspace, f"night-{day}")).write(name="ctr", trigger="schedule")
        journal.store.find("preprocess", output.key)
        journal.note(output)
        collect(client, workspace, RetentionConfig(days=0), "ctr")
        assert nights.store.shard_lists() == {output.path: stored()}
        shards = Shards.of(Manifests({"preprocess": output.path}))
        assert sum(len(shards.read(block)) for block in range(len(shards))) == 600 * (day + 1)
        made = {each.id for each in nights.store.outputs("past")} - before
        assert len(made) == (1 if before else 4)
        read = max(each["total"] for each in nights.events if each.get("label") == "histories")
        assert (read <= 2 * 600) == bool(before), "it goes on from the summary"


def test_damaged_shards_of_any_kind_are_made_again_in_place(nights):
    outputs = nights.stages(*DERIVED, "data.where={level='>= 2'}")
    run, manifests = nights.run_of(outputs), Manifests.of(outputs)
    whole = values(RowSet.of(manifests, "train"))
    shard = manifests.preprocess.shards[0]
    for path in (shard.path, *shard.added):
        Path(outputs["preprocess"].path, path).write_bytes(b"zeros")
    found = with_repair(run, lambda: values(RowSet.of(manifests, "train")), Events())
    np.testing.assert_array_equal(found, whole)
    assert nights.stages(*DERIVED, "data.where={level='>= 2'}")["features"].reused


def test_a_night_survives_damage_to_all_that_it_would_reuse(nights, tmp_path):
    nights.stages(*DERIVED, until="preprocess")
    for file in Path(nights.store.root).glob("*/*/*/*.arrow"):
        file.write_bytes(b"zeros")
    nights.feed.deliver(3)
    clean = Nights(tmp_path / "clean")
    clean.feed = nights.feed
    expected = clean.stages(*DERIVED)
    run = replace(clean.run_of(expected), journal=Journal(nights.workspace, "run"))

    def rows(outputs):
        return values(RowSet.of(Manifests.of(outputs), "train"))

    found = with_repair(run, lambda: rows(nights.stages(*DERIVED)), Events())
    np.testing.assert_array_equal(found, rows(expected))

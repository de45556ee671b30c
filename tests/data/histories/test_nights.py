"""What a night reads and stores, and what happens after a kill or damage."""

from pathlib import Path

import numpy as np
import pytest

from clickmill.core.errors import DamagedError
from clickmill.data.histories import deriving, partitions
from clickmill.data.histories.newest import newest_past
from clickmill.data.preprocessing import newest_lookups
from clickmill.storage.store import Spec, Store
from tests.data.histories.plain_loop import (
    DAY,
    SETTINGS,
    START,
    computed,
    expected,
    make_day,
    preprocess,
    write_events,
)
from tests.data.shards.test_dask import cluster, prepare  # noqa: F401
from tests.storage.test_s3 import moto


class Log:
    """Daily files, and a store."""

    def __init__(self, folder, late=0.0):
        self.logs, self.store, self.late, self.events = folder / "logs", folder / "store", late, []

    def add(self, *days):
        for day in days:
            events = make_day(np.random.default_rng(day), day, 30, self.late)
            write_events(self.logs / f"2024-03-{6 + day:02d}.parquet", events)
            self.events += events

    def run(self, *settings, **options):
        return preprocess(self.store, [self.logs], *SETTINGS, *settings, **options)


@pytest.fixture
def days_read(monkeypatch):
    """The days of the files whose events are read."""
    days, scatter = set(), partitions._scatter

    def recording(plan, shards, *others):
        days.update((shard.times[1] - START) // DAY for shard in shards.shard_of)
        return scatter(plan, shards, *others)

    monkeypatch.setattr(partitions, "_scatter", recording)
    return days


@pytest.mark.parametrize(
    ("late", "setting", "most_days"),
    [(0, "data.last_days=3", 2), (0, "data.label_delay_hours=5", 3), (0.3, "seed=0", 7)],
)
def test_a_night_reads_only_the_newest_files(tmp_path, days_read, late, setting, most_days):
    log = Log(tmp_path, late)
    log.add(*range(9))
    log.run(setting)
    for day in (9, 10, 11):
        log.add(day)
        days_read.clear()
        spec = log.run(setting)
        assert min(days_read) > day - most_days
    found, right = computed(spec), expected(log.events, delay=spec.recipe.data.label_delay_hours)
    assert found == {serial: right[serial] for serial in found}
    manifest = spec.manifests.preprocess
    assert manifest.rows == len(found)
    assert (len(found) < len(right)) == ("last_days" in setting)
    parsed = {file.output for file in manifest.files} | {*manifest.uses.get("parse", ())}
    assert len(parsed) == 12


def test_a_pass_that_is_cut_short_keeps_its_finished_files(tmp_path, monkeypatch):
    log, write = Log(tmp_path), deriving.write_features
    log.add(0, 1, 2)

    def failing(plan, pieces, location):
        if 2 in pieces:
            raise KeyboardInterrupt
        write(plan, pieces, location)

    with monkeypatch.context() as patch:
        patch.setattr(deriving, "write_features", failing)
        with pytest.raises(KeyboardInterrupt):
            log.run()
    finished = {output.id for output in Store(str(log.store)).outputs("past")}
    spec = log.run()
    assert len(finished) == 2
    assert finished < {*spec.manifests.preprocess.uses["past"]}
    assert computed(spec) == expected(log.events)
    assert not Path(spec.inputs["preprocess"], "past").exists()


def test_redo_makes_everything_again(tmp_path):
    log, told = Log(tmp_path), []
    log.add(0, 1)
    first, again = log.run(), log.run(redo="token", listener=told.append)
    for kind in ("past", "past_summary"):
        ids = [{*spec.manifests.preprocess.uses[kind]} for spec in (first, again)]
        assert ids[0].isdisjoint(ids[1])
    assert computed(again) == computed(first)
    assert {"histories", "write histories"} <= {event.get("label") for event in told}


@pytest.mark.parametrize("kind", ["past", "past_summary"])
def test_damage_is_named_and_a_discarded_output_is_made_again(tmp_path, kind):
    log = Log(tmp_path)
    log.add(0, 1)
    spec = log.run()
    file = min(log.store.glob(f"{kind}/*/*/*.arrow"))
    file.write_bytes(file.read_bytes()[:-200])
    with pytest.raises(DamagedError) as raised:
        _ = computed(spec), [[*each.batches()] for each in newest_past(spec, START + 2 * DAY)]
    assert raised.value.location == str(file)
    Store(str(log.store)).discard(str(file.parent))
    log.add(2)
    assert computed(log.run()) == expected(log.events)


@pytest.mark.long
def test_the_store_may_be_in_s3(tmp_path):
    log = Log(tmp_path)
    log.store = "s3://clickmill/store"
    with moto():
        for days in ((0, 1), (2,)):
            log.add(*days)
            spec = log.run()
            assert computed(spec) == expected(log.events)
        users = next(each for each in newest_past(spec, START + 3 * DAY) if each.keys == ("user",))
        assert sum(map(len, users.batches())) == len({e["user"] for e in log.events} - {None})


@pytest.mark.long
def test_a_cluster_that_loses_a_worker_shares_the_keys(tmp_path, cluster, monkeypatch):  # noqa: F811
    monkeypatch.setattr(partitions, "_FEWEST_SHARED", 10)
    monkeypatch.setattr("clickmill.data.histories.rows._compute", None)  # Not in this process.
    address, (sound, doomed) = cluster("", "clickmill.data.histories.rows:_compute")
    log = Log(tmp_path)
    log.add(0, 1, 2)
    output = prepare(log.store, log.logs, *SETTINGS, f"data.dask_address={address}")["preprocess"]
    assert (sound.poll(), doomed.poll()) == (None, -9)
    assert computed(Spec("export", None, "", "", {"preprocess": output.path})) == expected(
        log.events
    )


def test_the_export_s_histories_include_the_events_of_held_out_files(tmp_path):
    log, held_out = Log(tmp_path), tmp_path / "test.parquet"
    log.add(0, 1)
    write_events(held_out, later := make_day(np.random.default_rng(0), 2))
    lookups = newest_lookups(log.run(f'data.test_paths=["{held_out}"]'))
    (users,) = (each for each in lookups if each.keys == ("user",))
    counted = sum(sum(batch["impressions(user)"].to_pylist()) for batch in users.batches())
    assert counted == sum(event["user"] is not None for event in (*log.events, *later))

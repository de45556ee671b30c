"""Histories and click rates, against a plain loop."""

from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pytest

from clickmill.core.errors import UserError
from clickmill.data.histories import earlier, partitions
from clickmill.data.histories.newest import newest_past
from clickmill.data.shards.blocks import BLOCK_ROWS, Shards
from clickmill.operations.recipes import load_recipe
from tests.data.histories.plain_loop import (
    DAY,
    HOUR,
    ID_OF,
    SETTINGS,
    START,
    computed,
    expected,
    features_of,
    make_day,
    preprocess,
    write_events,
)
from tests.pipeline import run_stages


def assert_newest_is_right(spec, events, until, delay=0, weighted=False):
    cut, names = until - round(delay * HOUR), {code: name for name, code in ID_OF.items()}
    for lookup in newest_past(spec, until):
        (key,), nobody = lookup.keys, dict.fromkeys(("user", "item", "shop"))
        rows = [row for batch in lookup.batches() for row in batch.to_pylist()]
        stored = {names[row.pop(key)]: row for row in rows}
        assert len(stored) == len(rows)
        for value in {event[key] for event in events} | {None}:
            right = features_of(nobody | {key: value}, events, cut, until, weighted)
            found = stored.get(value, lookup.unmatched.to_pylist()[0])
            assert found == {name: right[name] for name in lookup.columns}


@pytest.mark.parametrize(
    ("seed", "timezone", "delay", "late", "weighted"),
    [
        (0, "UTC", 0, 0, False),
        (1, "America/Havana", 0, 0.1, True),
        (2, "America/New_York", 30, 0.05, False),
        (3, "Asia/Kolkata", 2.5, 0, False),
    ],
)
def test_each_night_gives_what_a_plain_loop_does(
    tmp_path, monkeypatch, seed, timezone, delay, late, weighted
):
    monkeypatch.setattr(partitions, "EVENTS_AT_ONCE", 150)
    random, logs, files = np.random.default_rng(seed), tmp_path / "logs", {}
    settings = [*SETTINGS, f"data.timezone={timezone}", f"data.label_delay_hours={delay}"]
    settings += ["data.weight=worth"] if weighted else []
    # Three days at once, single nights, a correction, a deletion and a backfill.
    for days, deleted in (([0, 1, 3], None), ([4], None), ([5], None), ([4], 0), ([2, 6], None)):
        for day in days:
            files[day] = make_day(random, day, late=late)
            write_events(logs / f"{day * 5 % 7}.parquet", files[day])
        if files.pop(deleted, None):
            (logs / f"{deleted * 5 % 7}.parquet").unlink()
        events = [event for own in files.values() for event in own]
        spec = preprocess(tmp_path / "store", [logs], *settings)
        assert computed(spec) == expected(events, timezone, delay, weighted)
    for until in (
        max(event["at"] for event in events) + 1,
        START + 5 * DAY + HOUR,
        START - 9 * DAY,
    ):
        assert_newest_is_right(spec, events, until, delay, weighted)


def test_an_id_with_very_many_events_is_read_in_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(partitions, "EVENTS_AT_ONCE", 70)
    monkeypatch.setattr(earlier, "_thinned", thinned := Mock(wraps=earlier._thinned))
    random, events = np.random.default_rng(6), []
    for day in range(4):
        own = [e | {"user": "u0", "shop": "s0"} for e in make_day(random, day, 50, late=0.2)]
        write_events(tmp_path / "logs" / f"{day}.parquet", own)
        events += own
    settings = (*SETTINGS, "data.label_delay_hours=3", "data.weight=worth")
    spec = preprocess(tmp_path / "store", [tmp_path / "logs"], *settings)
    assert thinned.called
    assert computed(spec) == expected(events, delay=3, weighted=True)
    for until in (START + 2 * DAY + 13 * HOUR, START + 4 * DAY):
        assert_newest_is_right(spec, events, until, delay=3, weighted=True)


def test_the_order_of_files_and_rows_does_not_matter(tmp_path):
    random = np.random.default_rng(4)
    events = [event for day in range(5) for event in make_day(random, day)]
    for number, part in enumerate(np.array_split(random.permutation(events), 4)):
        write_events(tmp_path / "logs" / f"{number}.parquet", [*part])
    held_out = [
        f'data.{s}_paths=["{tmp_path}/logs/{n}.parquet"]' for n, s in enumerate(("val", "test"))
    ]
    spec = preprocess(tmp_path / "store", [tmp_path / "logs"], *SETTINGS, *held_out)
    assert computed(spec) == expected(events)


def test_a_joined_item_key_and_label_give_the_same_features(tmp_path):
    random, days = np.random.default_rng(5), {}
    shown = f'{{paths=["{tmp_path}/shown"], on=["impression"]}}'
    clicks = f'{{paths=["{tmp_path}/clicks"], on=["impression"], fill={{click=0}}}}'
    settings = (*SETTINGS, f"data.joins=[{shown}, {clicks}]")
    for night in range(3):
        if night < 2:
            days |= {day: make_day(random, day, late=0.1) for day in (2 * night, 2 * night + 1)}
        else:  # Late clicks, which change no file of the log.
            days[1] = [event | {"click": 1} for event in days[1]]
        for day, events in days.items():
            write_in_three_tables(tmp_path, day, events)
        spec = preprocess(tmp_path / "store", [tmp_path / "logs"], *settings)
        assert computed(spec) == expected([event for own in days.values() for event in own])


def write_in_three_tables(folder, day, events):
    def rows(chosen, *names):
        return [{"impression": e["serial"]} | {name: e[name] for name in names} for e in chosen]

    write_events(folder / "logs" / f"{day}.parquet", rows(events, "serial", "at", "shop"))
    write_events(folder / "shown" / f"{day}.parquet", rows(events, "user", "item", "stars"))
    write_events(
        folder / "clicks" / f"{day}.parquet", rows([e for e in events if e["click"]], "click")
    )


def test_long_lists_are_written_a_few_blocks_at_a_time(tmp_path):
    """One user has every event. Criteo's rule for ids stores them in 32 bits."""
    count = 2 * BLOCK_ROWS + 5
    events = [
        {"serial": n, "at": START + n * HOUR // 50, "user": "a", "item": f"{n:08x}", "click": n % 2}
        for n in range(count)
    ]
    write_events(tmp_path / "log.parquet", events[::-1])
    history = 'features.histories.all={of="item", by="user", last=1024, fresh=true}'
    spec = preprocess(
        tmp_path / "s", [tmp_path / "log.parquet"], *SETTINGS[:4], history, "data.id_rule=criteo"
    )
    shards = Shards.of(spec.manifests)
    for block in range(3):
        rows = shards.read(block)
        assert rows["all"].type.value_type == rows["item"].type
        for row in rows.take([0, 1, len(rows) - 1]).to_pylist():
            assert row["all"] == [*range(row["item"] - 1, -1, -1)][:1024]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (
            'features.histories.seen.by="serial"',
            "histories.seen.by names 'serial', which is in data.numbers",
        ),
        ('features.histories.seen.by="at"', "which is data.time"),
        ('features.histories.seen.of="user"', "lists 'user', which is not in data.categories"),
        ('features.histories.seen.of="liked"', "lists 'liked', which is a history's name"),
        ('features.click_rates=["click"]', "click_rates names 'click', which is a label"),
        ('features.click_rates=["seen"]', "which is itself derived"),
        ("data.lists.user=3", "which is in data.lists"),
        ('features.histories.item={of="item", by="user"}', "a name that no column has"),
        (
            'features.histories.serial={of="item", by="user"}',
            "'serial' is both a column and a derived",
        ),
        (
            'features.histories.stars={of="item", by="user"}',
            "'stars' is both a column and a derived",
        ),
        ("features.shared_tables.seen=item", "always uses the table of 'item'"),
        ("features.pooling.sen=mean", "not in data.lists or features.histories"),
    ],
)
def test_a_wrong_recipe_is_refused(setting, message):
    with pytest.raises(UserError, match=message):
        load_recipe(None, ["logs"], [*SETTINGS, setting])


def test_entries_of_histories_do_not_count_towards_min_count(tmp_path):
    events = [e for day in range(3) for e in make_day(np.random.default_rng(day), day)]
    events[0] |= {"item": "once", "user": "u0", "at": START + DAY - 1}
    write_events(logs := tmp_path / "log.parquet", events)
    plain, derived = (
        run_stages(tmp_path / "s", logs, *own, "features.min_count=2", until="features")["features"]
        for own in (SETTINGS[:4], SETTINGS)
    )
    assert derived.manifest["tables"]["item"] == plain.manifest["tables"]["item"] == 14


@pytest.mark.long
def test_shuffled_labels_leave_the_auc_at_chance(tmp_path):
    """Each item is rare and each instant has many events, so any leak of a label would show."""
    random, rows = np.random.default_rng(0), 60_000
    table = {
        "at": START + np.sort(random.integers(20 * 24, size=rows)) * HOUR,
        "serial": np.zeros(rows),
        **{name: random.integers(n, size=rows) for name, n in (("user", 3000), ("item", 5000))},
        **{name: random.integers(1, 6, size=rows) for name in ("shop", "stars")},
        "click": random.integers(2, size=rows),
    }
    write_events(tmp_path / "log.parquet", pa.table(table).to_pylist())
    fresh = "features.histories.liked.fresh=true"
    outputs = run_stages(tmp_path / "s", tmp_path / "log.parquet", *SETTINGS, fresh, until="train")
    assert outputs["train"].manifest["test"]["auc"] == pytest.approx(0.5, abs=0.025)

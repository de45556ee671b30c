"""Histories and click rates, against a plain loop."""

import numpy as np
import pytest

from clickmill.data.histories import partitions
from clickmill.data.histories.newest import newest_past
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

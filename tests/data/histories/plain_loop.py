"""Generated events, and their histories and click rates by a plain loop."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from clickmill.core.events import Events
from clickmill.data import preprocessing
from clickmill.data.shards.blocks import Shards
from clickmill.data.sources.discovery import find_sources
from clickmill.formats.manifests import to_record
from clickmill.operations.recipes import load_recipe
from clickmill.operations.stages import stage_key
from clickmill.scorer.id_rules import DEFAULT_RULE
from clickmill.storage.store import Manifests, Spec, Store

HOUR = 3600 * 10**6
DAY = 24 * HOUR
#: Within a week, clocks go forward in Havana, at midnight, and in New York.
START = int(datetime(2024, 3, 6, tzinfo=UTC).timestamp()) * 10**6
SETTINGS = (
    *("data.label=click", "data.time=at", 'data.categories=["item"]', 'data.numbers=["serial"]'),
    'features.histories.seen={of="item", by="user", last=4}',
    'features.histories.liked={of="item", by="user", last=3, where={click=1, stars=">= 3"}}',
    'features.histories.recent={of="item", by="user", last=5, fresh=true}',
    'features.histories.in_shop={of="item", by="shop", last=2, where={stars="!= 2"}}',
    'features.click_rates=["user", "item", "shop"]',
)
HISTORIES = {
    "seen": ("user", 4, False, lambda event: True),
    "liked": ("user", 3, False, lambda event: event["click"] and (event["stars"] or 0) >= 3),
    "recent": ("user", 5, True, lambda event: True),
    "in_shop": ("shop", 2, False, lambda event: event["stars"] not in (None, 2)),
}
ID_OF = {
    name: int(DEFAULT_RULE.to_ids(pa.array([name]))[0])
    for name in (f"{kind}{number}" for kind in "iusa" for number in range(40))
}


def make_day(random, day, rows=60, late=0.0):
    """Events on the hour, so that many tie, also with the cuts. A share of them is late."""

    def maybe(value):
        return None if random.random() < 0.1 else value

    return [
        {
            "serial": day * 10_000 + number,
            "at": START
            + day * DAY
            + int(random.integers(-48 * (random.random() < late), 24)) * HOUR,
            "user": maybe(f"u{random.integers(6 + day)}"),
            "shop": maybe(f"s{random.integers(3)}"),
            "item": maybe(f"i{random.integers(12)}"),
            "stars": maybe(int(random.integers(1, 6))),
            "click": int(random.integers(2)),
            "worth": int(random.integers(8)) / 4,
        }
        for number in range(rows)
    ]


def write_events(path, events):
    table = pa.Table.from_pylist(events)
    if "at" in table.column_names:
        times = table["at"].cast(pa.timestamp("us", "UTC"))
        table = table.drop_columns("at").append_column("at", times)
    path.parent.mkdir(exist_ok=True, parents=True)
    pyarrow.parquet.write_table(table, path)


def cut_of(time, timezone="UTC", delay=0):
    moment = datetime.fromtimestamp(time / 1e6, UTC)
    date = moment.astimezone(ZoneInfo(timezone)).date()
    while (moment - timedelta(hours=0.5)).astimezone(ZoneInfo(timezone)).date() == date:
        moment -= timedelta(hours=0.5)
    return int(moment.timestamp()) * 10**6 - round(delay * HOUR)


def features_of(row, events, cut, time, weighted=False):
    """What the features are for a row's keys."""

    def earlier(by, until):
        return [e for e in events if row[by] is not None and e[by] == row[by] and e["at"] < until]

    found = {}
    for name, (by, last, fresh, counts) in HISTORIES.items():
        listed = [e for e in earlier(by, time if fresh else cut) if e["item"] and counts(e)]
        newest = sorted(((e["at"], ID_OF[e["item"]]) for e in listed), reverse=True)
        found[name] = [item for _, item in newest[:last]]
    for by, until in (("user", time), ("item", cut), ("shop", cut)):  # A user has a fresh history.
        weights = [(e["worth"] if weighted else 1, e["click"]) for e in earlier(by, until)]
        shown, clicks = sum(w for w, _ in weights), sum(w * click for w, click in weights)
        found[f"impressions({by})"] = shown
        found[f"click_rate({by})"] = float(np.float32(clicks / shown)) if shown else None
    return found


def expected(events, timezone="UTC", delay=0, weighted=False):
    """Each event's features, by its serial number."""
    return {
        e["serial"]: features_of(e, events, cut_of(e["at"], timezone, delay), e["at"], weighted)
        for e in events
    }


def preprocess(root, paths, *settings, redo=None, listener=None):
    """Run the stage in this process. Returns the spec of a stage that would follow."""
    recipe, store = load_recipe(None, [str(path) for path in paths], settings), Store(str(root))
    sources = (*find_sources(recipe.data, store.root, past=recipe.columns.past),)

    def build(folder):
        spec = Spec("preprocess", recipe, store.root, folder, sources=sources, redo=redo)
        return to_record(preprocessing.run(spec, Events(listener)))

    output = store.produce("preprocess", stage_key("preprocess", recipe, {}, sources), build, redo)
    return Spec("export", recipe, store.root, "", {"preprocess": output.path})


def computed(spec):
    """The derived features in a run's shards, by the rows' serial numbers."""
    shards = Shards.of(Manifests(spec.inputs))
    rows = (row for block in range(len(shards)) for row in shards.read(block).to_pylist())
    return {int(row["serial"]): {n: row[n] for n in shards.schema.past.features} for row in rows}

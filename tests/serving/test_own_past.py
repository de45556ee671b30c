"""A real run with joins and histories: its export's stored state, and what may be measured."""

import shutil
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from benchmarks.registered import register_export
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.shards.row_sets import RowSet
from clickmill.data.sources.discovery import find_sources
from clickmill.operations.experiments.own_run import own_run
from clickmill.operations.promotion.other_versions import Model
from clickmill.operations.recipes import load_recipe
from clickmill.operations.registry.client import connect
from clickmill.operations.stages import stage_key
from clickmill.scorer.integrity import CHECKSUMS, verify_export
from clickmill.serving.from_checkpoint import evaluate_files, export_again
from clickmill.storage.workspace import Workspace
from tests.commands import copy_empty_databases
from tests.data.histories.plain_loop import DAY, START, write_events
from tests.pipeline import checkpoint_of, run_stages
from tests.serving.test_lookups import predicted

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

ITEMS = [{"item": f"i{n}", "price": n / 4, "author": f"a{n % 5}"} for n in range(28)]
AUTHORS = [{"author": f"a{n}", "land": "fr" if n % 2 else "de"} for n in range(4)]


def events_of(day):
    """Most users have one event, so a click rate that held it would give its label away."""
    random = np.random.default_rng(day)
    return [
        {"at": START + day * DAY + n * 10**8, "user": f"u{random.integers(9000)}"}
        | {"item": f"i{random.integers(30)}", "click": int(random.integers(2))}
        for n in range(600)
    ]


DAYS = [*map(events_of, range(5))]


def settings_of(root):
    joins = [
        f'{{paths=["{root}/items.parquet"], on=["item"], fill={{price=-1}}}}',
        f'{{paths=["{root}/authors.parquet"], on=["author"]}}',
    ]
    return (
        *("data.label=click", "data.time=at", 'data.categories=["item", "land"]'),
        *('data.numbers=["price"]', f"data.joins=[{', '.join(joins)}]", "train.catch_up=false"),
        'features.histories.liked={of="item", by="user", last=3, where={click=1}}',
        *('features.click_rates=["user"]', "model.embedding_dim=4", "model.top_layers=[8]"),
    )


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("own_past")
    for day, events in enumerate(DAYS):
        write_events(root / f"logs/day_{day}.parquet", events)
    pq.write_table(pa.Table.from_pylist(ITEMS), root / "items.parquet")
    pq.write_table(pa.Table.from_pylist(AUTHORS), root / "authors.parquet")
    return root


@pytest.fixture(scope="module")
def outputs(root):
    return run_stages(root / "work/stages", root / "logs", *settings_of(root))


def spelt(row, events):
    item = next((each for each in ITEMS if each["item"] == row["item"]), {"price": -1})
    land = next((a["land"] for a in AUTHORS if a["author"] == item.get("author")), None)
    own = [event for event in events if event["user"] == row["user"]]
    clicked = [event["item"] for event in reversed(own) if event["click"]]
    return {"item": row["item"], "price": item["price"], "land": land, "liked": clicked[:3]} | {
        "impressions(user)": len(own),
        "click_rate(user)": len(clicked) / len(own) if own else None,
    }


def test_keys_get_the_newest_side_rows_and_histories(outputs):
    scorer, events = clickmill.load(outputs["export"].path), [e for day in DAYS for e in day]
    rows = [{"user": e["user"], "item": e["item"]} for e in [*DAYS[4][-150:], *events_of(9)[:150]]]
    whole = [spelt(row, events) for row in rows]
    for found, wanted in zip(scorer.arrays(rows), scorer.arrays(whole), strict=True):
        np.testing.assert_array_equal(found, wanted)
    with warnings.catch_warnings(action="error"):
        scorer.predict(rows[:150])
    sizes = {n: each.get("magnitude") for n, each in scorer.inputs["validation"]["columns"].items()}
    assert sizes["price"]
    assert sizes["impressions(user)"] is None


def test_the_exports_metrics_and_evaluate_use_each_rows_own_past(root, outputs, tmp_path):
    trained, folder = outputs["train"].manifest["test"], checkpoint_of(outputs["train"]).folder
    assert outputs["export"].manifest["test"]["logloss"] == pytest.approx(trained["logloss"], 1e-3)

    earlier = [event for day in DAYS[:4] for event in day]
    whole = [spelt(event, earlier) | {"click": event["click"]} for event in DAYS[4]]
    pq.write_table(pa.Table.from_pylist(whole), tmp_path / "whole.parquet")
    wanted = evaluate_files(folder, [str(tmp_path / "whole.parquet")], Events())
    raw = [str(root / "logs/day_4.parquet")]
    with own_run(Workspace(root / "work"), folder, folder, Events()) as run:
        found = evaluate_files(folder, raw, Events(), run=run)
    assert (found["rows"], found["auc"]) == (600, wanted["auc"])
    with pytest.raises(UserError, match="the checkpoint's run was not found"):
        evaluate_files(folder, raw, Events())

    write_events(file := tmp_path / "rows.parquet", [*DAYS[4], *events_of(5)[:200]])
    _, result, notes = predicted(outputs["export"].path, file)
    assert result["metrics"]["rows"] == 200
    assert notes.startswith("600 labelled rows are in no metric")


def test_promotion_scores_rows_with_their_own_past_and_not_the_stored_one(outputs):
    export = outputs["export"]
    rows = RowSet.open(outputs["preprocess"].path, outputs["features"].path, "test")
    (batch,) = rows.batches(10_000)
    scores = Model.exported(export.path).load()(batch.dense, batch.ids)
    earlier, held_out = [e for day in DAYS[:4] for e in day], DAYS[4][-len(batch) :]
    scorer = clickmill.load(export.path)
    own = scorer.score(*scorer.arrays([spelt(event, earlier) for event in held_out]))
    np.testing.assert_array_equal(scores, own)
    assert (scorer.score(*scorer.arrays(held_out)) != own).all()


def test_exporting_again_keeps_the_tables_or_says_what_callers_must_send(root, outputs, tmp_path):
    def tables(export):
        return {k: v for k, v in verify_export(export)[CHECKSUMS].items() if k.endswith(".npy")}

    def again(location, folder, out, files=()):
        said = []
        with own_run(Workspace(root / "work"), location, folder, Events()) as run:
            result = export_again(folder, str(tmp_path / out), files, Events(said.append), run=run)
        return tables(tmp_path / out), result, "".join(e.get("message", "") for e in said)

    folder, wanted = checkpoint_of(outputs["train"]).folder, tables(outputs["export"].path)
    found, result, _ = again(folder, folder, "of_stage", [str(root / "logs/day_4.parquet")])
    assert (found, result["metrics"]["rows"]) == (wanted, 600)
    assert len(wanted) == 9

    copy = str(shutil.copytree(folder, tmp_path / "far/away/checkpoint"))
    copy_empty_databases(root / "work")
    client = connect(workspace := Workspace(root / "work"))
    register_export(client, workspace, "shop", outputs["export"].path)
    assert again("models:/shop/1", copy, "of_version")[0] == wanted

    found, _, said = again(copy, copy, "alone")
    assert found == {}
    assert "callers must send price, impressions(user), click_rate(user), land, liked" in said
    assert verify_export(tmp_path / "alone")["format_version"] == 2


def test_the_exports_key_changes_with_its_tables(root, outputs, tmp_path):
    def key(stage, *more):
        recipe = load_recipe(None, [str(root / "logs")], [*settings_of(tmp_path), *more])
        return stage_key(stage, recipe, outputs, find_sources(recipe.data, str(tmp_path)))

    for name in ("items.parquet", "authors.parquet"):
        shutil.copy(root / name, tmp_path)
    assert {"preprocess", "features"} <= outputs["export"].header.inputs.keys()
    assert key("preprocess") == outputs["preprocess"].key
    assert key("features", "data.as_of=2024-03-12") != key("features")
    assert key("preprocess", "data.label_delay_hours=1") != key("preprocess")
    # No event has this item, so only the export's table changes.
    more = [*ITEMS, {"item": "new", "price": 1.0, "author": "a1"}]
    pq.write_table(pa.Table.from_pylist(more), tmp_path / "items.parquet")
    assert key("preprocess") != outputs["preprocess"].key

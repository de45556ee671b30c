"""Requests of keys get exactly the scores of the same rows spelt out, through every interface."""

import gzip
import importlib.util
import json
import shutil
import tarfile
import warnings
from contextlib import nullcontext
from dataclasses import replace

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import clickmill
from benchmarks.serving_lookups import untrained_export
from clickmill import storage
from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import DamagedError, UserError
from clickmill.core.events import Events
from clickmill.data.joins.lookup import Lookup
from clickmill.formats.manifests import ExportManifest, to_record
from clickmill.modeling.export import lookup_files
from clickmill.operations.registry.client import connect
from clickmill.operations.registry.uploads import upload_model
from clickmill.schema.columns import Clock, Schema
from clickmill.schema.derived import Condition, HistorySpec, Past
from clickmill.schema.rules import RowRule
from clickmill.scorer.conversion import BadInput
from clickmill.scorer.id_rules import to_hashed_ids
from clickmill.scorer.integrity import encode_record, verify_export
from clickmill.scorer.lookups import LookupTables
from clickmill.scorer.scorer import Scorer
from clickmill.scorer.skew import SKEW_RECORD
from clickmill.serving.following import Follower, Version
from clickmill.serving.predict import predict_files
from clickmill.storage.store import MANIFEST, Output
from clickmill.storage.workspace import Workspace
from tests.commands import User, copy_empty_databases
from tests.releases.surface import ARCHIVES
from tests.serving.test_serve import rank, samples, scores_by_route, serving

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:Rows without liked")

LIKED = HistorySpec("liked", "item", "user", 3, (Condition("like", ">= 1"),), fresh=True)
SCHEMA = (
    Schema.of("click", ["price", "fame", "affinity"], ["item", "genre"], {"tags": 2}, {"text": 2})
    .with_clock(Clock("at"))
    .with_past(Past((LIKED,)))
)
UNTIL = 1_900_000_000
#: Neither ``user`` nor ``author`` is a feature. Each table has its keys, rows and unmatched row.
TABLES = {
    "items": (
        ["item"],
        [
            {"item": n, "price": n / 2 if n % 5 else None, "genre": n % 3 if n % 4 else None}
            | {"author": n % 7 or None, "tags": [*range(n, n + n % 4)]}
            | {"text": [n / 8, -1.0] if n % 6 else None}
            for n in range(30)
        ],
        {"price": 9.0, "genre": None, "author": 2, "tags": [5], "text": None},
    ),
    "authors": (["author"], [{"author": n, "fame": n * 3.0} for n in range(5)], {"fame": None}),
    "pairs": (
        ["user", "genre"],
        [{"user": u, "genre": g, "affinity": u + g / 4} for u in range(9) for g in range(2)],
        {"affinity": 0.0},
    ),
    "history": (
        ["user"],
        [{"user": n, "liked": [*range(n + 4, n + 4 - n % 5, -1)]} for n in range(20)],
        {"liked": []},
    ),
}
IDS = [{"user": n % 23, "item": n * 7 % 34} for n in range(300)]


def spelt(row):
    """The row with every feature, by a plain loop."""
    row = dict(row)
    for on, rows, unmatched in TABLES.values():
        found = (each for each in rows if all(each[key] == row.get(key) for key in on))
        row = {n: v for n, v in next(found, unmatched).items() if n not in on} | row
    return {name: row.get(name) for name in SCHEMA.features}


def as_shards(rows):
    def column(name):
        values = [row[name] for row in rows]
        if name in (*SCHEMA.dense, "text"):
            return pa.array(values, pa.list_(pa.float32()) if name == "text" else pa.float32())
        if name in ("tags", "liked"):
            return pa.array([hashed(each) for each in values], pa.list_(pa.int64()))
        return pa.array([None if id < 0 else id for id in hashed(values)], pa.int64())

    return pa.record_batch({name: column(name) for name in rows[0]})


def hashed(values):
    return to_hashed_ids(pa.array(values, pa.int64())).tolist()


def lookup(name):
    on, rows, unmatched = TABLES[name]
    batches = [as_shards(rows[:3]), as_shards(rows[3:])]
    until = UNTIL * 10**6 if name == "history" else None
    return Lookup(name, (*on,), (*unmatched,), lambda: iter(batches), as_shards([unmatched]), until)


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    model, folder = {"embedding_dim": 4, "top_layers": [8]}, tmp_path_factory.mktemp("lookups")
    recipe = parse_recipe({"model": model, "data": {"label": "click", "categories": ["item"]}})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lookup_files, "_SLOTS_AT_ONCE", 32)
        return untrained_export(folder, recipe, SCHEMA, [*map(lookup, TABLES)], 40)


@pytest.fixture(scope="module")
def scorer(export):
    return clickmill.load(export)


@pytest.fixture(scope="module")
def expected(scorer):
    scores = scorer.predict([*map(spelt, IDS)])
    assert len({*scores.tolist()}) > 200
    return scores


@pytest.fixture(scope="module")
def server(export, tmp_path_factory):
    with serving(User(tmp_path_factory.mktemp("user")), export) as (_, client):
        yield client


def predicted(export, file, *settings):
    said, out = [], file.with_name("out.parquet")
    result = predict_files(str(export), [str(file)], str(out), Events(said.append), settings)
    notes = "\n".join(event["message"] for event in said if event.get("level") == "warning")
    return pq.read_table(out)["probability"].to_numpy(), result, notes


def write(path, rows):
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    elif path.suffix == ".csv":
        pd.DataFrame(rows, dtype=object).to_csv(path, index=False)
    else:
        pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def imported(path):
    spec = importlib.util.spec_from_file_location(f"scoring_{path.parent.name}", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def same(found, wanted):
    np.testing.assert_array_equal(np.float32(found), wanted)


def maybe(values):
    return st.none() | values


ROW = st.fixed_dictionaries(
    {"item": maybe(st.integers(0, 33)), "user": maybe(st.integers(0, 22))},
    optional={
        "price": maybe(st.integers(0, 9)),
        "genre": maybe(st.integers(0, 3)),
        "author": maybe(st.integers(0, 7)),
        "fame": maybe(st.integers(0, 9)),
        "liked": maybe(st.lists(st.integers(0, 9), max_size=4)),
        "text": maybe(st.just([1.0, 2.0])),
    },
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(ROW, min_size=1, max_size=5), ROW, st.sets(st.sampled_from(["user", "genre"])))
def test_a_value_overrides_the_stored_one_in_its_own_row_and_column(scorer, rows, first, common):
    shared = {name: first.get(name) for name in common}
    rows = [{name: row[name] for name in row.keys() - common} for row in rows]
    wanted = scorer.arrays([spelt(shared | row) for row in rows])
    for found, arrays in zip(scorer.arrays(rows, shared), wanted, strict=True):
        np.testing.assert_array_equal(found, arrays)


def test_python_and_the_exports_own_scorer_need_only_the_keys(export, scorer, expected):
    assert scorer.required_columns == ["item", "user"]
    for table in (IDS, pd.DataFrame(IDS), pa.Table.from_pylist(IDS), pd.DataFrame(IDS, dtype=str)):
        same(scorer.predict(table), expected)
    same(imported(export / "scoring.py").Scorer(export).predict(IDS), expected)
    for shared, name in (({"user": 3}, "item"), ({"item": 3}, "user"), ({"user": 99}, "item")):
        candidates = [{name: n} for n in range(200)]
        wanted = scorer.predict([spelt(shared | row) for row in candidates])
        same(scorer.rank(shared, candidates), wanted)


def test_rows_that_spell_everything_out_ignore_their_keys(scorer, expected):
    other_user = [spelt(row) | {"user": 1, "author": 1} for row in IDS]
    with warnings.catch_warnings(action="error"):
        same(scorer.predict(other_user), expected)
    with pytest.warns(UserWarning, match="Rows without liked got the stored values"):
        scorer.predict(IDS[:1])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"item": 1}], "Column user is absent. The model looks up affinity, liked by it"),
        ([{"item": 1, "liked": []}], "looks up affinity by it. Add it, or give affinity"),
        ([{"user": 1}], "Column item is absent. Add it"),
        ([{"item": 1, "usr": 1}], "If 'usr' is meant as that"),
        ([{"item": 1, "user": 1, "prcie": 2}], "Column price is absent. If 'prcie' is meant"),
        ([IDS[0], IDS[1] | {"likde": [2]}], "Column liked is absent. If 'likde' is meant"),
        ([IDS[0] | {"price": 1}, IDS[1] | {"prize": 2}], "Row 2 lacks price"),
        ([{"item": 1, "user": [1, 2]}], "Column user: "),
    ],
)
def test_absent_keys_and_misspelt_columns_are_refused(scorer, rows, message):
    with pytest.raises(BadInput, match=message):
        scorer.predict(rows)


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".jsonl"])
def test_files_need_only_the_keys(export, scorer, expected, tmp_path, suffix):
    file = tmp_path / f"rows{suffix}"
    # The log's own column "like" is no misspelling of "liked".
    scores, result, notes = predicted(export, write(file, [row | {"like": 1} for row in IDS]))
    same(scores, expected)
    assert result["lookups"]["items"] == {"rows": 300, "misses": sum(r["item"] > 29 for r in IDS)}
    assert notes.startswith("Rows without liked")
    assert "\n" not in notes

    scores, result, notes = predicted(export, write(file, [*map(spelt, IDS)]))
    same(scores, expected)
    assert ("lookups" in result, notes) == (False, "")

    rows = [row | {"author": n % 3 or None, "price": n % 2 or None} for n, row in enumerate(IDS)]
    same(predicted(export, write(file, rows))[0], scorer.predict([*map(spelt, rows)]))

    with pytest.raises(UserError, match=r"no column 'user'\. The model looks up affinity, liked"):
        predicted(export, write(file, [{"item": 1, "other": 2}]))
    with pytest.raises(UserError, match=r"no column 'price'\. If 'prcie' is meant as that"):
        predicted(export, write(file, [row | {"prcie": 1} for row in IDS]))
    same(predicted(export, file, 'data.optional_columns=["price"]')[0], expected)


def test_a_file_of_keys_may_have_any_form(export, expected, tmp_path):
    lines = [f"{row['item']};{row['user']}" for row in IDS]
    (file := tmp_path / "rows.csv.gz").write_bytes(gzip.compress("\n".join([*lines, ""]).encode()))
    same(predicted(export, file, 'data.column_names=["item", "user"]')[0], expected)
    (file := tmp_path / "rows.csv").write_text("\r\n".join(["Item;USER", *lines, ""]))
    same(predicted(export, file)[0], expected)
    same(predicted(export, file, 'data.column_names=["click", "user", "item"]')[0], expected)
    (file := tmp_path / "user=1/rows.parquet").parent.mkdir()
    same(
        predicted(export, write(file, [{"item": IDS[1]["item"]}]))[0][0].round(5),
        expected[1].round(5),
    )
    assert predicted(export, write(tmp_path / "none.jsonl", []))[1]["rows"] == 0


def test_a_json_line_overrides_only_the_keys_that_it_has(export, scorer, tmp_path):
    changes = [{}, {"price": None}, {"liked": []}, {"author": 1}, {"liked": [1], "genre": 0}]
    rows = [row | changes[n % 5] for n, row in enumerate(IDS)]
    scores, _, _ = predicted(export, write(tmp_path / "rows.jsonl", rows))
    same(scores, scorer.predict([*map(spelt, rows)]))


def test_no_metric_reads_a_row_that_the_stored_history_may_know(export, tmp_path):
    file = tmp_path / "rows.csv"
    rows = [row | {"click": n % 2, "at": UNTIL - 100 + n} for n, row in enumerate(IDS)]
    _, result, notes = predicted(export, write(file, rows))
    assert result["metrics"]["rows"] == 200
    assert "100 labelled rows are in no metric" in notes
    _, result, notes = predicted(export, write(file, [row | {"click": 1} for row in IDS]))
    assert result["metrics"] is None
    assert "300 labelled rows are in no metric" in notes
    assert "have no time" in notes
    _, result, notes = predicted(export, write(file, [row | {"liked": "1|2"} for row in rows]))
    assert (result["metrics"]["rows"], notes) == (300, "")


def test_every_route_needs_only_the_keys_and_counts_the_misses(server, scorer, expected):
    before = samples(server)
    assert before["clickmill_lookup_misses_total", "items"] == 0
    answers = [*scores_by_route(server, pd.DataFrame(IDS))]
    for scores in answers:
        same(scores, expected)
    rows = [{"item": 3}, {"item": 3, "price": None}, {"item": 3, "author": 1}]
    found = rank(server, rows, {"user": 99, "liked": [4]})["probabilities"]
    same(found, scorer.predict([spelt(row | {"user": 99, "liked": [4]}) for row in rows]))
    after, unknown = samples(server), sum(row["user"] > 19 for row in IDS)
    assert after["clickmill_lookups_total", "items"] == 300 * len(answers) + 3
    assert after["clickmill_lookup_misses_total", "history"] == unknown * len(answers)
    assert after["clickmill_history_fallbacks_total", "liked"] == 300 * len(answers)
    assert after["clickmill_column_values_total", "item", "rows"] > 100
    assert after["clickmill_column_values_total", "fame", "rows"] == 0
    age = pd.Timestamp.now("UTC").timestamp() - UNTIL
    assert after["clickmill_lookup_age_seconds", "history"] == pytest.approx(age, abs=60)
    refusal = server.post("/rank", json={"candidates": [{"item": 1}]})
    assert (refusal.status_code, refusal.json()["message"][:22]) == (400, "Column user is absent.")
    row = server.get("/openapi.json").json()["components"]["schemas"]["Row"]
    assert row["required"] == ["item"]
    assert "looked up by user and genre" in row["properties"]["affinity"]["description"]


def test_only_what_callers_send_is_checked_for_skew(export):
    scorer = Scorer(export)
    counts = scorer.tally()._counts
    counts.add(*scorer.arrays([row | {"price": 500 + n} for n, row in enumerate(IDS)]))
    scorer.inputs[SKEW_RECORD] = counts.record()
    with warnings.catch_warnings(action="error"):
        scorer.predict([row | {"liked": spelt(row)["liked"]} for row in IDS])
    with pytest.warns(UserWarning, match="price seems to be in another unit"):
        scorer.predict([*map(spelt, IDS)])
    with pytest.warns(
        UserWarning, match="price is missing in 100%.*leave out price to get those.$"
    ):
        scorer.predict([row | {"price": None} for row in IDS])


def test_a_released_scorer_refuses_the_export(export, tmp_path):
    with tarfile.open(ARCHIVES[-1]) as archive:
        code = next(each for each in archive if each.name.endswith("/scoring.py"))
        (tmp_path / "scoring.py").write_bytes(archive.extractfile(code).read())
    with pytest.raises(ValueError, match="later release"):
        imported(tmp_path / "scoring.py").Scorer(str(export))


def test_the_tables_are_mapped_and_checksummed(export, scorer, tmp_path):
    with open("/proc/self/maps") as maps:
        assert f"{export}/lookups/3/items_0.npy" in maps.read()
    # Lists are cut to their slots, and not padded. The last item is a mark.
    items = np.load(export / "lookups/3/items_0.npy")
    assert len(items) == sum(min(len(row["liked"]), 3) for row in TABLES["history"][1]) + 1
    examples = json.loads((export / "examples.json").read_text())["examples"]
    assert all(example["raw"].keys() == {*SCHEMA.features} for example in examples)
    damaged = shutil.copytree(export, tmp_path / "damaged")
    np.save(damaged / "lookups/3/items_0.npy", items + 1)
    with pytest.raises(DamagedError, match=r"items_0\.npy is damaged"):
        clickmill.load(damaged)


def test_a_table_without_rows_gives_every_key_the_unmatched_row(export, scorer, tmp_path):
    empty = [replace(lookup(name), batches=lambda: iter(())) for name in TABLES]
    inputs = {"lookups": lookup_files.write_lookups(empty, SCHEMA, str(tmp_path))}
    (tmp_path / "inputs.json").write_text("{}")
    given = scorer._converter.read(IDS[:3])
    assert LookupTables(str(tmp_path), inputs, SCHEMA.layout).fill(given).misses["pairs"] == 3
    np.testing.assert_array_equal(
        given.dense, scorer.arrays([{"item": 99, "user": 99, "fame": None}] * 3)[0]
    )


class Versions:
    """A source of models whose alias the test moves."""

    def __init__(self, *folders):
        self.folders, self.number = folders, 0

    def wanted(self):
        return Version(self.number)

    def rollback_reason(self, version):
        return None

    def copy_of(self, version):
        return nullcontext(str(self.folders[version.number]))


def test_a_swap_asks_callers_only_for_what_they_leave_out(export, tmp_path):
    plain = shutil.copytree(export, tmp_path / "plain")
    inputs = verify_export(plain, [])
    del inputs["lookups"]
    (plain / "inputs.json").write_bytes(encode_record(inputs))
    follower = Follower(source := Versions(plain, export))
    follower.sent.add({*SCHEMA.features})
    source.number = 1
    follower.poll()
    assert (follower.served.version.number, follower.problem) == (1, None)
    follower.sent.add({"user", "item"})
    source.number = 0
    follower.poll()
    assert follower.served.version.number == 1
    assert "it needs affinity, fame, genre, liked, price, tags, text" in follower.problem


def test_mlflows_model_needs_only_the_keys(export, scorer, expected, tmp_path):
    folder = shutil.copytree(export, tmp_path / "export")
    manifest = ExportManifest([*storage.files(str(folder))], 0, {}, 0.0, 0.0, SCHEMA, RowRule({}))
    storage.write_json(str(folder / MANIFEST), {"format_version": 1, **to_record(manifest)})
    copy_empty_databases(tmp_path / "work")
    client = connect(Workspace.current(tmp_path / "work"))
    experiment = client.create_experiment("keys", str(tmp_path / "artifacts"))
    run_id = client.create_run(experiment).info.run_id
    upload_model(client, run_id, Output("export", "key", "id", str(folder)), tmp_path)
    (saved,) = (tmp_path / "artifacts").rglob("MLmodel")
    model = mlflow.pyfunc.load_model(str(saved.parent))
    assert model.metadata.get_input_schema().required_input_names() == ["item"]
    assert [*model.input_example] == ["item", "user"]
    assert len(model.predict(model.input_example)) == 1
    for rows in (IDS, [*map(spelt, IDS)]):
        same(model.predict(pd.DataFrame(rows))["probability"], expected)
    blank = spelt(IDS[1]) | {"price": None, "author": 1}
    for rows in (
        [IDS[1], IDS[2] | {"price": 7.0}, IDS[3] | {"liked": [4, 2], "genre": 1}],
        [IDS[2], IDS[1] | blank],
    ):
        same(model.predict(pd.DataFrame(rows))["probability"], scorer.predict(rows))

"""Request bodies: what is refused and why, what stays legal, and what a costly one may take."""

import csv
import io
import json
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.scorer import row_keys
from clickmill.serving import bodies
from clickmill.serving.predict import predict_files
from clickmill.serving.reading import Size, size_of
from tests.commands import User
from tests.pipeline import run_stages
from tests.serving.test_serve import serving

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*", "ignore:These rows are unlike")
ROW = {"price": 2.5, "user": "7", "item": "3", "coupon": "1", "history": ["4", "5"]}
JSON, CSV, PARQUET = "application/json", "text/csv", "application/vnd.apache.parquet"
COSTLY = "MB or 1.25 s to decode"


@pytest.fixture(scope="module")
def export(tmp_path_factory):
    """Only the price is needed, so that a file may have one column."""
    folder, random = tmp_path_factory.mktemp("shop"), np.random.default_rng(0)
    ids = {name: random.integers(9, size=1000) for name in ("user", "item", "coupon")}
    columns = {"price": (price := random.random(1000) * 3), **ids}
    columns |= {"history": random.integers(9, size=(1000, 2)).tolist()}
    columns |= {"label": random.random(1000) < price / 4}
    pq.write_table(pa.table(columns), folder / "day.parquet")
    settings = ['data.numbers=["price"]', f"data.categories={json.dumps([*ids])}"]
    settings += ["data.lists.history=996", f"data.optional_columns={json.dumps([*ROW][1:])}"]
    return run_stages(folder / "store", folder / "day.parquet", *settings)["export"].path


@pytest.fixture(scope="module")
def model(export):
    return clickmill.load(export)


@pytest.fixture(scope="module")
def post(export, tmp_path_factory):
    def post(content, kind=JSON, route="/invocations"):
        reply = client.post(route, content=content, headers={"content-type": kind})
        answer = reply.json()
        scores = [row["probability"] for row in answer.get("predictions", ())]
        return reply.status_code, answer.get("message", answer.get("probabilities", scores))

    with serving(User(tmp_path_factory.mktemp("user")), export) as (_, client):
        yield post


def without(name, **others):
    return {key: value for key, value in ROW.items() if key != name} | others


def parquet(columns, **options):
    pq.write_table(pa.table(columns), sink := io.BytesIO(), compression="zstd", **options)
    return sink.getvalue()


def gigabytes():
    """One list of 4,000 items, each the same megabyte."""
    items = pa.DictionaryArray.from_arrays(np.zeros(4000, np.int32), ["a" * 10**6])
    return pa.ListArray.from_arrays([0, 4000], items)


@pytest.mark.parametrize("before", [1, 200], ids=["small", "sandboxed"])
@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ([without("price", prcie=2)], "lacks price, and has the unknown key 'prcie'"),
        (
            [without("price", cost=2), without("price")],
            "lacks price, and has the unknown key 'cost'",
        ),
        ([without("item", itm=2), *[without("item")] * 5], "lacks item, and has the unknown key"),
        ([without("item", **{f"k{n}": 1}) for n in range(5)], "lacks item"),
        ([{"prize": 2, "item": 1}], "lacks price, and has the unknown key 'prize'"),
        ([{}], "is empty"),
    ],
)
def test_a_wrong_row_is_refused_with_its_place(post, model, rows, words, before):
    rows, words = [*[ROW] * before, *rows, ROW], f"Row {before + 1} {words}"
    assert (size_of(bodies.rank_body, json.dumps(rows).encode()) is Size.SMALL) == (before == 1)
    for route, key in (("/rank", "candidates"), ("/invocations", "dataframe_records")):
        status, message = post(json.dumps({key: rows}), route=route)
        assert (status, words in message) == (400, True), message
    with pytest.raises(ValueError, match=words):
        model.predict(rows)


@pytest.mark.parametrize(
    "rows",
    [
        [ROW, without("price")],
        [ROW, ROW | {"note": 1, "prcie": 2}],
        [ROW | {"trace": 1}, without("price", trace=2)],
        [ROW | {"users": 1}, without("user", users=2), ROW],
        [{name: value, "title": "a"} for name, value in ROW.items()],
        [ROW, *[without("item")] * 3, without("item", note=1)],
        [without("coupon", trace=1, coupon2=1, coupon_name="a")],
        [ROW, without("price", Price=None), dict.fromkeys(ROW)],
        [ROW | {"note": {"price": 1, "text": 'a": b :c'}}, ROW],
    ],
)
def test_missing_values_and_extra_keys_stay_legal(post, model, rows):
    expected = model.predict({name: [row.get(name) for row in rows] for name in ROW})
    for indent in (None, 2):
        body = json.dumps({"instances": rows}, indent=indent)
        assert post(body) == (200, pytest.approx(expected, abs=1e-6))


def test_a_column_that_is_misspelt_throughout_is_named_in_every_form(post, model):
    for name, wrong in (("price", "pirce"), ("coupon", "cupon")):
        row = {"price": 1, "coupon": 2}
        row[wrong] = row.pop(name)
        columns = {key: [value] for key, value in row.items()}
        words = f"Column {name} is absent. If '{wrong}' is meant"
        for request in (
            [json.dumps({"instances": [row]})],
            [json.dumps({"inputs": columns})],
            [json.dumps({"shared": row, "candidates": [{"item": 1}]}), JSON, "/rank"],
            [f"{','.join(row)}\n1,2\n", CSV],
            [parquet(columns), PARQUET],
        ):
            status, message = post(*request)
            assert (status, words in message) == (400, True), message
        for table in (pa.table(columns), pa.table(columns).to_pandas()):
            with pytest.raises(ValueError, match=words):
                model.predict(table)


@pytest.mark.parametrize(
    ("content", "kind", "words"),
    [
        ('{"instances": [{"price": 1}, {"price": 1, "price": 2}]}', JSON, "Row 2 has the key 'pr"),
        ('{"instances": [{"price"\n: 1, "\\u0070rice" : 2}]}', JSON, "Row 1 has the key 'price'"),
        ('{"instances": [{"price": 1}, {"Price": 1, "PRICE": 2}]}', JSON, "Row 2: Column price"),
        ('{"inputs": {"price": [1], "price": [2]}}', JSON, "'inputs' has the key 'price' twice"),
        ('{"instances": [], "instances": [{"price": 1}]}', JSON, "body has the key 'instances'"),
        ('{"dataframe_split": {"columns": ["a", "a"], "data": []}}', JSON, "'a' is there twice"),
        ('{"inputs": {}}', JSON, "Row 1 is empty"),
        ("price,item,price\n1,2,3\n", CSV, "'price' is there twice"),
        ("price\n1\n\n2\n", CSV, "Row 2 is empty"),
        ("price\r\n1\r\n \r\n2\r\n", CSV, "Row 2 is empty"),
        ("price\n1\n\n", CSV, "Row 2 is empty"),
        ("price,item\n1,2\n,\n2,3\n", CSV, "Row 2 is empty"),
        (b"price\n\xff\n", CSV, "UTF-8"),
    ],
)
def test_repeated_keys_and_empty_rows_are_refused(post, content, kind, words):
    status, message = post(content, kind)
    assert (status, words in message) == (400, True), message


def test_csv_gives_a_score_for_each_row(post, model):
    expected = pytest.approx(model.predict({"price": [1, None, None, 2]}), abs=1e-6)
    assert post('\ufeffprice\r\n1\r\n""\r\nNULL\r\n2', CSV) == (200, expected)
    assert post("\nprice,note\n1,\n\n,a\nNULL,\n2,\n\n", CSV) == (200, expected)


def test_a_parquet_column_that_the_model_does_not_read_is_not_decoded(post, model):
    content = parquet({"price": [1], "other": gigabytes()}, store_schema=False)
    assert post(content, PARQUET) == (200, pytest.approx(model.predict({"price": [1]}), abs=1e-6))


def understated_rows():
    """20,000 rows in two groups. The footer's total, which comes before the groups, says 5,000."""
    content = parquet({"price": np.ones(20_000)}, row_group_size=10_000)
    content = content.replace(b"\x16\xc0\xb8\x02\x19", b"\x16\x90\xce\x00\x19")
    assert pq.read_metadata(io.BytesIO(content)).num_rows == 5000
    return content


def with_item(text, rows):
    return json.dumps({"instances": [{"price": 1, "item": text}] * rows}, ensure_ascii=False)


TOO_LARGE = {
    "list": (
        lambda: parquet({"price": [1], "history": gigabytes()}, store_schema=False),
        PARQUET,
        COSTLY,
    ),
    "footer": (understated_rows, PARQUET, "5,000 rows"),
    "lines": (lambda: "price\n" + "1\n" * 8_000_000, CSV, "10,000 rows"),
    "columns": (lambda: ",".join(map(str, range(20_001))), CSV, "20,000 columns"),
    "slots": (lambda: "price\n" + "1\n" * 5001, CSV, "5,000 rows, as this model's lists are long"),
    "objects": (lambda: f'{{"instances": [{"{}," * 5_000_000}1]}}', JSON, COSTLY),
    "slow": (lambda: with_item("a" + "\u0301" * 10**6 + "\u0316" * 10**6, 1), JSON, COSTLY),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_costly_body_is_refused_and_the_next_is_scored(post, model, name):
    make, kind, words = TOO_LARGE[name]
    status, message = post(make(), kind)
    assert (status, words in message) == (413, True), message
    rows = [ROW | {"price": n / 100} for n in range(300)]
    expected = pytest.approx(model.predict(rows), abs=1e-6)
    assert post(json.dumps({"instances": rows})) == (200, expected)


@pytest.mark.parametrize(
    ("value", "rows", "size"),
    [
        ("a" * 200, 127, Size.SMALL),
        ("a" * 250, 127, Size.MEDIUM),
        ("a" * 60, 200, Size.MEDIUM),
        ("a" * 20_000, 1, Size.MEDIUM),
        ('a"' * 5000, 1, Size.MEDIUM),
        ("\ufdfa" * 50, 100, Size.MEDIUM),
        ("a" * 200, 5000, Size.LARGE),
    ],
    ids=lambda value: str(value)[:11],
)
def test_a_worker_itself_reads_only_what_cannot_be_costly(value, rows, size):
    assert size_of(bodies.mlflow_body, with_item(value, rows).encode()) is size


def test_a_key_is_compared_only_with_the_columns_that_are_near_it(monkeypatch):
    compare = Mock(wraps=row_keys._is_misspelling)
    monkeypatch.setattr(row_keys, "_is_misspelling", compare)
    columns, keys = ([f"{name}_{n}" for n in range(1000)] for name in ("price", "other"))
    assert [*row_keys.misspellings(columns, [*keys, "Prcie 7"])] == [("Prcie 7", "price_7")]
    assert compare.call_count == 1


def test_the_most_rows_with_long_lists_get_the_scores_of_single_rows(post, model):
    random = np.random.default_rng(0)
    rows = [ROW | {"history": random.integers(9, size=n % 200).tolist()} for n in range(5000)]
    status, scores = post(json.dumps({"instances": rows}))
    assert status == 200, scores
    expected = [model.predict([row])[0] for row in rows[::37]]
    assert np.std(expected) > 0
    assert scores[::37] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("slow", ["", "\n"], ids=["regular", "with a blank line"])
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("{ }", "line 1501: the object is empty"),
        ('{"price": 1, "price": 2}', "line 1501, column price: its key is there twice"),
        ('{"prcie": 1, "item": 2}', "line 1501, column price: .* 'prcie' in its place"),
        ('{"price": 1, "cupon": 2}', "line 1501, column coupon: .* 'cupon' in its place"),
        ('{"item": 1, "users": 2, "note": {"a": "b"}}', None),
    ],
)
def test_predict_holds_json_lines_to_the_same_rules(export, tmp_path, line, words, slow):
    lines = [json.dumps({"price": 1, "user": 1, "item": 2, "users": 3})] * 1500
    (path := tmp_path / "day.jsonl").write_text("\n".join([*lines, line, lines[0], slow]))
    arguments = export, [str(path)], str(tmp_path / "out.csv"), Events()
    if words is None:
        assert predict_files(*arguments)["rows"] == 1502
        return
    with pytest.raises(UserError, match=words):
        predict_files(*arguments)


@pytest.mark.parametrize("slow", ["", "\n"], ids=["regular", "with a blank line"])
def test_predict_takes_a_key_for_no_misspelling_once_it_was_beside_the_column(
    export, tmp_path, monkeypatch, slow
):
    monkeypatch.setattr("clickmill.data.readers.text.PIECE_BYTES", 2**12)
    row = {"price": 1, "users": 3, "größe": {"a": [{"b": "c"}]}}
    lines = (json.dumps(each, ensure_ascii=False) for each in [row | {"user": 1}, *[row] * 500])
    (path := tmp_path / "day.jsonl").write_text("\n".join([*lines, slow]))
    assert predict_files(export, [str(path)], str(tmp_path / "out.csv"), Events())["rows"] == 501


def test_predict_refuses_an_empty_line_in_a_file_of_one_column(export, tmp_path):
    (path := tmp_path / "day.csv").write_text("price\n1\n\n2\n")
    with pytest.raises(UserError, match="line 3: the line is empty"):
        predict_files(export, [str(path)], str(tmp_path / "out.csv"), Events())


def test_predict_escapes_a_formula_behind_white_space(export, tmp_path):
    spaces = (
        "",
        " ",
        "  ",
        "\t",
        "\n",
        "\r\n",
        " \t",
        "\xa0",
        "\u3000",
        "\u200b",
        "\ufeff",
        "\x00",
    )
    formulas = [space + start + "A1" for space in spaces for start in "=+-@\uff1d"]
    harmless = ["a=1", " a", "-5", " -5", "+1.5"]
    ids, name = [*formulas, *harmless], " =id"
    pq.write_table(pa.table({name: ids, "price": [1] * len(ids)}), path := tmp_path / "day.parquet")
    setting = f"data.id_column={json.dumps(name)}"
    predict_files(export, [str(path)], str(out := tmp_path / "out.csv"), Events(), [setting])
    with out.open(newline="") as file:
        found = [row[0] for row in csv.reader(file)]
    assert found == [*(f"'{text}" for text in (name, *formulas)), *harmless]

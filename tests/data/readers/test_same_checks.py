"""The same rows give the same values, or the same refusal, in every form of file and frame."""

import gzip
import json
import runpy
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill import storage
from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import UserError
from clickmill.data.readers.reader import open_any, open_log
from clickmill.modeling.export.description import describe_inputs, scorer_files
from tests.data.logs import preprocess, read, rows_of, simple_hash, table_of

pytestmark = pytest.mark.usefixtures("small_pieces")
COLUMNS = {"numbers": ["price"], "categories": ["who"], "lists": {"tags": 3}}
SETTINGS = ['data.numbers=["price"]', 'data.categories=["who"]', "data.lists.tags=3"]
FORMS = ("csv", "parquet", "arrow", "jsonl", "jsonl.gz")


def write(path, rows):
    """In the form that the path's ending names. Lists in CSV are printed as Python does."""
    if path.suffix == ".csv":
        pd.DataFrame(rows, dtype=object).to_csv(path, index=False)
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=5)
    elif path.suffix == ".arrow":
        pl.DataFrame(pa.Table.from_pylist(rows)).write_ipc(path)
    else:
        filled = ({key: value for key, value in row.items() if value is not None} for row in rows)
        text = "".join(json.dumps(row, default=str) + "\n" for row in filled).encode()
        path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def frames(rows):
    """The last is what MLflow makes of a request."""
    table, request = pa.Table.from_pylist(rows), json.loads(json.dumps(rows, default=str))
    objects = pd.DataFrame(rows, dtype=object)
    return table, pl.DataFrame(table), objects, pd.DataFrame(request, dtype=object)


class Nothing(torch.nn.Module):
    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return dense[:, 0]


@pytest.fixture(scope="module")
def inputs_of(tmp_path_factory):
    """What an export's own scoring.py gives its model for a frame."""
    folder = tmp_path_factory.mktemp("export")
    form = {"optional_columns": ["price"], "decimal": ","}
    config = parse_recipe({"data": COLUMNS | form}).data
    (folder / "inputs.json").write_text(json.dumps(describe_inputs(config.columns, config)))
    for name, code in scorer_files().items():
        storage.write_bytes(str(folder / name), code)
    torch.jit.script(Nothing()).save(folder / "model.pt")
    scorer = runpy.run_path(str(folder / "scoring.py"))["Scorer"](folder)
    seen = []
    scorer._runtime.score_alike = lambda dense, ids: seen.append(ids) or dense[:, 0]
    return lambda frame: (scorer.predict(frame), seen.pop().tolist())


def usual(value):
    """A value's text as the manual defines it."""
    if isinstance(value, float | Decimal):
        return f"{Decimal(str(value)).normalize() + 0:f}"
    if isinstance(value, datetime):
        text = value.isoformat(" ", "microseconds").rstrip("0").removesuffix(".")
        return text.removesuffix(" 00:00:00")
    return "" if value is None else str(value)


plain = st.text("abe1 é猫,\"'", max_size=6) | st.sampled_from(["12e45678", "07508", "NA", "True"])
KINDS = [
    plain,
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.integers(-(10**15), 10**15).map(float),
    st.floats(-1e6, 1e6),
    st.decimals(-(10**9), 10**9, places=9),
    st.uuids(),
    st.datetimes(datetime(1990, 1, 1), datetime(2090, 1, 1)),
]


@st.composite
def logs(draw):
    who, tag = draw(st.sampled_from(KINDS)), draw(st.sampled_from(KINDS[:4]))
    row = {"label": st.integers(0, 1), "price": st.floats(-1e9, 1e9), "who": who}
    row["tags"] = st.lists(tag, max_size=4)
    holed = {"label": row["label"]} | {key: st.none() | row[key] for key in [*row][1:]}
    rest = st.lists(st.fixed_dictionaries(holed), max_size=11)
    return [draw(st.fixed_dictionaries(row)), *draw(rest)]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(logs())
def test_every_form_gives_the_same_values(tmp_path_factory, inputs_of, rows):
    prices = np.array([row["price"] for row in rows], np.float32)
    whos = [simple_hash(usual(row["who"])) for row in rows]
    tags = [[*filter(None, map(simple_hash, map(usual, row["tags"] or [])))] for row in rows]
    stored = [None if np.isnan(price) else price for price in prices]
    expected = [*map(list, zip((row["label"] for row in rows), stored, whos, tags, strict=True))]
    for form in FORMS:
        path = write(tmp_path_factory.getbasetemp() / f"same.{form}", rows)
        assert read(path, **COLUMNS) == expected, form
    slots = [[who or -1, *[*ids, -1, -1, -1][:3]] for who, ids in zip(whos, tags, strict=True)]
    for frame in frames(rows):
        dense, ids = inputs_of(frame)
        np.testing.assert_array_equal(dense, prices)
        assert ids == slots


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("who", 7.9138e18, "has lost digits"),
        ("who", "1.23457E+11", "has lost digits"),
        ("who", "x" * 70_000, "an id has over 65,536 bytes"),
        ("tags", [7.9138e18], "has lost digits"),
        ("tags", "a,b", "the lists hold ',' but never '\\|'"),
        ("tags", "['a', 'b", "is not a whole list"),
        ("tags", [["a"]], "single value"),
        ("price", float("inf"), "infinite|not a number"),
        ("price", 1e39, "too large for float32"),
        ("price", "many", "is not a number"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_every_form_gets_the_same_refusal(tmp_path, inputs_of, column, value, message):
    rows = [{"label": 1, "price": 2.5, "who": "a", "tags": ["b"]} | {column: value}] * 2
    for form in FORMS:
        with pytest.raises(UserError, match=f"column {column}: .*({message})"):
            preprocess(tmp_path / "store", write(tmp_path / f"day.{form}", rows), *SETTINGS)
    for frame in frames(rows):
        with pytest.raises(ValueError, match=f"Column {column}: .*({message})"):
            inputs_of(frame)


@pytest.mark.parametrize("price", ["2,5", "2.5"])
def test_a_frame_may_have_the_decimal_commas_of_the_logs(inputs_of, price):
    for frame in frames([{"price": price, "who": "a", "tags": ["b"]}]):
        assert inputs_of(frame)[0].tolist() == [2.5]


@pytest.mark.parametrize("form", FORMS)
def test_a_column_that_a_file_lacks_comes_from_its_path_or_is_optional(tmp_path, inputs_of, form):
    (folder := tmp_path / "Who=a%20b" / "tags=x").mkdir(parents=True)
    rows = [{"label": 1, "who": "c", "tags": ["y"]}]
    path = write(folder / f"day.{form}", [{"label": 1, "tags": ["y"]}])
    with pytest.raises(UserError, match=r"has no column 'price';.*data\.optional_columns"):
        preprocess(tmp_path / "store", path, *SETTINGS)
    output = preprocess(tmp_path / "store", path, *SETTINGS, 'data.optional_columns=["price"]')
    assert rows_of(table_of(output)) == [[1, None, simple_hash("a b"), [simple_hash("y")]]]
    assert all(np.isnan(inputs_of(frame)[0]).all() for frame in frames(rows))
    with open_any(str(path), str(path), parse_recipe({}).data) as log:
        table = log.parser.fields(next(log.pieces)[0]).table
    assert (sorted(table.column_names), table["Who"][0].as_py()) == (
        ["Who", "label", "tags"],
        "a b",
    )


@pytest.mark.parametrize("form", FORMS[:3])
def test_a_file_keeps_to_one_way_of_writing_a_non_click(tmp_path, monkeypatch, form):
    monkeypatch.setattr("clickmill.data.readers.parsing.OPENING_ROWS", 5)
    for first, later in ((0, -1), (-1, 0)):
        rows = [{"label": label, "n": 1} for label in (first, *[1] * 400, later)]
        path = write(tmp_path / f"day.{form}", rows)
        with pytest.raises(UserError, match=r"(row 402|line 403), column label: .* -1 in others"):
            preprocess(tmp_path / "store", path, 'data.numbers=["n"]')
    output = preprocess(tmp_path / "store", path, 'data.numbers=["n"]', "data.positive=>=0")
    assert output.manifest["clicks"] == 401


def test_json_lines_of_mixed_types_and_bad_lines(tmp_path):
    lines = [
        '{"label": true, "price": "2.5", "who": 18446744073709551615, "tags": "a|7"}',
        "",
        '{"label": 0, "who": 1e5, "tags": [7.0, null], "other": {"x": []}}',
        *('{"label": 0, "who": ["a"]}', "[1]", '{"label": 0} {"label": 1}', '{"who": "a"}'),
        *('{"label": 0, "tags": {}}', '{"label": 0, "who": "\\ud83d"}'),
    ]
    (path := tmp_path / "day").write_text("\r\n".join(lines))
    output = preprocess(tmp_path / "store", path, *SETTINGS, "data.max_bad_rows=6")
    a, seven, large, whole = map(simple_hash, ("a", "7", f"{2**64 - 1}", "100000"))
    assert rows_of(table_of(output)) == [[1, 2.5, large, [a, seven]], [0, None, whole, [seven]]]
    rejects = pd.read_csv(f"{output.path}/rejects.csv", keep_default_na=False)
    assert rejects["line"].tolist() == [4, 5, 6, 7, 8, 9]
    assert rejects["column"].tolist() == ["who", "", "", "label", "tags", ""]
    assert rejects["text"].str.strip().tolist() == lines[3:]

    for content, message in (
        (f"{lines[0]}\n{lines[0][:30]}", "ends inside an object"),
        (f"[{lines[0]}]", "not JSON Lines"),
        (json.dumps({"label": 1}, indent=2), "not JSON Lines"),
    ):
        path.write_text(content)
        with pytest.raises(UserError, match=message):
            preprocess(tmp_path / "store", path, *SETTINGS, "data.max_bad_rows=6")


def test_an_optional_key_may_first_appear_late(tmp_path, monkeypatch):
    monkeypatch.setattr("clickmill.data.files.unpacking._HEAD_BYTES", 100)
    path = write(tmp_path / "day.jsonl", [{"label": 0}] * 100 + [{"label": 1, "n": 7}])
    assert read(path, numbers=["n"], optional_columns=["n"])[-2:] == [[0, None], [1, 7]]


def test_spark_s_timestamps_are_instants(tmp_path):
    table = pa.table({"label": [1], "n": [1], "at": [datetime(2030, 1, 1)]})
    pq.write_table(table, path := tmp_path / "day", use_deprecated_int96_timestamps=True)
    config = parse_recipe({"data": {"numbers": ["n"], "time": "at", "timezone": "Asia/Tokyo"}}).data
    with open_log(str(path), "day", config, config.columns, training=True) as log:
        assert log.parser.parse(next(log.pieces)[0]).batch["at"][0].as_py() == 1_893_456_000 * 10**6


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.positive===4", "is no threshold"),
        ("data.positive=[]", "list the values"),
        ('data.optional_columns=["label"]', "optional_columns has 'label'"),
    ],
)
def test_wrong_settings_are_named(tmp_path, setting, message):
    with pytest.raises(UserError, match=message):
        preprocess(tmp_path, tmp_path, *SETTINGS, setting)

"""Vectors give the same values however they were saved, and a bad one is refused with its row."""

import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.operations.recipes import load_recipe
from clickmill.schema.rows import Rows
from clickmill.scorer.conversion import BadInput, Converter
from clickmill.scorer.id_rules import DEFAULT_RULE
from clickmill.scorer.kinds.kind import ValueForm
from clickmill.scorer.kinds.vector import vector_length
from clickmill.scorer.names import Names
from clickmill.serving.bodies import rank_body
from clickmill.serving.streaming import LogFiles

VECTORS = [[0.5, -1.25, 300.0], None, [0.0, 0.0, 0.0], [2.0**-14, 7.0, -0.125]]
EXPECTED = np.array([each or [np.nan] * 3 for each in VECTORS], np.float32)


def joined(pattern, separator, item="{}"):
    return lambda vector: pattern.format(separator.join(map(item.format, vector)))


PRINTERS = {
    "json": json.dumps,
    "numpy": lambda v: np.array2string(np.array(v), precision=12),
    "numpy over lines": lambda v: np.array2string(np.array(v), max_line_width=20, precision=12),
    "numpy repr": lambda v: repr(np.array(v, np.float32)),
    "numpy scalars": lambda v: str([*np.array(v, np.float32)]),
    "one row of a matrix": lambda v: str([v]),
    "tuple": lambda v: str(tuple(v)),
    "strings": lambda v: json.dumps([*map(str, v)]),
    "decimals": lambda v: str([*map(Decimal, v)]),
    "torch": joined("tensor([{}], device='cuda:0')", ", "),
    "pgvector": joined("[{}]", ","),
    "postgres": joined("{{{}}}", ","),
    "postgres with bounds": joined("[0:2]={{{}}}", ","),
    "spark": joined("WrappedArray({})", ", ", "{:.12E}"),
    "spark dense": joined("DenseVector([{}])", ", "),
    "spark sparse": joined("(3,[0,1,2],[{}])", ","),
    "r": joined("c({})", ", "),
    "bars": joined("{}", "|"),
    "spaces": joined("{} ", " "),
    "hive": joined("{}", "\x02"),
}


def convert(table, slots=3, separator=None):
    dense = {"columns": [], "vectors": [{"name": "v", "first_slot": 0, "slots": slots}]}
    inputs = {"ids": {"hash": "fnv1a-63-v2"}, "files": {"list_separator": separator}}
    return Converter(inputs | {"dense": dense}).arrays(table)[0]


def read(path, *chosen):
    recipe = load_recipe(None, [str(path)], ["data.vectors={v=3}", *chosen])
    logs = LogFiles.of([str(path)], recipe.data, recipe.columns, labelled=True)
    return Rows.concatenate([*logs.rows(Events())]).dense


def frame(vectors):
    return pd.DataFrame({"label": np.arange(len(vectors)) % 2, "v": vectors})


@pytest.mark.parametrize("printer", PRINTERS)
def test_printed_vectors_are_read_from_a_csv_file_and_from_a_request(printer, tmp_path):
    texts = [each and PRINTERS[printer](each) for each in VECTORS]
    frame(texts).to_csv(tmp_path / "log.csv", index=False)
    np.testing.assert_array_equal(read(tmp_path / "log.csv"), EXPECTED)
    np.testing.assert_array_equal(convert({"v": texts}), EXPECTED)


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        ("0.5^-1.25^300", "data.list_separator=^"),
        ("0,5|-1,25|300", "data.decimal=,"),
        ("0,5 -1,25 300", "data.decimal=,"),
        ("[0.5, -1.25, 300.0]", "data.decimal=,"),
    ],
)
def test_the_recipe_names_another_separator_or_decimal_mark(text, setting, tmp_path):
    frame([text, text]).to_csv(tmp_path / "log.csv", sep="\t", index=False)
    np.testing.assert_array_equal(read(tmp_path / "log.csv", setting)[0], EXPECTED[0])


@pytest.mark.parametrize("item", [pa.float16(), pa.float32(), pa.float64()])
@pytest.mark.parametrize("kind", [pa.list_, pa.large_list, lambda item: pa.list_(item, 3)])
def test_typed_lists_are_read_from_parquet_and_from_a_table(kind, item, tmp_path):
    vectors = [each and np.array(each, item.to_pandas_dtype()) for each in VECTORS]
    table = pa.table({"label": [0, 1, 0, 1], "v": pa.array(vectors, kind(item))})
    np.testing.assert_array_equal(convert(table), EXPECTED)
    np.testing.assert_array_equal(convert(table.slice(1)), EXPECTED[1:])
    pq.write_table(table.take([0, 2, 3]), tmp_path / "log.parquet")
    np.testing.assert_array_equal(read(tmp_path / "log.parquet"), EXPECTED[[0, 2, 3]])


def test_orc_arrow_and_json_lines_files_are_read(tmp_path):
    table = pa.Table.from_pandas(frame(VECTORS))
    pyarrow.orc.write_table(table, tmp_path / "log.orc")
    frame(VECTORS).to_feather(tmp_path / "log.arrow")
    lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist())
    (tmp_path / "log.jsonl").write_text(lines)
    (tmp_path / "javascript.jsonl").write_text(lines.replace(".0,", ","))
    (tmp_path / "blank_line.jsonl").write_text(lines.replace("\n", "\n\n"))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read(path), EXPECTED, err_msg=path.name)


def test_sparks_vectors_tensors_and_integers_are_read():
    dense = {"type": 1, "size": None, "indices": None, "values": VECTORS[0]}
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [4.0]}
    found = convert(pa.table({"v": [dense, None, sparse]}))
    np.testing.assert_array_equal(found, [*EXPECTED[:2], [0, 0, 4]])
    np.testing.assert_array_equal(
        convert(pa.table({"v": pa.array([dense, sparse])[:1]})), found[:1]
    )
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(EXPECTED)
    np.testing.assert_array_equal(convert(pa.table({"v": tensors})), EXPECTED)
    texts = [each and [*map(str, each)] for each in VECTORS]
    np.testing.assert_array_equal(convert(pa.table({"v": texts * 100}))[:4], EXPECTED)
    codes = pa.array([[-128, 0, 127]], pa.list_(pa.int8()))
    assert convert(pa.table({"v": codes})).tolist() == [[-128, 0, 127]]


@pytest.mark.parametrize("copies", [1, 600])
def test_pythons_values_are_read_in_small_and_large_tables(copies):
    lists, expected = VECTORS * copies, np.tile(EXPECTED, (copies, 1))
    arrays = [np.nan if each is None else np.array(each, np.float32) for each in lists]
    mixed = [json.dumps(lists[0]), pd.NA, tuple(lists[2]), *arrays[3:]]
    rows = [{"v": each} for each in lists]
    for table in (rows, {"v": lists}, {"v": expected}, frame(arrays), {"v": mixed}):
        np.testing.assert_array_equal(convert(table), expected)


@pytest.mark.parametrize("missing", ["", "NULL", "\\N", "nan", "None", "[]", "{}", "[nan nan nan]"])
def test_a_missing_vector_is_not_zeros(missing):
    for other in ("[0, 0, 0]", "0 0 0"):
        np.testing.assert_array_equal(convert({"v": [other, missing]}), [[0] * 3, [np.nan] * 3])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([1.5, 2.5], "length is 2, and data.vectors says 3"),
        ([1.5, None, 2.5], "value 2 of the vector is NaN or null"),
        ([1.5, 2.5, np.nan], "value 3 of the vector is NaN or null"),
        ([-np.inf, 1.5, 2.5], "value 1 of the vector is infinite"),
        ([1.5, 1e39, 2.5], "value 2 of the vector is infinite, or too large"),
        ([1.5, None, 2.5, 3.5], "length is 4"),
        ("[0.1 0.2 ... 0.3]", "shortened with '...'"),
        ("[0.1, 0.2, 0.3", "cut off"),
        ("[0.1, x, 0.3]", "'x' is not a number"),
        ("[0.1, 1_0, 0.3]", "'1_0' is not a number"),
        ("[[0.1], [0.2], [0.3]]", "not one list of numbers|lacks its closing"),
        ("(5,[0],[1.0])", "length is 5"),
        ("(3,[3],[1.0])", "indices do not fit"),
    ],
)
def test_a_bad_vector_is_refused_with_its_row(bad, message, tmp_path):
    vectors = [VECTORS[0], VECTORS[0], bad]
    with pytest.raises(BadInput, match=rf"Column v: .*({message}).*\(row 3\)"):
        convert({"v": vectors})
    frame(vectors).to_csv(tmp_path / "log.csv", index=False)
    lines = (json.dumps({"label": 1, "v": each}) + "\n" for each in [VECTORS[0], *vectors])
    (tmp_path / "log.jsonl").write_text("".join(lines))
    for path in tmp_path.iterdir():
        with pytest.raises(UserError, match=f"line 4, column v: .*({message})"):
            read(path)


@pytest.mark.parametrize("column", [[1.5], [[[1.5, 2.5, 3.5]]], [{"a": 1}]])
def test_a_column_of_another_type_is_refused(column):
    with pytest.raises(BadInput, match="where lists of numbers are expected"):
        convert(pa.table({"v": column}))


def test_a_requests_body_is_read():
    body = json.dumps({"shared": {}, "candidates": [{"v": each} for each in VECTORS]}).encode()
    np.testing.assert_array_equal(convert(rank_body(body, Names.of(["v"])).table), EXPECTED)


def test_the_usual_length_is_found():
    form = ValueForm(DEFAULT_RULE)
    assert vector_length(pa.array(["[1.5 2]", "", "[1 2.5]", "[1 2 3]"]), form) == 2
    assert vector_length(pa.array(VECTORS), form) == 3
    assert vector_length(pa.array(["a|b"]), form) is None


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.data(), st.integers(1, 5))
def test_every_way_gives_exactly_the_same_floats(data, slots):
    floats = st.floats(-1e38, 1e38) | st.integers(-1000, 1000)
    vector = st.none() | st.lists(floats, min_size=slots, max_size=slots)
    vectors = data.draw(st.lists(vector, min_size=1, max_size=4))
    expected = np.array([each or [np.nan] * slots for each in vectors]).astype(np.float32)
    printers = st.sampled_from(["json", "tuple", "postgres", "bars", "spaces", "r"])
    one, other = (PRINTERS[data.draw(printers)] for _ in range(2))
    alike = [each and one(each) for each in vectors]
    mixed = [each and (one, other)[row % 2](each) for row, each in enumerate(vectors)]
    for values in (vectors, alike, mixed, pa.array(vectors, pa.large_list(pa.float64()))):
        table = pa.table({"v": values}) if isinstance(values, pa.Array) else {"v": values}
        np.testing.assert_array_equal(convert(table, slots), expected)

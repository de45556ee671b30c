"""The quick conversion of a request's values gives the reader's values, and its errors."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.scorer import conversion
from clickmill.scorer.conversion import BadInput, Converter
from clickmill.scorer.kinds import KINDS as FEATURE_KINDS
from clickmill.scorer.names import CRITEO_ALIASES

RULES = ("fnv1a-63-v2", "fnv1a-63", "criteo")
ODD = (
    *("", " ", " a", "a ", "a b", "007", "7", "7.0", "7.50", "-0", "+7", "1e3", "1,000", "NaN"),
    *("null", "NULL", "None", "\\N", "True", "TRUE", "é", "e\u0301", "\u00a0a", "\ufeffa", "a\x00"),
    *("a\n", "a\tb", "'a'", '"a"', "[1, 2]", "{a}", "a|b", "a;b", "a,b", "|", "a||b", "x" * 200),
    *("68fd1e64", "68FD1E64", "68fd1e6", "68fd 1e6", "2024-01-02", "2024-01-02 03:04:05", "-"),
    *("123e4567-e89b-12d3-a456-426614174000", "123E4567-E89B-12D3-A456-426614174000"),
)
TEXTS = st.sampled_from(ODD) | st.text("0123456789abcdefE.-+ |,", max_size=9) | st.text(max_size=3)
HEX = st.integers(0, 2**32 - 1).map("{:08x}".format)
WHOLE = st.integers(-9, 99) | st.integers(-(2**65), 2**65)
FLOATS = st.floats() | st.integers(-(2**25), 2**25).map(float)
KINDS = (TEXTS, HEX, WHOLE, FLOATS, st.booleans())
ANY = st.one_of(*KINDS)


def columns(*kinds):
    """Mostly of one kind, as real columns are."""
    return st.one_of(*(st.lists(st.none() | kind, min_size=1, max_size=4) for kind in kinds))


def converter(rule, separator="|"):
    lists = [
        {"name": "first", "first_slot": 2, "slots": 2},
        {"name": "last", "first_slot": 4, "slots": 2, "keep_last": True},
    ]
    ids = {"hash": rule, "list_separator": "|", "width": 6, "columns": ["a", "b"], "lists": lists}
    files = {"list_separator": separator, "optional_columns": ["x", "a", "b", "first", "last"]}
    return Converter({"ids": ids, "dense": {"columns": ["x"]}, "files": files})


def outcome(rule, table, shared=None, separator="|"):
    try:
        dense, ids = converter(rule, separator).arrays(table, shared)
    except BadInput as error:
        return str(error)
    return np.nan_to_num(dense, nan=-123).tolist(), ids.tolist()


def readers_outcome(rule, table, separator="|"):
    slow = {name: replace(kind, convert_plain=None) for name, kind in FEATURE_KINDS.items()}
    with patch.dict(FEATURE_KINDS, slow):
        return outcome(rule, table, separator=separator)


def tables(name, values):
    """Every kind of table that can hold the values."""
    yield {name: values}
    yield [{name: value} for value in values]
    try:
        table = pa.table({name: values})
    except (pa.ArrowException, OverflowError):
        return
    yield table
    yield pd.DataFrame({name: values})


LISTS = columns(TEXTS, WHOLE, *(st.lists(st.none() | kind, max_size=4) for kind in (*KINDS, ANY)))
CASES = {"x": columns(*KINDS, ANY), "a": columns(*KINDS, ANY), "first": LISTS, "last": LISTS}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", CASES)
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_a_column_becomes_what_the_reader_makes_of_it(rule, name, data):
    for table in tables(name, data.draw(CASES[name])):
        assert outcome(rule, table) == readers_outcome(rule, table)


@pytest.mark.parametrize("rule", RULES)
def test_each_odd_text_becomes_what_the_reader_makes_of_it(rule):
    for text in ODD:
        for table in ({"a": [text], "b": ["68fd1e64"]}, {"first": [text]}, {"last": [[text]]}):
            assert outcome(rule, table) == readers_outcome(rule, table), table


def test_ordinary_values_take_the_quick_way():
    hashed = {"x": [1, 2.5, None], "a": ["ad-1", 7.0, "é"], "b": [7, None, None]}
    lists = {"first": ["a|b", None, ""], "last": [["a"], [], None]}
    hexes = {"x": [1], "a": ["68fd1e64"], "b": [None], "first": [None], "last": ["68fd1e64"]}
    with patch.object(conversion.Columns, "convert", side_effect=AssertionError):
        assert outcome(RULES[0], hashed | lists)[0] == [[1], [2.5], [-123]]
        assert outcome("criteo", hexes)[1] == [[0x68FD1E64, -1, -1, -1, 0x68FD1E64, -1]]


def test_whole_numbers_between_commas_take_the_quick_way():
    for text in (*ODD, "0,25", "1,,2,", "0.5,1.5", "0,25;0,75", "²,3", "1e3,nan,2"):
        table = {"first": ["25,26", text]}
        assert outcome(RULES[0], table, separator=",") == readers_outcome(RULES[0], table, ",")
    absent = {name: [None] * 3 for name in ("x", "a", "b", "last")}
    table = absent | {"first": ["25,26,3", "007,unknown", None]}
    with patch.object(conversion.Columns, "convert", side_effect=AssertionError):
        found = outcome(RULES[0], table, separator=",")
    assert found == outcome(RULES[0], {"first": [[25, 26], ["007", "unknown"], []]})


def test_shared_values_stand_in_every_row():
    shared, rows = {"x": 2, "b": "u1", "last": [1, 2, 3]}, [{"a": "p", "first": "7|8"}, {"a": 9}]
    assert outcome(RULES[0], rows, shared) == outcome(RULES[0], [shared | row for row in rows])
    assert "a is both shared" in outcome(RULES[0], rows, {"a": 1})


def test_names_match_in_any_case_in_every_kind_of_table():
    expected = outcome(RULES[0], {"x": [1.5, 2], "first": ["p|q", "r"]})
    upper = {"X": [1.5, 2], " First": ["p|q", "r"], "other": [0, 0]}
    mixed = [{"x": 1.5, "FIRST": "p|q"}, {"X": 2, "first": "r"}]
    for table in (upper, mixed, pa.table(upper), pd.DataFrame(upper), pl.DataFrame(upper)):
        assert outcome(RULES[0], table) == expected
    assert outcome(RULES[0], upper | {"x": [1.5, 2], "X": [7, 7]}) == expected
    assert "first is there 2 times" in outcome(RULES[0], [{"First": "p", "FIRST": "q"}])
    assert "a is both shared" in outcome(RULES[0], [{"a": 1}], {"A": 1})


def test_names_may_be_numbers_or_criteo_s_other_names():
    def numbers(names, table):
        ids = {"hash": RULES[0], "width": 0, "columns": [], "lists": []}
        inputs = {"ids": ids, "dense": {"columns": names}, "files": {"list_separator": None}}
        return Converter(inputs).arrays(table)[0].tolist()

    assert numbers(["301", "7"], pd.DataFrame({7: [1], 301: [2]})) == [[2, 1]]
    row = {aliases[0]: number for number, aliases in enumerate(CRITEO_ALIASES.values())}
    assert numbers([*CRITEO_ALIASES], [row]) == [[*range(39)]]


@pytest.mark.parametrize("cells", [["0.5|0.25"], [[0.5, 0.25]], [[0.5, 0.25], ["a"]]])
def test_a_request_s_list_of_floats_is_refused(cells):
    for table in tables("first", cells):
        assert "a list of floats is a vector" in outcome(RULES[0], table)


def test_text_for_a_model_of_decimal_commas_is_read_by_itself_or_refused():
    ids = {"hash": RULES[0], "width": 0, "columns": [], "lists": []}
    files = {"list_separator": None, "decimal": ",", "thousands": "."}
    arrays = Converter({"ids": ids, "dense": {"columns": ["x"]}, "files": files}).arrays
    assert arrays({"x": ["1,5", "2.5", "1250"]})[0].ravel().tolist() == [1.5, 2.5, 1250]
    for text in ("12.500", "1.234,5"):
        with pytest.raises(BadInput, match=r"ambiguous.*row 2"):
            arrays({"x": ["1,5", text]})


def test_a_caller_is_advised_no_setting():
    for table in ({"x": ["1,5"]}, {"first": ["a,b"]}):
        assert "data." not in (message := outcome(RULES[0], table))
        assert message.startswith("Column")

import gzip
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.config.data import DataConfig
from clickmill.core.errors import UserError
from clickmill.data.readers.criteo import parse_clean
from clickmill.data.readers.layout import Layout
from clickmill.data.readers.parsing import Parser
from clickmill.schema.columns import CRITEO
from tests.data.logs import ROW, line, preprocess, read, rows_of, simple_parser

pytestmark = pytest.mark.usefixtures("small_pieces")

numbers = st.one_of(
    st.just(""),
    st.integers(-(10**20), 10**20).map(str),
    st.integers(-9, 99).map(str),
    st.floats(-1e9, 1e9).map(repr),
    st.decimals(-1000, 1000, places=3).map(str),
)
categories = st.one_of(
    st.integers(0, 2**32 - 1).map("{:08x}".format),
    st.just(""),
    st.sampled_from(["12345678", "1e345678", "FFFFFFFF", "UNSPECIFIED", "abc", "123456789", "é猫"]),
)
clean_rows = st.tuples(
    st.sampled_from("01"),
    *[st.sampled_from(["", "0", "-3", "260.0", "123456789012345"])] * 13,
    *[st.sampled_from(["", "00000000", "80000000", "ffffffff", "DEADbeef"])] * 26,
).map(list)


@st.composite
def rows(draw):
    row = draw(clean_rows)
    for place in draw(st.lists(st.integers(1, 39), max_size=3)):
        row[place] = draw(numbers if place < 14 else categories)
    return "\t".join(row)


@settings(derandomize=True, max_examples=120, deadline=None)
@given(
    st.lists(rows(), min_size=1, max_size=8),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from("\t,;|"),
    st.booleans(),
)
def test_matches_a_simple_parser(tmp_path_factory, lines, ending, separator, zipped):
    text = ending.join(lines) + ending
    path = tmp_path_factory.getbasetemp() / "property"
    content = text.replace("\t", separator).encode()
    path.write_bytes(gzip.compress(content) if zipped else content)
    assert read(path, thousands="none") == simple_parser(text)


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.lists(clean_rows, min_size=1, max_size=3), st.sampled_from("\t,;|"))
def test_clean_rows_take_the_fast_path(clean, separator):
    text = "".join("\t".join(row) + "\n" for row in clean)
    batch = parse_clean(text.replace("\t", separator).encode(), separator, labelled=True)
    assert rows_of(batch) == simple_parser(text)


def test_the_fast_path_agrees_with_the_general_reader_or_gives_up(monkeypatch):
    draw, taken = random.Random(0), 0
    monkeypatch.setattr(Parser, "_parse_clean_criteo", lambda self, text: None)
    for _ in range(250):
        labelled, ending = draw.random() < 0.8, draw.choice(["\n", "\r\n"])
        lines = [
            [draw.choice("01")] * labelled
            + [draw.choice(["", str(draw.randint(-(10**n) // 9, 10**n))]) for n in range(13)]
            + [draw.choice(["", f"{draw.getrandbits(32):08x}"]) for _ in range(26)]
            for _ in range(draw.choice([1, 2, 63, 64, 65, 130]))
        ]
        text = bytearray("".join("\t".join(fields) + ending for fields in lines).encode())
        place = draw.randrange(len(text) - 1)
        text[place : place + draw.randrange(2)] = bytes([draw.choice(b"\t\n\r-.019aF/:@G`g\0\xb1")])
        if (batch := parse_clean(bytes(text), "\t", labelled)) is not None:
            places = {name: n for n, name in enumerate(CRITEO.names[not labelled :])}
            general = Parser("", Layout(places, len(places), "\t"), DataConfig(), CRITEO, labelled)
            assert rows_of(batch) == rows_of(general.parse(bytes(text)).batch)
            taken += 1
    assert 20 < taken < 200


def test_only_digits_pass_for_digits():
    for byte in range(256):
        for field, digits in (("f3", b"0123456789."), ("f20", b"0123456789abcdefABCDEF")):
            for place in (1, 7):
                value = ("1" * place + "?").ljust(8, "1")
                text = line(**{field: value}).encode().replace(b"?", bytes([byte]))
                assert (parse_clean(text, "\t", True) is not None) == (byte in digits)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (line(f0=""), "line 31, column label: the label must be 0 or 1, not ''"),
        (line(f0="2"), "line 31, column label"),
        (line(f5="x7"), "line 31, column I5: 'x7' is not a number"),
        (line(f5="-"), "line 31, column I5"),
        (line(f1="inf"), "line 31, column I1"),
        (line(f13="1e39"), "line 31, column I13: 1e39 is too large"),
        ("\t".join(ROW[:20]) + "\n", "line 31, column C7: expected 40 .* found 20"),
        (line(f39="aaaaaaaa\tb"), "line 31: expected 40 .* found 41"),
    ],
)
def test_a_bad_row_is_named_by_file_line_and_column(tmp_path, bad, message):
    path = tmp_path / "day_0"
    path.write_text(line() * 20 + "\n" + line() * 9 + bad + line() * 9 + bad)
    with pytest.raises(UserError, match=f"day_0, {message}"):
        preprocess(tmp_path / "store", path)


def test_bom_missing_words_and_no_final_newline(tmp_path):
    path = tmp_path / "a"
    path.write_text("\ufeff" + line(f1="NaN", f14="NULL", f15="\\N") + line().rstrip("\n"))
    assert read(path) == simple_parser(line(f1="", f14="", f15="") + line())


def test_a_cut_off_file_is_an_error_not_fewer_rows(tmp_path):
    path = tmp_path / "a"
    path.write_text((line() * 3)[:-4])
    with pytest.raises(UserError, match="last line: the file ends inside an id"):
        read(path)
    path.write_bytes(gzip.compress((line() * 300).encode())[:-20])
    with pytest.raises(UserError, match="cut-off or damaged gzip"):
        read(path)


def test_rows_without_labels_can_be_scored_but_not_trained_on(tmp_path):
    path = tmp_path / "a"
    path.write_text(line(f1="")[2:] * 5)
    assert read(path, training=False) == [[-1, *simple_parser(line(f1=""))[0][1:]]] * 5
    with pytest.raises(UserError, match="has no label"):
        read(path)


def test_a_file_without_lines_is_refused(tmp_path):
    path = tmp_path / "a"
    path.write_bytes(b"x" * 2**22)
    with pytest.raises(UserError, match="has a line of over"):
        read(path)

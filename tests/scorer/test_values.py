"""One value is one id, however it is typed or printed. Labels and lists in their usual forms."""

import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.labels.binary import to_labels
from clickmill.scorer.id_rules import ID_RULES, to_hashed_ids, to_verbatim_ids
from clickmill.scorer.kinds.multi_hot import holds_floats, other_separator, to_id_lists
from clickmill.scorer.plain_ids import plain_hashed_ids
from clickmill.scorer.values import BadValues, to_numbers
from tests.data.logs import simple_hash

UUID = uuid.UUID("4521c9b1-2877-17db-4521-c9b1287717db")
MOMENT = datetime(2030, 1, 7, 6, 30, 0, 250_000)
BIG = 7913802339630842724


def typed(value, *kinds):
    return [pa.array([value], kind) for kind in kinds]


def decimals(value):
    return typed(Decimal(value), pa.decimal128(38, 9), pa.decimal256(50, 20))


def timestamps(moment, units=("ms", "us", "ns")):
    zones = (None, "UTC", "Asia/Kolkata")
    kinds = (pa.timestamp(unit, zone) for unit in units for zone in zones)
    return typed(moment.replace(tzinfo=UTC), *kinds)


SPELLINGS = {
    "0": ["0.0", "-0.0", "0E-9", "0.000000000", *decimals(0), *typed(-0.0, pa.float64())],
    "83242912": ["8.3242912E7", "8.3242912e+07", "8.324291200000000000e+07", "8,3242912E7"],
    "83242900": ["8.32429E7", " 83242900.0 ", *decimals(83242900)],
    "100000": ["1e+05", "1.0E5", "1E+5", *typed(Decimal("1E+5"), pa.decimal128(3, -3))],
    "7.5": ["7.50", "7.500000000", *decimals("7.5"), *typed(7.5, pa.float32(), pa.float64())],
    "0.0000001": ["1e-07", "1.0E-7", *decimals("1e-7"), *typed(1e-7, pa.float32(), pa.float64())],
    f"{BIG}": [f"{BIG}.000000000", "7.913802339630842724E+18", *decimals(BIG), pa.array([BIG])],
    f"{UUID}": [
        *(f"{UUID}".upper(), f"\\x{UUID.hex}", repr(UUID.bytes)),
        *typed(UUID.bytes, pa.uuid(), pa.binary(16), pa.binary(), pa.binary_view()),
    ],
    "café": typed("café".encode(), pa.binary(), pa.large_binary(), pa.binary(5)),
    "ff00": ["\\xff00", *typed(b"\xff\0", pa.binary())],
    "2030-01-07": [
        *("2030-01-07 00:00:00", "2030-01-07T00:00:00.000Z", "2030-01-07 08:00:00+08"),
        *typed(date(2030, 1, 7), pa.date32(), pa.date64()),
        *timestamps(datetime(2030, 1, 7), ("s", "ns")),
    ],
    "2030-01-07 06:30:00.25": [
        *("2030-01-07T06:30:00.250", "2030-01-07 06:30:00.250000 UTC"),
        *("2030-01-06T23:00:00.25-07:30", *timestamps(MOMENT)),
    ],
    "06:30:00": typed(time(6, 30), pa.time32("s"), pa.time32("ms"), pa.time64("ns")),
}
#: A list of these as numbers is a vector.
FRACTIONS = ("7.5", "0.0000001")


@pytest.mark.parametrize("usual", SPELLINGS)
def test_every_spelling_of_a_value_gives_the_hash_of_its_usual_text(usual):
    for spelt in (usual, *SPELLINGS[usual]):
        column = pa.array([spelt]) if isinstance(spelt, str) else spelt
        column = pa.concat_arrays([pa.nulls(1, column.type), column])
        assert to_hashed_ids(column).tolist() == [-1, simple_hash(usual)], spelt
        if usual not in FRACTIONS or isinstance(spelt, str):
            lists = to_id_lists(pa.ListArray.from_arrays([0, 2], column), "|")
            assert lists.to_pylist() == [[simple_hash(usual)]]


def test_text_that_only_looks_like_a_number_or_a_time_stays_as_it_is():
    texts = ["12e45678", "1e5", "3E7", "00123456", "07508", "07.50", "+7", "1.2.0", "0e+1x", "70"]
    texts += ["2030-13-01 00:00:00", "10.0.0.10", "ABCDEF12", "b'", "\\x1", "1.5e1234", "9" * 40]
    assert to_hashed_ids(pa.array(texts)).tolist() == [*map(simple_hash, texts)]


@pytest.mark.parametrize(
    ("spell", "low"),
    [
        *((spell, 10**18) for spell in (repr, "{:.1f}".format, "{:.18e}".format, float)),
        (lambda value: repr(value).replace("e+", "E"), 10**16),  # Java
        ("{:.5E}".format, 10**11),  # A spreadsheet
        ("{:.2E}".format, 10**7),
        ("{:g}".format, 10**7),
        ("{:.8e}".format, 10**11),  # NumPy
        (np.float32, 10**8),
    ],
)
def test_ids_that_have_lost_digits_are_refused(spell, low):
    ids = np.random.default_rng(0).integers(low, 9 * low, 30).astype(float).tolist()
    with pytest.raises(BadValues, match="has lost digits"):
        to_hashed_ids(pa.array([*map(spell, ids)]))


@pytest.mark.parametrize("digits", [8, 11, 15])
def test_exponents_that_lost_nothing_are_read_alone_and_together(digits):
    ids = np.random.default_rng(digits).integers(10 ** (digits - 1), 10**digits, 2000).tolist()
    shortest = [np.format_float_scientific(float(each)) for each in ids]
    java = [text.replace("e+0", "E").replace("e+", "E") for text in shortest]
    expected = [simple_hash(str(each)) for each in ids]
    for texts in ([f"{each:.{digits - 1}e}" for each in ids], java):
        assert to_hashed_ids(pa.array(texts)).tolist() == expected
    assert [to_hashed_ids(pa.array([text]))[0] for text in java[:40]] == expected[:40]


def outcome(convert, values):
    """The first value's result, or None if that one is refused."""
    try:
        return np.asarray(convert(pa.array(values))[:1].tolist()).tobytes()
    except BadValues as bad:
        kept = [value for row, value in enumerate(values) if row not in {*bad.reasons}]
        return None if 0 in [*bad.reasons] else outcome(convert, kept)


PRINTERS = (repr, "{:.5E}".format, "{:g}".format, "{:.7e}".format, "{:.1f}".format, "{:.9f}".format)
PRINTED = st.one_of(
    st.builds(lambda spell, n: spell(float(n)), st.sampled_from(PRINTERS), st.integers(0, 10**9)),
    st.builds(
        lambda spell, n: spell(Decimal(n)), st.sampled_from(PRINTERS[1:]), st.integers(0, BIG)
    ),
    st.sampled_from(["8.32429E+07", "1.2345678E+07", f"{float(BIG):.1f}", f"{BIG}.0", "", "t"]),
    st.text("0123456789eEx.-+_ ", max_size=6),
)


@pytest.mark.parametrize("convert", [to_hashed_ids, to_numbers, lambda c: to_id_lists(c, "|")])
@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(PRINTED, min_size=2, max_size=12))
def test_a_value_has_the_same_outcome_alone_and_beside_others(convert, values):
    assert outcome(convert, values) == outcome(convert, values[:1])


@pytest.mark.parametrize("text", ["8.32429E+07", "1E+11", "1.00E+09", "8.324291e+07"])
def test_a_rounded_id_is_refused_beside_whole_ones(text):
    with pytest.raises(BadValues, match="has lost digits") as raised:
        to_hashed_ids(pa.array(["1.2345678E+07", text, "1e+05", f"{float(BIG):.9f}"]))
    assert [*raised.value.reasons] == [1]


PRINTED_VECTORS = (
    *("0,94|-1,39|0,37", "0.9|-1.3|0.3|", "0.9\x02-1.3\x02\\N\x021", "(8,[0,1],[0.9,-1.3])"),
    *("[5.708500000000000e+01,\n1.25e+01,1e+01]", str(np.arange(32) / 7), "tensor([1., .5, 2.])"),
)
VECTOR = np.array([0.25, -1.5, 3.0, 1e-5], np.float32)


@pytest.mark.parametrize(
    "column",
    [
        *typed(VECTOR.tolist(), pa.list_(pa.float32()), pa.list_(pa.float64(), 4)),
        pa.LargeListArray.from_arrays([0, 4], pa.array(VECTOR.astype(np.float16))),
        pa.array([[Decimal("0.5")]]),
        *(pa.array([text]) for text in PRINTED_VECTORS),
        *(pa.array([spell(VECTOR)]) for spell in (str, repr, lambda v: str([*v]))),
        *(pa.array([mark.join(map(str, VECTOR))]) for mark in "|, \x02"),
        *map(pa.array, (["{0.5,1}"], ["WrappedArray(0.5, NaN)"], ["[1e-05, 2e-07]"], ["(.5, 2.)"])),
    ],
)
def test_lists_of_floats_are_never_ids(column):
    assert holds_floats(column)
    with pytest.raises(BadValues, match="a list of floats is a vector"):
        to_id_lists(column, "|")


def test_a_printed_vector_is_no_single_id_but_a_bin_is():
    with pytest.raises(BadValues, match="a list of floats is a vector") as raised:
        to_hashed_ids(pa.array(["[0.5, 1.5]", str(VECTOR), "[1, 2, 3]", "{0.1,0.2,0.3}"]))
    assert [*raised.value.reasons] == [1, 3]
    for text in PRINTED_VECTORS:
        assert plain_hashed_ids([text]) is None
        assert outcome(to_hashed_ids, [text]) is None, text


@pytest.mark.parametrize(
    "value",
    [
        [7.0, 8.0],
        ["7.5", "8"],
        '["7.5", "8"]',
        "7.5",
        "7.0|8.0",
        "v1.2|1.3",
        "1,2|3,4",
        "10.0.0.1|10.0.0.2",
        "1.5E3|7",
    ],
)
def test_whole_floats_and_text_stay_ids(value):
    assert not holds_floats(pa.array([value]))


def test_a_null_with_an_escaped_backslash_is_missing():
    column = pa.array([r"\\N"])
    assert to_hashed_ids(column).tolist() == [-1]
    assert np.isnan(to_numbers(column)).all()
    assert to_verbatim_ids(column)[0] >= 0


def test_the_verbatim_rule_takes_text_as_it_is_written():
    texts = ["8.3242912E7", "7.9138e+18", "0E-9", "7.50", f"{UUID}".upper(), "2030-01-07T00:00:00"]
    rule = ID_RULES["fnv1a-63"]
    to_ids = rule.to_ids
    assert to_ids(pa.array(texts)).tolist() == [*map(simple_hash, texts)]
    assert to_ids(decimals(0)[0]).tolist() == [simple_hash("0E-9")]
    lists = to_id_lists(pa.array(["{a,b}", "[np.int64(7)]"]), "|", rule)
    assert lists.to_pylist() == [[simple_hash("{a,b}")], [simple_hash("np.int64(7)")]]


@pytest.mark.parametrize(
    ("printed", "items"),
    [
        (str([*np.array(["a, b", "it's", "c)"])]), ["a, b", "it's", "c)"]),
        (str([*np.array([7, BIG])]), ["7", f"{BIG}"]),
        (
            str([*np.array([7.0, np.nan, 2.5]), np.True_, np.bytes_(b"x")]),
            ["7", "2.5", "true", "x"],
        ),
        (str([np.datetime64("2030-01-07T00:00"), Decimal("7.0"), UUID]), ["2030-01-07", 7, UUID]),
        (str(np.arange(100.0, 140)), range(100, 140)),
        (str(np.array([1e5, 2.0])), [100000, 2]),
        (str(np.array(["a b", "c"])), ["a b", "c"]),
        (repr(np.array(["a", "c"])), "ac"),
        (repr(np.arange(40)), range(40)),
        (str(("a", "b")), "ab"),
        (str({"a"}), "a"),
        ('{a,"b, c",NULL,"d\\"\\\\",it\'s}', ["a", "b, c", 'd"\\', "it's"]),
        (str(np.array([Decimal("7.0"), None, UUID])), [7, UUID]),
        ('[\n  "a",\n  undefined,\n  "b"\n]', "ab"),
        ("[<NA>, 7]", "7"),
        ("WrappedArray(a, b)", "ab"),
        ("ArraySeq(7, null, 8)", "78"),
        *((empty, []) for empty in ("set()", "()", "WrappedArray()")),
        ("[0:1]={7,8}", "78"),
        ("{}", []),
        ("[New York]", ["New York"]),
        ("[New York, it's, null]", ["New York", "it's"]),
        ("[1e5, true]", [100000, "true"]),
        ("[a|b]", "ab"),
        ("a\x02b c", ["a", "b c"]),
        ("[new]|[hot]", ["[new]", "[hot]"]),
        ("{x}|(not set)", ["{x}", "(not set)"]),
        ("(not set)", ["(not set)"]),
    ],
)
def test_lists_as_they_are_printed(printed, items):
    found = to_id_lists(pa.array(["z", printed]), "|").to_pylist()
    assert found == [[simple_hash("z")], [simple_hash(str(item)) for item in items]]


@pytest.mark.parametrize(
    "printed",
    [
        *(str(np.arange(2000)), "['a', 'b", "[1, 2, 3", "{1,2", "[[1, 2], [3]]", "{{1,2},{3,4}}"),
        *('{"a": 1}', '[{"a": 1}]', "[datetime.date(2030, 1, 7)]", "[7.9138e+18]", "a|7.9e+18"),
        *('["a", "b", … "z"]', "[1, 2, … 9]", "[a, b, ... 3 more fields]"),
    ],
)
def test_what_is_no_whole_list_of_ids_is_refused(printed):
    with pytest.raises(BadValues) as raised:
        to_id_lists(pa.array(["a|b", printed, "c"]), "|")
    assert [*raised.value.reasons] == [1]


@pytest.mark.parametrize("kind", [None, pa.map_(pa.string(), pa.int8())])
def test_structs_and_maps_are_refused_by_their_type(kind):
    column = pa.array([{"a": 1}], kind)
    with pytest.raises(ValueError, match="where lists of single values are expected"):
        to_id_lists(column, "|")
    with pytest.raises(ValueError, match="is not a number"):
        to_numbers(column)


@pytest.mark.parametrize(
    ("cells", "separator", "mark"),
    [
        (["t1,t2"], None, ","),
        (["a", "a;b"], "|", ";"),
        (["a|b"], ",", "|"),
        (["a, b"], None, ","),
        (["12 57 9"], "|", " "),
        ([f"red {'x' * size}" for size in range(1, 30)], None, " "),
        (["red", "eco", "red eco", "eco red"] * 5, None, " "),
        (["red", "wine", "red wine"] * 9, None, None),
        (["[red eco]", "[eco red]"] * 10, None, " "),
        (["[u12 u13]"], "|", " "),
        (["[7 8]"], None, None),
        (["[New York]", "[Paris, Lyon]"], None, None),
        (["New York", "New Jersey", "York"], "|", None),
        (["New York", "New Jersey"], None, None),
        (["New York"], None, None),
        (["Paris, Texas"], "|", None),
        (["1,5 kg", "a|b"], None, None),
        (['["a,b"]', "{a,b}", None], None, None),
    ],
)
def test_another_separator_is_noticed(cells, separator, mark):
    assert other_separator(pa.array(cells), separator) == mark


@pytest.mark.parametrize(
    ("values", "positive"),
    [
        *((["1", "-1"], None), (["+1", "−1.0"], None), ([1, -1], None), (["t", "f"], None)),
        *((["Yes", "NO"], None), ([True, False], None), (["1.000000000", "0E-9"], None)),
        (pa.array([Decimal(1), Decimal(0)], pa.decimal128(38, 9)), None),
        *(([4, 3], ">= 4"), (["4.5", "4"], "> 4"), ([-2.5, 0.0], "< 0"), ([2, -1], ">= 1")),
        *((["Buy", "none"], ["click", "buy"]), (["2.0", "1"], ["2"]), ([False, True], ["0"])),
    ],
)
def test_labels(values, positive):
    column = pa.concat_arrays([column := pa.array(values), pa.nulls(1, column.type)])
    assert to_labels(column, False, positive).tolist() == [1, 0, -1]
    with pytest.raises(BadValues, match="the label must be"):
        to_labels(column, True, positive)


@pytest.mark.parametrize("positive", [None, ">= 1", ["1", "2"]])
def test_a_missing_number_is_no_label(positive):
    labels = to_labels(pa.array(["1", "0", "NA", "None"]), False, positive)
    assert labels.tolist() == [1, 0, -1, -1]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([0, 1, 2], r"not '2' \(its values are '0', '1', '2'; data.positive"),
        (["click", "view"], "its values are 'click', 'view'; data.positive"),
        ([1, 0, -1], "0 in some rows and -1 in others"),
    ],
)
def test_labels_that_need_a_choice_name_the_setting(values, message):
    with pytest.raises(BadValues, match=message):
        to_labels(pa.array(values), True)

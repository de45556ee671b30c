import csv
import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from clickmill.core.errors import UserError
from clickmill.data.shards.blocks import to_rows
from clickmill.operations.recipes import load_recipe
from clickmill.schema.columns import Schema
from clickmill.scorer import id_rules
from clickmill.scorer.kinds import multi_hot
from tests.data.logs import preprocess, read, simple_hash, simple_number, table_of

pytestmark = pytest.mark.usefixtures("small_pieces")
COLUMNS = {"label": "点击", "numbers": ["цена"], "categories": ["who"], "lists": {"tags": 2}}
SETTINGS = ["data.label=点击", 'data.numbers=["цена"]', 'data.categories=["who"]']

words = st.text("ab7.0é猫 ,;\t\"'\n", max_size=9) | st.sampled_from(["7.0", "NULL", "True", "NA"])
rows = st.tuples(
    st.sampled_from("01"),
    st.just("") | st.floats(-1e9, 1e9).map(repr),
    words,
    st.lists(words, max_size=4),
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    st.lists(rows, min_size=1, max_size=12),
    st.sampled_from("\t,;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["|".join, json.dumps, repr]),
    st.sampled_from([40, 4000]),
)
def test_reads_back_what_the_csv_module_wrote(
    tmp_path_factory, drawn, mark, quoting, as_text, size
):
    writer = csv.writer(out := io.StringIO(), delimiter=mark, quoting=quoting)
    writer.writerow(["tags", "unused", " WHO", "Цена", "点击"])
    writer.writerows([as_text(tags), who, who, price, label] for label, price, who, tags in drawn)
    path = tmp_path_factory.getbasetemp() / "written"
    path.write_bytes(out.getvalue().encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clickmill.data.readers.text.PIECE_BYTES", size)
        found = read(path, list_separator="|", **COLUMNS)
    assert found == [
        [
            int(label),
            simple_number(price),
            simple_hash(who),
            [*filter(None, map(simple_hash, tags))],
        ]
        for label, price, who, tags in drawn
    ]


def test_an_id_is_the_same_whatever_its_type():
    # FNV-1a's published value for "foobar".
    assert id_rules.to_hashed_ids(pa.array(["foobar"]))[0] == 0x85944171F73967E8 % 2**63
    types = (pa.int8(), pa.uint64(), pa.float32(), pa.float64(), pa.decimal128(5, 2))
    sevens = [pa.array([7, None], kind) for kind in types]
    sevens += [pa.array([" 7.00", "nan"]).dictionary_encode(), pa.array([b"7", b""])]
    for column in sevens:
        assert id_rules.to_hashed_ids(column).tolist() == [simple_hash("7"), -1]
    assert len({*id_rules.to_hashed_ids(pa.array(["7", "07", "7.5", "70", "NA", ""]))}) == 6
    assert len({*id_rules.to_hashed_ids(pa.array(["é 1", "e\u0301\u00a01"]))}) == 1
    with pytest.raises(ValueError, match="has lost digits"):
        id_rules.to_hashed_ids(pa.array([2.0**60]))


@pytest.mark.parametrize("written", ["a|7", '["a", null, 7.0]', "['a' '7']", "[a, 7]", "|a| 7|"])
def test_a_list_can_be_written_in_several_ways(written):
    lists = multi_hot.to_id_lists(pa.array([written, "", "[]"]), "|")
    assert lists.to_pylist() == [[simple_hash("a"), simple_hash("7")], [], []]


def test_lists_fill_their_slots_and_more_slots_need_no_new_parsing(tmp_path):
    tags = [["a", "b", "c"], None, [None, "c"], []] * 5
    table = {"点击": [True, False] * 10, "цена": [1.5] * 20, "who": range(20), "tags": tags}
    pq.write_table(pa.table(table), path := tmp_path / "day")
    a, b, c = map(simple_hash, "abc")
    for slots, full, parsed in ((2, [a, b], True), (4, [a, b, c, -1], False)):
        output = preprocess(tmp_path / "store", path, *SETTINGS, f"data.lists.tags={slots}")
        schema = Schema.from_json(output.manifest["schema"])
        assert output.manifest["files"][0]["parsed"] == parsed
        assert to_rows(
            table_of(output).combine_chunks().to_batches()[0], schema, np.array([18, 8, 1])
        ).ids.tolist() == [
            [simple_hash("18"), c] + [-1] * (slots - 1),
            [simple_hash("8"), *full],
            [simple_hash("1")] + [-1] * slots,
        ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("点击,цена,whom,tags\n1,2,a,b\n", "has no column 'who'.*Did you mean 'whom'"),
        ("1,2,a,b\n", "no header that names .* data.column_names"),
        ("点击,цена,who,tags\n1,2,a,b;c\n", "column tags: the lists hold ';'.*data.list_separator"),
        ('点击,цена,who,tags\n1,2,a,"b\n0,2,a,b\n', "line 2: a quote is not closed"),
        ('点击,цена,who,tags\n1,2,a,"[\\"b\\"]"\n', "line 2: .* Spark the option escape"),
        ('点击,цена,who,tags\n1,2,"a\nb",c\n\n0,x,a,b\n', "line 5, column цена: 'x' is not a"),
        ("点击,цена,who,tags\n1,2,\udce9,b\n", "line 2, column who: .*data.encoding"),
    ],
)
def test_mistakes_are_named(tmp_path, content, message):
    (tmp_path / "day").write_text(content, errors="surrogateescape")
    with pytest.raises(UserError, match=message):
        preprocess(tmp_path / "store", tmp_path / "day", *SETTINGS, "data.lists.tags=2")


def test_another_encoding_and_quotes_as_text(tmp_path):
    (path := tmp_path / "day").write_text('label\tq\n1\t"café" crème\n', "cp1252")
    found = read(path, categories=["q"], encoding="cp1252", quoted=False)
    assert found == [[1, simple_hash('"café" crème')]]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (['data.numbers=["a"]', "data.lists.a=2"], "'a' is named twice"),
        (["data.val_paths=a", "data.val_days=1"], "either val_paths or val_days"),
        (["data.test_paths=a", "data.test_fraction=0.1"], "either test_paths or test_fraction"),
        (["data.last_days=2", "data.val_days=1", "data.test_days=1"], "none of last_days"),
        (["data.separator=ab"], "cannot separate fields"),
        (["data.encoding=zip"], "unknown encoding"),
    ],
)
def test_contradictory_settings_are_refused(given, message):
    with pytest.raises(UserError, match=message):
        load_recipe(None, (), given)

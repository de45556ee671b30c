"""Files as warehouses write them: escaped text, Hive's separators, ORC and Avro."""

import gzip
import json
import random
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq
import pytest

from clickmill.config.recipe import parse_recipe
from clickmill.core.errors import UserError
from clickmill.data.readers import columnar
from clickmill.data.readers.reader import open_any, open_log
from tests.data.logs import preprocess, read, simple_hash

pytestmark = pytest.mark.usefixtures("small_pieces")
_LETTERS = {"\\": "\\\\", "\t": "\\t", "\n": "\\n", "\r": "\\r"}
_ITSELF = {"\\": "\\\\", "\n": "\\\n"}
#: Each writer's separator, quote, null, and the characters that it escapes.
WRITERS = {
    "ClickHouse": ("\t", "", "\\N", _LETTERS | {"'": "\\'"}),
    "PostgreSQL": ("\t", "", "\\N", _LETTERS),
    "PostgreSQL with bars": ("|", "", "\\N", _LETTERS | {"|": "\\|"}),
    "MySQL": ("\t", "", "\\N", _ITSELF | {"\t": "\\\t"}),
    "MySQL with quotes": (",", '"', "\\N", _ITSELF | {'"': '\\"'}),
    "Snowflake": (",", "", "\\\\N", _ITSELF | {",": "\\,", '"': '\\"'}),
    "Hive": ("\x01", "", "\\N", {"\\": "\\\\", "\n": "\\n", "\r": "\\r", "\x01": "\\\x01"}),
}


def opened(path, **settings):
    return open_any(str(path), path.name, parse_recipe({"data": settings}).data)


def sample(path, **settings):
    with opened(path, **settings) as log:
        return pa.concat_tables(log.parser.fields(piece).table for piece, _ in log.pieces)


@pytest.mark.parametrize("writer", WRITERS)
def test_escaped_text_is_refused_by_name_and_then_read(tmp_path, writer):
    separator, quote, null, escapes = WRITERS[writer]
    draw, marks = random.Random(0), ["O'F", "\\", "\t", "\n", "\r", ",", '"', "|", "t", " ", "é"]
    words = ["a\\b", *("".join(draw.choices(marks, k=3)) + "x" for _ in range(300)), "x\\", None]
    rows = [[word, str(n % 2), word] for n, word in enumerate(words)]

    def cell(value):
        return null if value is None else quote + value.translate(str.maketrans(escapes)) + quote

    lines = (separator.join(map(cell, row)) + "\n" for row in [["a", "label", "b"], *rows])
    (path := tmp_path / "day").write_bytes("".join(lines).encode())
    with pytest.raises(UserError, match=r"day, column a: a\\\\b seems to hold backslash escapes"):
        read(path, categories=["a", "b"])
    ids = [[int(label), *[simple_hash(word or "")] * 2] for word, label, _ in rows]
    settings = {"escapes": True, "quoted": separator != "|"}
    assert read(path, categories=["a", "b"], **settings) == ids
    found = sample(path, **settings)["b"].to_pylist()[:-1]
    assert [word.lstrip(" ") for word in found] == [word.lstrip(" ") for word in words[:-1]]


@pytest.mark.parametrize("late", [r"O\'Fallon", r"a\tb", r"\\x6162", r"C:\temp"])
def test_one_late_escape_stops_the_run_whatever_bad_rows_are_allowed(tmp_path, late):
    (path := tmp_path / "day").write_text("label\twho\n" + "1\tann\n" * 1200 + f"0\t{late}\n")
    with pytest.raises(UserError, match=r"data.escapes = true .* data.escapes = false"):
        preprocess(tmp_path / "store", path, 'data.categories=["who"]', "data.max_bad_rows=9")
    assert read(path, categories=["who"], escapes=False)[-1] == [0, simple_hash(late)]


@pytest.mark.parametrize("rows", ["1,Paris\\, TX\n", "1,Paris\\\nTX\n"])
def test_a_row_that_an_escape_splits_names_the_setting(tmp_path, rows):
    (path := tmp_path / "day").write_text(f"label,who\n0,Lyon\n{rows}")
    with pytest.raises(UserError, match=r"expected 2 columns, .*data.escapes = true"):
        preprocess(tmp_path / "store", path, 'data.categories=["who"]')


@pytest.mark.parametrize(
    ("separator", "written", "value"),
    [
        ("\t", r"C:\Users\tom", r"C:\Users\tom"),
        ("\t", r"\\server\share", r"\\server\share"),
        (",", r"C:\temp\new", r"C:\temp\new"),
        ("\t", r"\x6162", "ab"),
        ("\t", r"\N", ""),
        (",", r"\\N", ""),
    ],
)
def test_ordinary_backslashes_need_no_setting(tmp_path, separator, written, value):
    (path := tmp_path / "day").write_text(
        f"label,who,unused\n1,{written},a\\\\b\n".replace(",", separator)
    )
    assert read(path, categories=["who"]) == [[1, simple_hash(value)]]


def test_a_list_is_unescaped_once(tmp_path):
    items, path = ["kid's", "a\\b", 'c"d'], tmp_path / "day"
    ids = [[1, [*map(simple_hash, items)]]]
    path.write_text("label\ttags\n1\t" + r"""['kid\'s','a\\b','c"d']""" + "\n")
    assert read(path, lists={"tags": 3}) == read(path, lists={"tags": 3}, escapes=True) == ids
    for printed in (json.dumps(items), r"""{kid's,"a\\b","c\"d"}"""):
        path.write_text(f"label\ttags\n1\t{printed}\n")
        assert read(path, lists={"tags": 3}) == ids
        path.write_text(path.read_text().replace("\\", "\\\\"))
        with pytest.raises(UserError, match="backslash escapes"):
            read(path, lists={"tags": 3})
        assert read(path, lists={"tags": 3}, escapes=True) == ids


def test_hive_s_separators_are_read(tmp_path):
    rows = "".join(f"{n % 2}\x01a, b, c, d, {n}\x01x\x02y{n}\n" for n in range(50))
    ids = [
        [n % 2, simple_hash(f"a, b, c, d, {n}"), [simple_hash("x"), simple_hash(f"y{n}")]]
        for n in range(50)
    ]
    path, columns = tmp_path / "000000_0", {"categories": ["who"], "lists": {"tags": 2}}
    path.write_text("label\x01who\x01tags\n" + rows)
    assert read(path, **columns) == read(path, separator="\\001", **columns) == ids
    path.write_text(rows)
    assert read(path, column_names=["label", "who", "tags"], **columns) == ids
    assert sample(path).column_names == ["column_1", "column_2", "column_3"]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("codec", [b"\x08null", b"\x0edeflate"])
def test_avro_is_refused_by_name(tmp_path, pack, codec):
    head = b"Obj\x01\x04\x14avro.codec" + codec + b'\x16avro.schema\x0c"long"\x00' + bytes(16)
    (path := tmp_path / "day").write_bytes(pack(head))
    for attempt in (sample, read, lambda path: read(path, training=False)):
        with pytest.raises(UserError, match=r"day is Avro, which is not read.*Parquet"):
            attempt(path)


@pytest.mark.parametrize("start", ["ORCID,", "Obj\x01"])
def test_a_header_may_begin_like_a_binary_format(tmp_path, start):
    (path := tmp_path / "day").write_text(f"{start}label\n7{start[-1]}1\n")
    assert read(path, numbers=[start[:-1]]) == [[1, 7]]


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "snappy"])
@pytest.mark.parametrize(("zone", "hour"), [(None, 21), (UTC, 30)])
def test_orc_gives_the_rows_of_parquet(tmp_path, compression, zone, hour):
    table = pa.table(
        {
            "label": [True, False] * 20,
            "a.b": [1.5, None] * 20,
            "who": [*range(2**60, 2**60 + 40)],
            "tags": [["a", None], None] * 20,
            "at": [datetime(2030, 1, 2, 6, tzinfo=zone)] * 40,
        }
    )
    pq.write_table(table, tmp_path / "parquet")
    pyarrow.orc.write_table(
        table, tmp_path / "orc", compression=compression, stripe_size=1, batch_size=9
    )
    columns = {"numbers": ["a.b"], "categories": ["who"], "lists": {"tags": 2}}
    columns |= {"time": "at", "timezone": "Asia/Tokyo"}
    rows = read(tmp_path / "orc", **columns)
    assert rows == read(tmp_path / "parquet", **columns)
    assert (datetime(2030, 1, 1, tzinfo=UTC).timestamp() + hour * 3600) * 10**6 in rows[0]
    assert sample(tmp_path / "orc").to_pylist() == table.to_pylist()


def test_one_stripe_of_orc_is_not_decoded_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "PIECE_ROWS", 2**16)
    monkeypatch.setattr(columnar, "PIECE_BYTES", 2**20)
    who = pa.array(["x" * 500] * 100_000)
    table = pa.table({"label": [1] * len(who), "who": who})
    pyarrow.orc.write_table(table, path := tmp_path / "day", dictionary_key_size_threshold=1)
    config, before = (
        parse_recipe({"data": {"categories": ["who"]}}).data,
        pa.total_allocated_bytes(),
    )
    with open_log(str(path), "day", config, config.columns, training=True) as log:
        seen = [(len(piece), pa.total_allocated_bytes() - before) for piece, _ in log.pieces]
    assert sum(rows for rows, _ in seen) == len(who)
    assert max(held for _, held in seen) < who.nbytes / 2


def test_damage_inside_orc_is_explained(tmp_path):
    table = pa.table({"label": [1] * 999, "who": [f"user {n}" for n in range(999)]})
    pyarrow.orc.write_table(table, path := tmp_path / "day", compression="zstd")
    whole = path.read_bytes()
    path.write_bytes(whole[:100] + b"\xff" * 200 + whole[300:])
    for attempt in (sample, lambda path: read(path, categories=["who"])):
        with pytest.raises(UserError, match="day is a cut-off or damaged ORC file"):
            attempt(path)


def test_json_lines_keep_to_one_spelling_of_a_key(tmp_path):
    (path := tmp_path / "day").write_text('{"label": 1, "price": 2, "Price": "two"}\n')
    assert read(path, numbers=["price"]) == [[1, 2]]
    path.write_text('{"label": 1, "price": 2}\n{"label": 1, "Price": 3}\n')
    with pytest.raises(UserError, match="the key 'price' and others 'Price'"):
        read(path, numbers=["price"])


def test_a_vector_in_json_lines_is_never_ids(tmp_path):
    (path := tmp_path / "day").write_text('{"label": 1, "v": [0.3, -0.8, 1.0]}\n')
    with pytest.raises(UserError, match="line 1, column v: a list of floats"):
        preprocess(tmp_path / "store", path, "data.lists.v=3")


@pytest.mark.parametrize("cell", [r"[AD] kid\'s", r"(it\'s) ok", r"[new]|kid\'s", r"5\" disk"])
def test_an_escape_is_seen_after_a_bracket_and_before_a_quote(tmp_path, cell):
    (path := tmp_path / "day").write_text(f"label\twho\n1\t{cell}\n")
    with pytest.raises(UserError, match=r"data.escapes = true|must be doubled"):
        read(path, categories=["who"])
    expected = [[1, simple_hash(cell.replace("\\", ""))]]
    assert read(path, categories=["who"], escapes=True) == expected


@pytest.mark.parametrize("cell", [r'"5\" disk"', '""'])
def test_spark_s_quotes_between_tabs_never_become_part_of_an_id(tmp_path, cell):
    (path := tmp_path / "day").write_text(f"label\twho\n1\t{cell}\n")
    with pytest.raises(UserError, match="give Spark the option"):
        read(path, categories=["who"], escapes=True)


def test_an_orc_time_that_arrow_cannot_hold_is_named(tmp_path):
    table = pa.table({"label": [1], "until": [datetime(9999, 12, 31)]})
    pyarrow.orc.write_table(table, path := tmp_path / "day")
    with pytest.raises(UserError, match="column until: ORC's timestamps"):
        read(path, categories=["until"])

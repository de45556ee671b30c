"""Small files that are large once decoded, and files with no end of bad lines."""

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill.config.recipe import parse_recipe
from clickmill.data.readers import columnar
from clickmill.data.readers.reader import open_log
from clickmill.scorer import values
from clickmill.scorer.kinds import multi_hot
from tests.data.logs import read, simple_hash

ROWS, BUDGET = 4000, 2**20
LONG = ["x" * 5000, "y" * 5000]


def lists(lengths, items):
    edges = np.append(0, np.cumsum(lengths))
    return pa.ListArray.from_arrays(edges, pa.array(items).take(np.arange(edges[-1]) % len(items)))


def opened(path, **data):
    config = parse_recipe({"data": data}).data
    return open_log(str(path), "day", config, config.columns, training=True)


@pytest.mark.parametrize(
    ("column", "options"),
    [
        (lambda: lists([500] * ROWS, [7, 8]), {}),
        (lambda: lists([0] * 3000 + [400] * 1000, [7, 8]), {}),
        (lambda: lists([0] * 1000 + [1] * 3000, LONG), {}),
        (lambda: pa.array(LONG * (ROWS // 2)), {}),
        (lambda: pa.array(LONG * (ROWS // 2)), {"use_dictionary": False}),
        (lambda: pa.array(LONG * (ROWS // 2)).dictionary_encode(), {}),
        (lambda: pa.array(LONG * (ROWS // 2)).dictionary_encode(), None),
    ],
    ids=["lists", "uneven lists", "lists of text", "text", "plain text", "categorical", "Arrow"],
)
def test_pieces_are_bounded_by_bytes(tmp_path, monkeypatch, column, options):
    monkeypatch.setattr(columnar, "PIECE_BYTES", BUDGET)
    table = pa.table({"label": np.arange(ROWS) % 2, "tags": column()})
    if options is None:
        with pa.ipc.new_file(tmp_path / "day", table.schema) as writer:
            writer.write(table)
    else:
        pq.write_table(table, tmp_path / "day", compression="zstd", **options)
    with opened(tmp_path / "day", lists={"tags": 4}) as log:
        pieces = [piece["tags"] for piece, _ in log.pieces]
    assert pa.chunked_array(pieces).cast(table["tags"].type).equals(table["tags"])
    plain = [each.dictionary_decode() if hasattr(each, "dictionary") else each for each in pieces]
    assert max(each.nbytes for each in plain) < 2 * BUDGET


def test_polars_categories_are_read(tmp_path):
    frame = pl.DataFrame({"label": [1], "who": ["a"], "tags": [["b"]]})
    frame.cast({"who": pl.Categorical, "tags": pl.List(pl.Categorical)}).write_ipc(tmp_path / "day")
    found = read(tmp_path / "day", categories=["who"], lists={"tags": 1})
    assert found == [[1, simple_hash("a"), [simple_hash("b")]]]


def test_ordinary_pieces_have_the_same_rows_whatever_the_row_groups(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "PIECE_ROWS", 64)
    table = pa.table({"label": [1] * 200, "who": [*map(str, range(200))]})
    for size in (7, 100, 200):
        pq.write_table(table, tmp_path / "day", row_group_size=size)
        with opened(tmp_path / "day", categories=["who"]) as log:
            assert [piece.num_rows for piece, _ in log.pieces] == [64, 64, 64, 8]


def test_long_lists_are_hashed_in_turns_and_cut_at_the_most_slots(monkeypatch):
    monkeypatch.setattr(multi_hot, "_ITEMS_AT_ONCE", 1000)
    cells = [[None, *range(size)] for size in (3, 1500, 0, 1024, 2)]
    hashes = [simple_hash(str(item)) for item in range(1024)]
    found = multi_hot.to_id_lists(pa.array(cells), "|")
    assert found.to_pylist() == [hashes[: len(cell) - 1] for cell in cells]
    with pytest.raises(values.BadValues) as raised:
        multi_hot.to_id_lists(pa.array([*cells, [1, 1e18]], pa.list_(pa.float64())), "|")
    assert [*raised.value.reasons] == [5]


@pytest.mark.parametrize(
    ("start", "bad"),
    [
        ("label,n\n1,2\n1,x\n", "x\n"),
        ("label,n\n1,2\n1,x\n", "7,2\n"),
        ('{"label":1,"n":2}\n\n{"label":1,"n":"x"}\n', "x\n"),
    ],
)
def test_a_piece_is_given_up_soon_after_its_first_bad_line(tmp_path, start, bad):
    (tmp_path / "day").write_text(start + bad * 100_000)
    with opened(tmp_path / "day", numbers=["n"], max_bad_rows=5) as log:
        rejects = log.parser.parse(next(log.pieces)[0]).rejects
    lines = [reject.line + log.parser.layout.top + 1 for reject in rejects]
    assert (lines[:6], rejects[0].column) == ([3, 4, 5, 6, 7, 8], "n")
    assert len(lines) < 2000

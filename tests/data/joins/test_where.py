"""``data.where`` on the log's own columns."""

import operator
import random
from fractions import Fraction

import pyarrow as pa
import pytest

from clickmill.core.errors import UserError
from clickmill.data.readers.reader import open_log
from clickmill.labels.conditions import meets
from tests.data.joins.tables import START, preprocess, write

SIGNS = {
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
    "!=": operator.ne,
}


@pytest.mark.parametrize("middle", [0, 3, 2**53, 1_896_134_400_123_456_789])
def test_numbers_are_compared_exactly(middle):
    rng = random.Random(middle)
    values = [None, *(middle + rng.randint(-3, 3) * rng.choice([1, 999]) for _ in range(60))]
    texts = ["" if value is None else f"{value}{rng.choice(['', '.0'])}" for value in values]
    for column in (pa.array(values), pa.array(texts), pa.array(["NA", *texts[1:]])):
        for sign, holds in SIGNS.items():
            for limit in (f"{middle + 1}", f"{middle}.5"):
                expected = [v is not None and holds(v, Fraction(limit)) for v in values]
                assert meets(column, f"{sign} {limit}").tolist() == expected
        assert meets(column, [str(middle + 1)]).tolist() == [v == middle + 1 for v in values]


def test_words_booleans_and_short_floats():
    words = pa.array(["FR", "de", "NA", "", None, "7"])
    assert meets(words, ["fr", "na"]).tolist() == [True, False, True, False, False, False]
    assert meets(words, "!= fr").tolist() == [False, True, True, False, False, True]
    assert meets(pa.array([True, False, None]), ["1"]).tolist() == [True, False, False]
    assert meets(pa.array([0.1, 0.2], pa.float32()), "<= 0.1").tolist() == [True, False]
    assert meets(pa.array(["1,5", "2,5"]), "> 1.5", ",").tolist() == [False, True]


@pytest.mark.parametrize("ending", ["csv", "parquet", "jsonl"])
def test_a_dropped_row_is_counted_and_is_no_bad_row(tmp_path, ending):
    rows = {
        "rating": [5, 3, 1, 4, None, 2],
        "country": ["fr", "fr", "de", "us", "fr", "us"],
        "price": ["1", "x", "3", "x", "x", "6"],
        "age": ["9", "9", "9", "old", "9", "9"],
    }
    log, where = write(tmp_path / f"log.{ending}", rows), {"rating": "!= 3", "age": "> 0"}
    data = {"label": "rating", "positive": ">= 4", "numbers": ["price"]}
    run = preprocess(tmp_path, log, where=where | {"country": ["fr", "de"]}, **data)
    assert run.columns == {"rating": [1, 0], "price": [1, 3], "text(rating)": ["5", "1"]}
    assert "data.where drops 4 of 6 rows." in run.said
    assert (run.manifest.dropped, run.manifest.rejected) == (4, 0)

    with pytest.raises(UserError, match=r"[45], column age: 'old' is not a number"):
        preprocess(tmp_path, log, where=where, **data)
    other = preprocess(tmp_path, log, where=where, max_bad_rows=1, **data)
    assert other.columns["price"] == [1, 3, 6]
    assert other.manifest.files[0].kept not in ("", run.manifest.files[0].kept)

    recipe = other.spec.recipe
    schema = recipe.changed("data", numbers=["rating"], label="y").columns
    with open_log(log, log, recipe.data.model_copy(update={"label": "y"}), schema, False) as opened:
        assert sum(len(opened.parser.parse(piece).batch) for piece, _ in opened.pieces) == 6


def test_labels_that_are_dropped_do_not_decide_how_the_others_are_read(tmp_path):
    log = write(tmp_path / "log.csv", {"click": [0, -1, 1], "n": [1, 2, 3]})
    run = preprocess(tmp_path, log, numbers=["n"], where={"click": "!= 0"})
    assert run.columns["click"] == [0, 1]


def test_a_filter_may_empty_a_file_but_not_the_log(tmp_path):
    logs = [write(tmp_path / f"{n}.csv", {"click": [0, 1], "n": [n, n]}) for n in (1, 2)]
    run = preprocess(tmp_path, logs, numbers=["n"], where={"n": 2})
    assert (run.columns["n"], run.manifest.dropped) == ([2, 2], 2)
    assert "missing day" not in run.said
    with pytest.raises(UserError, match=r"data\.where drops every row of .* none has n > 2"):
        preprocess(tmp_path, logs, numbers=["n"], where={"n": "> 2"})
    with pytest.raises(UserError, match=r"1\.csv, column m: the file has no such column"):
        preprocess(tmp_path, logs, numbers=["n"], where={"m": "> 2"})


def test_a_history_that_no_event_enters_draws_a_note(tmp_path):
    rows = {"click": [1, -1], "user": [7, 7], "item": [1, 2], "ts": [START + 61, START + 3662]}
    histories = {
        name: {"of": "item", "by": "user", "where": {"click": value}}
        for name, value in (("liked", 1), ("skipped", 0))
    }
    log, data = write(tmp_path / "log.csv", rows), {"time": "ts", "categories": ["user", "item"]}
    said = preprocess(tmp_path, log, features={"histories": histories}, **data).said
    assert "skipped is always empty: no event has user and item with click in ['0']." in said
    assert "liked" not in said

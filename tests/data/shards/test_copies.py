"""Which files are refused as copies of each other."""

import pandas as pd
import pytest

from clickmill.core.errors import UserError
from clickmill.data.readers import columnar
from tests.pipeline import run_stages

COLUMNS = (
    *("data.label=click", 'data.other_labels=["like"]', "data.time=at", "data.weight=weight"),
    *("data.group=user", 'data.numbers=["price"]', "data.lists={tags=2}"),
)


def log(rows):
    numbers = pd.Series(range(rows))
    columns = {"click": numbers % 2, "like": 0, "at": 1_900_000_000 + numbers, "weight": 1}
    return pd.DataFrame(columns).assign(user=7, price=numbers, tags=[[1, 2]] * rows, unread=0)


def parsed_rows(folder):
    outputs = run_stages(folder / "store", folder / "logs", *COLUMNS, until="preprocess")
    return outputs["preprocess"].manifest["rows"]


@pytest.mark.parametrize(
    ("rows", "column", "value"),
    [
        (1, "at", 1_900_000_500),
        (1, "unread", 1),
        (50, "at", 1_900_000_500),
        (50, "like", 1),
        (50, "weight", 2),
        (50, "user", 8),
        (50, "tags", [1, 3]),
        (5000, "price", -1),
    ],
)
def test_files_that_differ_in_their_last_row_are_no_copies(tmp_path, rows, column, value):
    (logs := tmp_path / "logs").mkdir()
    (frame := log(rows)).to_parquet(logs / "a.parquet")
    frame.assign(**{column: [*frame[column][:-1], value]}).to_parquet(logs / "b.parquet")
    assert parsed_rows(tmp_path) == 2 * rows


def test_a_converted_copy_is_refused_however_it_is_cut(tmp_path, monkeypatch):
    monkeypatch.setattr(columnar, "PIECE_ROWS", 1500)
    (logs := tmp_path / "logs").mkdir()
    log(5000).to_parquet(logs / "a.parquet")
    log(5000).assign(unread=1).to_json(logs / "b.jsonl", orient="records", lines=True)
    with pytest.raises(UserError, match=r"b\.jsonl has the same content as .*a\.parquet"):
        parsed_rows(tmp_path)

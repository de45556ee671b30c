import csv
import gzip
import shutil
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill.core.errors import ClickmillError, UserError
from clickmill.data.readers.parsing import Parser
from clickmill.data.shards import file_shards as stage
from clickmill.data.sources.synthetic import write_criteo
from tests.data.logs import line, preprocess, rows_of, simple_parser, table_of

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.fixture
def day(tmp_path):
    write_criteo(tmp_path / "day", 30)
    return tmp_path / "day"


def test_bad_rows_go_to_a_file_up_to_the_limit_of_the_whole_run(tmp_path):
    store, a, b = (tmp_path / name for name in ("store", "a", "b"))
    good = [line(f1=str(number)) for number in range(12)]
    a.write_text("".join([*good[:5], line(f0="=1+1"), "\n", *good[5:9], "short\n"]))
    b.write_text("".join([*good[9:], line(f3="x", f4="y")]))
    output = preprocess(store, [a, b], "data.max_bad_rows=3")
    assert rows_of(table_of(output)) == simple_parser("".join(good))
    assert (output.manifest["rows"], output.manifest["rejected"]) == (12, 3)
    listed = [*csv.DictReader(Path(output.path, "rejects.csv").read_text().splitlines())]
    assert [(row["file"], row["line"], row["column"], row["reason"]) for row in listed] == [
        (str(a), "6", "label", "the label must be 0 or 1, not '=1+1'"),
        (str(a), "12", "", "expected 40 columns, found 1"),
        (str(b), "4", "I3", "'x' is not a number"),
    ]
    assert listed[0]["text"].startswith("'=1+1\t0\t")
    for folder in (store, tmp_path / "fresh"):
        with pytest.raises(UserError, match=r"b, line 4, column I3: .* more than 2 bad rows"):
            preprocess(folder, [a, b], "data.max_bad_rows=2")
        with pytest.raises(UserError, match=r"a, line 6, column label: .*data.max_bad_rows"):
            preprocess(folder, [a, b])


def test_a_bad_row_of_parquet_is_named_by_its_number(tmp_path):
    pq.write_table(pa.table({"label": [0] * 19 + [None], "n": range(20)}), tmp_path / "day")
    with pytest.raises(UserError, match="day, row 20, column label"):
        preprocess(tmp_path / "store", tmp_path / "day", 'data.numbers=["n"]')


def test_no_allowance_covers_a_cut_off_file(tmp_path, day):
    day.write_text(day.read_text() + line()[:-4])
    with pytest.raises(UserError, match="ends inside an id"):
        preprocess(tmp_path / "store", day, "data.max_bad_rows=100")


def test_one_short_row_is_not_padded(tmp_path):
    (tmp_path / "day").write_text(line() * 5 + line().replace("\t3\t", "\t") + line())
    with pytest.raises(UserError, match="line 6, column C26: expected 40 columns, found 39"):
        preprocess(tmp_path / "store", tmp_path / "day")


def test_a_compressed_copy_is_the_same_content(tmp_path, day):
    (tmp_path / "day.gz").write_bytes(gzip.compress(day.read_bytes()))
    with pytest.raises(UserError, match=r"day\.gz has the same content as .*day,"):
        preprocess(tmp_path / "store", tmp_path / "day*")


def test_nothing_is_kept_of_a_file_that_changes_while_it_is_read(tmp_path, day, monkeypatch):
    original, parse = day.read_text(), Parser.parse

    def parse_after_a_change(parser, piece):
        with day.open("r+") as file:
            file.write(original.replace("\n0\t", "\n1\t") + line())
        return parse(parser, piece)

    with monkeypatch.context() as patch:
        patch.setattr(Parser, "parse", parse_after_a_change)
        with pytest.raises(UserError, match="day changed after this run began"):
            preprocess(tmp_path / "store", day)
    day.write_text(original)
    assert rows_of(table_of(preprocess(tmp_path / "store", day))) == simple_parser(original)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_interrupted_run_keeps_its_finished_parts(tmp_path, day, monkeypatch, pack):
    text, write, written = day.read_text(), stage.write_shard, []
    day.write_bytes(pack(text.encode()))

    def write_until_the_fifth(location, batch):
        if Path(location).name >= "part-00005":
            raise OSError("the power failed")
        write(location, batch)

    monkeypatch.setattr(stage, "write_shard", write_until_the_fifth)
    with pytest.raises(OSError, match="power"):
        preprocess(tmp_path / "store", day)
    monkeypatch.setattr(stage, "write_shard", lambda *what: written.append(what[0]) or write(*what))
    assert rows_of(table_of(preprocess(tmp_path / "store", day))) == simple_parser(text)
    assert Path(min(written)).name == "part-00005.arrow"


def test_a_disk_too_small_for_the_shards_stops_the_run_first(tmp_path, clicks, monkeypatch):
    monkeypatch.setattr("clickmill.data.readers.text.PIECE_BYTES", 2**20)
    preprocess(tmp_path / "a", clicks)
    real = sum(shard.stat().st_size for shard in (tmp_path / "a").rglob("*.arrow"))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=real * 0.9))
    with pytest.raises(ClickmillError, match=r"The shards need about 3\.\d MB"):
        preprocess(tmp_path / "b", clicks)
    assert not [*(tmp_path / "b").rglob("*.arrow")]
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=real * 1.1))
    assert preprocess(tmp_path / "b", clicks).manifest["rows"] == 20_000

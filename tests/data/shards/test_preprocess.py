import gzip
import os
import shutil

import numpy as np
import polars as pl
import pytest
import xxhash

from clickmill.core.errors import UserError
from clickmill.core.hashing import file_digest
from clickmill.data.sources.discovery import expand
from clickmill.data.sources.synthetic import write_criteo
from clickmill.schema.columns import CRITEO
from tests.pipeline import run_stages


def preprocess(store, data):
    return run_stages(store, data, until="preprocess")["preprocess"]


def shards_of(output):
    paths = [os.path.join(output.path, shard["path"]) for shard in output.manifest["shards"]]
    return pl.concat(pl.read_ipc(path) for path in paths)


def as_polars_reads(path):
    text = pl.read_csv(
        path, separator="\t", has_header=False, new_columns=[*CRITEO.names], infer_schema=False
    )
    return text.select(
        pl.col("label").cast(pl.Int8),
        pl.col(CRITEO.dense).cast(pl.Float32),
        pl.col(CRITEO.sparse).str.to_integer(base=16).cast(pl.UInt32),
    )


def test_shards_hold_what_polars_reads(tmp_path):
    path = tmp_path / "large"
    write_criteo(path, 80_000)
    output = preprocess(tmp_path / "store", path)
    assert len(output.manifest["shards"]) > 1
    assert shards_of(output).equals(as_polars_reads(path))


@pytest.mark.parametrize(
    ("name", "rows", "clicks"),
    [("kaggle_week.tsv.gz", 137_139, 35_213), ("terabyte_day0.tsv.gz", 10_000, 265)],
)
def test_real_rows(tmp_path, real_data, name, rows, clicks):
    output = preprocess(tmp_path, real_data / name)
    assert (output.manifest["rows"], output.manifest["clicks"]) == (rows, clicks)
    assert shards_of(output).equals(
        as_polars_reads(gzip.decompress((real_data / name).read_bytes()))
    )


def test_a_file_is_parsed_once_by_content(tmp_path):
    logs, store = tmp_path / "logs", tmp_path / "store"
    logs.mkdir()
    write_criteo(logs / "day_2", 100, day=2)
    first = preprocess(store, logs)
    (logs / "day_2").rename(logs / "day_3")
    assert preprocess(store, logs).id == first.id

    write_criteo(logs / "day_10.gz", 100, day=10)
    assert [file["parsed"] for file in preprocess(store, logs).manifest["files"]] == [False, True]

    before, text = os.stat(logs / "day_3"), (logs / "day_3").read_text()
    (logs / "day_3").write_text("10"[int(text[0])] + text[1:])
    os.utime(logs / "day_3", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [file["parsed"] for file in preprocess(store, logs).manifest["files"]] == [True, False]


def test_files_come_in_natural_order_without_markers(tmp_path):
    for name in ("day_10", "day_2", "_SUCCESS", ".day_2.crc"):
        (tmp_path / name).touch()
    expected = [str(tmp_path / "day_2"), str(tmp_path / "day_10")]
    assert expand([str(tmp_path)]) == expand([str(tmp_path / "*")]) == expected


def test_mistakes_in_the_input_are_named(tmp_path, clicks):
    store = tmp_path / "store"
    with pytest.raises(UserError, match="no data to read"):
        preprocess(store, [])
    with pytest.raises(UserError, match=r"No file matches .*absent"):
        preprocess(store, tmp_path / "absent")
    (tmp_path / "empty").touch()
    with pytest.raises(UserError, match="empty has no rows"):
        preprocess(store, tmp_path / "empty")
    with pytest.raises(UserError, match="copy has the same content"):
        preprocess(store, [clicks, shutil.copy(clicks, tmp_path / "copy")])


def test_a_large_file_is_known_by_the_hashes_of_its_stretches(tmp_path):
    content = np.random.default_rng(0).bytes(2**25 + 5)
    (tmp_path / "large").write_bytes(content)
    hashes = [xxhash.xxh3_128_digest(each) for each in (content[:-5], content[-5:])]
    assert file_digest(str(tmp_path / "large")) == xxhash.xxh3_128_hexdigest(b"".join(hashes))

"""Joins with the side tables and the store in S3, on a Dask cluster, and on real rows."""

import json

import pyarrow.parquet as pq
import pytest

from clickmill.data.joins.newest import newest_side_rows
from clickmill.operations.dask_cluster import cluster_at
from clickmill.schema.rules import END
from clickmill.storage.s3_requests import client
from tests.data.joins.tables import id_of, preprocess
from tests.data.joins.test_joins import by_loop, random_tables, rows_by_number, write_shuffled
from tests.data.shards.test_dask import cluster  # noqa: F401
from tests.storage.test_s3 import moto


def filtered_case(folder):
    rng, events, tables = random_tables(5)
    data = write_shuffled(folder, rng, events, tables) | {"where": {"age": "!= -1"}}
    return data, [row for row in by_loop(events, tables) if row["age"] not in (None, -1)]


def test_side_tables_and_the_store_may_be_in_s3(tmp_path):
    data, expected = filtered_case(tmp_path)
    with moto():
        for path in (tmp_path / "items").iterdir():
            client().upload_file(str(path), "clickmill", f"items/{path.name}")
        data["joins"][1]["paths"] = ["s3://clickmill/items/"]
        run = preprocess(tmp_path, tmp_path / "log", store="s3://clickmill/store", **data)
        assert sum(map(len, newest_side_rows(run.spec, END)[1].batches())) == 13
    assert rows_by_number(run) == expected


def test_a_cluster_shares_the_keys(tmp_path, cluster, monkeypatch):  # noqa: F811
    data, expected = filtered_case(tmp_path)
    address, _ = cluster("", "")
    # Any work in this process would now fail.
    for name in ("matching.connected", "added.write_shard", "settling.write_shard"):
        monkeypatch.setattr(f"clickmill.data.joins.{name}", None)
    with cluster_at(address, "data.dask_address", []):
        assert rows_by_number(preprocess(tmp_path, tmp_path / "log", **data)) == expected


@pytest.mark.long
def test_kuairand_joins_as_arrow_does(tmp_path, real_data):
    folder = real_data / "kuairand"
    columns = json.loads((folder / "columns.json").read_text())
    columns["categories"].remove("hour")
    keys = {"users.parquet": "user_id", "videos.parquet": "video_id"}
    joins = [{"paths": [str(folder / name)], "on": [key]} for name, key in keys.items()]
    form = {"label": "is_click", "time": "time_ms", "list_separator": ","}
    run = preprocess(tmp_path, folder / "logs", joins=joins, **form, **columns)
    assert (run.manifest.rows, run.manifest.clicks) == (198_895, 87_752)
    for (name, key), column in zip(keys.items(), ("fans_user_num", "server_width"), strict=True):
        table = pq.read_table(folder / name, columns=[key, column]).to_pydict()
        by_id = dict(zip(map(id_of, table[key]), table[column], strict=True))
        assert run.columns[column] == [by_id.get(each) for each in run.columns[key]]

"""Finding files in S3: the same answers as on a disk, in few requests."""

import random
from contextlib import contextmanager
from datetime import date, timedelta
from pathlib import Path

import pyarrow as pa
import pytest
from deltalake import DeltaTable

from clickmill.config.data import DataConfig
from clickmill.config.operations import ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.data.sources.discovery import expand, find_sources
from clickmill.storage.s3_requests import client
from tests.data.logs import preprocess, table_of
from tests.data.sources.spark_table import SparkTable
from tests.data.sources.test_tables import append, rows
from tests.storage.test_s3 import moto
from tests.storage.test_s3_faults import relayed

BUCKET = "s3://clickmill"
SCHEDULE = ScheduleConfig(quiet_minutes=0)


@pytest.fixture(scope="module", autouse=True)
def server():
    with moto():
        yield


def put(keys):
    for key in keys:
        client().put_object(Bucket="clickmill", Key=key, Body=key.encode())


@contextmanager
def counted():
    sent = []

    def note(request, **details):
        sent.append(request.url)

    client().meta.events.register("before-send", note)
    yield sent
    client().meta.events.unregister("before-send", note)


def days_before(count):
    return [date(2030, 3, 1) - timedelta(days=n) for n in range(count)]


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("hive", "region={r}/dt={d}/part-0"),
        ("plain", "{d.year}/{d.month}/{d.day}/{r}.csv"),
        ("loaded", "{later}/{r}/dt={d}/part-0"),
    ],
)
def test_a_window_gets_its_days_whatever_is_left_unlisted(tmp_path, name, form):
    days = [*days_before(3), *days_before(80)[10::10]]
    keys = {
        f"{name}/" + form.format(d=day, r=region, later=date(2031, 1, 1 + number)): str(day)
        for number, day in enumerate(days)
        for region in ("eu", "us")
    }
    put(keys)
    chance, dates = random.Random(0), sorted({*keys.values()})
    for excluded, as_of in [(0, None), (5, None), (0, dates[chance.randint(5, 7)])]:
        kept = [day for day in dates[: -excluded or None] if day < (as_of or "9")][-2:]
        exclude = dates[len(dates) - excluded :]
        config = DataConfig(paths=[f"{BUCKET}/{name}"], last_days=2, exclude=exclude, as_of=as_of)
        found = {source.path for source in find_sources(config, str(tmp_path), SCHEDULE)}
        assert found == {f"{BUCKET}/{key}" for key, day in keys.items() if day in kept}


def test_the_requests_of_a_run_with_nothing_new_do_not_grow_with_files_or_history():
    config, counts = DataConfig(paths=[f"{BUCKET}/feed"], last_days=2), []
    for days, parts in ((6, 1), (20, 4)):
        names = [*(f"part-{part}" for part in range(parts)), "_SUCCESS"]
        put(f"feed/dt={day}/{name}" for day in days_before(days) for name in names)
        first = find_sources(config, f"{BUCKET}/store", SCHEDULE)
        with counted() as sent:
            assert find_sources(config, f"{BUCKET}/store", SCHEDULE) == first
        assert len(first) == 2 * parts
        counts.append(len(sent))
    assert counts[0] == counts[1] <= 10

    client().delete_object(Bucket="clickmill", Key="feed/dt=2030-03-01/_SUCCESS")
    assert find_sources(config, f"{BUCKET}/store", SCHEDULE)[-1].date == "2030-02-28"
    client().put_object(Bucket="clickmill", Key="feed/dt=2030-02-28/part-0", Body=b"corrected")
    assert find_sources(config, f"{BUCKET}/store", SCHEDULE)[4].digest != first[0].digest


def test_tables_in_a_bucket(tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
    table, column = f"{BUCKET}/lake/t", 'data.numbers=["n"]'
    for start in (0, 40):
        append(table, rows(start), partition_by=["day"])
    assert preprocess(tmp_path, table, column).manifest["rows"] == 80
    append(table, rows(80), partition_by=["day"])
    DeltaTable(table).optimize.compact()
    monkeypatch.delenv("AWS_ALLOW_HTTP")
    for pattern in (table, f"{BUCKET}/lake", f"{table}/day=*/*.parquet"):
        now = preprocess(tmp_path, pattern, column, "data.last_days=1")
        found, written = table_of(now)["n"].to_pylist(), rows(0, 120)["n"].to_pylist()
        assert sorted(found) == sorted(written)

    put(["ice/t/metadata/00001-a.metadata.json", "ice/t/data/a", "hudi/.hoodie/1", "hudi/a/b"])
    for pattern in ("ice", "ice/t/data/*", "ice/t/data/a", "hudi/a"):
        with pytest.raises(UserError, match=r"Apache (Iceberg|Hudi) table"):
            expand([f"{BUCKET}/{pattern}"])


def upload(folder, bucket, prefix):
    for path in filter(Path.is_file, folder.rglob("*")):
        client().upload_file(str(path), bucket, f"{prefix}/{path.relative_to(folder)}")


@pytest.mark.parametrize("name", ["100%", "a b", "a#b+é"])
def test_a_table_s_name_in_a_bucket_and_a_column_that_its_first_file_lacks(tmp_path, name):
    table, ones = SparkTable(tmp_path / "t"), pa.array([1] * 40)
    table.append(rows(0).drop_columns("day"))
    table.append(rows(40).drop_columns("day").append_column("one", ones))
    upload(table.root, "clickmill", f"named/{name}")
    read = preprocess(tmp_path / "store", f"{BUCKET}/named/{name}", 'data.numbers=["n", "one"]')
    assert table_of(read)["one"].to_pylist() == [None] * 40 + [1] * 40


def test_a_table_whose_address_the_library_would_decode_is_refused(tmp_path):
    SparkTable(tmp_path).append(rows(0).drop_columns("day"))
    upload(tmp_path, "clickmill", "a%20b")
    with pytest.raises(UserError, match="a%20b has a % escape"):
        expand([f"{BUCKET}/a%20b"])


@pytest.mark.parametrize("told_by", ["the bucket", "a refusal", "AWS_REGION"])
def test_a_table_is_read_in_its_bucket_s_region(tmp_path, monkeypatch, told_by):
    region = "eu-west-3"

    def only_in_region(request):
        told = [] if told_by == "AWS_REGION" else [("x-amz-bucket-region", region)]
        if f"/{region}/s3/" not in request.headers["Authorization"]:
            return 301, "PermanentRedirect", *told
        if request.command == "HEAD" and request.path.rstrip("/") == "/clickmill":
            return (200, "", *told) if told_by == "the bucket" else (403, "AccessDenied", *told)
        return None

    (table := SparkTable(tmp_path / "t")).append(rows(0).drop_columns("day"))
    upload(table.root, "clickmill", tmp_path.name)
    address = f"{BUCKET}/{tmp_path.name}"
    monkeypatch.setenv("AWS_REGION", region if told_by == "AWS_REGION" else "")
    with relayed(fault=only_in_region):
        assert expand([address]) == [f"{address}/{name}" for name in table.files]

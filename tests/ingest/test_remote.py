import base64
import gzip
import os
import shutil
import socket
import subprocess

import pytest

from clickmill.config.operations import ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.ingest.discovery import find_sources, survey
from clickmill.runtime.recipes import load_recipe
from clickmill.storage.store import Store
from components.execution import execute
from tests.ingest.logs import line, preprocess, rows_of, simple_parser, table_of
from tests.processes import wait_until

TEXT = line(f0="0") + line()


def test_credentials_are_used_and_never_written(tmp_path, site):
    site.authorization = "Basic " + base64.b64encode(b"me:hunter2").decode()
    site.files["/day?signature=hunter3"] = gzip.compress(TEXT.encode())
    address = site.address.replace("://", "://me:hunter2@") + "/day?signature=hunter3"
    output = preprocess(tmp_path, address)
    assert rows_of(table_of(output)) == simple_parser(TEXT)
    assert output.manifest["files"][0]["path"] == f"{site.address}/day"
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and b"hunter" in p.read_bytes()]

    site.asked.clear()
    assert preprocess(tmp_path, address).reused
    assert len(site.asked) == 1

    for wrong, message in [
        (address.replace("hunter2", "hunter4"), r"HTTP 401.*netrc"),
        (address.replace("/day", "/night"), "HTTP 404"),
        (address.replace("hunter2", "hunter/2"), "Percent-encode"),
        ("s3://key:hunter2@bucket/day", "AWS_ACCESS_KEY_ID"),
        ("ftp://me:hunter2@127.0.0.1/day", "ftp:// cannot be read"),
    ]:
        with pytest.raises(UserError, match=message) as caught:
            preprocess(tmp_path, wrong)
        assert "hunter" not in str(caught.value)


def test_a_download_that_breaks_off_or_changes_is_an_error(tmp_path, site):
    site.files["/day"], site.cuts["/day"] = TEXT.encode(), [None, len(line())]
    recipe = load_recipe(None, [f"{site.address}/day"])
    with pytest.raises(UserError, match="Cannot download"):
        find_sources(recipe.data, str(tmp_path))
    sources = find_sources(recipe.data, str(tmp_path))
    site.files["/day"] = line().encode() * 2
    with pytest.raises(UserError, match="day changed after this run began"):
        execute(Store(str(tmp_path)), "preprocess", recipe, sources, {})


@pytest.fixture
def s3(tmp_path, monkeypatch):
    """A client of a SeaweedFS server with the bucket ``logs``."""
    from clickmill.storage.s3_requests import client

    assert shutil.which("weed"), "this test needs SeaweedFS (conda-forge: seaweedfs)"
    listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(8)]
    parts = [f"{a}.port{b}" for a in ("s3", "master", "volume", "filer") for b in ("", ".grpc")]
    ports = {part: each.getsockname()[1] for part, each in zip(parts, listeners, strict=True)}
    for listener in listeners:
        listener.close()
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in {
        "AWS_ACCESS_KEY_ID": "key",
        "AWS_SECRET_ACCESS_KEY": "secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
    }.items():
        monkeypatch.setenv(name, value)
    command = ["weed", "server", f"-dir={tmp_path}", "-s3", "-s3.port.iceberg=0", "-s3.iam=false"]
    command += [f"-{flag}=127.0.0.1" for flag in ("ip", "ip.bind", "s3.ip.bind")]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=0"]
    command += [f"-{part}={port}" for part, port in ports.items()]
    server = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.DEVNULL)
    client.cache_clear()

    def listening():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    try:
        wait_until(listening)
        client().create_bucket(Bucket="logs")
        yield client()
    finally:
        server.kill()
        server.wait()
        client.cache_clear()


@pytest.mark.cluster
def test_keys_prefixes_and_globs_in_s3(tmp_path, s3):
    days = {day: line(f1=str(day)) for day in (2, 10, 11)}
    for day, text in days.items():
        s3.put_object(
            Bucket="logs", Key=f"feed/day={day}/part-0", Body=gzip.compress(text.encode())
        )
    for day in (2, 10):
        s3.put_object(Bucket="logs", Key=f"feed/day={day}/_SUCCESS", Body=b"")
    for pattern, expected in [
        ("s3://logs", [2, 10, 11]),
        ("s3://logs/feed/", [2, 10, 11]),
        ("s3://logs/feed/day=1*", [10, 11]),
        ("s3://logs/feed/day=2/part-0", [2]),
    ]:
        found = rows_of(table_of(preprocess(tmp_path / "store", pattern)))
        assert found == simple_parser("".join(days[day] for day in expected))
    waiting = survey(["s3://logs/feed"], ScheduleConfig(quiet_minutes=0)).left_out
    assert [*waiting] == ["s3://logs/feed/day=11/part-0"]
    s3.put_object(Bucket="logs", Key="feed/day=2/part-0", Body=TEXT.encode())
    assert preprocess(tmp_path / "store", "s3://logs/feed/day=2").manifest["rows"] == 2
    with pytest.raises(UserError, match="No file matches"):
        preprocess(tmp_path / "store", "s3://logs/fee")

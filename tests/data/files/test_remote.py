import base64
import gzip
import logging
import os
import pickle
import random
import shutil
import socket
import subprocess
import time
import tomllib
from pathlib import Path
from unittest.mock import Mock

import pytest

from clickmill.config.data import DataConfig
from clickmill.config.operations import ScheduleConfig
from clickmill.core.errors import UserError
from clickmill.data.files import remote, web
from clickmill.data.files.listing import status
from clickmill.data.init.draft import draft_recipe
from clickmill.data.sources.discovery import expand, find_sources, survey
from clickmill.formats.manifests import PreprocessManifest
from clickmill.operations.recipes import load_recipe
from clickmill.storage.store import Store, load_manifest
from components.execution import execute
from tests.commands import User, eventually
from tests.data.logs import line, preprocess, rows_of, simple_parser, table_of
from tests.processes import wait_until
from tests.servers import up

TEXT = line(f0="0") + line()


@pytest.fixture
def address(site):
    """That of two rows, behind a password and a signature."""
    site.authorization = "Basic " + base64.b64encode(b"me:hunter2").decode()
    site.files["/day?signature=hunter3"] = gzip.compress(TEXT.encode())
    return site.address.replace("://", "://me:hunter2@") + "/day?signature=hunter3"


def files_with_secrets(folder):
    return [path for path in folder.rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_validation_leaves_nothing_behind_and_a_worker_gets_the_whole_address(site, address):
    before, public = dict(os.environ), f"{site.address}/day"
    config = DataConfig(paths=[address])
    assert dict(os.environ) == before
    assert "hunter" not in f"{config!r} {config.model_dump()} {config.model_dump_json()}"
    with pytest.raises(UserError, match="HTTP 401"):
        status(DataConfig(paths=[public]).paths[0])
    on_worker = pickle.loads(pickle.dumps(config))
    with remote.local_file(on_worker.address_of(public)) as path:
        assert gzip.decompress(Path(path).read_bytes()).decode() == TEXT


def test_init_writes_only_the_public_part(tmp_path, site, address):
    draft = draft_recipe(address, str(tmp_path), DataConfig())
    assert tomllib.loads(draft.text)["data"]["paths"] == [f"{site.address}/day"]
    assert "hunter" not in draft.text


def test_a_failed_request_is_repeated_and_logged_without_its_query(site, address, caplog):
    caplog.set_level(logging.DEBUG)
    site.failures["/day?signature=hunter3"] = [None, 503]
    assert status(expand([address])[0]).size == len(site.files["/day?signature=hunter3"])
    assert "Retrying" in caplog.text
    assert "hunter" not in caplog.text
    site.failures["/day?signature=hunter3"] = [503] * 3
    with pytest.raises(UserError, match="HTTP 503"):
        status(expand([address])[0])


def test_a_download_is_resumed_only_while_the_file_is_the_same(tmp_path, site):
    old, new = b"a" * 2**21, b"b" * 2**21
    for name, later in (("same", old), ("replaced", new)):
        site.files["/day"], site.cuts["/day"] = old, [2**20]
        web.transfer(
            f"{site.address}/day",
            str(tmp_path / name),
            advance=lambda count, later=later: site.files.update({"/day": later}),
        )
        assert (tmp_path / name).read_bytes() == later
        assert site.asked[-1] == ("/day", f"bytes={2**20}-")


@pytest.mark.parametrize("packed_share", ["small", "large"])
def test_a_cut_off_download_with_a_content_encoding_starts_again(tmp_path, site, packed_share):
    # Decoded, the half that arrives is longer than the whole answer, or else shorter.
    noise = random.Random(0).randbytes(2**22)
    whole = noise if packed_share == "large" else bytes(2**24) + noise[:9999]
    packed = gzip.compress(whole, 1)
    site.files["/day"], site.headers["/day"] = packed, {"Content-Encoding": "gzip"}
    site.cuts["/day"] = [len(packed) // 2]
    web.transfer(f"{site.address}/day", str(tmp_path / "day"))
    assert (tmp_path / "day").read_bytes() == whole

    # An earlier process left these decoded bytes.
    (tmp_path / "day").write_bytes(whole[: len(whole) // 2])
    web.transfer(f"{site.address}/day", str(tmp_path / "day"))
    assert (tmp_path / "day").read_bytes() == whole

    site.cuts["/day"] = [len(packed) // 2] * 9
    with pytest.raises(web.Refused, match="cut"):
        web.transfer(f"{site.address}/day", str(tmp_path / "other"))


@pytest.mark.parametrize(
    ("header", "waits"),
    [
        ("7", [7]),
        ("86400", [web.LONGEST_WAIT_SECONDS]),
        ("Fri, 31 Dec 2100 23:59:59 GMT", [web.LONGEST_WAIT_SECONDS]),
        ("soon", []),
    ],
)
def test_retry_after_is_honoured_within_a_bound(site, monkeypatch, header, waits):
    slept = []
    monkeypatch.setattr("urllib3.util.retry.time", Mock(wraps=time, sleep=slept.append))
    site.files["/day"], site.failures["/day"] = b"rows", [429]
    site.headers["/day"] = {"Retry-After": header}
    assert status(f"{site.address}/day").size == 4
    assert slept == waits


@pytest.mark.long
def test_the_flow_of_a_command_reads_a_private_address(tmp_path, address):
    result = User(tmp_path).json("run", "--data", address, "--until", "preprocess")
    assert load_manifest(result["stages"]["preprocess"]["path"], PreprocessManifest).rows == 2
    assert not files_with_secrets(tmp_path)


@pytest.mark.long
def test_a_scheduled_run_of_up_reads_a_private_address(tmp_path, clicks, site, address):
    site.files["/day?signature=hunter3"] = clicks.read_bytes()
    (recipe := tmp_path / "private.toml").write_text(
        f'data.paths = ["{address}"]\nschedule.cron = "* * * * * */20"\n'
    )
    user = User(tmp_path / "user")
    with up(user, str(recipe)) as servers:
        ended = ("Completed", "Failed", "Crashed")
        runs = eventually(lambda: [r for r in servers.flow_runs() if r["state_name"] in ended])
    assert runs[0]["state_name"] == "Completed"
    assert user.json("predict", "models:/criteo/1", address, "--out", "s.csv")["rows"] == 20_000
    assert not files_with_secrets(user.folder)


def test_credentials_are_used_and_never_written(tmp_path, site, address):
    output = preprocess(tmp_path, address)
    assert rows_of(table_of(output)) == simple_parser(TEXT)
    assert output.manifest["files"][0]["path"] == f"{site.address}/day"
    assert not files_with_secrets(tmp_path)
    assert "hunter" not in str(os.environ)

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
    site.files["/day"], site.cuts["/day"] = TEXT.encode(), [None, len(line()), 0, 0, 0]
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

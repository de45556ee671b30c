"""S3 servers that fail some requests, or that lack conditional writes."""

import http.client
import os
import random
import signal
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import boto3
import pytest
import torch
from botocore.config import Config
from botocore.exceptions import ClientError
from botocore.retries.standard import ThrottledRetryableChecker

from clickmill import storage
from clickmill.core.errors import ClickmillError, UserError
from clickmill.data.files.listing import matches
from clickmill.data.sources.synthetic import write_criteo
from clickmill.storage import lease, s3_requests
from clickmill.storage.s3 import TRANSFERS
from tests.pipeline import checkpoint_of, run_stages, weights
from tests.storage.test_s3 import moto

PART = 5 * 2**20


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        server, headers = self.server, dict(self.headers)
        body = self.rfile.read(int(headers.get("Content-Length", 0)))
        server.sent += len(body)
        conditions = [name for name in headers if name.startswith("If-")]
        fault = server.fault(self)
        if conditions and server.conditions == "refused":
            fault = (501, "NotImplemented")
        elif server.chance.random() < server.failing:
            fault = (503, "SlowDown")
        if isinstance(fault, tuple):
            status, code, *others = fault
            server.refused += len(body)
            content = f"<Error><Code>{code}</Code></Error>".encode()
            answer = [("Content-Length", len(content)), *others]
        else:
            for name in ["Expect", *conditions * (server.conditions == "ignored")]:
                headers.pop(name, None)
            upstream = http.client.HTTPConnection(server.upstream)
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            status, answer, content = reply.status, reply.getheaders(), reply.read()
        if fault == "lost response":
            self.close_connection = True
            return
        if fault == "cut body":
            content, self.close_connection = content[: len(content) // 2], True
        if fault == "other checksum":
            answer = [*answer, ("x-amz-checksum-crc32", "AAAAAA==")]
        self.send_response_only(status)
        for header in answer:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


@pytest.fixture(scope="module")
def s3():
    with moto():
        yield


@contextmanager
def relayed(failing=0.0, conditions="kept", fault=lambda request: None):
    """``fault`` may give a request a status, an error code and headers, or a mishap's name."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.upstream, server.sent = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc, 0
        server.failing, server.conditions, server.chance = failing, conditions, random.Random(0)
        server.fault, server.refused = fault, 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        s3_requests.client.cache_clear()
        try:
            yield server
        finally:
            server.shutdown()
            s3_requests.client.cache_clear()


def in_turn(*faults, when=lambda request: True):
    """Gives the chosen requests these faults, one each, and the later ones none."""
    left = [*faults]
    return lambda request: left.pop(0) if when(request) and left else None


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr("botocore.endpoint.time", Mock(wraps=time, sleep=lambda seconds: None))


@pytest.fixture
def small_parts(monkeypatch):
    for name in ("multipart_threshold", "multipart_chunksize"):
        monkeypatch.setattr(TRANSFERS, name, PART)


@pytest.mark.parametrize(
    "fault", [(503, "SlowDown"), (400, "ThrottlingException"), (507, "Full"), "lost response"]
)
def test_an_outage_is_waited_out_after_botocore_gives_up(s3, no_pauses, fault):
    with relayed(fault=in_turn(*[fault] * 45)):
        storage.write_bytes("s3://clickmill/patient", b"kept")
        assert storage.read_bytes("s3://clickmill/patient") == b"kept"


def test_every_code_that_botocore_takes_for_throttling_is_waited_out(s3, no_pauses):
    codes = ThrottledRetryableChecker._THROTTLED_ERROR_CODES
    assert len(codes) >= 14
    for code in codes:
        with relayed(fault=in_turn(*[(400, code)] * 7)):
            storage.write_bytes("s3://clickmill/throttled", code.encode())
            assert storage.read_bytes("s3://clickmill/throttled") == code.encode()


def test_a_small_write_waits_in_its_caller_s_thread_where_ctrl_c_reaches_it(s3, monkeypatch):
    threads = []
    monkeypatch.setattr(s3_requests, "guards", {lambda _: threads.append(threading.get_ident())})
    storage.write_json("s3://clickmill/record.json", {"small": True})
    assert threads == [threading.get_ident()]


@pytest.fixture
def ctrl_c():
    """Python's own SIGINT handler: a background job ignores the signal, and Polars delays it."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize("command", ["POST", "PUT", "GET"])
def test_ctrl_c_ends_a_transfer_s_wait_for_the_server(s3, small_parts, monkeypatch, command):
    place, content, attempts = "s3://clickmill/interrupted", bytes(PART + 1), []
    storage.write_bytes(place, content)
    monkeypatch.setattr(s3_requests, "PATIENCE_SECONDS", 10)

    def outage(request):
        if request.command != command or "/interrupted" not in request.path:
            return None
        attempts.append(request)
        if len(attempts) == 3:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return 503, "SlowDown"

    def download():
        with storage.local_copy(place):
            pass

    with relayed(fault=outage), pytest.raises(KeyboardInterrupt):
        download() if command == "GET" else storage.write_bytes(place, content[1:] + b"x")
    assert len(attempts) <= 4, "Only the attempt of the other part may have been under way."
    assert storage.read_bytes(place) == content
    assert "Uploads" not in s3_requests.client().list_multipart_uploads(Bucket="clickmill")


def test_botocore_alone_cannot_wait_out_an_outage(s3, no_pauses):
    """Once this fails, its standard mode can replace ``_retry_during_outage``."""
    config = Config(retries={"mode": "standard", "total_max_attempts": 1000})
    with relayed(failing=1.0), pytest.raises(ClientError) as caught:
        boto3.session.Session().client("s3", config=config).list_objects_v2(Bucket="clickmill")
    assert caught.value.response["ResponseMetadata"]["RetryQuotaReached"]


def test_only_what_may_pass_is_retried(s3, no_pauses, monkeypatch):
    with relayed(fault=in_turn((400, "RequestLimitExceeded"))):
        storage.write_bytes("s3://clickmill/limited", b"kept")
    with (
        relayed(fault=in_turn((403, "AccessDenied"))),
        pytest.raises(UserError, match=r"refused .*limited \(AccessDenied\)"),
    ):
        storage.read_bytes("s3://clickmill/limited")
    monkeypatch.setattr(s3_requests, "PATIENCE_SECONDS", 1)
    monkeypatch.setattr(s3_requests, "_FIRST_WARNING_SECONDS", 0)
    monkeypatch.setattr(s3_requests, "WAITING", waiting := Mock())
    with relayed(failing=1.0), pytest.raises(ClickmillError, match=r"for 1 s \(HTTP 503 SlowDown"):
        storage.write_bytes("s3://clickmill/limited", b"lost")
    waiting.warning.assert_called_once()


@pytest.mark.parametrize("fault", ["cut body", "other checksum"])
def test_a_read_survives(s3, fault):
    place, content = "s3://clickmill/read", os.urandom(99_999)
    storage.write_bytes(place, content)
    gets = in_turn(fault, None, fault, when=lambda request: request.path.endswith("/read"))
    with relayed(fault=gets):
        with storage.open_ranges(place) as file:
            assert file.read() == content
        assert storage.read_bytes(place) == content
    gets = in_turn(fault, when=lambda request: "Range" in request.headers)
    with relayed(fault=gets), storage.local_copy(place) as path:
        assert Path(path).read_bytes() == content


def test_a_conditional_write_whose_response_was_lost_counts_once(s3):
    with relayed(fault=in_turn("lost response", when=lambda request: request.command == "PUT")):
        storage.append("s3://clickmill/log", b"once\n")
    assert storage.read_appended("s3://clickmill/log", 0) == (b"once\n", 1)


def test_an_upload_is_done_only_if_its_lost_completion_got_through(s3, small_parts):
    def completes(request):
        return request.command == "POST" and "uploadId" in request.path

    place, content, gone = "s3://clickmill/completed", os.urandom(PART + 1), (404, "NoSuchUpload")
    with relayed(fault=in_turn("lost response", gone, when=completes)):
        storage.write_bytes(place, content)
    with (
        relayed(fault=in_turn(gone, when=completes)),
        pytest.raises(ClickmillError, match="dropped the upload"),
    ):
        storage.write_bytes(place, content[::-1])
    assert storage.read_bytes(place) == content
    assert "Uploads" not in s3_requests.client().list_multipart_uploads(Bucket="clickmill")


def test_a_file_that_is_replaced_between_its_parts_is_refused(s3, small_parts):
    storage.write_bytes(place := "s3://clickmill/replaced", bytes(PART + 1))
    direct = s3_requests.client()

    def replace(request):
        if request.headers.get("Range", "").startswith(f"bytes={PART}-"):
            direct.put_object(Bucket="clickmill", Key="replaced", Body=b"x" * (PART + 1))

    with (
        relayed(fault=replace),
        pytest.raises(UserError, match="changed while it was read"),
        storage.local_copy(place),
    ):
        pass


def test_a_write_is_not_retried_once_the_lease_is_lost(s3, monkeypatch):
    monkeypatch.setattr(lease, "MISSED_BEATS", 0)  # Every attempt renews the lease first.
    direct = s3_requests.client()

    def take_over(request):
        if request.path.endswith("/result"):
            direct.put_object(Bucket="clickmill", Key="lost/lock", Body=b"another run")
            return refuse_once(request)
        return None

    refuse_once = in_turn((503, "SlowDown"))
    with (
        relayed(fault=take_over),
        storage.lock("s3://clickmill/lost/lock"),
        pytest.raises(ClickmillError, match="Another run took over"),
    ):
        storage.write_bytes("s3://clickmill/lost/result", b"stale")
    assert storage.names("s3://clickmill/lost") == ["lock"]


def test_an_empty_file_is_copied(s3):
    storage.write_bytes("s3://clickmill/empty", b"")
    with storage.local_copy("s3://clickmill/empty") as path:
        assert Path(path).read_bytes() == b""


def test_a_failed_part_is_sent_again_alone(s3, small_parts, no_pauses):
    content = os.urandom(99 * 2**20)
    with relayed(failing=0.3) as server:
        storage.write_bytes("s3://clickmill/large", content)
        with storage.local_copy("s3://clickmill/large") as path:
            assert Path(path).read_bytes() == content
    assert len(content) < server.sent < 2 * len(content)


@pytest.mark.parametrize("conditions", ["ignored", "refused"])
def test_a_server_without_conditional_writes_is_refused(s3, conditions):
    with (
        relayed(conditions=conditions),
        pytest.raises(UserError, match="conditional writes"),
        storage.lock("s3://clickmill/probed/lock"),
    ):
        pass
    assert storage.names("s3://clickmill/probed") == []


def test_globs_match_as_on_a_disk(s3, tmp_path):
    for name in ("day_0.gz", "day_1.gz", "day_12.gz", "day_^.gz", "a[1]/x.gz", "a1/y.gz", "a1/.z"):
        for root in (tmp_path, "s3://clickmill/globs"):
            storage.write_bytes(f"{root}/{name}", b"x")
    for pattern in ("day_[0-1].gz", "day_[!0].gz", "day_[^1].gz", "a[1]", "a[12]/*", "**/?.gz"):
        local = [path.removeprefix(str(tmp_path)) for path in matches(f"{tmp_path}/{pattern}")]
        assert local
        assert matches(f"s3://clickmill/globs/{pattern}") == [
            f"s3://clickmill/globs{path}" for path in local
        ]


@pytest.mark.long
def test_a_run_is_the_same_when_one_request_in_ten_fails(s3, tmp_path):
    # Many small days, so that no one refused file decides the sum of the bytes.
    days = [tmp_path / f"day_{day}.tsv" for day in range(32)]
    for day, path in enumerate(days):
        write_criteo(path, 5_000, day=day)
    sent, models = [], []
    for failing in (0.0, 0.1):
        with relayed(failing) as server:
            outputs = run_stages(f"s3://clickmill/failing-{failing}", days)
        sent.append(server.sent)
        models.append(weights(checkpoint_of(outputs["train"])))
    print(f"{sent[1] / sent[0]:.2f} times the bytes, {server.refused / sent[0]:.2f} refused")
    assert torch.equal(*models)
    assert sent[1] <= 1.3 * sent[0]
    assert sent[1] - server.refused <= 1.01 * sent[0], "Only a refused request is sent again."

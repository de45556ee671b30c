"""S3 servers that fail some requests, or that lack conditional writes."""

import http.client
import os
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch

from clickmill import storage
from clickmill.core.errors import UserError
from clickmill.data.files.listing import matches
from clickmill.storage import s3_requests, s3_transfers
from tests.pipeline import checkpoint_of, run_stages, weights
from tests.storage.test_s3 import moto


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        server, headers = self.server, dict(self.headers)
        body = self.rfile.read(int(headers.get("Content-Length", 0)))
        server.sent += len(body)
        conditions = [name for name in headers if name.startswith("If-")]
        status, answer, content = 503, [("Content-Length", "0")], b""
        if conditions and server.conditions == "refused":
            status = 501
        elif server.chance.random() >= server.failing:
            for name in ["Expect", *conditions * (server.conditions == "ignored")]:
                headers.pop(name, None)
            upstream = http.client.HTTPConnection(server.upstream)
            upstream.request(self.command, self.path, body, headers)
            reply = upstream.getresponse()
            status, answer, content = reply.status, reply.getheaders(), reply.read()
        self.send_response_only(status)
        for header in answer:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay


@pytest.fixture(scope="module")
def s3():
    with moto():
        yield


@contextmanager
def relayed(failing=0.0, conditions="kept"):
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        server.upstream, server.sent = urlsplit(os.environ["AWS_ENDPOINT_URL"]).netloc, 0
        server.failing, server.conditions, server.chance = failing, conditions, random.Random(0)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        s3_requests.client.cache_clear()
        yield server
        server.shutdown()
    s3_requests.client.cache_clear()


def test_a_failed_part_is_sent_again_alone(s3, monkeypatch):
    monkeypatch.setattr(s3_transfers, "PART_BYTES", 5 * 2**20)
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
def test_a_run_is_the_same_when_one_request_in_ten_fails(s3, clicks):
    sent, models = [], []
    for failing in (0.0, 0.1):
        with relayed(failing) as server:
            outputs = run_stages(f"s3://clickmill/failing-{failing}", clicks)
        sent.append(server.sent)
        models.append(weights(checkpoint_of(outputs["train"])))
    print(f"{sent[1] / sent[0]:.2f} times the bytes")
    assert torch.equal(*models)
    assert sent[1] <= 1.3 * sent[0]

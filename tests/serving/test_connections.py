"""Clients that stall, against a real server on loopback."""

import json
import resource
import select
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial
from http.client import HTTPConnection

import httpx
import psutil
import pytest

from clickmill.modeling.quantization.quantized_model import Precisions
from clickmill.serving import connections
from clickmill.serving.bodies import MOST_BYTES, MOST_ROWS
from tests.commands import User, eventually
from tests.modeling.export.test_formats import MIXED, export, untrained
from tests.serving.test_serve import ROW, rank, serving

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
HEAD = b"POST /rank HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
PING = b"GET /ping HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    export(folder, untrained(folder, "dcn"), Precisions(MIXED, "fp32"), "torchscript")
    return folder / "export"


@pytest.fixture(scope="module")
def server(model, tmp_path_factory):
    """The only worker's process, and a client. The server must not log a traceback."""
    with serving(User(tmp_path_factory.mktemp("user")), model) as (process, client):
        (worker,) = psutil.Process(process.pid).children()
        yield worker, client
        assert worker.is_running()
        process.terminate()
        assert "Traceback" not in process.communicate(timeout=120)[1]


def announcing(size):
    return HEAD + b"Content-Length: %d\r\n\r\n" % size


def connect(stack, client, start=b""):
    """A connection that has sent ``start``, and has little room for answers."""
    link = stack.enter_context(socket.socket())
    link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    link.settimeout(60)
    link.connect((client.base_url.host, client.base_url.port))
    link.sendall(start)
    return link


def everything(link):
    with link.makefile("rb") as stream:
        return stream.read()


def held_by(worker, links):
    ports = {link.getsockname()[1] for link in links}
    return [each for each in worker.net_connections() if each.raddr and each.raddr.port in ports]


def test_a_client_that_offers_http_2_is_answered_in_http_1(server):
    _, client = server
    offer = {
        "Connection": "Upgrade, HTTP2-Settings",
        "HTTP2-Settings": "AAEAAEAA",
        "Upgrade": "h2c",
    }
    for rows in ([ROW], [ROW] * 2000, [ROW]):
        answer = client.post("/rank", json={"candidates": rows}, headers=offer)
        assert answer.json() == rank(client, rows)


def test_lines_of_a_body_are_not_taken_for_an_offer_of_http_2(server):
    _, client = server
    body = b"a,b,c,d,x,y,z,tags\r\nupgrade: h2c,b,c,d,1,2,3,k\r\na,b,c,d,1,2,3,k\r\n"
    head = announcing(len(body)).replace(b"rank", b"invocations")
    head = head.replace(b"application/json", b"text/csv\r\nConnection: close")
    with ExitStack() as stack:
        whole = everything(connect(stack, client, head + body))
        link = connect(stack, client, head.replace(b"Host", b"Expect: 100-continue\r\nHost"))
        assert link.recv(100).startswith(b"HTTP/1.1 100")
        link.sendall(body)
        for answer in (whole, everything(link)):
            assert len(json.loads(answer.partition(b"\r\n\r\n")[2])["predictions"]) == 2


def test_beside_stalled_connections_it_answers_and_then_closes_all_but_an_idle_one(server):
    worker, client = server
    body = json.dumps({"candidates": [ROW] * MOST_ROWS}).encode()
    starts = {
        "silent": b"",
        "head": HEAD,
        "head after an answer": PING + HEAD,
        "body": announcing(100) + b"{",
        "trickled head": HEAD + b"Padding: ",
        "trickled body": announcing(10_000),
        "trickled after an answer": announcing(MOST_BYTES + 1),
    }
    with ExitStack() as stack:
        idle = stack.enter_context(closing(HTTPConnection("127.0.0.1", client.base_url.port)))
        idle.request("GET", "/ping")
        idle.getresponse().read()
        unread = [connect(stack, client, announcing(len(body)) + body)]
        assert unread[0].recv(12) == b"HTTP/1.1 200"
        unread += [connect(stack, client, PING.replace(b"ping", b"openapi.json") * 30)]
        links = {
            kind: [connect(stack, client, start) for _ in range(35)]
            for kind, start in starts.items()
        }
        stalled = [link for group in (unread, *links.values()) for link in group]
        eventually(lambda: len(held_by(worker, stalled)) == len(stalled), 8)

        def are_closed():
            assert rank(client, [ROW])["probabilities"]
            for link in (link for kind in links if "trickled" in kind for link in links[kind]):
                with suppress(OSError):
                    link.send(b"x")
            return not held_by(worker, stalled)

        eventually(are_closed, 60)
        for kind in ("head", "body"):
            assert everything(links[kind][0]).startswith(b"HTTP/1.1 408")
        assert everything(links["silent"][0]) == b""
        idle.request("GET", "/ping")
        assert idle.getresponse().status == 200


def test_stalled_bodies_hold_bounded_memory_and_give_way_to_a_good_one(server):
    worker, client = server
    before, largest, start = worker.memory_info().rss, 0, announcing(MOST_BYTES) + b" " * 2**22
    with ExitStack() as stack:
        links = []
        for _ in range(200):
            links.append(connect(stack, client, start))
            largest = max(largest, worker.memory_info().rss)
        assert largest - before < 2 * connections.MOST_HELD_BYTES < 200 * 2**22
        padded = json.dumps({"candidates": [ROW]}).ljust(MOST_BYTES)
        post = partial(client.post, "/rank", headers={"content-type": "application/json"})
        # On a busy machine it may take as long to arrive as the others have stalled so far.
        eventually(lambda: post(content=padded).json() == rank(client, [ROW]), 5)
        head, _, body = everything(links[0]).partition(b"\r\n\r\n")
        assert b"retry-after: 1" in head
        assert json.loads(body)["error_code"] == "SERVICE_UNAVAILABLE"


def test_large_requests_that_fill_the_worker_do_not_hold_up_smaller_ones(server):
    _, client = server
    # This key takes the sandbox's whole time to normalise.
    slow = '{"candidates": [{"a%s": 1}]}' % ("\u0301" * 10**6 + "\u0316" * 10**6)
    request = announcing(MOST_BYTES) + slow.encode().ljust(MOST_BYTES)
    with ExitStack() as stack:
        count = connections.MOST_HELD_BYTES // MOST_BYTES
        links = [connect(stack, client, request) for _ in range(count)]
        for rows in (1, 1000):
            assert len(rank(client, [ROW] * rows)["probabilities"]) == rows
        assert len(select.select(links, [], [], 0)[0]) < count
        assert {link.recv(12)[-3:] for link in links} == {b"413", b"503"}


@pytest.mark.parametrize(
    "rest", [b"a: b\r\n" * 50_000, b"Padding: " + b"x" * 2**20], ids=["many", "long"]
)
def test_a_head_without_an_end_is_refused(server, rest):
    with ExitStack() as stack:
        assert everything(connect(stack, server[1], HEAD + rest)).startswith(b"HTTP/1.1 431")


def test_a_flood_of_pipelined_requests_is_cut_off(server):
    with ExitStack() as stack:
        link = connect(stack, server[1], PING * 1000)
        with suppress(ConnectionResetError):
            assert everything(link).count(b"HTTP/1.1 200") < 1000


def test_ordinary_clients_meet_no_limit(server):
    _, client = server
    expected, body = rank(client, [ROW]), json.dumps({"candidates": [ROW]}).encode()
    headers = {"content-type": "application/json", "cookie": "x" * 32_000}
    headers |= {f"x-{number}": "y" for number in range(100)}
    assert (
        client.post("/rank", content=iter([body[:9], body[9:]]), headers=headers).json() == expected
    )
    # More bytes than a worker may hold at once, on one connection.
    for _ in range(connections.MOST_HELD_BYTES // MOST_BYTES + 2):
        assert client.post("/none", content=b" " * MOST_BYTES).status_code == 404
    assert client.post("/rank", content=body.ljust(2**20), headers=headers).json() == expected
    with ExitStack() as stack:
        last = PING.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n")
        link = connect(stack, client, (announcing(len(body)) + body) * 16 + last)
        assert everything(link).count(b"HTTP/1.1 200") == 17
    with ThreadPoolExecutor(16) as pool:
        assert [*pool.map(lambda _: rank(client, [ROW]), range(64))] == [expected] * 64


def test_past_the_limit_on_connections_the_oldest_makes_room(server):
    _, client = server
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    most = min(connections.MOST_CONNECTIONS, most_files // 2)
    with ExitStack() as stack:
        links = []
        for _ in range(most + 1):
            links.append(connect(stack, client, PING))
            assert links[-1].recv(12) == b"HTTP/1.1 200"
        assert everything(links[0])  # It returns, because the connection has ended.
        assert httpx.get(client.base_url.join("/ping")).is_success


@pytest.mark.long
def test_an_idle_connection_outlasts_a_load_balancers(server):
    with closing(HTTPConnection("127.0.0.1", server[1].base_url.port, timeout=60)) as link:
        for pause in (605, 0):
            link.request("GET", "/ping")
            assert json.load(link.getresponse())["status"] == "ok"
            time.sleep(pause)

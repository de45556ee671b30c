"""The S3 store and its lease: on moto's server, and with the cluster tests on SeaweedFS."""

import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from clickmill import storage
from clickmill.storage import lease, s3_requests
from clickmill.storage.event_log import EventReader, logged_events
from clickmill.storage.store import Store
from tests.cluster.stack import stack_with_s3
from tests.processes import wait_until

# One request at a time, because moto tests a write's condition and then writes without a lock.
MOTO = """
import sys
from moto.server import create_backend_app
from werkzeug.serving import make_server

make_server("127.0.0.1", 0, create_backend_app("s3"), fd=int(sys.argv[1])).serve_forever()
"""


@contextmanager
def moto():
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        command = [sys.executable, "-c", MOTO, str(listener.fileno())]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stderr=subprocess.DEVNULL)
        s3_requests.client.cache_clear()
        try:
            s3_requests.client().create_bucket(Bucket="clickmill")
            yield
        finally:
            s3_requests.client.cache_clear()
            server.kill()
            server.wait()


@pytest.fixture(
    scope="module",
    params=[moto, pytest.param(stack_with_s3, marks=pytest.mark.cluster, id="seaweedfs")],
)
def s3(request):
    with request.param():
        yield


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(lease, "BEAT_SECONDS", 0.1)


@pytest.mark.parametrize("remote", [False, True], ids=["local", "s3"])
def test_both_kinds_of_storage_behave_alike(s3, tmp_path, remote):
    root = "s3://clickmill/odd name+%20é" if remote else str(tmp_path)
    large, place = os.urandom(65 * 2**20), storage.join(root, "a/x/../b", "large")
    assert (storage.exists(place), storage.names(root)) == (False, [])
    with pytest.raises(FileNotFoundError):
        storage.read_bytes(place)
    storage.write_bytes(place, large)
    for value in (1, 2):
        storage.write_json(storage.join(root, "a", "once"), value, overwrite=False)
    with pytest.raises(ZeroDivisionError), storage.create(storage.join(root, "half")) as file:
        file.write(b"x" * (1 // 0))
    assert (storage.names(root), storage.read_json(f"{root}/a/once")) == (["a"], 1)
    assert storage.files(f"{root}/a") == {"b/large": len(large), "once": 2}
    assert storage.exists(f"{root}/a/b")
    assert storage.relative(place, f"{root}/c") == "../a/b/large"
    with storage.local_copy(f"{root}/a") as folder:
        assert Path(folder, "b", "large").read_bytes() == large
    with storage.open_ranges(place) as file:
        for start in (5, len(large) - 20_000, len(large) - 10):
            file.seek(start)
            assert file.read(9000) == large[start : start + 9000]
    reader = EventReader(root)
    for message in "ab":
        logged_events(root).info(message)
        assert [event["message"] for event in reader.poll()] == [message]
    storage.remove(f"{root}/a")
    assert not storage.exists(f"{root}/a")


def test_runs_racing_on_one_stage_build_it_once(s3):
    store, built, go = Store("s3://clickmill/race"), [], threading.Barrier(6)

    def race(number):
        go.wait()
        return store.produce("train", "k", lambda _: built.append(number) or {"by": number})

    with ThreadPoolExecutor(6) as pool:
        outputs = list(pool.map(race, range(6)))
    assert len({output.id for output in outputs}) == 1
    assert [outputs[0].manifest["by"]] == built


STALLING_HOLDER = """
import os, signal
from clickmill import storage
from clickmill.storage import lease
from clickmill.storage.store import Store

lease.BEAT_SECONDS = 0.1

def build(folder):
    os.kill(os.getpid(), signal.SIGSTOP)
    storage.write_bytes(folder + "/result", b"stale")
    return {"by": "stale"}

Store("s3://clickmill/takeover").produce("train", "k", build)
"""


def test_a_stalled_holder_is_replaced_and_can_no_longer_publish(s3, quick_beats):
    def build(folder):
        storage.write_bytes(f"{folder}/result", b"fresh")
        return {"by": "fresh"}

    store = Store("s3://clickmill/takeover")
    with subprocess.Popen([sys.executable, "-c", STALLING_HOLDER], stderr=subprocess.PIPE) as stale:
        os.waitpid(stale.pid, os.WUNTRACED)
        output = store.produce("train", "k", build)
        stale.send_signal(signal.SIGCONT)
        assert b"Another run took over" in stale.stderr.read()
    assert store.find("train", "k").manifest["by"] == "fresh"
    assert storage.read_bytes(f"{output.path}/result") == b"fresh"


def test_a_live_holder_keeps_its_lease(s3, quick_beats, monkeypatch):
    place, order, looks = "s3://clickmill/live/lock", [], []
    monkeypatch.setattr(lease, "get", lambda at: looks.append(at) or s3_requests.get(at))

    def wait_for_it():
        with storage.lock(place):
            order.append("second")

    with ThreadPoolExecutor(1) as pool, storage.lock(place):
        pool.submit(wait_for_it)
        wait_until(lambda: order or len(looks) > 2 * lease.MISSED_BEATS)
        order.append("first")
    assert order == ["first", "second"]

"""Workers that are killed, stopped or hung, in a real server on loopback."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import httpx
import psutil
import pytest

from clickmill.serving.supervisor import GRACE_SECONDS
from tests.commands import PROGRAMS, User, eventually
from tests.servers import alive, descendants, stopped_after
from tests.serving.test_connections import HEAD, announcing, connect, model  # noqa: F401
from tests.serving.test_serve import ROW, rank, samples, serving

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
#: A supervisor with short limits, whose workers run the Python statement in its argument.
SUPERVISED = """
import os, signal, socket, sys, time
from clickmill.serving import supervisor
supervisor.GRACE_SECONDS, supervisor.SILENT_SECONDS = 1, float(sys.argv[2])
def work(link):
    exec(sys.argv[1], globals(), {"link": link})
supervisor.Supervisor(work, 1, lambda _: print("ready", flush=True)).run(socket.socket())
"""


def workers(process):
    return alive(psutil.Process(process.pid).children())


def new_worker(process, known):
    """Wait for a worker that is not among the ``known``, and add it to them."""
    found = eventually(lambda: {*workers(process)} - known, 30, 0.005).pop()
    known.add(found)
    return found


def replaced(log):
    """The pids of the workers that the log says were replaced."""
    return sorted(map(int, re.findall(r"Worker (\d+) ended .* Another takes", "".join(log))))


def supervised(statement, silent_seconds=120):
    command = [sys.executable, "-c", SUPERVISED, statement, str(silent_seconds)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return stopped_after(subprocess.Popen(command, **pipes))


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.long), 2])
def test_through_twenty_killed_workers_good_requests_are_answered(model, tmp_path, count):  # noqa: F811
    with (
        serving(User(tmp_path), model, "--workers", count) as (process, client),
        ExitStack() as stalled,
    ):
        client.headers["connection"] = "close"
        expected, log = rank(client, [ROW]), []
        reader = threading.Thread(target=log.extend, args=[process.stderr], daemon=True)
        reader.start()
        # For its first replacement the supervisor imports torch, whose ldconfig is no worker.
        known, family = {*workers(process)}, descendants(process)
        for worker in known:
            worker.kill()
        eventually(lambda: not alive(known), 30)
        assert rank(client, [ROW]) == expected

        for number in range(20):
            # Every other one is killed while it starts.
            worker = new_worker(process, known)
            if number % 2:
                for start in (HEAD, announcing(100)) * 100:
                    connect(stalled, client, start)
                assert rank(client, [ROW]) == expected
            family += descendants(process)
            if number == 7:  # SIGTERM would wait for the stalled bodies.
                stalled.close()
            worker.send_signal({5: signal.SIGSTOP, 7: signal.SIGTERM}.get(number, signal.SIGKILL))
            eventually(lambda worker=worker: not alive([worker]), 30, 0.005)
            stalled.close()
        assert rank(client, [ROW]) == expected
        eventually(lambda: replaced(log) == sorted(worker.pid for worker in known), 30)
        eventually(lambda: len(workers(process)) == count, 30)
        versions = lambda: [key for key in samples(client) if key[0] == "clickmill_model_version"]  # noqa: E731
        eventually(lambda: len(versions()) == count, 30)

        family += descendants(process)
        workers(process)[0].suspend()
        process.terminate()
        assert process.wait(GRACE_SECONDS) == 0
        eventually(lambda: not alive(family), 30)
        reader.join(30)
        assert len(replaced(log)) == count + 20
        assert "Traceback" not in "".join(log)


def test_a_worker_that_cannot_start_is_tried_again_and_dies_with_the_server(model, tmp_path):  # noqa: F811
    folder = shutil.copytree(model, tmp_path / "export")
    with serving(User(tmp_path), folder) as (process, client):
        client.headers["connection"] = "close"
        expected = rank(client, [ROW])
        away = folder.rename(tmp_path / "away")
        workers(process)[0].kill()
        assert any("is not a folder with a model.pt" in line for line in process.stderr)
        away.rename(folder)
        assert rank(client, [ROW]) == expected
        family = descendants(process)
        process.kill()
        eventually(lambda: not alive(family), 30)


def test_it_serves_under_ulimit_d_of_one_and_a_half_gigabytes(model, tmp_path):  # noqa: F811
    command = ["prlimit", "--data=1500000000", PROGRAMS / "clickmill", "serve", model, "--port=0"]
    # Each thread's stack counts too, and libraries start one for each core.
    threads = os.environ | {"OMP_NUM_THREADS": "2"}
    started = subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=tmp_path, env=threads
    )
    with stopped_after(started) as process, httpx.Client(timeout=120) as client:
        client.base_url = process.stdout.readline().split()[-1]
        assert len(rank(client, [ROW] * 10_000)["probabilities"]) == 10_000


def test_a_wrong_model_is_one_error(tmp_path):
    done = User(tmp_path).run("serve", "nowhere", "--workers", 3, "--port", 0, status=2)
    assert (done.stdout, done.stderr.count("nowhere is not a folder")) == ("", 1)


def test_a_worker_that_falls_silent_is_replaced():
    with supervised("link.ready(None); time.sleep(600)", silent_seconds=0.5) as process:
        known = set()
        first, _ = new_worker(process, known), new_worker(process, known)
        assert not alive([first])


def test_sigterm_ends_a_worker_that_ignores_it():
    deaf = "signal.signal(signal.SIGTERM, signal.SIG_IGN); link.ready(None); time.sleep(600)"
    with supervised(deaf) as process:
        assert process.stdout.readline() == "ready\n"
        family = descendants(process)
        process.terminate()
        assert process.wait(30) == 0
        assert not alive(family)


def test_a_server_whose_workers_never_start_gives_up():
    with supervised("os.kill(os.getpid(), signal.SIGKILL)") as process:
        assert "keep dying while they load the model (Killed)" in process.communicate(timeout=60)[1]

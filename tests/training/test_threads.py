import subprocess
import sys

import pytest
import torch

from clickmill.core.resources import cores
from clickmill.training.table_update import on_every_thread

COUNT_SLEEPS = """
import resource, threading, time, torch
from clickmill.training.threads import without_spinning

def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(200):
        torch.empty(100_000).fill_(1)
        until = time.perf_counter() + 0.0002
        while time.perf_counter() < until:
            pass
    print(resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before)

held, done = threading.Event(), threading.Event()
sleeps()
holder = threading.Thread(target=without_spinning, args=[lambda: held.set() or done.wait()])
holder.start(), held.wait()
sleeps()
done.set(), holder.join(), time.sleep(0.5)
sleeps()
"""


def test_each_thread_gets_its_number():
    calls, threads = [], torch.get_num_threads()
    on_every_thread(lambda *given: calls.append(given))
    assert sorted(calls) == [(thread, threads) for thread in range(threads)]


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        on_every_thread(lambda thread, threads: 1 / (threads - 1 - thread))


@pytest.mark.skipif(cores() < 2, reason="needs two cores")
def test_spinning_stops_and_starts_again(monkeypatch):
    monkeypatch.setenv("GOMP_SPINCOUNT", "infinite")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    printed = subprocess.check_output([sys.executable, "-c", COUNT_SLEEPS])
    before, during, after = map(int, printed.split())
    assert max(before, after) < 50 < during

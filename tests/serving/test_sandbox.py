"""The processes that read large bodies: their limits, and their deaths."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from clickmill.serving import bodies
from clickmill.serving.sandbox import MOST_MEMORY, OverLimit, Sandbox
from tests.commands import eventually


def test_the_sandbox_outlasts_its_limits_and_the_death_of_its_processes():
    with closing(Sandbox(bodies.__name__)) as sandbox:
        with pytest.raises(OverLimit):
            sandbox.call(os.urandom, 2 * MOST_MEMORY)
        with pytest.raises(ValueError, match="invalid literal"):
            sandbox.call(int, "a")
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            sandbox.call(divmod, 1, 0)
        for victims in ([os.getpid], [os.getppid, os.getpid]):
            processes = [psutil.Process(sandbox.call(each)) for each in victims]
            for process in processes:
                process.send_signal(signal.SIGKILL)
            eventually(lambda runner=processes[-1]: has_ended(runner), 30, 0.01)
            assert sandbox.call(abs, -2) == 2
        with ThreadPoolExecutor(4) as pool:
            assert [*pool.map(lambda n: sandbox.call(abs, -n), range(50))] == [*range(50)]
        family = [psutil.Process(sandbox.call(each)) for each in (os.getppid, os.getpid)]
    eventually(lambda: all(map(has_ended, family)), 30, 0.01)


def test_a_call_whose_process_is_killed_is_tried_once_more(tmp_path, monkeypatch):
    monkeypatch.setattr("clickmill.serving.sandbox._RETRY_SECONDS", 60)
    die = "import os; os.kill(os.getpid(), 9)"
    with closing(Sandbox(bodies.__name__)) as sandbox:
        once = f"import os\nif not os.path.exists(p := '{tmp_path}/died'): os.mkdir(p); {die}"
        assert sandbox.call(exec, once, {}) is None
        assert (tmp_path / "died").exists()
        with pytest.raises(OverLimit):
            sandbox.call(exec, die, {})


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

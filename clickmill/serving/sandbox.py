"""Calls functions in another process, within hard limits on their memory and processor time.

A few bytes of Parquet can unpack to any size, whatever its metadata says, and some text takes
minutes to normalise. Neither can be told in advance, and only a process can be stopped halfway. A
helper imports the libraries once and forks the process that takes the calls, so that a new one
costs milliseconds. Both end when their sockets close.
"""

import gc
import os
import pickle
import resource
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any, BinaryIO, TypeVar, cast

import psutil

from clickmill.core.process import lasting_imports

T = TypeVar("T")
#: What one call may use. Time on the processor, unlike the clock's, is the same on a busy machine.
MOST_MEMORY, MOST_SECONDS = 240 * 10**6, 1.25
#: The caller looks at the memory so often. In between, the kernel holds it to a looser limit. That
#: cannot be the only one, because pydantic's parser may hang where a small allocation fails.
_WATCH_MILLISECONDS, _MOST_ADDRESSES = 2, 3 * MOST_MEMORY
#: A call that has hung is ended after so many seconds on the clock.
_HUNG_SECONDS = 20
#: A process that keeps so much after a call is replaced, so that the next has the whole limit.
_MOST_KEPT = MOST_MEMORY // 4
#: Arrow's own allocator reserves a gigabyte of addresses, in which the limit would not be felt.
_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}


class OverLimit(Exception):
    """A call needed more than ``MOST_MEMORY`` or ``MOST_SECONDS``."""


class Sandbox:
    """Runs the functions of one module, one call at a time. Any thread may call it."""

    def __init__(self, module: str) -> None:
        self._module, self._lock = module, threading.Lock()
        self._start_helper()
        self._runner = _Runner(self._control)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """The function's result or its ``ValueError``. Raises ``OverLimit`` if it is stopped."""
        with self._lock:
            try:
                _write(self._runner.link, (function, arguments))
            except ConnectionError:  # It was killed before it had the call.
                self._replace_runner()
                _write(self._runner.link, (function, arguments))
            try:
                result, error = self._runner.outcome()
            except (EOFError, ConnectionError, pickle.UnpicklingError, psutil.NoSuchProcess):
                self._replace_runner()
                raise OverLimit from None
            if self._runner.is_bloated():
                self._replace_runner()
        if error:
            raise error
        return result

    def close(self) -> None:
        with self._lock:
            self._runner.end()
            self._end_helper()

    def _replace_runner(self) -> None:
        self._runner.end()
        try:
            self._runner = _Runner(self._control)
        except (EOFError, ConnectionError):  # The helper was killed.
            self._end_helper()
            self._start_helper()
            self._runner = _Runner(self._control)

    def _start_helper(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, self._module],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | _ENVIRONMENT,
                start_new_session=True,  # Ctrl-C leaves it to finish the requests under way.
            )

    def _end_helper(self) -> None:
        self._control.close()
        self._helper.kill()
        self._helper.wait()


class _Runner:
    """The caller's side of the process that takes the calls. Making one has the helper fork it."""

    def __init__(self, control: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(control, [b"."], [theirs.fileno()])
            self.link = cast(BinaryIO, ours.makefile("rwb"))
            self._answered = select.poll()
            self._answered.register(ours, select.POLLIN)
        self._process = psutil.Process(pickle.load(self.link))
        self._at_start = self._process.memory_info().rss
        #: The most growth that was seen since the memory that it keeps was last looked at.
        self._peak = 0

    def outcome(self) -> Any:
        """Wait for the end of a call. The process is killed if it takes too much memory."""
        while not self._answered.poll(_WATCH_MILLISECONDS):
            self._peak = max(self._peak, self._growth())
            if self._peak > MOST_MEMORY:
                self._process.kill()
        return pickle.load(self.link)

    def is_bloated(self) -> bool:
        peak, self._peak = self._peak, 0
        with suppress(psutil.NoSuchProcess):
            return peak > _MOST_KEPT and self._growth() > _MOST_KEPT
        return True

    def _growth(self) -> int:
        return self._process.memory_info().rss - self._at_start

    def end(self) -> None:
        """Kill the process, and wait until its memory is free."""
        with suppress(psutil.NoSuchProcess):
            self._process.kill()
        if not self.link.closed:
            with suppress(ConnectionError), self.link:
                self.link.read()


def _write(link: BinaryIO, message: Any) -> None:
    pickle.dump(message, link, protocol=5)  # This protocol sends arrays without a copy.
    link.flush()


def _run_helper(module: str) -> None:
    """Fork a process for each socket that arrives on standard input."""
    for ignored in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(ignored, signal.SIG_IGN)
    with lasting_imports():
        import_module(module)
    with socket.socket(fileno=0) as control:
        while sockets := socket.recv_fds(control, 1, 1)[1]:
            with socket.socket(fileno=sockets[0]) as link:
                if os.fork() == 0:
                    try:
                        control.close()
                        _take_calls(cast(BinaryIO, link.makefile("rwb")))
                    finally:
                        os._exit(0)


def _take_calls(link: BinaryIO) -> None:
    """Answer calls until the socket closes or a limit is passed. The caller sees the end."""
    # Libraries that run out of memory print to standard error, and some abort.
    os.dup2(sys.stdout.fileno(), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    most = psutil.Process().memory_info().vms + _MOST_ADDRESSES
    with suppress(ValueError):  # The whole server has a lower limit.
        resource.setrlimit(resource.RLIMIT_AS, (most, resource.getrlimit(resource.RLIMIT_AS)[1]))
    gc.set_threshold(50_000)  # Parsing makes many objects, and no cycles.
    _write(link, os.getpid())
    while True:
        _write(link, _outcome(*pickle.load(link)))


def _outcome(function: Callable[..., Any], arguments: Any) -> tuple[Any, Exception | None]:
    # The signal of either timer ends the process.
    signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
    signal.alarm(_HUNG_SECONDS)
    try:
        return function(*arguments), None
    except MemoryError:
        raise
    except ValueError as error:
        return None, error
    except Exception:
        return None, RuntimeError(traceback.format_exc())
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.alarm(0)


if __name__ == "__main__":
    _run_helper(sys.argv[1])

"""Calls functions in another process, within hard limits on their memory and processor time.

A few bytes of Parquet can unpack to any size, whatever its metadata says, and some text takes
minutes to normalise. Neither can be told in advance, and only a process can be stopped halfway. A
helper imports the libraries once and forks the processes that take the calls, so that a new one
costs milliseconds. All end when their sockets close.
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
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from queue import LifoQueue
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
#: A call whose process dies sooner than this, and not by the caller's hand, is tried once more.
_RETRY_SECONDS = 0.25
#: A process that keeps so much after a call is replaced, so that the next has the whole limit.
_MOST_KEPT = MOST_MEMORY // 4
#: Arrow's own allocator reserves a gigabyte of addresses, in which the limit would not be felt.
_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
_DEATHS = (EOFError, ConnectionError, pickle.UnpicklingError, psutil.NoSuchProcess)


class OverLimit(Exception):
    """A call needed more than ``MOST_MEMORY`` or ``MOST_SECONDS``."""


class Sandbox:
    """Runs the functions of one module, one call at a time in each process. It is thread-safe."""

    def __init__(self, module: str, processes: int = 1) -> None:
        self._module, self._processes, self._forking = module, processes, threading.Lock()
        self._start_helper()
        # The process that was used last has the warmest caches.
        self._idle: LifoQueue[_Runner] = LifoQueue()
        for _ in range(processes):
            self._idle.put(_Runner(self._control))

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """The function's result or its ``ValueError``. Raises ``OverLimit`` if it is stopped."""
        runner = self._idle.get()
        try:
            for _ in range(2):
                started = time.monotonic()
                outcome = runner.outcome(function, arguments)
                is_over = runner.peak > MOST_MEMORY or time.monotonic() - started > _RETRY_SECONDS
                if not outcome or runner.is_bloated():
                    runner = self._replacement(runner)
                if outcome or is_over:
                    break
        finally:
            self._idle.put(runner)
        result, error = outcome or (None, OverLimit())
        if error:
            raise error
        return cast(T, result)

    def close(self) -> None:
        """End the processes, once the calls under way have returned."""
        runners = [self._idle.get() for _ in range(self._processes)]
        for runner in runners:
            runner.end()
        self._end_helper()

    def _replacement(self, runner: "_Runner") -> "_Runner":
        runner.end()
        with self._forking:
            try:
                return _Runner(self._control)
            except _DEATHS:  # The helper was killed.
                self._end_helper()
                self._start_helper()
                return _Runner(self._control)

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
    """The caller's side of a process that takes calls. Making one has the helper fork it."""

    def __init__(self, control: socket.socket) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            socket.send_fds(control, [b"."], [theirs.fileno()])
            self.link = cast(BinaryIO, ours.makefile("rwb"))
            self._answered = select.poll()
            self._answered.register(ours, select.POLLIN)
        self._process = psutil.Process(pickle.load(self.link))
        self._at_start = self._process.memory_info().rss
        #: The most growth that was seen during the latest call.
        self.peak = 0

    def outcome(self, *call: Any) -> tuple[Any, Exception | None] | None:
        """A call's result and error, or None if the process ends. Too much memory ends it."""
        self.peak = 0
        if self.link.closed:  # Its replacement could not be started.
            return None
        try:
            _write(self.link, call)
            while not self._answered.poll(_WATCH_MILLISECONDS):
                self.peak = max(self.peak, self._growth())
                if self.peak > MOST_MEMORY:
                    self._process.kill()
            return pickle.load(self.link)
        except _DEATHS:
            return None

    def is_bloated(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self.peak > _MOST_KEPT and self._growth() > _MOST_KEPT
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

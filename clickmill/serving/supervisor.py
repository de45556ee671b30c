"""The server's first process: it forks the workers, replaces those that die or hang, and ends them.

uvicorn's own supervisor waits for one worker at a time, deaf to signals, and each of its workers
takes seconds to import the libraries again.
"""

import importlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil

from clickmill.core.errors import ClickmillError
from clickmill.core.process import die_with, lasting_imports

#: After SIGTERM. It is within the 30 s that Kubernetes waits.
GRACE_SECONDS = 20
#: A worker is killed when it has been stopped, as by SIGSTOP, or has been silent for this time.
#: Loading a large model holds the GIL, and so silences it.
STOPPED_SECONDS, SILENT_SECONDS = 1, 120
#: The pause after a worker has raised an error.
RETRY_SECONDS = 2
#: A server whose workers have each died this often before any was ready gives up.
_MOST_FALSE_STARTS = 5
_TICK_SECONDS = 0.1
_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Ready:
    announcement: Any
    uses_torch: bool


@dataclass(frozen=True)
class SupervisorLink:
    """A worker's line to its supervisor."""

    pipe: Connection
    #: Whether the server was up before this worker started.
    is_replacement: bool
    #: The current folder that the server was started in.
    folder: str

    def ready(self, announcement: Any) -> None:
        """Say that the worker is serving. From now on it must ``beat``."""
        self.pipe.send(_Ready(announcement, "torch" in sys.modules))

    def beat(self) -> None:
        self.pipe.send(None)
        _return_to(self.folder)

    def leave(self) -> None:
        """Say that the worker takes no more connections, so that it is replaced at once."""
        self.pipe.close()


@dataclass
class _Child:
    process: multiprocessing.process.BaseProcess
    pipe: Connection
    is_ready: bool = False
    silent_seconds: float = 0
    stopped_seconds: float = 0


class Supervisor:
    """Keeps ``count`` processes running ``work``. It must have no threads or open connections."""

    def __init__(
        self, work: Callable[[SupervisorLink], None], count: int, on_ready: Callable[[Any], None]
    ) -> None:
        self._work, self._count, self._on_ready = work, count, on_ready
        self._folder = os.getcwd()
        self._children: list[_Child] = []
        self._first: _Ready | None = None
        self._false_starts, self._next_start = 0, 0.0
        self._end_by: float | None = None

    def run(self, listener: socket.socket) -> None:
        """Supervise until SIGTERM or SIGINT. An error before any worker is ready is raised here.

        The listener stays open meanwhile, so connections wait in its queue for a new worker.
        """
        earlier = {number: signal.signal(number, self._end) for number in _SIGNALS}
        try:
            while self._end_by is None:
                serving = sum(not child.pipe.closed for child in self._children)
                if time.monotonic() >= self._next_start:
                    for _ in range(self._count - serving):
                        self._start()
                self._watch()
            listener.close()
            while self._children and time.monotonic() < self._end_by:
                # Repeated, because a worker that has only just been forked ignores it.
                for child in self._children:
                    child.process.terminate()
                self._watch()
        finally:
            for child in self._children:
                child.process.kill()
                child.process.join()
            for number, handler in earlier.items():
                signal.signal(number, handler)

    def _end(self, *_: object) -> None:
        self._end_by = self._end_by or time.monotonic() + GRACE_SECONDS

    def _start(self) -> None:
        _return_to(self._folder)
        if self._first and self._first.uses_torch:
            with lasting_imports():  # Only the first replacement waits for this.
                importlib.import_module("torch")
        ours, theirs = multiprocessing.Pipe(duplex=False)
        link = SupervisorLink(theirs, is_replacement=self._first is not None, folder=self._folder)
        context = multiprocessing.get_context("fork")
        process = context.Process(target=self._in_worker, args=(link, os.getpid()))
        with theirs:
            process.start()
        self._children.append(_Child(process, ours))

    def _in_worker(self, link: SupervisorLink, parent: int) -> None:
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        die_with(parent)
        try:
            self._work(link)
        except Exception as error:
            if not isinstance(error, ClickmillError):
                error.add_note(traceback.format_exc())
            link.pipe.send(error)
            sys.exit(1)

    def _watch(self) -> None:
        started = time.monotonic()
        spoke = wait([c.pipe for c in self._children if not c.pipe.closed], _TICK_SECONDS)
        # Time for which this process was stopped too, as by Ctrl-Z, is not held against a worker.
        passed = min(time.monotonic() - started, 2 * _TICK_SECONDS)
        for child in [*self._children]:
            if child.pipe in spoke:
                self._hear(child)
            elif (code := child.process.exitcode) is None:
                self._kill_if_hung(child, passed)
            elif child.pipe.closed or not child.pipe.poll():
                self._remove(child, code)

    def _hear(self, child: _Child) -> None:
        child.silent_seconds = 0
        try:
            message = child.pipe.recv()
        except (EOFError, OSError):
            child.pipe.close()
            return
        if isinstance(message, _Ready):
            child.is_ready = True
            if self._first is None:
                self._first = message
                self._on_ready(message.announcement)
        elif isinstance(message, Exception):
            if self._first is None:
                raise message
            cause = getattr(message, "__notes__", [message])[-1]
            _logger.error("Worker %s failed: %s", child.process.pid, cause)
            self._next_start = time.monotonic() + RETRY_SECONDS

    def _kill_if_hung(self, child: _Child, passed: float) -> None:
        is_stopped = psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED
        child.stopped_seconds = child.stopped_seconds + passed if is_stopped else 0
        child.silent_seconds += passed if child.is_ready else 0
        if child.stopped_seconds > STOPPED_SECONDS or child.silent_seconds > SILENT_SECONDS:
            _logger.warning("Worker %s hangs, so it is killed.", child.process.pid)
            child.process.kill()
            child.stopped_seconds = child.silent_seconds = 0

    def _remove(self, child: _Child, code: int) -> None:
        child.pipe.close()
        self._children.remove(child)
        if self._end_by:
            return
        how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        _logger.warning("Worker %s ended (%s). Another takes its place.", child.process.pid, how)
        self._false_starts += 1
        if self._first is None and self._false_starts >= _MOST_FALSE_STARTS * self._count:
            raise ClickmillError(
                f"The workers keep dying while they load the model ({how}). Each holds a copy "
                "of it, so give the server more memory or fewer --workers."
            )


def _return_to(folder: str) -> None:
    """Enter the folder again if a restore has replaced it. torch cannot load in a deleted one."""
    with suppress(FileNotFoundError):
        if os.getcwd() == folder:
            return
    try:
        os.chdir(folder)
    except OSError:
        os.chdir("/")

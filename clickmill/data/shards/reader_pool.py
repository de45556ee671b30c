"""Reading a rank's training rows in several processes, into memory that they share with it.

A GPU takes more rows than one core reads, and threads would take the GIL from the step.
"""

import itertools
import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Literal

import numpy as np

from clickmill.core.process import die_with
from clickmill.data.shards.sampler import Sampler, ShuffleWindow, Steps, WindowReader
from clickmill.schema.rows import Rows

#: One window is used while the next is read.
_BUFFERS = 2
_ALIGNMENT = 64


def pooled_rounds(
    sampler: Sampler, start: int, stop: int, rank: int, ranks: int, processes: int
) -> Iterator[Steps]:
    """As ``Sampler.rounds``, but each result is overwritten once the next one is asked for.

    The processes end with the thread that takes the first result.
    """
    whole, windows = WindowReader(sampler, rank, ranks), sampler.windows(start, stop)
    with ExitStack() as held:
        # Unlike /dev/shm, which containers keep small, this is only limited by memory.
        memory = held.enter_context(open(os.memfd_create("clickmill-windows"), "rb"))
        path = f"/proc/{os.getpid()}/fd/{memory.fileno()}"
        buffers = _buffers(path, sampler, ranks, "w+")
        readers = [held.enter_context(closing(_Reader())) for _ in range(processes)]
        # A copy of the shards has no open files.
        shards = replace(sampler.rows.shards)
        sent = replace(sampler, rows=replace(sampler.rows, shards=shards))
        for number, reader in enumerate(readers):
            reader.send((path, sent, rank, ranks, number, processes))

        def ask_for_next(buffer: int) -> ShuffleWindow | None:
            if window := next(windows, None):
                for reader in readers:
                    reader.send((window, buffer))
            return window

        coming, turn = ask_for_next(0), 0
        while window := coming:
            for reader in readers:
                reader.wait()
            rows = buffers[turn][: window.steps * sampler.rows_per_rank(ranks)]
            turn = (turn + 1) % _BUFFERS
            coming = ask_for_next(turn)
            yield _without_old_padding(whole.steps(window, rows))


class _Reader:
    """The rank's handle on one reader process."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, os.getpid()), daemon=True)
        with theirs:
            self._process.start()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # ``wait`` then says why.
            self._pipe.send(message)

    def wait(self) -> None:
        """Wait until the process has filled its window, and raise any error that it had."""
        try:
            error = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            status = self._process.exitcode
            raise ChildProcessError(f"a reader process ended with status {status}") from None
        if error:
            raise error

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()


def _serve(pipe: Connection, parent: int) -> None:
    die_with(parent)
    # A scheduler signals all of a job's processes, and the rank needs rows until it has saved.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    path, sampler, rank, ranks, index, processes = pipe.recv()
    reader = WindowReader(sampler, rank, ranks, reader=index, readers=processes)
    buffers = _buffers(path, sampler, ranks, "r+")
    while True:
        window, buffer = pipe.recv()
        try:
            reader.fill(window, buffers[buffer])
        except Exception as error:
            error.add_note(f"In a process that reads rows:\n{traceback.format_exc()}")
            pipe.send(error)
        else:
            pipe.send(None)


def _buffers(path: str, sampler: Sampler, ranks: int, mode: Literal["w+", "r+"]) -> list[Rows]:
    """The buffers for windows, as views of a file that every process maps."""
    count = min(sampler.window_steps, sampler.steps_per_epoch) * sampler.rows_per_rank(ranks)
    one = Rows.blank(sampler.rows.shards.schema, 1)
    arrays = _arrays(one) * _BUFFERS
    sizes = [-(-count * each.nbytes // _ALIGNMENT) * _ALIGNMENT for each in arrays]
    memory = np.memmap(path, np.uint8, mode, shape=sum(sizes))
    views = (
        np.ndarray((count, *each.shape[1:]), each.dtype, memory, start)
        for each, start in zip(arrays, itertools.accumulate([0, *sizes]), strict=False)
    )
    return [
        Rows(next(views), next(views), next(views), {name: next(views) for name in one.extras})
        for _ in range(_BUFFERS)
    ]


def _without_old_padding(steps: Steps) -> Steps:
    """Zero the padding of short batches, where the buffer holds rows of an earlier window."""
    for step in np.flatnonzero(steps.real < steps.batch_size).tolist():
        for array in _arrays(steps.part(step, step + 1).rows):
            array[steps.real[step] :] = 0
    return steps


def _arrays(rows: Rows) -> list[np.ndarray]:
    return [rows.labels, rows.dense, rows.ids, *rows.extras.values()]

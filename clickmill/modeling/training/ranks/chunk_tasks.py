"""Work on a checkpoint's or a table's chunks, in each rank's threads."""

from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Generic, TypeVar

import torch

from clickmill.core.events import Events
from clickmill.modeling.training.ranks.world import World

T = TypeVar("T")
#: Even one core keeps a few files in flight. Each thread may hold a chunk in memory.
_MIN_THREADS, _MAX_THREADS = 3, 16
_REPORT_SECONDS = 1


class ChunkTasks(Generic[T]):
    """Runs this rank's work on chunks in threads. Every rank must create one, and wait for it."""

    def __init__(self, world: World, calls: Iterable[Callable[[], T]]) -> None:
        self._world = world
        if world.cuda:
            torch.cuda.synchronize(world.device)
        threads = min(max(world.cores, _MIN_THREADS), _MAX_THREADS)
        pool = futures.ThreadPoolExecutor(threads)
        self._futures = [pool.submit(self._call, call) for call in calls]
        pool.shutdown(wait=False)

    @property
    def done(self) -> bool:
        """Whether this rank's calls have finished. The last to start are checked first."""
        return all(future.done() for future in reversed(self._futures))

    def wait(self, label: str, events: Events) -> list[T]:
        """Wait until every rank has finished, and return this rank's results in order.

        The ranks synchronise every second, so none times out on a slower one. Progress is reported
        only when it advances, so the launcher still detects stuck work as a hang.
        """
        waiting, reported = set(self._futures), 0
        while True:
            ended, waiting = futures.wait(waiting, _REPORT_SECONDS, futures.FIRST_EXCEPTION)
            if error := next(filter(None, (future.exception() for future in ended)), None):
                for future in waiting:
                    future.cancel()
                raise error
            left, total = self._world.sum(len(waiting), len(self._futures))
            if total - left > reported and (left or reported):
                events.progress(label, reported := total - left, total, "chunks")
            if not left:
                return [future.result() for future in self._futures]

    def _call(self, call: Callable[[], T]) -> T:
        if not (streams := self._world.streams):
            return call()
        self._world.select_device()
        # On the default stream, each copy would wait for one step and delay the next.
        with torch.cuda.stream(streams.chunks):
            result = call()
        streams.chunks.synchronize()
        return result

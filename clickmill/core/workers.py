"""The executor for parsing and counting: local threads, or a cluster that a caller installs."""

from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from clickmill.core.resources import cores


@dataclass(frozen=True)
class Cluster:
    """An executor that runs calls on other machines."""

    executor: Executor
    #: How many calls it runs at once.
    slots: int


_cluster: ContextVar[Cluster | None] = ContextVar("cluster", default=None)


@contextmanager
def installed(cluster: Cluster) -> Iterator[None]:
    """Send the work of the stages that run within the block to a cluster."""
    token = _cluster.set(cluster)
    try:
        yield
    finally:
        _cluster.reset(token)


@contextmanager
def executor() -> Iterator[Executor]:
    """Yield the executor. Submit picklable top-level functions, which may be run twice."""
    if cluster := _cluster.get():
        yield cluster.executor
        return
    pool = ThreadPoolExecutor(cores() + 2)  # Two extra, as threads also wait for the disk.
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def slots() -> int:
    """How many calls ``executor()`` runs at once."""
    return cluster.slots if (cluster := _cluster.get()) else cores()


def is_remote() -> bool:
    """Whether ``executor()`` is a cluster's."""
    return _cluster.get() is not None

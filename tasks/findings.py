"""The current run's list of findings, which every task adds to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from clickmill.core.findings import Finding

_found: ContextVar[list[Finding] | None] = ContextVar("found", default=None)


@contextmanager
def collecting() -> Iterator[None]:
    """Start an empty list for the block. A retry of the flow starts one too, and checks again."""
    token = _found.set([])
    try:
        yield
    finally:
        _found.reset(token)


def collected() -> list[Finding]:
    """The current run's findings, as a list to read or append to."""
    found = _found.get()
    return [] if found is None else found

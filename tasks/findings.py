"""The one list of a run's findings, which every task adds to."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from clickmill.core.findings import Finding

_found: ContextVar[list[Finding] | None] = ContextVar("found", default=None)


@contextmanager
def collecting() -> Iterator[None]:
    """Begin a new list for the block. A retry runs every check again, and so begins one too."""
    token = _found.set([])
    try:
        yield
    finally:
        _found.reset(token)


def collected() -> list[Finding]:
    """The list of the run that is under way, to read or to add to."""
    found = _found.get()
    return [] if found is None else found

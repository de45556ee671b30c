"""Importing large libraries without the garbage collector's help."""

import gc
import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """For a process of our own: what the block makes lives for good, so never look at it again.

    The collector would walk every module's objects again and again as more are imported, which
    is a fifth of the time of torch, Prefect and MLflow, and once more at exit.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_on:
            gc.enable()


def preload(*modules: str) -> None:
    """The same for a process that has been at work, whose garbage must not be kept for good."""
    if any(module not in sys.modules for module in modules):
        gc.collect()
        with importing():
            for module in modules:
                importlib.import_module(module)

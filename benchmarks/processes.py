"""Each measurement has a process of its own, so that no side runs on the other's libraries."""

import logging
import multiprocessing
import os
import pkgutil
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def in_new_process(function: str, *arguments: Any, cores: int | None = None) -> Any:
    """Call the function at an import path, on all of this process's cores or the first few."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, arguments, cores).result()


def _call(function: str, arguments: tuple[Any, ...], cores: int | None) -> Any:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    # TorchRec's warnings about its own internals would bury the results.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return pkgutil.resolve_name(function)(*arguments)

"""Each measurement has a process of its own, so that no side runs on the other's libraries."""

import logging
import multiprocessing
import os
import pkgutil
import subprocess
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

CLICKMILL = str(Path(sys.executable).with_name("clickmill"))


def in_new_process(function: str, *arguments: Any, cores: int | None = None) -> Any:
    """Call the function at an import path, on all of this process's cores or the first few."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call, function, arguments, cores).result()


def timed_command(command: list[str], folder: str | None = None) -> tuple[float, str]:
    """Its seconds and standard output, on the embedded servers whatever the environment says."""
    elsewhere = ("PREFECT_", "MLFLOW_", "CLICKMILL_")
    env = {name: value for name, value in os.environ.items() if not name.startswith(elsewhere)}
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, done.stdout


def timed_clickmill(*words: object) -> tuple[float, str]:
    """The seconds and standard output of ``clickmill WORDS``. A failure ends the benchmark."""
    return timed_command([CLICKMILL, *map(str, words)])


def _call(function: str, arguments: tuple[Any, ...], cores: int | None) -> Any:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    # TorchRec's warnings about its own internals would bury the results.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    return pkgutil.resolve_name(function)(*arguments)

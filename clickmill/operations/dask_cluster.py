"""Running the stages that parse and count, and ``predict``, on a Dask cluster."""

import importlib.metadata
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from clickmill.config.recipe import Recipe
from clickmill.core import workers
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.urls import is_remote
from clickmill.formats.manifests import Source
from clickmill.storage.store import Store

_STAGES = ("preprocess", "features", "held_out")
CONNECT_SECONDS = 30
_WORKER_SECONDS = 300


def cluster_for(
    stage: str, key: str, redo: bool, recipe: Recipe, store: Store, sources: Sequence[Source]
) -> AbstractContextManager[None]:
    """Within the block the stage works on the recipe's cluster, if it has one and work to do."""
    address = recipe.data.dask_address
    if address is None or stage not in _STAGES or (not redo and store.find(stage, key)):
        return nullcontext()
    sides = {source.day: source.path for source in sources if source.role == "join"}
    places = [*(source.path for source in sources[:1]), *sides.values(), store.root]
    return cluster_at(address, "data.dask_address", places)


@contextmanager
def cluster_at(address: str, setting: str, places: Sequence[str]) -> Iterator[None]:
    """Run the block's parallel work on a cluster, whose workers must see the local ``places``."""
    try:
        from distributed import Client, KilledWorker
    except ModuleNotFoundError as error:
        raise UserError(
            f"{setting} needs the package {error.name}. Install clickmill with its dask extra."
        ) from None
    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise UserError(
            f"No Dask scheduler answers at {address}. Start it, or correct {setting}."
        ) from None
    with client:
        _check_workers(client, address, [place for place in places if not is_remote(place)])
        # Not pure: a call's result is the file that it writes, so none may be served from memory.
        cluster = workers.Cluster(client.get_executor(pure=False), sum(client.nthreads().values()))
        try:
            with workers.installed(cluster):
                yield
        except (CancelledError, KilledWorker) as error:
            raise ClickmillError(
                f"The Dask cluster at {address} lost its scheduler, or several workers on one "
                f"piece ({type(error).__name__}). Check its logs and memory, then run the same "
                "command again."
            ) from None


def _check_workers(client: Any, address: str, paths: Sequence[str]) -> None:
    try:
        client.wait_for_workers(1, timeout=_WORKER_SECONDS)
    except TimeoutError:
        raise ClickmillError(
            f"The Dask scheduler at {address} has had no worker for {_WORKER_SECONDS} s. Start "
            "some, then run the same command again."
        ) from None
    ours = importlib.metadata.version("clickmill")
    found = client.run(importlib.metadata.version, "clickmill", on_error="return")
    for worker, version in found.items():
        # Any other error is from a worker that has just died, which Dask makes up for.
        if isinstance(version, str | ImportError) and version != ours:
            raise UserError(f"The Dask worker {worker} lacks clickmill {ours}. Install it there.")
    for path in paths:
        for worker, seen in client.run(os.path.exists, path, on_error="ignore").items():
            if not seen:
                raise UserError(
                    f"The Dask worker {worker} cannot see {path}. Put the data and the output "
                    "on a disk that the workers share, or use s3:// addresses."
                )

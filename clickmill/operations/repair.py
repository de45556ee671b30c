"""Repairing the stage store: a damaged file is made again, so that the run can continue."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TypeVar

from clickmill import storage
from clickmill.core.errors import DamagedError
from clickmill.core.events import Events
from clickmill.operations.run import Run, damaged_start, with_indexes
from clickmill.operations.stages import with_id_rule
from clickmill.storage.store import LISTED, MANIFEST, SUMMARY, Spec, Store

T = TypeVar("T")


def with_repair(run: Run, work: Callable[[], T], events: Events) -> T:
    """Call ``work``, and after a damaged file repair that and retry. Each file gets one repair."""
    repaired: set[str] = set()
    reopened: list[list[str]] = []
    store, train = run.workspace.store, run.recipe.train
    given = tuple(f"{folder}/" for folder in (train.warm_start, train.resume_from) if folder)
    while True:
        try:
            if reopened:
                _complete(run, reopened)
                reopened.clear()
            return work()
        except DamagedError as error:
            location, downloads = error.location or "", run.journal.shared_downloads
            if location.startswith(f"{downloads}/"):
                raise damaged_start(error, downloads) from None
            parts = store.parts_of(location)
            # The file's name leaves out the attempt, which changes when a stage runs again.
            file = "/".join(parts[:2] + parts[3:])
            if len(parts) < 3 or file in repaired or location.startswith(given):
                raise
            repaired.add(file)
            events.note("damage", f"{error} It is made again.")
            if _invalidate(store, *parts):
                reopened.append(parts[:3])


@contextmanager
def no_repair_once_registered(run: Run, events: Events) -> Iterator[None]:
    """Only report damage in the outputs of a run that has registered its model.

    A repair would replace the version's files.
    """
    try:
        yield
    except DamagedError as error:
        outputs = run.journal.outputs().values()
        own = [each for each in outputs if (error.location or "").startswith(f"{each.path}/")]
        if not (own and run.journal.read().get("registration")):
            raise
        advice = f"The version is whole, but has no report. Use --redo {own[0].stage}."
        events.note("damage", f"{error} {advice}")


def _invalidate(store: Store, stage: str, key: str, attempt: str, *names: str) -> bool:
    """Take a damaged file out of use. Returns whether its output must be completed in place."""
    folder = storage.join(store.root, stage, key, attempt)
    if names and stage in LISTED and stage != SUMMARY:  # No list needs its summary.
        part = PurePosixPath(*names).stem
        store.reopen(stage, key, attempt, (f"{part}.arrow", f"{part}.json"))
        return True
    if storage.exists(storage.join(folder, MANIFEST)):
        store.discard(folder)
    else:  # The key's pointer, or a record of an attempt that is not finished.
        storage.remove(storage.join(folder, *names))
    return False


def _complete(run: Run, reopened: Sequence[Sequence[str]]) -> None:
    """Make lost shards again in their places, so that the outputs made from them stay valid."""
    from clickmill.data import preprocessing

    store = run.workspace.store
    recipe = with_id_rule(with_indexes(run).resolved, Events())
    scratch = storage.join(store.root, "repair", uuid.uuid4().hex)
    spec = Spec("preprocess", recipe, store.root, f"{scratch}/list", sources=run.sources)
    try:
        preprocessing.run(spec, Events())
    finally:
        storage.remove(scratch)
    # These were made under other settings than this run's.
    left = {attempt for kind, key, attempt in reopened if store.find(kind, key) is None}
    for path, attempts in store.shard_lists().items() if left else ():
        if left & attempts:
            store.discard(path)

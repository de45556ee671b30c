"""Repairing the stage store: a damaged file is made again, so that the run can continue."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import TypeVar

from clickmill import storage
from clickmill.core.errors import DamagedError
from clickmill.core.events import Events
from clickmill.operations.run import Run, damaged_start, with_indexes
from clickmill.operations.stages import with_id_rule
from clickmill.storage.store import MANIFEST, Spec

T = TypeVar("T")


def with_repair(run: Run, work: Callable[[], T], events: Events) -> T:
    """Call ``work``, and after a damaged file repair that and retry. Each file gets one repair."""
    repaired: set[str] = set()
    store, train = run.workspace.store, run.recipe.train
    given = tuple(f"{folder}/" for folder in (train.warm_start, train.resume_from) if folder)
    while True:
        try:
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
            _repair(run, events, *parts)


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


def _repair(run: Run, events: Events, stage: str, key: str, attempt: str, *names: str) -> None:
    store = run.workspace.store
    folder = storage.join(store.root, stage, key, attempt)
    if names and stage == "parse":
        _parse_again(run, events, key, attempt, PurePosixPath(*names).stem)
    elif storage.exists(storage.join(folder, MANIFEST)):
        store.discard(folder)
    else:  # The key's pointer, or a record of an attempt that is not finished.
        storage.remove(storage.join(folder, *names))


def _parse_again(run: Run, events: Events, key: str, attempt: str, part: str) -> None:
    """Parse one shard again in place, so that the outputs made from the file stay valid."""
    from clickmill.data.shards.preprocess import parse_without_outliers

    store = run.workspace.store
    store.reopen("parse", key, attempt, (f"{part}.arrow", f"{part}.json"))
    recipe = with_id_rule(with_indexes(run).resolved, Events())
    folder = storage.join(store.root, "parse", key, attempt)
    spec = Spec("preprocess", recipe, store.root, folder, sources=run.sources)
    parse_without_outliers(spec, recipe.columns.to_read(), events)
    if store.find("parse", key) is None:  # It was parsed under other settings than this run's.
        for path, attempts in store.shard_lists().items():
            if attempt in attempts:
                store.discard(path)

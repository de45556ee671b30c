"""Finds what a checkpoint with joins or histories lacks: its run's files and lookup tables."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from clickmill import storage
from clickmill.core.errors import ClickmillError, UserError
from clickmill.core.events import Events
from clickmill.data.preprocessing import newest_lookups
from clickmill.modeling.checkpoints.index import read_index
from clickmill.modeling.evaluation.measuring import LabelledRows
from clickmill.modeling.export.lookup_files import WriteLookups, copy_lookups, write_lookups
from clickmill.operations.registry.locating import export_at, is_in_mlflow
from clickmill.schema.columns import Schema
from clickmill.serving.from_checkpoint import OwnRun
from clickmill.serving.loading import damage_named
from clickmill.storage.store import MANIFEST, Spec
from clickmill.storage.workspace import Journal, Workspace

#: A checkpoint lies at most so many folders below its stage's.
_DEPTH = 2


@contextmanager
def own_run(workspace: Workspace, location: str, folder: str, events: Events) -> Iterator[OwnRun]:
    """What is left of the run of the checkpoint at a location, whose files are in ``folder``."""
    schema = Schema.from_json(read_index(folder).schema)
    if not (schema.joined or schema.past):
        yield OwnRun()
        return
    with ExitStack() as stack:
        rows = partial(_rows, workspace, stack, schema, events)
        if is_in_mlflow(location):
            find_spec = partial(_recorded_spec, workspace, location)
            yield OwnRun(partial(rows, find_spec), partial(_copy, workspace, location))
        elif spec := _spec_above(folder):
            yield OwnRun(partial(rows, lambda: spec), _newest(spec, schema))
        else:
            yield OwnRun()


def _recorded_spec(workspace: Workspace, uri: str) -> Spec | None:
    from clickmill.operations.experiments.compare import spec_of_run  # It imports MLflow.

    with suppress(UserError):  # The run ended before its export.
        return spec_of_run(workspace, uri)
    return None


def _copy(workspace: Workspace, uri: str, target: str) -> dict[str, Any] | None:
    """Copy the lookup tables of a version's or a run's export, if it has one."""
    if uri.startswith("runs:/"):
        uri = "/".join([*uri.split("/")[:2], "export"])
    with ExitStack() as stack:
        try:
            export = stack.enter_context(export_at(uri, workspace))
        except UserError:
            return None
        with damage_named(export):
            return copy_lookups(export, target)


def _spec_above(folder: str) -> Spec | None:
    for _ in range(_DEPTH + 1):
        with suppress(ClickmillError, FileNotFoundError):
            return Spec.read(storage.join(folder, "spec.json"))
        folder = folder.rstrip("/").rpartition("/")[0]
    return None


def _newest(spec: Spec, schema: Schema) -> WriteLookups | None:
    if not all(storage.exists(storage.join(each, MANIFEST)) for each in spec.inputs.values()):
        return None
    return lambda target: write_lookups(newest_lookups(spec), schema, target)


def _rows(
    workspace: Workspace,
    stack: ExitStack,
    schema: Schema,
    events: Events,
    find_spec: Callable[[], Spec | None],
    files: Sequence[str],
    form: Mapping[str, Any],
) -> LabelledRows | None:
    from clickmill.operations.experiments.compare import rows_of_files  # It imports MLflow.

    if (spec := find_spec()) is None:
        return None
    journal = Journal(workspace, str(uuid.uuid4()))
    stack.callback(storage.remove, str(journal.folder))
    stack.enter_context(journal.running())
    logs = [spec] if schema.past else []
    run, rows = rows_of_files(journal, schema, [form], spec, logs, files, events)
    return LabelledRows.of(rows, run.recipe)

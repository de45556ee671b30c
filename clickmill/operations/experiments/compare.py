"""``clickmill compare``: two finished models on rows that neither has learnt."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from clickmill import storage
from clickmill.config.recipe import Recipe, form_settings, parse_recipe, reading_config
from clickmill.core.errors import UserError
from clickmill.core.events import Events
from clickmill.data.shards.blocks import Shards
from clickmill.data.shards.row_sets import RowSet, Selection
from clickmill.data.shards.timeline import whole_files
from clickmill.data.sources.digests import is_unchanged
from clickmill.data.sources.discovery import find_sources
from clickmill.formats.manifests import Header, Source
from clickmill.operations.experiments.origins import Origin, changes
from clickmill.operations.promotion.other_versions import Model, compare_models, stand_in
from clickmill.operations.promotion.own_columns import absent_columns, shards_with
from clickmill.operations.registry import references
from clickmill.operations.registry.client import connect_existing
from clickmill.operations.registry.lineage import read_data
from clickmill.operations.registry.locating import export_at, is_in_mlflow
from clickmill.operations.run import Run
from clickmill.schema.columns import Schema
from clickmill.schema.derived import Past
from clickmill.scorer.integrity import INPUTS_FILE
from clickmill.scorer.scorer import FORMAT_VERSION
from clickmill.storage.store import MANIFEST, Spec, load_manifest
from clickmill.storage.workspace import Journal, Workspace

_MOST_ROWS = 2**21


@dataclass(frozen=True)
class _Side:
    """One of the two models: its export, and the run that it came from."""

    folder: str
    model: Model
    origin: Origin
    #: With its ``[data]``, if that is known.
    spec: Spec | None


def compare(
    workspace: Workspace,
    first: str,
    second: str,
    files: Sequence[str],
    events: Events,
    settings: Sequence[str] = (),
) -> dict[str, Any]:
    """What ``compare --json`` prints. Without files, the rows are either model's test rows."""
    journal = Journal(workspace, str(uuid.uuid4()))
    with ExitStack() as stack:
        sides = [stack.enter_context(_side(workspace, name)) for name in (first, second)]
        stack.callback(storage.remove, str(journal.folder))
        stack.enter_context(journal.running())
        if files:
            choices = [_rows_of_files(journal, sides, files, settings, events)]
        else:
            choices = [*filter(None, (_test_rows(journal, side) for side in sides[::-1]))]
        if not choices:
            raise UserError(
                "The test rows of these models are not in this work folder. Give files of "
                "labelled rows after the two models."
            )
        candidates = []
        for run, whole in choices:
            a, b = (side.model if files else _stand_in(run, side, whole) for side in sides)
            candidates.append((a.unseen(b.unseen(whole)), whole, run, (a, b)))
        rows, whole, run, models = max(candidates, key=lambda each: each[0].rows)
        earlier = [
            name
            for name, side, model in zip((first, second), sides, models, strict=True)
            if model.unseen(whole).rows > side.model.unseen(whole).rows
        ]
        if not rows.rows:
            raise UserError(
                f"One of the models has learnt all {whole.rows:,} of these rows. Give files of "
                "later rows after the two models."
            )
        if rows.rows < whole.rows:
            events.info(f"{whole.rows - rows.rows:,} rows are left out, which a model has learnt.")
        label = rows.shards.schema.label
        for name, model in zip((first, second), models, strict=True):
            if model.schema.label != label:
                events.warn(
                    f"{name} predicts {model.schema.label}, and is measured against {label}. "
                    "Unless the column was only renamed, that is no fair comparison."
                )
        for name, model in zip((first, second), models, strict=True):
            if absent := absent_columns(run, rows, model.schema, model.joins):
                events.warn(f"{name} is scored without {', '.join(absent)}, which the rows lack.")
        paired = compare_models(run, rows.sample(_MOST_ROWS), *models)
    if (auc := paired.difference("auc")) is None:
        raise UserError("These rows are all clicks, or all not. Give files with both.")
    return {
        "models": [first, second],
        "before_catch_up": earlier,
        "split": "files" if files else "test",
        "rows": len(paired.rows),
        "auc_difference": auc.change,
        "auc_interval": auc.interval,
        "metrics": [paired.before, paired.after],
        "differences": paired.lines(),
        **changes(sides[0].origin, sides[1].origin),
    }


@contextmanager
def _side(workspace: Workspace, name: str) -> Iterator[_Side]:
    origin, place, recorded = None, name, None
    if is_in_mlflow(name) or not (os.path.exists(name) or name.startswith(("s3:", ".", "/"))):
        client = connect_existing(workspace)
        target = references.resolve(client, name)
        origin, place = Origin.of_run(client, target.run), f"runs:/{target.run_id}/export"
        recorded = read_data(client, target.run)
    with export_at(place, workspace) as folder:
        if not os.path.exists(os.path.join(folder, MANIFEST)):
            raise UserError(
                f"{name} has no {MANIFEST}, which says what it has learnt. Give an export that a "
                "run has made."
            )
        model, spec = Model.exported(folder), None
        if origin is None:
            own = storage.read_optional(os.path.join(folder, "spec.json"), 1)
            origin = Origin.of_spec(own) if own else Origin({}, {}, {})
            recorded = parse_recipe({"data": own["recipe"]["data"]}) if own else None
        if recorded:
            spec = Spec("preprocess", recorded, workspace.store.root, "")
            model = replace(model, joins=recorded.data.joins)
        yield _Side(folder, model, replace(origin, learnt=model.trained_on.ranges), spec)


def spec_of_run(workspace: Workspace, name: str) -> Spec | None:
    """A spec with the ``[data]`` of a model's run, and with its log's files if it has a past."""
    with _side(workspace, name) as side:
        spec, past = side.spec, side.model.schema.past
        return _with_log(spec, side.origin, past) if spec and past else spec


def _with_log(spec: Spec, origin: Origin, past: Past) -> Spec:
    """The spec with its log's files. One that has changed or is gone gets a size that none has."""
    found: dict[str, Source] = {}
    with suppress(UserError):
        found = {each.path: each for each in find_sources(spec.recipe.data, spec.store, past=past)}
    sources = (
        own if (own := found.get(path)) and own.digest == digest else Source(path, digest, -1, 0)
        for path, digest in origin.files.items()
        if path not in origin.side_files
    )
    return replace(spec, sources=(*sources,))


def _stand_in(run: Run, side: _Side, rows: RowSet) -> Model:
    return replace(stand_in(run, side.folder, rows)[0], joins=side.model.joins)


def _test_rows(journal: Journal, side: _Side) -> tuple[Run, RowSet] | None:
    inputs, store = load_manifest(side.folder, Header).inputs, journal.store
    shards, features = (store.locate(s, inputs.get(s, "")) for s in ("preprocess", "features"))
    if shards is None or features is None:
        return None
    spec = Spec.read(storage.join(shards, "spec.json"))
    negatives = side.origin.settings.get("data.logged_negatives", spec.recipe.data.logged_negatives)
    recipe = spec.recipe.changed("data", logged_negatives=negatives)
    run = Run(journal, recipe, spec.sources, "", "command", None)
    return run, RowSet.open(shards, features, "test")


def _rows_of_files(
    journal: Journal,
    sides: Sequence[_Side],
    files: Sequence[str],
    settings: Sequence[str],
    events: Events,
) -> tuple[Run, RowSet]:
    """The files' rows as shards, filtered and joined as in the second model's recipe."""
    side = sides[1]
    form = storage.read_required(os.path.join(side.folder, INPUTS_FILE), FORMAT_VERSION)["files"]
    forms = [form, form_settings(settings, "logged_negatives", "max_bad_rows", "exclude")]
    logs = [
        _with_log(s.spec, s.origin, past) for s in sides if s.spec and (past := s.model.schema.past)
    ]
    return rows_of_files(journal, side.model.schema, forms, side.spec, logs, files, events)


def rows_of_files(
    journal: Journal,
    schema: Schema,
    forms: Sequence[Mapping[str, Any]],
    spec: Spec | None,
    logs: Sequence[Spec],
    files: Sequence[str],
    events: Events,
) -> tuple[Run, RowSet]:
    """A model's columns of the files, joined as in ``spec``. Their past begins with ``logs``."""
    store = journal.store
    paths = [file if "://" in file else os.path.abspath(file) for file in files]
    config = reading_config(schema.with_past(None), *forms, {"paths": paths, "id_rule": None})
    if schema.format != "torchrec":
        config = config.model_copy(update={"id_rule": schema.id_rule})
    if spec:
        own = spec.recipe.data
        config = config.model_copy(update={"joins": own.joins, "where": own.where})
    recipe = Recipe().model_copy(update={"data": config})
    given = find_sources(config, store.root)
    sources = (*_earlier_events(logs, given, events), *given)
    columns = config.columns.with_past(schema.past)
    if schema.calendar and schema.clock and columns.clock:  # Refuse the times that scoring does.
        columns = columns.with_clock(replace(columns.clock, traits=schema.clock.traits))

    read = sources if schema.past else given
    manifests = shards_with(store, columns, recipe, read, events)
    shards = Shards.of(manifests)
    shards.schema = replace(shards.schema, segment_values=schema.segment_values)
    rows = RowSet(shards, Selection(whole_files(manifests.preprocess.files)), shards.block_rows)
    return Run(journal, recipe, sources, "", "command", None), rows


def _earlier_events(specs: Sequence[Spec], given: Sequence[Source], events: Events) -> list[Source]:
    """The files of the models' own logs, with which the given rows' histories begin."""
    logs = {each.digest: each for spec in specs for each in spec.sources if each.role != "join"}
    digests, paths = {each.digest for each in given}, {each.path for each in given}
    others = [each for each in logs.values() if not (each.digest in digests or each.path in paths)]
    found = [each for each in others if is_unchanged(each)]
    if gone := sorted({each.path for each in others} - {each.path for each in found}):
        events.warn(
            f"{len(gone):,} file(s) of the models' log have changed or are gone, such as "
            f"{gone[0]}, so histories and click rates lack their events. Give the whole log."
        )
    return [replace(each, role="past") for each in found]
